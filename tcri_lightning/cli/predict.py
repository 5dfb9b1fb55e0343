"""`tcri predict`."""

from dataclasses import fields
from pathlib import Path

from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli.trained import Trained
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import listing, require
from tcri_lightning.runs.predicting import OUTPUTS, predict, write_predictions


def add_options(parser: Parser) -> None:
    """The options that only `predict` has."""
    parser.add_argument(
        "--input",
        type=str | None,
        help="A table; for images a file, folder or manifest; for arrays a .npy file. If a table "
        "needs them, give --data.encoding, --data.decimal, --data.date_order, --data.sheet, "
        "--data.missing, --data.allow_unseen or --data.image_root.",
    )
    parser.add_argument("--output", type=str | None, help="The .csv, .tsv or .parquet to write.")
    parser.add_argument("--id", type=str | None, help="An input column to copy into the output.")
    parser.add_argument(
        "--coverage",
        type=float | None,
        help="A share such as 0.9. Adds lower and upper, or prediction_set, at that level.",
    )


def main(arguments: list[str]) -> None:
    """Write one row of predictions for each input row."""
    format_options = [*(field.name for field in fields(Format)), "allow_unseen", "image_root"]
    run = Trained("predict", arguments, add_options, forget=format_options[:-1], reads_data=False)
    options = run.cli.config
    require(options["input"] and options["output"], "predict needs --input and --output.")
    source, output = (Path(options[key]).expanduser() for key in ("input", "output"))
    require(output.suffix.lower() in OUTPUTS, f"--output must end in one of {listing(OUTPUTS)}.")
    same = output.exists() and source.exists() and source.samefile(output)
    require(not same, f"{output} holds other data: it is the input. Choose another --output.")
    changed = {name.removeprefix("data."): value for name, value in run.changed.items()}
    unused = changed.keys() - format_options
    require(not unused, f"predict reads --input, so the data option {listing(unused)} is unused.")
    # The run's own image root still holds for a manifest, unless another is named.
    changed.setdefault("image_root", getattr(run.cli.datamodule, "image_root", None))
    carry = [options["id"]] if options["id"] else []
    changed["coverage"] = options["coverage"]
    frame = predict(run.model, source, carry, run.cli.new_trainer(None, []), **changed)
    write_predictions(frame, output)
    print(*frame.attrs["notes"], f"Wrote {len(frame):,} predictions to {output}.", sep="\n")
