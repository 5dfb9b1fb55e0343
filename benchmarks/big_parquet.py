"""Time and peak memory of each command on a large Parquet table, above a run on 2,000 rows.

It writes its own table, and reads memory from Linux's /proc.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

NOISE = {"north": 0.3, "east": 0.6, "south": 1.2, "west": 0.9, "new": 6.0}
"""By site, the noise in `spurious`, an effect of the target. The last site is held out."""
NUMBERS, GROUP_ROWS = 45, 1_000_000
CASES = ("erm", "tcri", "test", "predict", "ranks")


class Cost(NamedTuple):
    """Of a command's largest process, the peak resident and anonymous memory in bytes."""

    resident: int
    anonymous: int
    seconds: float
    cpu: float


def write(path: Path, rows: int, classes: bool) -> None:
    """50 columns: 45 numbers, of which four matter, two categories, `spurious`, a site and y."""
    rng, writer = np.random.default_rng(0), None
    for start in range(0, rows, GROUP_ROWS):
        size = min(GROUP_ROWS, rows - start)
        x = rng.standard_normal((NUMBERS, size), dtype=np.float32)
        site, ward, shift = (rng.integers(count, size=size) for count in (len(NOISE), 12, 3))
        y = x[0] - 0.5 * x[1] + 0.5 * x[2] * x[3] + 0.5 * (ward == 0) + rng.normal(size=size)
        spurious = y + np.array(list(NOISE.values()))[site] * rng.normal(size=size)
        columns = {f"x{at}": values for at, values in enumerate(x)} | {
            "ward": pa.array([f"ward {letter}" for letter in "abcdefghijkl"]).take(ward),
            "shift": pa.array(["early", "late", "night"]).take(shift),
            "spurious": spurious.astype(np.float32),
            "site": pa.array(list(NOISE)).take(site),
            "y": (y > 0).astype(np.int64) if classes else y,
        }
        table = pa.table(columns)
        writer = writer or parquet.ParquetWriter(
            path, table.schema, use_dictionary=["site", "ward"]
        )
        writer.write_table(table)
    assert writer is not None
    writer.close()


def _family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(each for child in children for each in _family(child))]


def measure(command: list[str], log: Path) -> Cost:
    """Run a command, and look at its processes twenty times a second."""
    peaks, start, before = {"VmHWM": 0, "RssAnon": 0}, time.perf_counter(), sum(os.times()[2:4])
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(OSError):
                for pid in _family(process.pid):
                    status = Path(f"/proc/{pid}/status").read_text()
                    for name, size in re.findall(r"(VmHWM|RssAnon):\s+(\d+) kB", status):
                        peaks[name] = max(peaks[name], int(size) * 1024)
            time.sleep(0.05)
    if process.returncode:
        sys.exit(log.read_text())
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - before
    return Cost(peaks["VmHWM"], peaks["RssAnon"], seconds, cpu)


def _launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return [sys.executable, "-m", "tcri_lightning"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*torchrun, *place, "-m", "--", "tcri_lightning"]


def run_case(case: str, table: Path, steps: int | None) -> tuple[Cost, Path]:
    """A case's cost, and its run. `erm` and `ranks` start without a cache."""
    folder, ranks = table.with_suffix(""), 2 if case == "ranks" else 1
    run, cache = folder / ("tcri" if case in ("test", "predict") else case), folder / "cache"
    folder.mkdir(exist_ok=True)
    words: list[object] = [case]
    if case == "predict":
        (output := folder / "predictions.parquet").unlink(missing_ok=True)
        words += ["--input", table, "--output", output]
    elif case != "test":
        for stale in [run] if case == "tcri" else [run, cache]:
            shutil.rmtree(stale, ignore_errors=True)
        words = ["fit", "--model", "ERM" if case == "erm" else "TCRI", "--data", "Table"]
        data = {"path": table, "target": "y", "env": "site", "test_envs": "[new]", "cache": cache}
        words += [f"--data.{name}={value}" for name, value in data.items()]
        words += [f"--trainer.devices={ranks}", "--trainer.accelerator=cpu"]
        words += [f"--trainer.max_steps={steps}"] if steps else []
    command = [*_launcher(ranks), *map(str, [*words, "--run", run])]
    return measure(command, folder / f"{case}.log"), run


def learned(case: str, run: Path) -> str:
    """What shows whether a run has left out the spurious column."""
    results = json.loads((run / "results.json").read_text(encoding="utf-8"))
    if case == "test":
        metric, scores = next(iter(results["test"].items()))
        return f"{metric} {scores['mean']:.3f} at the new site"
    return f"drops {results['verdict']['dropped']}" if case in ("tcri", "ranks") else ""


def main() -> None:
    """Print a line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(CASES)}. By default all.")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--classes", action="store_true", help="Two classes, and not a number.")
    parser.add_argument("--steps", type=int, help="By default, what fit chooses.")
    parser.add_argument("--folder", type=Path, help="Keep the table and the runs here.")
    options = parser.parse_args()
    print("| Case | Peak RSS, GB above empty | Anonymous | Seconds | CPU seconds | |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        folder, kind = options.folder or Path(temporary), "classes" if options.classes else "number"
        folder.mkdir(parents=True, exist_ok=True)
        tables = {rows: folder / f"{kind}-{rows}.parquet" for rows in (2_000, options.rows)}
        for rows, path in tables.items():
            if not path.exists():
                write(path, rows, options.classes)
        for case in options.cases or CASES:
            empty = run_case(case, tables[2_000], 20)[0]
            cost, run = run_case(case, tables[options.rows], options.steps)
            above = [f"{(cost[at] - empty[at]) / 1e9:.2f}" for at in range(2)]
            cells = [case, *above, f"{cost.seconds:.0f}", f"{cost.cpu:.0f}", learned(case, run)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
