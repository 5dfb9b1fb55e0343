"""Time and memory from a large CSV to the first training step, beside pandas reading it."""

import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import pandas as pd
from tcri_lightning.datamodules import Table

from tcri_lightning.algorithms import ERM
from tcri_lightning.api.trainers import quiet_lightning

COLUMNS = 50
ROWS = (100, 100_000, 1_000_000)


def write(path: Path, rows: int) -> None:
    """48 features, a target and four environments."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, COLUMNS - 2)).round(5)).add_prefix("x")
    frame.assign(y=frame.x0 + frame.x1, site=rng.choice(list("abcd"), rows)).to_csv(
        path, index=False
    )


def first_step(path: Path) -> tuple[float, float]:
    """The seconds until a step is done, and the process's peak memory in bytes."""
    quiet_lightning()
    off: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar"), False
    )
    start = time.perf_counter()
    trainer = lightning.Trainer(max_steps=1, limit_val_batches=0, enable_model_summary=False, **off)
    trainer.fit(ERM(), Table(path, "y", "site"))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def reader(path: Path) -> float:
    """The seconds that pandas alone takes."""
    start = time.perf_counter()
    pd.read_csv(path)
    return time.perf_counter() - start


def main() -> None:
    """Print median ratios of three rounds, each measurement in a new process."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        paths = [Path(folder) / f"{rows}.csv" for rows in ROWS]
        list(pool.map(write, paths, ROWS))
        rounds = []
        for _ in range(3):
            empty, small, large = pool.map(first_step, paths)
            memory = (large[1] - empty[1]) / (ROWS[-1] * COLUMNS * 4)
            rounds.append(
                (
                    large[0] / pool.submit(reader, paths[-1]).result(),
                    memory,
                    large[0] / small[0],
                    large[0],
                )
            )
    names = ("time / pandas", "peak memory / float32 size", "time / a tenth of the rows", "seconds")
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(values):.2f}")


if __name__ == "__main__":
    main()
