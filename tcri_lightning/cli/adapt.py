"""`tcri adapt`."""

from pathlib import Path

from tcri_lightning.api.adapting import run_adaptation
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli.rows import FILE_OPTIONS, add_allow_units
from tcri_lightning.cli.trained import Trained
from tcri_lightning.data.inputs import Request
from tcri_lightning.errors import listing, require
from tcri_lightning.runs.adapting import Wishes


def add_options(parser: Parser) -> None:
    """The options that only `adapt` has."""
    parser.add_argument(
        "--input",
        type=str | None,
        help="One site's rows, as predict takes them, and with the same --data options. Labels "
        "are used where the target's column has any, or images lie in folders named by class.",
    )
    parser.add_argument("--output", type=str | None, help="A new folder for the adapted run.")
    parser.add_argument(
        "--target",
        type=str | list[str] | None,
        help="The column of labels, if it is named otherwise than in training.",
    )
    add_allow_units(parser)
    parser.add_argument("--ignore_labels", action="store_true", help="Use no labels.")
    parser.add_argument(
        "--prevalence",
        action="store_true",
        help="Correct for the classes' shares at the site. It assumes that nothing else changed.",
    )


def main(arguments: list[str]) -> None:
    """Write a run that is adapted to the rows, and say what was done."""
    run = Trained("adapt", arguments, add_options, FILE_OPTIONS, reads_data=False)
    options = run.cli.config
    require(options["input"] and options["output"], "adapt needs --input and --output.")
    changed = run.reading_options("adapt")
    unused = [word for word in arguments if word.startswith("--trainer")]
    require(not unused, f"adapt reads --input and has no Trainer, so {listing(unused)} is unused.")
    request = Request.of(Path(options["input"]).expanduser(), **changed)
    wishes = Wishes(
        options["prevalence"],
        options["target"],
        not options["ignore_labels"],
        options["allow_units"],
    )
    model, notes = run_adaptation(run.model, run.folder, request, wishes, options["output"])
    assert model.adaptation is not None
    print(*notes, *model.adaptation.summary, sep="\n")
    print(f"Wrote {options['output']}, {model.adaptation.label}.")
