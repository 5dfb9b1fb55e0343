"""An audit's tables, and its page."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from tcri_lightning.experiments.page import Section, write_page

KINDS = ("distribution", "missingness", "relation")
MAX_PLOTS = 100
MAX_LABELS = 30
_LEFT, _PANEL, _GAP, _TOP = 130, 220, 50, 22


def ranked(audit: dict[str, Any]) -> list[str]:
    """The columns, with the most troubled first."""

    def trouble(name: str) -> list[bool]:
        return [name in audit["unstable"], *(audit["columns"][name][k] for k in reversed(KINDS))]

    return sorted(audit["columns"], key=trouble, reverse=True)


def columns_table(audit: dict[str, Any]) -> list[list[str]]:
    """What shifts in each column."""
    rows = [["column", "distribution", "missingness", "relation to the target", "TCRI"]]
    for name in ranked(audit):
        marks = ["shifts" if audit["columns"][name][kind] else "-" for kind in KINDS]
        rows.append([name, *marks, "drops" if name in audit["unstable"] else "keeps"])
    return rows


def sites_table(audit: dict[str, Any]) -> list[list[str]]:
    """Each site's size and base rate."""
    rows = [["site", "rows", *next(iter(audit["sites"].values()))["base_rate"]]]
    for name, site in audit["sites"].items():
        rows.append([name, f"{site['rows']:,}", *(f"{v:.3g}" for v in site["base_rate"].values())])
    return rows


def _panel(
    at: int, title: str, spans: Sequence[Any], shifts: bool, step: float, ends: list[float]
) -> str:
    """A dot for each site, with a bar if it has quartiles. The axis covers at least `ends`."""
    spans = [span if span is None or isinstance(span, list) else [span] * 3 for span in spans]
    values = [*ends, *(value for span in spans if span for value in span)] or [0.0]
    low, high, left = min(values), max(values), _LEFT + at * (_PANEL + _GAP)
    colour, bottom = "#b3401e" if shifts else "#2a63a8", _TOP + step * len(spans)
    marks = [
        f'<text x="{left}" y="13" font-weight="bold">{title}{": shifts" if shifts else ""}</text>',
        f'<path d="M{left - 6} {_TOP}h{_PANEL + 12}V{bottom}H{left - 6}z" fill="#f3f5f8"/>',
        f'<text x="{left - 6}" y="{bottom + 14}">{low:.4g}</text>',
        f'<text x="{left + _PANEL + 6}" y="{bottom + 14}" text-anchor="end">{high:.4g}</text>',
    ]
    for row, span in enumerate(spans):
        if span:
            a, b, c = (f"{left + _PANEL * (v - low) / (high - low or 1):.1f}" for v in span)
            y = f"{_TOP + step * (row + 0.5):.1f}"
            marks.append(f'<path d="M{a} {y}H{c}" stroke="{colour}" stroke-width="2"/>')
            marks.append(f'<circle cx="{b}" cy="{y}" r="3" fill="{colour}"/>')
    return "".join(marks)


def _plot(column: dict[str, Any], names: list[str]) -> str:
    """One column by site, as a data URL. Drawn directly, since a table can have many columns."""
    step, every = min(16.0, 16 * MAX_LABELS / len(names)), -(-len(names) // MAX_LABELS)
    first = (
        ("Quartiles", column["quartiles"], [])
        if column["quartiles"]
        else ("Commonest value's share", column["commonest"], [0.0, 1.0])
    )
    panels = [
        first,
        ("Share missing", column["missing"], [0.0, 1.0]),
        ("Correlation with target", column["correlation"], [-1.0, 1.0]),
    ]
    body = [
        _panel(at, title, spans, column[kind], step, ends)
        for at, ((title, spans, ends), kind) in enumerate(zip(panels, KINDS, strict=True))
    ]
    for row, name in list(enumerate(names))[::every]:
        label = escape("".join(filter(str.isprintable, name))[:18])
        y = _TOP + step * (row + 0.5) + 4
        body.append(f'<text x="{_LEFT - 12}" y="{y:.1f}" text-anchor="end">{label}</text>')
    size = f'width="{_LEFT + 3 * (_PANEL + _GAP)}" height="{_TOP + step * len(names) + 20:.0f}"'
    style = 'font-family="system-ui, sans-serif" font-size="12" fill="#1c2330"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(body)}</svg>'
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def write_audit_page(audit: dict[str, Any], path: Path) -> None:
    """Write the advice, the two tables, and a plot for each column."""
    names, plotted = list(audit["sites"]), ranked(audit)[:MAX_PLOTS]
    meaning = (
        "A column's distribution or missingness can shift without harm. A shift in its relation to "
        "the target is what misleads a model in a new site."
    )
    if len(plotted) < len(audit["columns"]):
        meaning += f" The first {MAX_PLOTS} are plotted, and audit.json has the figures of all."
    sections = [
        Section(
            "Sites", "Each site's size, and its mean target or class shares.", sites_table(audit)
        ),
        Section("Columns", meaning, columns_table(audit), numbers=False),
        *(Section(name, plot=_plot(audit["columns"][name], names)) for name in plotted),
    ]
    write_page(path, "What differs between the training sites", audit["summary"], sections)
