"""`tcri audit`."""

from dataclasses import asdict
from pathlib import Path

from tcri_lightning.api.auditing import run_audit
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import MAX_ROWS, show_table
from tcri_lightning.errors import require
from tcri_lightning.experiments.audit_page import columns_table, sites_table
from tcri_lightning.shift.search import GUARD


def add_options(parser: Parser) -> None:
    """The options that only `audit` has."""
    parser.add_argument("--run", type=str | None, help="The folder for the report.")
    parser.add_argument("--guard", type=float, default=GUARD, help="As --model.guard of TCRI.")


def main(arguments: list[str]) -> None:
    """Print the sites, the columns and the advice."""
    cli = TcriCLI(arguments, "audit", COMMANDS["audit"], add_options)
    require(cli.config["run"], "Name a folder for the report with --run.")
    require(
        cli.datamodule, "Name the data, as in --data Table --data.path FILE --data.target NAME."
    )
    folder = Path(cli.config["run"]).expanduser()
    audit = asdict(run_audit(cli.datamodule, cli.config["guard"], folder))
    print(*cli.datamodule.describe(), sep="\n")
    for title, rows in (("Sites", sites_table(audit)), ("Columns", columns_table(audit))):
        cut = f" ({MAX_ROWS} of {len(rows) - 1} shown)" if len(rows) > MAX_ROWS + 1 else ""
        show_table(title + cut, rows[: MAX_ROWS + 1])
    print("", *audit["summary"], f"\nThe report is {folder / 'report.html'}.", sep="\n")
