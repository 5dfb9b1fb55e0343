"""Does TCRI, with its defaults, find what shifts: in random graphs, and in real tables?"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from tcri_lightning.datamodules import Table

from benchmarks import graphs, harness, tables
from tcri_lightning.algorithms import ERM, TCRI


def _error(run: harness.Run, kind: str) -> float:
    return float(
        run.test("mse", kind) if run.model.task.regression else 1 - run.test("accuracy", kind)
    )


def graph_errors(family: str, seed: int) -> tuple[float, float, float]:
    """The worst test error of TCRI, of ERM, and of ERM on the safe columns."""
    frame, safe, _ = graphs.draw(family, seed)
    held = [name for name in frame.env.unique() if name.startswith("test")]
    everything, safely = (
        partial(Table, frame, "y", "env", own, test_envs=held) for own in (None, safe)
    )
    tcri, erm, oracle = (
        _error(harness.run(model, data, seed), "worst")
        for model, data in ((TCRI, everything), (ERM, everything), (ERM, safely))
    )
    return tcri, erm, oracle


def table_error(options: dict[str, Any], name: str, seed: int, kind: str, share: float) -> float:
    """One run's test error, from a share of the table's rows."""
    if share < 1:
        options = options | {
            "path": pd.read_csv(options["path"]).sample(frac=share, random_state=seed)
        }
    if name == "LightGBM":
        errors = tables.boosted(name, options, seed)
        return max(errors) if kind == "worst" else float(np.mean(errors))
    model = {"ERM": ERM, "TCRI": TCRI}[name]
    return _error(harness.run(model, partial(Table, **options), seed), kind)


def _graphs(options: Any) -> None:
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 13))
    rows = []
    for family in options.names or graphs.FAMILIES:
        jobs = [(family, seed) for seed in seeds]
        tcri, erm, safe = np.array(harness.each(graph_errors, jobs, options.workers)).T
        rows.append([(tcri <= 1.25 * safe).mean(), (tcri > 1.1 * erm).mean()])
        medians = f"TCRI {np.median(tcri / safe):.2f}, ERM {np.median(erm / safe):.2f}"
        print(f"{family}: within 1.25 of safe {rows[-1][0]:.0%}; over safe: {medians}", flush=True)
    near, worse = np.mean(rows, 0)
    print(f"{len(rows) * len(seeds)} tables: near safe {near:.1%}; worse than ERM {worse:.1%}")


def _tables(options: Any) -> None:
    tasks = harness.read_tasks(options.tasks)
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 5))
    for name in options.names or tasks:
        cells = []
        for model in options.models:
            jobs = [(tasks[name], model, seed, options.kind, options.share) for seed in seeds]
            errors = harness.each(table_error, jobs, options.workers)
            cells.append(f"{model} {np.mean(errors):.4g} ({min(errors):.4g} to {max(errors):.4g})")
        print(f"{name}, {options.kind} test error:", *cells, flush=True)


def main() -> None:
    """Print the figures of one suite."""
    parser = harness.parser(__doc__)
    parser.add_argument("suite", choices=["graphs", "tables"])
    parser.add_argument("names", nargs="*", help="Families or tasks. By default all.")
    harness.add_tasks(parser, "--tasks")
    parser.add_argument(
        "--models", nargs="+", default=["ERM", "TCRI"], choices=["ERM", "TCRI", "LightGBM"]
    )
    parser.add_argument("--kind", choices=["mean", "worst"], default="mean")
    parser.add_argument("--share", type=float, default=1.0, help="Of a table's rows.")
    options = parser.parse_args()
    (_graphs if options.suite == "graphs" else _tables)(options)


if __name__ == "__main__":
    main()
