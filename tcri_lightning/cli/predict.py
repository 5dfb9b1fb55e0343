"""`tcri predict`. Lightning takes seconds to import, so it is used only for its own options."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from tcri_lightning.cli.rows import FILE_OPTIONS, add_allow_units, add_input, add_run
from tcri_lightning.data.inputs import Request
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import listing, require
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.runs.folder import RunFolder
from tcri_lightning.runs.outputs import OUTPUTS, write_predictions
from tcri_lightning.runs.predicting import Predictions, open_fitted, to_best_device

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def add_options(parser: ArgumentParser) -> None:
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


def _plain_options(arguments: list[str]) -> Namespace | None:
    """A command line that names a run and describes the input, and asks for nothing else."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_run(parser)
    add_options(parser)
    parser.add_class_arguments(Format, "data")
    parser.add_argument("--data.allow_unseen", type=bool | None)
    try:
        options = parser.parse_args(arguments)
    except ArgumentError:
        return None
    return options if options["run"] or options["ckpt_path"] else None


def main(arguments: list[str]) -> None:
    """Write one row of predictions for each input row."""
    if options := _plain_options(arguments):
        folder = RunFolder(options["run"] or Path(options["ckpt_path"]).parent)
        model = open_fitted(options["ckpt_path"] or folder.trained())
        to_best_device(model)
        _write(model, options, options["data"].as_dict() | {"image_root": _image_root(folder)})
        return
    from tcri_lightning.cli.trained import Trained

    run = Trained("predict", arguments, add_options, forget=FILE_OPTIONS, reads_data=False)
    trainer = run.cli.new_trainer(None, [])
    _write(run.model.fitted(), run.cli.config, run.reading_options("predict"), trainer)


def _image_root(folder: RunFolder) -> str | None:
    """The run's own image root, which still holds for a manifest."""
    match folder.read_config():
        case {"data": {"init_args": {"image_root": str(root)}}}:
            return root
    return None


def _write(
    model: Fitted, options: Namespace, reading: dict[str, Any], trainer: "Trainer | None" = None
) -> None:
    require(options["input"] and options["output"], "predict needs --input and --output.")
    source, output = (Path(options[key]).expanduser() for key in ("input", "output"))
    require(output.suffix.lower() in OUTPUTS, f"--output must end in one of {listing(OUTPUTS)}.")
    same = output.exists() and source.exists() and source.samefile(output)
    require(not same, f"{output} holds other data: it is the input. Choose another --output.")
    request = Request.of(source, [options["id"]] if options["id"] else [], **reading)
    made = Predictions(model, request, trainer, options["coverage"], options["allow_units"])
    write_predictions(made, output)
    rest = f", and {made.empty:,} row(s) without one," if made.empty else ""
    print(*made.notes, f"Wrote {made.rows - made.empty:,} predictions{rest} to {output}.", sep="\n")
