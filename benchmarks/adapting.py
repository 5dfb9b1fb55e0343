"""Adapting on one half of each test site's rows, and scoring the other half.

An error is the share of wrong classes, or the mean squared error. Each case that adapts to fewer
rows draws them from the first half.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tcri_lightning.datamodules import ColoredMNIST

from benchmarks import graphs, harness
from tcri_lightning.api.calls import Run, adapt, fit
from tcri_lightning.core.coverage import LEVEL
from tcri_lightning.data.images.digits import DEFAULT_ROOT
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format

SIZES = {"50": 50, "500": 500, "all": None}
LABELS = 50
HARM = 1.05
COVERAGE, COVERED = "coverage", ("stable", "all", "labelled")
Errors = dict[str, float]


def error(run: Run, rows: pd.DataFrame, target: str) -> float:
    """A run's error on labelled rows."""
    predicted, y = run.predict(rows, allow_unseen=True)["prediction"], rows[target]
    if run.model.task.regression:
        return float((predicted - y).pow(2).mean())
    return float((predicted.astype(str) != y.astype(str)).mean())


def coverage(run: Run, rows: pd.DataFrame, target: str) -> float:
    """The share of labelled rows whose truth is in their interval or set."""
    found, y = run.predict(rows, allow_unseen=True, coverage=LEVEL), rows[target]
    if run.model.task.regression:
        return float(y.between(found["lower"], found["upper"]).mean())
    sets = zip(y.astype(str), found["prediction_set"], strict=True)
    return float(np.mean([label in map(str, own or []) for label, own in sets]))


def halves(site: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to adapt to, and those to score."""
    site = site.sample(frac=1, random_state=seed)
    return site.iloc[: len(site) // 2], site.iloc[len(site) // 2 :]


def measure(run: Run, site: pd.DataFrame, target: str, seed: int) -> Errors:
    """The error unadapted, after each number of rows without labels, and with a few labels."""
    (own, other), runs = halves(site, seed), {"stable": run}
    for name, size in SIZES.items():
        runs[name] = adapt(run, own.iloc[:size], labels=False, allow_unseen=True)
    runs["labelled"] = adapt(run, own.iloc[:LABELS], allow_unseen=True)
    held = {f"{name} {COVERAGE}": coverage(runs[name], other, target) for name in COVERED}
    return {name: error(each, other, target) for name, each in runs.items()} | held


def chains(seed: int, cache: Path) -> Iterator[tuple[str, Errors]]:
    """Each test site of each family, also with ERM trained on that site's labelled half."""
    for name in graphs.FAMILIES:
        frame = graphs.draw(name, seed).frame
        held = frame["env"].str.startswith("test")
        run = fit(frame[~held], "y", "env", run=cache / f"{name}-{seed}", seed=seed)
        for env, site in frame[held].groupby("env"):
            own, other = halves(site, seed)
            place = cache / f"{name}-{seed}-{env}"
            local = fit(own, "y", "env", model="ERM", run=place, seed=seed)
            yield name, measure(run, site, "y", seed) | {"local": error(local, other, "y")}


def tables(tasks: Path, seed: int, cache: Path) -> Iterator[tuple[str, Errors]]:
    """Each test site of each real table."""
    for name, task in harness.read_tasks(tasks).items():
        path, target, env = task.pop("path"), task["target"], task.get("env")
        sheet = read_sheet(path, [target], Format(), [env] if env else [])
        frame = pd.DataFrame({sheet.names[key]: cells for key, cells in sheet.columns.items()})
        sites = frame[env] if env else pd.Series([Path(sheet.files[at]).stem for at in sheet.file])
        # TCRI needs two training environments.
        model = "TCRI" if sites.nunique() - len(task["test_envs"]) > 1 else "ERM"
        run = fit(path, model=model, run=cache / f"{name}-{seed}", seed=seed, **task)
        for site in task["test_envs"]:
            yield name, measure(run, frame[(sites == site) & frame[target].notna()], target, seed)


def digits(root: str, seed: int, cache: Path) -> Iterator[tuple[str, Errors]]:
    """Each colour flip of ColoredMNIST."""
    data = ColoredMNIST(root, seed=seed)
    run = fit(data, run=cache / f"digits-{seed}", seed=seed)
    for name, rows in data.rows("test").items():
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        own, other = order.chunk(2)
        cases: dict[str, tuple[int | None, Any]] = {k: (size, False) for k, size in SIZES.items()}
        runs = {"stable": run}
        for case, (size, labels) in (cases | {"labelled": (LABELS, rows.y[own[:LABELS]])}).items():
            np.save(cache / "site.npy", rows.inputs(own[:size]).numpy())
            runs[case] = adapt(run, cache / "site.npy", labels=labels)
        with torch.no_grad():
            guesses = {k: each.model(rows.inputs(other)).argmax(1) for k, each in runs.items()}
        yield name, {k: float((y != rows.y[other]).double().mean()) for k, y in guesses.items()}


def report(found: pd.DataFrame) -> None:
    """Print errors by task, then the figures that sum them up."""
    held = found.filter(like=COVERAGE)
    found = found.drop(columns=held.columns)
    if not held.empty:
        means = held.groupby(level=0, sort=False).mean()
        print(f"\nMean over sites and seeds\n{means.to_string(float_format='%.3f')}")
    by_task = found.groupby(level=0, sort=False)
    for title, table in (("Mean", by_task.mean()), ("Worst", by_task.max())):
        print(f"\n{title} error over sites and seeds\n{table.to_string(float_format='%.4g')}")
    harmed = found[[*SIZES, "labelled"]].gt(HARM * found["stable"], axis=0)
    counts = ", ".join(f"{name} {count}" for name, count in harmed.sum().items())
    print(f"\nOf {len(found)} sites, more than 5% worse than unadapted: {counts}")
    ordinary = by_task.mean().loc[lambda table: ~table.index.str.startswith("chamber")]
    ratio = np.exp(np.log(ordinary["labelled"] / ordinary["stable"]).mean())
    print(f"{LABELS} labels over unadapted, geometric mean without the chambers: {ratio:.3f}")
    if "local" in found:
        # Where neither makes a mistake, they are level.
        ratios = found.add(1e-9).div(found["local"] + 1e-9, axis=0).median()
        print("Median over a model of the site's labels:", ratios.round(3).to_dict())


def main() -> None:
    """Print the errors of one kind of data."""
    parser = harness.parser(__doc__)
    parser.add_argument("kind", choices=["chains", "tables", "digits"])
    harness.add_tasks(parser, "--tasks")
    parser.add_argument("--root", default=DEFAULT_ROOT, help="The folder that holds MNIST.")
    parser.add_argument("--cache", type=Path, help="A folder that keeps the trained runs.")
    options = parser.parse_args()
    if options.kind == "tables" and not options.tasks:
        parser.error("tables needs --tasks.")
    found: list[tuple[str, Errors]] = []
    with tempfile.TemporaryDirectory() as scratch:
        cache = options.cache or Path(scratch)
        for seed in range(options.first_seed, options.first_seed + (options.seeds or 1)):
            if options.kind == "chains":
                found += chains(seed, cache)
            elif options.kind == "tables":
                found += tables(options.tasks, seed, cache)
            else:
                found += digits(options.root, seed, cache)
    report(pd.DataFrame([errors for _, errors in found], [name for name, _ in found]))


if __name__ == "__main__":
    main()
