"""`tcri check`."""

from pathlib import Path

from tcri_lightning.api.checking import check
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli.rows import FILE_OPTIONS, add_input
from tcri_lightning.cli.trained import Trained
from tcri_lightning.errors import require

FOUND_SOMETHING = 3
MAX_LINES = 30


def add_options(parser: Parser) -> None:
    """The options that only `check` has."""
    add_input(parser)
    parser.add_argument("--output", type=str | None, help="A .json file for the findings.")


def main(arguments: list[str]) -> int:
    """Print the findings, and return 3 if there are any."""
    run = Trained("check", arguments, add_options, forget=FILE_OPTIONS, reads_data=False)
    options, reading = run.cli.config, run.reading_options("check")
    require(options["input"], "check needs --input.")
    reading.pop("allow_unseen", None)
    found = check(run.model, Path(options["input"]).expanduser(), options["output"], **reading)
    lines = found.summary
    if len(lines) > MAX_LINES:
        left_out = f"({len(lines) - MAX_LINES + 3:,} more lines, which --output holds.)"
        lines = [*lines[: MAX_LINES - 5], left_out, *lines[-2:]]
    print(*found.notes, *lines, sep="\n")
    if options["output"]:
        print(f"Wrote {options['output']}.")
    return 0 if found.ok else FOUND_SOMETHING
