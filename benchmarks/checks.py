"""How often `check` names a planted fault, how often it is silent without one, and what `predict`
refuses.

A third of each training site's rows is kept from training. Files are drawn from one site's kept
rows, and from the test sites. Faults are planted in the columns that the model relies on.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from tcri_lightning.datamodules import CausalChain

from benchmarks import harness
from benchmarks.tables import read_frame
from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.calls import fit
from tcri_lightning.api.checking import check
from tcri_lightning.data.inputs import Request, inputs_of
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.runs import predict
from tcri_lightning.runs.guarding import Guard

SITE = "(site)"
UNITS = [(2.20462, 0), (1 / 2.54, 0), (1.8, 32), (10, 0), (1 / 38.67, 0), (0.01, 0), (1000, 0)]
RELIED, MOST_COLUMNS = 0.05, 4
FILE_ROWS = (50, 300)
FEW_ROWS = (1, 3, 5, 10, 30, 100)
Tally = dict[str, Counter[bool]]


def read(task: dict[str, Any]) -> pd.DataFrame:
    """A task's features, its target, and its sites as text."""
    x, y, env = read_frame(task)
    return x.assign(**{task["target"]: y, SITE: env}).reset_index(drop=True)


def chain(seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The paper's chain with its 100 test sites, as a table."""
    data, parts = CausalChain(seed=seed), []
    for name, rows in data.load().items():
        frame = pd.DataFrame(rows.inputs(torch.arange(len(rows))).numpy(), columns=data.columns)
        parts.append(frame.assign(y=rows.y.numpy(), **{SITE: name}))
    task = {"target": "y", "task": "regression", "test_envs": data.tested}
    return pd.concat(parts, ignore_index=True), task


def relied_on(model: Algorithm, rows: pd.DataFrame) -> list[dict[str, Any]]:
    """The columns with the largest shares of the change in predictions when each is shuffled."""

    def outputs(frame: pd.DataFrame) -> Any:
        found = predict(model, frame, allow_unseen=True, allow_empty=True)
        return found.filter(regex="^prediction" if model.task.regression else "^p_").to_numpy()

    before, columns = outputs(rows), model.spec["inputs"]["columns"]
    moved = [rows.assign(**{c["name"]: np.roll(rows[c["name"]], len(rows) // 2)}) for c in columns]
    changes = np.array([np.square(outputs(frame) - before).mean() for frame in moved])
    order = np.argsort(-changes)[:MOST_COLUMNS]
    return [columns[at] for at in order if at == order[0] or changes[at] >= RELIED * changes.sum()]


def faults(values: pd.Series, coded: bool) -> Iterator[tuple[str, pd.Series]]:
    """Each fault that suits a column and would change it."""
    if values.notna().any():
        yield "blanked", values.mask(values.notna())
    if coded and values.nunique() > 1:
        one, other = values.value_counts().index[:2]
        yield "swapped codes", values.replace({one: other, other: one})
    if not coded and (values.fillna(0) != 0).any():
        for gain, offset in UNITS:
            yield f"units x{gain:.3g}{f' + {offset}' if offset else ''}", gain * values + offset


def refused(model: Algorithm, rows: pd.DataFrame) -> list[str]:
    """The columns for whose units `predict` would refuse a file."""
    new = inputs_of(model.spec).read(Request(rows, (), Format(), allow_unseen=True))
    return list(Guard(model.fitted(), new).other_units)


def honest_files(
    rows: pd.DataFrame, rng: np.random.Generator, draws: int
) -> Iterator[pd.DataFrame]:
    """All sites together, each alone, and a few of a site's rows, in order or at random."""
    yield rows
    for _, own in rows.groupby(SITE):
        yield own
        for size in [size for size in FEW_ROWS if size < len(own)] * draws:
            start = rng.integers(len(own) - size)
            yield own.iloc[start : start + size]
            yield own.sample(size, random_state=rng)


def measure(name: str, task: dict[str, Any] | None, seed: int, tuning: bool) -> Tally:
    """One task's outcomes, by what was tried."""
    torch.set_num_threads(1)
    frame, task = (read(task), task) if task else chain(seed)
    rng, tested = np.random.default_rng(seed), frame[SITE].isin(task["test_envs"])
    if tuning and name != "chain":
        frame = frame[~tested]
        sites = frame[SITE].unique()
        tested = frame[SITE].isin(rng.permutation(sites)[: len(sites) // 2])
    kept = ~tested & (rng.random(len(frame)) < 1 / 3)
    training, fresh = frame[~tested & ~kept], frame[kept]
    method = "TCRI" if training[SITE].nunique() > 1 else "ERM"
    model = fit(training, task["target"], SITE, model=method, task=task["task"], seed=seed).model
    tally: Tally = defaultdict(Counter)
    for rows in honest_files(frame[tested], rng, 1) if tested.any() else ():
        names = refused(model, rows)
        tally["test sites: accepted"][not names] += 1
        if names:
            print(f"  {name}: refused {names} in {len(rows)} rows of {rows[SITE].iloc[0]}")
    far = check(model, fresh).far_rows
    tally["fresh rows: flagged as far"].update({True: far, False: len(fresh) - far})
    sites = [own for _, own in fresh.groupby(SITE)]
    for at in rng.permutation(len(sites))[:10]:
        for size in (10, *FILE_ROWS, len(sites[at])):
            rows = sites[at].sample(min(size, len(sites[at])), random_state=rng)
            tally["fresh rows: silent"][check(model, rows).ok] += 1
    for column in relied_on(model, fresh.sample(min(300, len(fresh)), random_state=rng)):
        key, coded = column["name"], frame[column["name"]].nunique() <= 10
        for size in FILE_ROWS:
            own = sites[rng.integers(len(sites))]
            rows = own.sample(min(size, len(own)), random_state=rng)
            for fault, values in faults(rows[key], coded or column["kind"] != "number"):
                planted = rows.assign(**{key: values})
                found = check(model, planted).columns
                for title in (fault, f"any fault, up to {size} rows", "any fault"):
                    tally[f"{title}: named"][key in found] += 1
                tally["any fault: ranked first"][key in list(found)[:1]] += 1
                if fault.startswith("units"):
                    tally[f"{fault}: refused"][key in refused(model, planted)] += 1
    return tally


def _share(counts: Counter[bool]) -> str:
    return f"{counts[True]} of {counts.total()} ({counts[True] / max(1, counts.total()):.1%})"


def main() -> None:
    """Print each task's main shares, then all shares over all tasks."""
    parser = harness.parser(__doc__)
    harness.add_tasks(parser)
    parser.add_argument("names", nargs="*", help="By default all, and chain.")
    parser.add_argument(
        "--tuning", action="store_true", help="Let half the training sites stand in for test sites."
    )
    options = parser.parse_args()
    tasks = harness.read_tasks(options.tasks)
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 1))
    shown = ["any fault: named", "fresh rows: silent", "test sites: accepted"]
    print("task", *shown, sep=" | ")
    total: Tally = defaultdict(Counter)
    for name in options.names or [*tasks, "chain"]:
        jobs = [(name, tasks.get(name), seed, options.tuning) for seed in seeds]
        found = harness.each(measure, jobs, options.workers)
        own = {key: sum((each[key] for each in found), Counter[bool]()) for key in shown}
        print(name, *map(_share, own.values()), sep=" | ", flush=True)
        for each in found:
            for key, counts in each.items():
                total[key] += counts
    for key in sorted(total):
        print(f"{key}: {_share(total[key])}")


if __name__ == "__main__":
    main()
