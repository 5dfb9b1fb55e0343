"""A comparison's tables, and their text in each format with users' names escaped."""

import csv
import io
import math
import re
from typing import Any

from tcri_lightning.experiments.rules import label
from tcri_lightning.experiments.uncertainty import Estimate
from tcri_lightning.experiments.wording import metric_text
from tcri_lightning.files import spreadsheet_text

Rows = list[list[str]]
MAX_ENVS = 8
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def with_error(found: Estimate | None) -> str:
    """A value and its standard error, to the error's second digit, or a dash if it is undefined."""
    if found is None:
        return "-"
    value, error = found["value"], found["error"]
    exact = error <= 1e-12 * abs(value)
    digits = 3 if exact else min(12, max(0, 1 - math.floor(math.log10(error))))
    return f"{value:.{digits}f} ± {error:.{digits}f}"


def title(summary: dict[str, Any]) -> str:
    """What the main table shows."""
    rows = "held-out environments" if summary["split"] == "test" else "validation rows"
    metric = metric_text(summary["metric"])
    return (
        f"{metric} on {rows}, over {summary['seeds']} new seed(s); rule: {label(summary['rule'])}"
    )


def entries(summary: dict[str, Any]) -> dict[str, Any]:
    """The methods' scores, then the references', under names that mark the latter."""
    marked = {f"{name} (reference)": found for name, found in summary["references"].items()}
    return dict(summary["methods"]) | marked


def _name(summary: dict[str, Any], entry: str) -> str:
    return f"{entry} (oracle)" if summary["oracle"] and entry in summary["methods"] else entry


def methods_table(summary: dict[str, Any], every_env: bool = False) -> Rows:
    """Methods by environments. Many environments are left out, unless `every_env` is set."""
    envs = summary["envs"] if every_env or len(summary["envs"]) <= MAX_ENVS else []
    rows = [["method", *envs, "mean", "worst"]]
    for name, found in entries(summary).items():
        cells = [*map(found["envs"].get, envs), found["mean"], found["worst"]]
        rows.append([_name(summary, name), *map(with_error, cells)])
    return rows


def metrics_table(summary: dict[str, Any], kind: str) -> Rows:
    """Metrics by methods, as the `mean` over environments or in the `worst` one."""
    each = entries(summary)
    rows = [["metric", *(_name(summary, name) for name in each)]]
    for metric in summary["metrics"]:
        cells = [found["metrics"].get(metric, {}).get(kind) for found in each.values()]
        if any(cells):
            rows.append([metric, *map(with_error, cells)])
    return rows


def rules_table(summary: dict[str, Any]) -> Rows:
    """Each rule's pick in each fold, and how the picked trials score."""
    rows = [["rule", "picks", "mean", "worst"]]
    for name, found in summary["rules"].items():
        picks = ", ".join(pick["method"] for pick in found["picks"])
        rows.append([label(name), picks, with_error(found["mean"]), with_error(found["worst"])])
    return rows


def as_csv(summary: dict[str, Any]) -> str:
    """Methods by environments, as numbers, with each standard error in a column of its own."""
    names = [*summary["envs"], "mean", "worst"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = ["method", *names, *(f"{name} (standard error)" for name in names)]
    writer.writerow(map(spreadsheet_text, header))
    for name, found in entries(summary).items():
        cells = [*map(found["envs"].get, summary["envs"]), found["mean"], found["worst"]]
        numbers = [cell and cell[key] for key in ("value", "error") for cell in cells]
        writer.writerow([spreadsheet_text(_name(summary, name)), *numbers])
    return text.getvalue()


def as_markdown(caption: str, rows: Rows) -> str:
    """A pipe table."""

    def escape(cell: str) -> str:
        text = " ".join(cell.split()).replace("&", "&amp;").replace("<", "&lt;")
        return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", text)

    cells = [list(map(escape, row)) for row in rows]
    cells.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return f"{escape(caption)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in cells)


def as_latex(caption: str, rows: Rows) -> str:
    """A table environment that needs no package."""

    def escape(cell: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(cell.split()))

    head, *body = (" & ".join(map(escape, row)) + r" \\" for row in rows)
    columns = "l" + "r" * (len(rows[0]) - 1)
    lines = [
        r"\begin{table}",
        rf"\caption{{{escape(caption)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    return "\n".join([*lines, head, r"\hline", *body, r"\end{tabular}", r"\end{table}", ""])
