"""`tcri export`."""

from pathlib import Path

from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli.trained import Trained
from tcri_lightning.errors import listing, require
from tcri_lightning.runs import export


def add_options(parser: Parser) -> None:
    """The options that only `export` has."""
    parser.add_argument(
        "--output", type=str | None, help="The .onnx file. A .pt2 and a .json go beside it."
    )


def main(arguments: list[str]) -> None:
    """Write the predictor in its three files."""
    run = Trained("export", arguments, add_options, reads_data=False)
    output = run.cli.config["output"]
    require(output, "export needs --output, as in --output model.onnx.")
    unused = [*run.changed, *(word for word in arguments if word.startswith("--trainer"))]
    require(not unused, f"export uses no data and no Trainer, so {listing(unused)} is unused.")
    print("Wrote", listing(export(run.model, Path(output)), width=1000))
