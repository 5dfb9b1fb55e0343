"""`tcri explain`."""

from pathlib import Path
from typing import Any

from tcri_lightning.api.calls import Run
from tcri_lightning.api.config.lightning_cli import IN_MEMORY
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.explaining import explain
from tcri_lightning.cli.rows import FILE_OPTIONS, add_input
from tcri_lightning.cli.trained import Trained
from tcri_lightning.errors import require


def add_options(parser: Parser) -> None:
    """The options that only `explain` has."""
    add_input(parser)
    parser.add_argument(
        "--output", type=str | None, help="The page. By default explain.html in the run's folder."
    )
    parser.add_argument(
        "--classes",
        type=list[str | int | float | bool] | None,
        help="The classes or targets that get galleries, as in [cat, dog]. By default the ten "
        "largest.",
    )


def main(arguments: list[str]) -> None:
    """Write the page, of `--input` or else of the run's validation rows."""
    has_input = any(word.partition("=")[0] == "--input" for word in arguments)
    forget = FILE_OPTIONS if has_input else ()
    run = Trained("explain", arguments, add_options, forget, reads_data=not has_input)
    options, reading = run.cli.config, {}
    source: Any = run.cli.datamodule
    if options["input"]:
        source, reading = Path(options["input"]).expanduser(), run.reading_options("explain")
    require(
        source and str(getattr(source, "path", "")) != IN_MEMORY,
        f"{run.folder.path} does not say where its data are. Give --input, or name the --data.",
    )
    trainer = run.cli.new_trainer(None, [])
    require(trainer.world_size == 1, "explain takes one device.")
    output = options["output"] or run.folder.path / "explain.html"
    found = explain(
        Run(run.model, [], run.folder.path, {}, {}),
        source,
        output,
        classes=options["classes"] or (),
        device=trainer.strategy.root_device,
        **reading,
    )
    print(*found.summary, f"Wrote {output}.", sep="\n")
