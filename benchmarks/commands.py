"""Every command and Python call on a small and a large table, and `predict` at the extremes.

Contenders take turns, and each ratio is the median of the rounds' ratios.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import tcri_lightning
from benchmarks.harness import heading, row
from tcri_lightning.api.trainers import new_trainer

DATA = ["--data", "Table", "--data.target", "y", "--data.env", "site", "--data.test_envs", "[e]"]
SIZES = {"2,000 x 8": (2_000, 8), "300,000 x 30": (300_000, 30)}


class Taken(NamedTuple):
    """Seconds on the clock, and of all processors together."""

    wall: float
    cpu: float


def write(name: str, rows: int, columns: int, seed: int = 7) -> str:
    """Five sites of numbers with gaps, a category, and a marker whose slope differs by site."""
    rng = np.random.default_rng(seed)
    x, site = rng.lognormal(1, 0.4, (rows, columns - 2)), rng.integers(5, size=rows)
    y = (x[:, 0] - x[:, 1] + rng.normal(size=rows) > 0).astype(int)
    x[rng.random(x.shape) < 0.02] = np.nan
    marker = np.array([2, 1, 0.5, 3, -2])[site] * y + rng.normal(size=rows)
    named = {"marker": marker.round(3), "ward": rng.choice(["east", "west", "day unit"], rows)}
    named |= {"site": np.array(list("abcde"))[site], "y": y}
    frame = pd.concat([pd.DataFrame(x.round(3)).add_prefix("x"), pd.DataFrame(named)], axis=1)
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), name, options)
    return name


def timed(work: Callable[[], object]) -> Taken:
    """What some work takes, with the processes that it starts."""

    def now() -> Taken:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return Taken(time.perf_counter(), time.process_time() + ended.ru_utime + ended.ru_stime)

    start = now()
    work()
    return Taken(*(after - before for before, after in zip(start, now(), strict=True)))


def python(*words: str, path: Path | None = None) -> None:
    """Run Python. With `path`, that is where it finds the package."""
    env = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    ran = subprocess.run([sys.executable, *words], capture_output=True, env=env, text=True)
    if ran.returncode not in (0, 3):
        raise SystemExit(ran.stderr)


def tcri(*words: str, path: Path | None = None) -> None:
    """Run a command."""
    python("-m", "tcri_lightning", *words, path=path)


def trained(run: str, table: str, *more: str, path: Path | None = None) -> str:
    """A run of TCRI."""
    tcri("fit", "--model", "TCRI", *DATA, "--data.path", table, "--run", run, *more, path=path)
    return run


def predicting(run: str, table: str, path: Path | None = None) -> Callable[[], None]:
    """The command `predict`."""
    output = f"{run}_{bool(path)}.csv"
    return partial(tcri, "predict", "--run", run, "--input", table, "--output", output, path=path)


def race(title: str, rounds: int, base: Callable[[], object], **others: Callable[[], Any]) -> None:
    """Print each of the others' time over that of `base`."""
    found = [[timed(work) for work in (base, *others.values())] for _ in range(rounds)]
    for at, name in enumerate(others, 1):
        cells = []
        for kind in range(2):
            ratio = statistics.median(each[at][kind] / each[0][kind] for each in found)
            cells.append(f"{ratio:.2f} ({statistics.median(e[at][kind] for e in found):.1f} s)")
        print(row(f"{name.replace('_', ' ')}, {title}", *cells), flush=True)


def two(rounds: int, release: Path | None) -> None:
    """Two rows, over importing torch."""
    run = trained("two", write("train.csv", 2_000, 8))
    pd.read_csv("train.csv").head(2).to_csv("two.csv", index=False)
    base = partial(python, "-c", "import torch")
    race("2 rows, over import torch", 2 * rounds, base, tcri_predict=predicting(run, "two.csv"))


def wide(rounds: int, release: Path | None) -> None:
    """10,000 columns, over pandas' reading them."""
    table = write("wide.csv", 2_000, 10_000)
    run = trained("wide", table, "--trainer.max_steps", "10")
    race(
        "2,000 x 10,000, over pandas",
        rounds,
        partial(pd.read_csv, table),
        Table=lambda: tcri_lightning.Table(table, "y", "site").spec,
        predict=partial(tcri_lightning.predict, tcri_lightning.load(run), table),
        tcri_predict=predicting(run, table),
    )


def long(rounds: int, release: Path | None) -> None:
    """A million rows, over the time of release 0.1.0."""
    if release is None:
        raise SystemExit("long needs --release.")
    for columns in (8, 30):
        table, train = write("long.csv", 1_000_000, columns), write("train.csv", 4_000, columns, 8)
        old, new = trained(f"old{columns}", train, path=release), trained(f"new{columns}", train)
        race(
            f"1,000,000 x {columns}, over the release",
            rounds,
            predicting(old, table, release),
            tcri_predict_with_its_run=predicting(old, table),
            tcri_predict_with_a_default_run=predicting(new, table),
        )


def _work(table: str) -> dict[str, tuple[list[str], Callable[[], object]]]:
    """Each command's options, and its Python call. The calls use the commands' run."""
    t, data = tcri_lightning, [*DATA, "--data.path", table]
    new = ["--run", "run", "--input", "site.csv"]
    given: dict[str, Any] = {"target": "y", "env": "site", "test_envs": ["e"]}
    search = ["--models", "[ERM,TCRI]", "--trials", "2", "--seeds", "1", "--run", "comparison"]

    def test() -> object:
        source = t.Table(table, **given)
        return new_trainer({}, None, []).test(t.load("run"), source, verbose=False)

    return {
        "audit": ([*data, "--run", "audit"], partial(t.audit, table, **given)),
        "fit": (["--model", "TCRI", *data, "--run", "run"], partial(t.fit, table, **given)),
        "test": (["--run", "run"], test),
        "check": (new, partial(t.check, "run", "site.csv")),
        "predict": ([*new, "--output", "out.csv"], partial(t.predict, "run", "site.csv")),
        "adapt": ([*new, "--output", "adapted"], partial(t.adapt, "run", "site.csv")),
        "explain": (["--run", "run"], partial(t.explain, "run")),
        "export": (
            ["--run", "run", "--output", "model.onnx"],
            lambda: t.export(t.load("run"), "model.onnx"),
        ),
        "compare": (
            [*data, *search],
            partial(t.compare, table, models=["ERM", "TCRI"], trials=2, seeds=1, **given),
        ),
    }


def every() -> None:
    """Print each command's and each call's seconds on the clock, from one round."""
    print(f"import torch: {timed(partial(python, '-c', 'import torch')).wall:.1f} s")
    print(heading("Seconds", "tcri", "Python"))
    for size, shape in SIZES.items():
        frame = pd.read_csv(write("table.csv", *shape))
        frame[frame.site == "e"].drop(columns="y").to_csv("site.csv", index=False)
        for name, (words, call) in _work("table.csv").items():
            both = timed(partial(tcri, name, *words)), timed(call)
            print(row(f"{name}, {size}", *(f"{taken.wall:.2f}" for taken in both)), flush=True)
        for folder in ("audit", "run", "adapted", "comparison"):
            shutil.rmtree(folder)


def main() -> None:
    """Run the named parts in a temporary folder."""
    races = {"two": two, "wide": wide, "long": long}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*races, "every"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", type=Path, help="A folder with release 0.1.0 installed in it.")
    options = parser.parse_args()
    release = options.release and options.release.resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if chosen := [races[name] for name in options.parts if name in races]:
            print(heading("Work", "Clock", "CPU"))
        for part in chosen:
            part(options.rounds, release)
        if "every" in options.parts:
            every()


if __name__ == "__main__":
    main()
