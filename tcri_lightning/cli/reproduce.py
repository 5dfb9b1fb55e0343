"""`tcri reproduce`."""

from functools import partial
from pathlib import Path
from typing import Literal

from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.reproducing import Reproduction, reproduce
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import show_table
from tcri_lightning.cli.engine import add_engine_options, gathered
from tcri_lightning.experiments import table1


def _parser() -> Parser:
    parser = Parser(prog="tcri reproduce", description=COMMANDS["reproduce"])
    add = parser.add_argument
    add("--run", type=str, default="runs/table1", help="The folder for the runs and the report.")
    add("--seeds", type=int, default=5, help="The seeds to report.")
    add("--trials", type=int, default=6, help="Trials per method, on one other seed.")
    add("--steps", type=int, default=1500, help="Training steps of each run.")
    add("--random_envs", type=bool, default=False, help="Draw each seed's training e from 1 to 3.")
    add(
        "--noise",
        type=Literal["table", "literal"],
        default="table",
        help="The reading of the noise that matches the table, or the text's own.",
    )
    add("--as_printed", type=bool, default=False, help="Train TCRI with the 2021 objective.")
    add(
        "--seed_everything",
        type=int,
        default=0,
        help="The search's seed. The reported ones follow.",
    )
    add_engine_options(parser)
    return parser


def main(arguments: list[str]) -> None:
    """Reproduce the table, and print it."""
    options = _parser().read(arguments, {})
    folder = Path(options["run"]).expanduser().absolute()
    summary = reproduce(gathered(Reproduction, options), folder, partial(print, flush=True))
    title = f"MSE relative to ERM over {options['seeds']} seeds: ours (printed)"
    show_table(title, table1.ratios_table(summary))
    print(f"\nThe report is {folder / 'report.html'}.")
