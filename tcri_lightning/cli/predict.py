"""`tcri predict`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli.trained import Trained
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import listing, require
from tcri_lightning.runs.predicting import OUTPUTS, predict, write_predictions

FILE_OPTIONS = [*(field.name for field in fields(Format)), "allow_unseen"]
"""The data options that describe one file, and so do not carry over from training's."""


def add_input(parser: Parser) -> None:
    """The option that names new rows."""
    parser.add_argument(
        "--input",
        type=str | None,
        help="A table; for images a file, folder or manifest; for arrays a .npy file. If a table "
        "needs them, give --data.encoding, --data.decimal, --data.date_order, --data.sheet, "
        "--data.missing, --data.allow_unseen or --data.image_root.",
    )


def add_options(parser: Parser) -> None:
    """The options that only `predict` has."""
    add_input(parser)
    parser.add_argument("--output", type=str | None, help="The .csv, .tsv or .parquet to write.")
    parser.add_argument("--id", type=str | None, help="An input column to copy into the output.")
    parser.add_argument(
        "--coverage",
        type=float | None,
        help="A share such as 0.9. Adds lower and upper, or prediction_set, at that level.",
    )
    add_allow_units(parser)


def add_allow_units(parser: Parser) -> None:
    """The way past the refusal of other units."""
    parser.add_argument(
        "--allow_units",
        type=bool,
        nargs="?",
        const=True,
        default=False,
        help="Go on even if a column is plainly in other units than in training.",
    )


def reading_options(command: str, run: Trained) -> dict[str, Any]:
    """How the command line says that `--input` is to be read."""
    changed = {name.removeprefix("data."): value for name, value in run.changed.items()}
    unused = changed.keys() - {*FILE_OPTIONS, "image_root"}
    require(not unused, f"{command} reads --input, so the data option {listing(unused)} is unused.")
    # The run's own image root still holds for a manifest, unless another is named.
    changed.setdefault("image_root", getattr(run.cli.datamodule, "image_root", None))
    return changed


def main(arguments: list[str]) -> None:
    """Write one row of predictions for each input row."""
    run = Trained("predict", arguments, add_options, forget=FILE_OPTIONS, reads_data=False)
    options = run.cli.config
    require(options["input"] and options["output"], "predict needs --input and --output.")
    source, output = (Path(options[key]).expanduser() for key in ("input", "output"))
    require(output.suffix.lower() in OUTPUTS, f"--output must end in one of {listing(OUTPUTS)}.")
    same = output.exists() and source.exists() and source.samefile(output)
    require(not same, f"{output} holds other data: it is the input. Choose another --output.")
    changed = reading_options("predict", run) | {"allow_units": options["allow_units"]}
    carry = [options["id"]] if options["id"] else []
    changed["coverage"] = options["coverage"]
    frame = predict(run.model, source, carry, run.cli.new_trainer(None, []), **changed)
    write_predictions(frame, output)
    made = len(frame) - frame.attrs["empty_rows"]
    rest = f", and {len(frame) - made:,} row(s) without one," if made < len(frame) else ""
    print(*frame.attrs["notes"], f"Wrote {made:,} predictions{rest} to {output}.", sep="\n")
