"""The options of the commands that read new rows. They need no Lightning."""

from dataclasses import fields

from jsonargparse import ArgumentParser

from tcri_lightning.data.tables.sheet import Format

FILE_OPTIONS = [*(field.name for field in fields(Format)), "allow_unseen"]
"""The data options that describe one file, and so do not carry over from training's."""


def add_run(parser: ArgumentParser) -> None:
    """The options that name a trained model."""
    parser.add_argument("--run", type=str | None, help="The run folder.")
    parser.add_argument(
        "--ckpt_path", type=str | None, help="A checkpoint, in place of its model.ckpt."
    )


def add_input(parser: ArgumentParser) -> None:
    """The option that names new rows."""
    parser.add_argument(
        "--input",
        type=str | None,
        help="A table; for images a file, folder or manifest; for arrays a .npy file. If a table "
        "needs them, give --data.encoding, --data.decimal, --data.date_order, --data.sheet, "
        "--data.missing, --data.allow_unseen or --data.image_root.",
    )


def add_allow_units(parser: ArgumentParser) -> None:
    """The way past the refusal of other units."""
    parser.add_argument(
        "--allow_units",
        type=bool,
        nargs="?",
        const=True,
        default=False,
        help="Go on even if a column is plainly in other units than in training.",
    )
