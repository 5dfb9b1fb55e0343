"""`tcri compare`."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from tcri_lightning.cli import searching
from tcri_lightning.cli.console import show_table
from tcri_lightning.cli.identity import identity
from tcri_lightning.cli.lightning_cli import TcriCLI
from tcri_lightning.cli.methods import changed_options, find_methods, split_model_options
from tcri_lightning.cli.parser import Parser
from tcri_lightning.errors import require
from tcri_lightning.experiments import report, tables
from tcri_lightning.experiments.rules import RuleName
from tcri_lightning.experiments.search import Fold, Search
from tcri_lightning.experiments.spaces import read_spaces
from tcri_lightning.experiments.summary import summarize
from tcri_lightning.files import write_json
from tcri_lightning.runs.checkpoints import read_checkpoint, write_checkpoint
from tcri_lightning.runs.folder import RunFolder, read_record
from tcri_lightning.runs.records import RECORD, ROWS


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
    add("--rule", type=RuleName, default="invariance", help="The rule that picks.")
    add(
        "--also",
        type=list[RuleName],
        default=["invariance", "mean", "worst"],
        help="Rules whose picks are shown beside it.",
    )
    add("--hold_out_each", type=bool, default=False, help="Test on each environment in turn.")
    add("--spaces", type=str | None, help="A YAML file of search spaces, by method.")
    searching.add_engine_options(parser)


def _folds(cli: TcriCLI, rule_names: list[str]) -> list[Fold]:
    train, test = cli.datamodule.env_names("train"), cli.datamodule.env_names("test")
    folds = [Fold(train, test)]
    if cli.config["hold_out_each"]:
        require(not test, "--hold_out_each chooses the test environments. Set --data.test_envs [].")
        require(len(train) > 1, "--hold_out_each needs at least two environments.")
        folds = [Fold([other for other in train if other != name], [name]) for name in train]
        folds.append(Fold(train, [], reported=False))
    require("oracle" not in rule_names or folds[0].test, "The oracle needs test environments.")
    require(
        "leave_one_out" not in rule_names or len(folds[0].train) > 2,
        "leave_one_out needs three training environments, so that two are left to train on.",
    )
    return folds


def _keep_best(source: Path, target: Path, frozen: dict[str, Tensor], picked: Any) -> None:
    """Copy a trial as an ordinary run, which says how it was picked."""
    best = RunFolder(target)
    if best.results.exists() and read_record(best.results).get("picked") == picked:
        return
    staged = RunFolder(target.with_name(".best"))
    shutil.rmtree(staged.path, ignore_errors=True)
    shutil.copytree(source, staged.path, ignore=shutil.ignore_patterns(".*", RECORD, ROWS))
    for path in staged.path.glob("*.ckpt") if frozen else ():
        checkpoint = read_checkpoint(path)
        checkpoint["tcri"]["frozen"] = frozen
        write_checkpoint(checkpoint, path)
    write_json(staged.results, read_record(staged.results) | {"picked": picked})
    shutil.rmtree(target, ignore_errors=True)
    staged.path.rename(target)


def main(arguments: list[str]) -> None:
    """Search, pick, report, and leave the pick in `best/`."""
    arguments, given = split_model_options(arguments)
    cli = TcriCLI("compare", arguments, add_options)
    options, data, base = cli.config, cli.datamodule, cli.plain()
    require(options["run"], "Name a folder for the comparison with --run.")
    require(data, "Name the data, as in --data Table --data.path FILE --data.target NAME.")
    searching.check_budget(options)
    trainer = cli.new_trainer(None, [])
    require(trainer.world_size == 1, "Each trial takes one device. Use --workers or --cluster.")
    data.check_trainer(trainer)
    rule_names = list(dict.fromkeys([options["rule"], *options["also"]]))
    folds, folder = _folds(cli, rule_names), Path(options["run"]).expanduser().absolute()
    spaces = read_spaces(Path(options["spaces"])) if options["spaces"] else {}
    model = base.pop("model", None)
    shared = changed_options(model) if model else {}
    methods = find_methods(data.spec, options["models"], shared | given, spaces)
    require(
        not model or cli.model.class_path() in [method.class_path for method in methods.values()],
        f"--model names {type(cli.model).__name__}, which is not among --models.",
    )
    if data.rows("test"):
        data.check_test()
    print(*data.describe(), sep="\n")
    search = Search(
        folder / "trials", base, methods, folds, options["trials"], options["seeds"], rule_names
    )
    with searching.claimed(folder, identity(base) | {"the data's checksum": data.fingerprint()}):
        searching.run_search(search, options, gpu=trainer.strategy.root_device.type != "cpu")
        summary = summarize(search)
        picked = {"rule": summary["rule"], "oracle": summary["oracle"], **summary["best"]}
        _keep_best(search.root / picked["trial"], folder / "best", data.frozen, picked)
        report.write_report(summary, folder)
    show_table(tables.title(summary), tables.methods_table(summary))
    show_table("What each rule picks", tables.rules_table(summary))
    print("", *report.headline(summary), sep="\n")
    if failed := summary["failed"]:
        print(f"{len(failed)} run(s) failed, such as {failed[0]['trial']}: {failed[0]['error']}")
    print(f"\nThe report is {folder / 'report.html'}, and the pick is the run {folder / 'best'}.")
