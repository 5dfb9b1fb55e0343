"""`tcri compare`."""

from functools import partial
from pathlib import Path

from tcri_lightning.api.comparing import Contest, run_comparison
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.methods import split_model_options
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import show_table
from tcri_lightning.cli.engine import add_engine_options, gathered
from tcri_lightning.errors import require
from tcri_lightning.experiments import report, tables
from tcri_lightning.experiments.rules import RuleName


def add_options(parser: Parser) -> None:
    """The options that only `compare` has."""
    add = parser.add_argument
    add("--run", type=str | None, help="The folder for the trials, the report and best/.")
    add(
        "--models",
        type=list[str],
        default=["ERM", "IRM", "TCRI"],
        help="Names or import paths. Each takes those --model.* options that it has.",
    )
    add("--trials", type=int, default=8, help="Trials per method. The first is its defaults.")
    add("--seeds", type=int, default=3, help="New seeds on which each winner is run again.")
    add(
        "--metric",
        type=str | None,
        help="What the rules compare: any metric that fit prints. By default mse or accuracy, and "
        "for lopsided classes auroc, or balanced_accuracy if there are more than two.",
    )
    add("--rule", type=RuleName, default="invariance", help="The rule that picks.")
    add(
        "--also",
        type=list[RuleName],
        default=["invariance", "mean", "worst"],
        help="Rules whose picks are shown beside it.",
    )
    add("--hold_out_each", type=bool, default=False, help="Test on each environment in turn.")
    add("--spaces", type=str | None, help="A YAML file of search spaces, by method.")
    add_engine_options(parser)


def main(arguments: list[str]) -> None:
    """Compare, then print the tables and the pick."""
    arguments, given = split_model_options(arguments)
    cli = TcriCLI(arguments, "compare", COMMANDS["compare"], add_options)
    require(cli.config["run"], "Name a folder for the comparison with --run.")
    require(
        cli.datamodule, "Name the data, as in --data Table --data.path FILE --data.target NAME."
    )
    folder, contest = Path(cli.config["run"]).expanduser().absolute(), gathered(Contest, cli.config)
    summary = run_comparison(cli, given, contest, folder, partial(print, flush=True))
    show_table(tables.title(summary), tables.methods_table(summary))
    show_table("Every metric, as the mean over environments", tables.metrics_table(summary, "mean"))
    show_table("What each rule picks", tables.rules_table(summary))
    print("", *report.headline(summary), *summary["identical"], sep="\n")
    if failed := summary["failed"]:
        print(f"{len(failed)} run(s) failed, such as {failed[0]['trial']}: {failed[0]['error']}")
    print(f"\nThe report is {folder / 'report.html'}, and the pick is the run {folder / 'best'}.")
