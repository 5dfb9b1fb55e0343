"""What the commands print."""

import sys
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tcri_lightning.core.results import Scores

MAX_ROWS = 20


def figure(value: float | None) -> str:
    """A number to four digits, or a dash where it is undefined."""
    return "-" if value is None else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"


def show_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Print a header and rows. Cells are never read as markup, and never cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(rows[0]):
        table.add_column(Text(name), justify="right" if at else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    print(f"\n{title}")
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def show_scores(title: str, scores: Scores) -> None:
    """Print a split's environments, with the worst by the first metric marked."""
    first = next(iter(scores.values()))
    names = list(first["envs"])
    spaced = names[:: -(-len(names) // MAX_ROWS)]
    rows = [["environment", *scores, ""]]
    for name in names:
        worst = name == first["worst_env"]
        if worst or name in spaced:
            values = [figure(summary["envs"][name]) for summary in scores.values()]
            rows.append([name, *values, "<- worst" * worst])
    if len(rows) <= len(names):
        title += f" ({len(rows) - 1} of {len(names)} shown; results.json has all)"
    rows.append(["mean", *(figure(summary["mean"]) for summary in scores.values())])
    rows.append(["worst", *(figure(summary["worst"]) for summary in scores.values())])
    show_table(title, rows)


def show_training(results: dict[str, Any]) -> None:
    """Print what `fit` found: validation scores, the step that was kept, and any verdict."""
    if "val" in results:
        show_scores("Validation rows of the training environments", results["val"])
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
