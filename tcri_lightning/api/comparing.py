"""Searching several methods, and picking one without test data."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tcri_lightning.api import referring, searching
from tcri_lightning.api.config.identity import Config, identity
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.methods import changed_options, find_methods
from tcri_lightning.api.training import Say
from tcri_lightning.core.tasks import task_of
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import listing, require, unknown
from tcri_lightning.experiments import report, rules
from tcri_lightning.experiments.references import reference_names
from tcri_lightning.experiments.search import Fold, Search
from tcri_lightning.experiments.spaces import draw, read_spaces
from tcri_lightning.experiments.summary import summarize
from tcri_lightning.experiments.trials import Metric
from tcri_lightning.files import write_json
from tcri_lightning.runs.baseline import constant_scores
from tcri_lightning.runs.checkpoints import read_checkpoint, write_checkpoint
from tcri_lightning.runs.folder import RunFolder, read_record
from tcri_lightning.runs.loading import load
from tcri_lightning.runs.records import RECORD, ROWS, reported_split

MAX_SHOWN = 20


@dataclass(kw_only=True)
class Contest(searching.Budget):
    """What a comparison compares, and how it picks.

    Attributes:
        models: Names or import paths.
        metric: What the rules compare and the main table shows. By default it suits the target.
        rule: The rule that picks.
        also: Rules whose picks are shown beside it.
        hold_out_each: Test on each environment in turn.
        spaces: A YAML file of search spaces, by method.
    """

    models: Sequence[str] = ("ERM", "IRM", "TCRI")
    metric: str | None = None
    rule: str = "invariance"
    also: Sequence[str] = ("invariance", "mean", "worst")
    hold_out_each: bool = False
    spaces: str | Path | None = None


def _folds(data: MultiEnvDataModule, hold_out_each: bool, rule_names: list[str]) -> list[Fold]:
    train, test = data.env_names("train"), data.env_names("test")
    folds = [Fold(train, test)]
    if hold_out_each:
        require(
            not data.discover, "--hold_out_each holds out the data's own sites. Unset discover."
        )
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


def _wanted_metric(wanted: str | None, data: MultiEnvDataModule, folder: Path) -> str | None:
    """The metric for all folds, if any. One that the report could not show is refused."""
    task, split = task_of(data.spec), reported_split(data)
    marker, first = folder / "search.json", next(iter(task.metrics))
    if marker.exists() and read_record(marker)["format"] == 1:
        require(
            wanted in (None, first),
            f"{folder} is from release 0.1.0, which compared by {first} alone. Choose another "
            f"--run to compare by {wanted}.",
        )
        return first
    if wanted is None:
        return None
    require(
        wanted in task.higher_is_better(),
        f"No metric {wanted!r} for {task.name}. There are: {listing(task.higher_is_better())}.",
    )
    # Whether a metric is defined depends on the targets alone.
    constant, rows = constant_scores(data, split), "held-out" if split == "test" else "validation"
    require(
        constant and constant[wanted]["mean"] is not None,
        f"{wanted} is undefined on the {rows} rows of every environment, as where they hold only "
        f"one class or value. Choose another --metric, such as {task.steady_metric}.",
    )
    return wanted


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


def run_comparison(cli: TcriCLI, given: Config, contest: Contest, folder: Path, say: Say) -> Config:
    """Search, pick, report, and leave the pick in `best/`.

    Args:
        cli: The seed, the data and the Trainer.
        given: Options to fix in every method that has them.
        contest: What to compare.
        folder: Where all goes.
        say: Takes lines for the user.

    Returns:
        What `summary.json` holds.
    """
    data, base, trainer = cli.datamodule, cli.plain(), searching.planning_trainer(cli, contest)
    require("optimizer" not in base, "compare searches the default optimizer's lr and decay.")
    data.plan(trainer)
    rule_names = list(dict.fromkeys([contest.rule, *contest.also]))
    for name in set(rule_names) - {*rules.BLIND, "oracle"}:
        raise unknown("rule", name, [*rules.BLIND, "oracle"])
    folds = _folds(data, contest.hold_out_each, rule_names)
    spaces = read_spaces(Path(contest.spaces)) if contest.spaces else {}
    model = base.pop("model", None)
    shared = changed_options(model) if model else {}
    methods = find_methods(data.spec, list(contest.models), shared | given, spaces)
    require(
        not model or cli.model.class_path() in [method.class_path for method in methods.values()],
        f"--model names {type(cli.model).__name__}, which is not among --models.",
    )
    if data.rows("test"):
        data.check_test()
    task = task_of(data.spec)
    fixed = draw(shared | given, seed=0, number=0)
    deciding: Config = {
        name: fixed[name] for name in ("class_weight", "threshold") if name in fixed
    }
    task.balance(deciding.get("class_weight"), deciding.get("threshold"))
    metrics = {name: Metric(name, bool(up)) for name, up in task.higher_is_better().items()}
    chosen = metrics, task.steady_metric, _wanted_metric(contest.metric, data, folder)
    shown = [m for m in metrics.values() if len(metrics) <= MAX_SHOWN or m.name in task.metrics]
    about = referring.describe_data(base, data)
    say("\n".join(about["notes"]))
    search = Search(
        folder / "trials", base, methods, folds, contest.trials, contest.seeds, *chosen, rule_names
    )
    with searching.claimed(folder, identity(base) | {"the data's checksum": data.fingerprint()}):
        gpu = trainer.strategy.root_device.type != "cpu"
        searching.run_search(search, contest, say, cli.frame, gpu)
        names = reference_names(data.spec)
        referring.run_references(search, names, deciding, folder / "references", cli.frame)
        summary = summarize(search, shown)
        picked = {"rule": summary["rule"], "oracle": summary["oracle"], **summary["best"]}
        _keep_best(search.root / picked["trial"], folder / "best", data.frozen, picked)
        best = load(folder / "best")
        summary |= {"data": about, "threshold": best.task.describe_threshold()}
        summary["reliance"] = referring.relied_on(best, data)
        report.write_report(summary, folder)
    return summary
