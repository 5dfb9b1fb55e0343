"""The files that report a comparison."""

import math
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from tcri_lightning.errors import listing
from tcri_lightning.experiments import tables
from tcri_lightning.experiments.page import Section, embedded, plot_text, write_page
from tcri_lightning.experiments.rules import label
from tcri_lightning.experiments.wording import counts_text, metric_text, threshold_text
from tcri_lightning.files import write_json, write_text

MAX_COLUMNS = 15


def settings_text(settings: dict[str, Any]) -> str:
    """A trial's settings in one line."""
    return ", ".join(f"{name} = {value}" for name, value in settings.items()) or "the defaults"


def headline(summary: dict[str, Any]) -> list[str]:
    """The pick, the reason for it, and how the methods stand against ERM and the references."""
    best = summary["best"]
    lines = [
        f"By {best['metric']}, the rule {label(summary['rule'])} picks {best['method']}, with "
        f"{settings_text(best['settings'])}: {best['reason']}.",
        summary["conclusion"],
        summary["standing"],
    ]
    if len(summary["folds"]) == 1 and (own := summary["rules"].get(summary["rule"])):
        lines.append(
            f"The picked trial itself has a mean {summary['metric']} of "
            f"{tables.with_error(own['mean'])}. The main table is of its reruns on new seeds."
        )
    return [line for line in lines if line]


def _pick(summary: dict[str, Any]) -> list[Section]:
    deciding = threshold_text(summary["threshold"], summary["data"]["classes"])
    sections = [Section("Verdict on the pick", [*summary["verdict"], deciding])]
    if shares := list(summary["reliance"].items()):
        rows = [[name, f"{share:.1%}"] for name, share in shares[:MAX_COLUMNS]]
        if rest := shares[MAX_COLUMNS:]:
            rows.append([f"{len(rest):,} others", f"{sum(share for _, share in rest):.1%}"])
        text = "Each column's share of the change in the pick's outputs when it is shuffled."
        sections.append(Section("What the pick relies on", text, [["column", "share"], *rows]))
    return sections


def _data(about: dict[str, Any]) -> Section:
    rows = [["data", about["name"]], ["target", listing(about["target"])]]
    if about["env"]:
        rows.append(["environments", str(about["env"])])
    for split, name in (("train", "training"), ("val", "validation"), ("test", "held-out")):
        if counts := about["class_counts"].get(split):
            rows.append([f"classes of the {name} rows", counts_text(counts)])
    return Section("The data", about["notes"], rows, numbers=False)


def _overview(summary: dict[str, Any]) -> str:
    methods = tables.entries(summary)
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(methods)), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("mean", "worst"), strict=True):
        values, errors = (
            [found[kind][k] for found in methods.values()] for k in ("value", "error")
        )
        for at, (value, error) in enumerate(zip(values, errors, strict=True)):
            colour = "C0" if at < len(summary["methods"]) else "grey"
            axes.errorbar(value, at, xerr=2 * error, fmt="o", capsize=3, color=colour)
        axes.set(xlabel=plot_text(f"{kind} {summary['metric']}"), ylim=(len(methods) - 0.5, -0.5))
        axes.set_yticks(range(len(methods)), list(map(plot_text, methods)))
        if "ERM" in methods:
            axes.axvline(methods["ERM"][kind]["value"], color="grey", linestyle=":")
    return embedded(figure)


def _by_environment(summary: dict[str, Any]) -> str:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, methods = figure.subplots(), tables.entries(summary)
    envs = summary["envs"]
    for at, (name, found) in enumerate(methods.items()):
        values = [found["envs"].get(env, {}).get("value", math.nan) for env in envs]
        places = [index + 0.5 * ((at + 0.5) / len(methods) - 0.5) for index in range(len(envs))]
        colour, marker = (
            colormaps["tab10"](at % 10),
            "os^"[at // 10 % 3] if name in summary["methods"] else "x",
        )
        axes.plot(places, values, marker, color=colour, markersize=5, label=plot_text(name))
    ticks = range(0, len(envs), -(-len(envs) // 12))
    axes.set_xticks(ticks, [plot_text(envs[at][:24]) for at in ticks], rotation=20, ha="right")
    axes.set_ylabel(plot_text(metric_text(summary["metric"])))
    figure.legend(loc="outside right upper", frameon=False)
    return embedded(figure)


def _sections(summary: dict[str, Any]) -> list[Section]:
    table, everything = tables.methods_table(summary), tables.methods_table(summary, every_env=True)
    noise = (
        "Each ± is one standard error, over seeds and over rows together. The bars show two. "
        "Methods share their rows, so their differences are more precise than the bars suggest."
    )
    plain = (
        "References learn from the same training rows, are not tuned, and are never picked. The "
        "constant predicts the training mean or the majority class; the others are scikit-learn's."
    )
    sections = []
    if tables.entries(summary):
        text = [noise, plain, *summary["identical"]]
        sections.append(Section(tables.title(summary), text, table, _overview(summary)))
    sections += _pick(summary)
    if tables.entries(summary):
        means, worsts = (tables.metrics_table(summary, kind) for kind in ("mean", "worst"))
        sections.append(Section("Every metric, as the mean over environments", rows=means))
        if len(summary["envs"]) > 1:
            sections.append(Section("Every metric, in its worst environment", rows=worsts))
            sections.append(Section("By environment", plot=_by_environment(summary)))
    sections.append(_data(summary["data"]))
    picks = "The scores here are those of the picked trials themselves, on the search's seed."
    sections.append(Section("What each rule picks", picks, tables.rules_table(summary)))
    winners = [["held out", "method", "settings", "folder in trials/"]]
    for fold in summary["folds"]:
        held = listing(fold["test_envs"], 2) or "nothing"
        for name, winner in fold["winners"].items():
            winners.append([held, name, settings_text(winner["settings"]), winner["trial"]])
    budget = (
        f"Each method had {summary['trials']} trial(s) per fold; rule: {label(summary['rule'])}."
    )
    sections.append(Section("Winning settings", budget, winners, numbers=False))
    failed = [[f["trial"], settings_text(f["settings"]), f["error"]] for f in summary["failed"]]
    rows = [["trial", "settings", "error"], *failed] if failed else None
    sections.append(Section("Failed trials", "" if failed else "None.", rows, numbers=False))
    if everything != table:
        turned = [list(column) for column in zip(*everything, strict=True)]
        sections.append(Section("Every environment", rows=turned))
    return sections


def write_report(summary: dict[str, Any], folder: Path) -> None:
    """Write `report.html`, the table as CSV, Markdown and LaTeX, and `summary.json`."""
    caption, table = tables.title(summary), tables.methods_table(summary)
    write_text(folder / "table.csv", tables.as_csv(summary))
    write_text(folder / "table.md", tables.as_markdown(caption, table))
    write_text(folder / "table.tex", tables.as_latex(caption, table))
    about = summary["data"]
    title = f"Comparison of methods: predicting {listing(about['target'], 3)} in {about['name']}"
    write_page(folder / "report.html", title, headline(summary), _sections(summary))
    write_json(folder / "summary.json", summary)
