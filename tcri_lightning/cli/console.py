"""What the commands print."""

import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.core.results import Scores
from tcri_lightning.core.spec import Split
from tcri_lightning.core.tasks import Task
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.experiments.wording import counts_text, figure, threshold_text
from tcri_lightning.runs.baseline import class_counts, constant_scores

MAX_ROWS = 20
MAX_METRICS = 16
TITLES = {"val": "Validation rows of the training environments", "test": "Held-out environments"}


def show_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Print a header and rows. Cells are never read as markup, and never cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(rows[0]):
        table.add_column(Text(name), justify="right" if at else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    print(f"\n{title}")
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def show_scores(split: Split, scores: Scores, task: Task, constant: Scores | None) -> None:
    """Print a split's environments, with the worst by the main metric marked."""
    if len(scores) > MAX_METRICS:
        parts = task.higher_is_better().keys() - task.metrics.keys()
        scores = {metric: summary for metric, summary in scores.items() if metric not in parts}
    main, title = scores.get(task.main_metric) or next(iter(scores.values())), TITLES[split]
    names = list(main["envs"])
    spaced = names[:: -(-len(names) // MAX_ROWS)]
    rows = [
        [
            "environment",
            *(metric.replace("_", "\n", 1) if _wraps(metric) else metric for metric in scores),
            "",
        ]
    ]
    for name in names:
        worst = name == main["worst_env"]
        if worst or name in spaced:
            values = [figure(summary["envs"][name]) for summary in scores.values()]
            rows.append([name, *values, "<- worst" if worst else ""])
    if len(rows) <= len(names):
        title += f" ({len(rows) - 1} of {len(names)} shown; results.json has all)"
    rows.append(["mean", *(figure(summary["mean"]) for summary in scores.values())])
    rows.append(["worst", *(figure(summary["worst"]) for summary in scores.values())])
    if constant:
        means = (constant[metric]["mean"] if metric in constant else None for metric in scores)
        rows.append(["constant", *map(figure, means)])
    show_table(title, rows)
    if constant:
        always = "the training rows' mean" if task.regression else "the majority class"
        print(f"constant is the mean score of always predicting {always}.")


def _wraps(metric: str) -> bool:
    """Whether a header takes two lines, to spare a terminal's width."""
    return sys.stdout.isatty() and len(metric) > 8


def show_split(split: Split, model: Algorithm, data: MultiEnvDataModule) -> None:
    """Print the scores that a model has just had on these data, and what to read them against."""
    show_scores(split, model.scores[split], model.task, constant_scores(data, split))
    _show_classes({split: class_counts(data, split)}, model.task.describe_threshold(), model.task)


def _show_classes(counts: dict[str, Any], threshold: Any, task: Task) -> None:
    for split, rows in (("train", "training"), ("val", "validation"), ("test", "held-out")):
        if counts.get(split):
            print(f"Class counts of the {rows} rows: {counts_text(counts[split])}.")
    if said := threshold_text(threshold, task.classes):
        print(said)


def show_training(results: dict[str, Any], task: Task) -> None:
    """Print what `fit` found: validation scores, the step that was kept, and any verdict."""
    if "val" in results:
        show_scores("val", results["val"], task, results.get("constant", {}).get("val"))
    _show_classes(results.get("class_counts", {}), results.get("threshold"), task)
    if kept := results.get("selection"):
        reason = {
            "validation": "by validation loss",
            "invariance": "the best of the invariant steps at full penalty",
            "last": "the last, as no step at full penalty was invariant",
        }[kept["rule"]]
        print(f"\nKept step {kept['step']} of {kept['steps']}: {reason}.")
        if not kept["full_penalty"]:
            print("Training stopped before the penalty had its full weight.")
    if verdict := results.get("verdict"):
        print("\nVerdict", *(f"  {line}" for line in verdict["summary"]), sep="\n")
        for branch, shares in verdict["reliance"].items():
            leading = [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01]
            print(f"  The {branch} network relies on: {', '.join(leading[:8]) or 'nothing'}.")
