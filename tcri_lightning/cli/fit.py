"""`tcri fit`."""

from functools import partial

from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.training import find_folder, train
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import show_training
from tcri_lightning.core.tasks import task_of
from tcri_lightning.errors import require
from tcri_lightning.runs.folder import read_record


def add_options(parser: Parser) -> None:
    """The options that only `fit` has."""
    parser.add_argument(
        "--run", type=str | None, help="The run folder. By default runs/<model>-<checksum>."
    )
    parser.add_argument(
        "--ckpt_path", type=str | None, help="A last.ckpt to go on from. By default the run's own."
    )
    parser.add_argument(
        "--save_every", type=float, default=30.0, help="Seconds between saves of last.ckpt."
    )


def main(arguments: list[str]) -> None:
    """Train, then print what was found."""
    cli = TcriCLI(arguments, "fit", COMMANDS["fit"], add_options)
    require(cli.model, "Name a method, as in --model TCRI, or a preset, as in --config chain_tcri.")
    require(
        cli.datamodule, "Name the data, as in --data Table --data.path FILE --data.target NAME."
    )
    job = cli.job()
    job.save_every, job.ckpt_path = cli.config["save_every"], cli.config["ckpt_path"]
    folder = find_folder(job, cli.config["run"])
    if train(job, folder, partial(print, flush=True)).is_global_zero:
        show_training(read_record(folder.results), task_of(cli.datamodule.spec))
        print(f"\nThe run is in {folder.path}.")
        if folder.roles.exists():
            print(f"Every column's role is in {folder.roles}.")
        if cli.datamodule.rows("test"):
            print(f"To score the held-out environments: tcri test --run {folder.path}")
