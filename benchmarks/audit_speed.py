"""The time of an audit of a large CSV, over that of fitting ERM to it in another checkout."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

ROWS, COLUMNS, SITES = 100_000, 50, 4
TIMED = """
import sys, time
import lightning
import tcri_lightning
from tcri_lightning.algorithms import ERM
from tcri_lightning.datamodules import Table
{imports}
print(tcri_lightning.__file__)
start = time.process_time()
{work}
print(time.process_time() - start)
"""
AUDIT = TIMED.format(
    imports="from tcri_lightning import audit",
    work="audit(sys.argv[1], 'y', 'site', run='audit')",
)
FIT = TIMED.format(
    imports="",
    work="lightning.Trainer(max_steps=1500, accelerator='cpu', logger=False, "
    "enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)"
    ".fit(ERM(), Table(sys.argv[1], 'y', 'site'))",
)


def write(path: Path, causes: int) -> None:
    """Some causes, two effects whose slopes shift, and columns that say nothing."""
    rng = np.random.default_rng(0)
    site, x = rng.integers(SITES, size=ROWS), rng.normal(size=(ROWS, COLUMNS))
    y = x[:, 2 : 2 + causes].sum(1) / causes**0.5 + rng.normal(size=ROWS)
    x[:, :2] += ((0.5 + site / 2) * y)[:, None]
    pd.DataFrame(x).add_prefix("x").assign(y=y).round(5).assign(site=site).to_csv(path, index=False)


def seconds(code: str, checkout: Path, table: Path) -> float:
    """The CPU time of some work in a new process, without its imports."""
    env = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", code, str(table)]
    done = subprocess.run(command, env=env, cwd=table.parent, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    source, *_, taken = done.stdout.splitlines()
    if not Path(source).is_relative_to(checkout):
        raise SystemExit(f"{checkout} holds no tcri_lightning: Python found {source}.")
    return float(taken)


def race(jobs: Sequence[tuple[str, Path]], table: Path, rounds: int) -> list[float]:
    """The median seconds of two jobs that take turns, and of the first's over the second's."""
    taken = np.array([[seconds(code, at, table) for code, at in jobs] for _ in range(rounds)])
    return [*np.median(taken, 0), np.median(taken[:, 0] / taken[:, 1])]


def main() -> None:
    """Print the median ratio of some rounds, in which the two take turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True, help="A checkout of release 0.1.0.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--causes", type=int, default=10, choices=range(1, COLUMNS - 1))
    options = parser.parse_args()
    jobs = (AUDIT, Path(__file__).resolve().parents[1]), (FIT, options.release.resolve())
    with tempfile.TemporaryDirectory() as folder:
        write(table := Path(folder) / "table.csv", options.causes)
        found = race(jobs, table, options.rounds)
    print("audit {:.2f} s, ERM's fit {:.2f} s, ratio {:.2f}".format(*found))


if __name__ == "__main__":
    main()
