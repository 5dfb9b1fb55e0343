"""Every method after the same blind search, on the Causal Chambers, real tables and ColoredMNIST.

Each cell is one `compare` of one method. It is appended to a JSON-lines file as it ends, so the
same command resumes, and `--table` prints what there is. Cells are the error rate or the MSE: of
the worst test environment where a spurious feature is known, and otherwise their mean.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import harness
from tcri_lightning.api.calls import compare

SPURIOUS = ["ColoredMNIST", "chamber_spur", "chamber_nonlin", "chamber_ir3"]
ORDINARY = ["heart", "bike", "stroke", "seoul_temperature", "air_sensors"]
SLOW = ["IGA", "TCRI", "Fish", "ANDMask", "RDM", "MMD"]
BUDGET = {"trials": 3, "seeds": 1, "max_steps": 400}
MNIST_BATCH, VALIDATIONS = 128, 5


class Cell(NamedTuple):
    """One method's search on one task."""

    task: str
    method: str
    budget: dict[str, int]
    data: dict[str, Any]


def measure(cell: Cell) -> dict[str, Any]:
    """Search, and give the winner's test errors on new seeds."""
    torch.set_num_threads(1)
    start, found = time.process_time(), {key: getattr(cell, key) for key in cell._fields[:3]}
    options: dict[str, Any] = {**cell.data, **cell.budget, "models": [cell.method], "workers": 1}
    options["val_check_interval"] = max(1, cell.budget["max_steps"] // VALIDATIONS)
    regression = options.get("task") == "regression"
    options |= {"metric": "mse" if regression else "accuracy", "accelerator": "cpu"}
    try:
        summary = compare(options.pop("path", None), **options).summary
        scores = summary["methods"][cell.method]
    except Exception as error:  # One cell's failure must not end the others.
        return found | {"error": f"{type(error).__name__}: {error}"}
    for kind in ("mean", "worst"):
        found[kind] = scores[kind]["value"] if regression else 1 - scores[kind]["value"]
    found |= {"settings": summary["best"]["settings"], "failed": len(summary["failed"])}
    return found | {"seconds": round(time.process_time() - start, 1)}


def finished(path: Path, budget: dict[str, int]) -> dict[tuple[str, str], dict[str, Any]]:
    """The cells that a file holds for this budget, by task and method."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    cells = [json.loads(line) for line in lines]
    return {(c["task"], c["method"]): c for c in cells if c["budget"] == budget and "mean" in c}


def print_table(cells: dict[tuple[str, str], dict[str, Any]], tasks: list[str]) -> None:
    """Print the errors in Markdown, with each task's lowest in bold."""
    errors = np.full((len(harness.METHODS), len(tasks)), np.inf)
    for (task, method), cell in cells.items():
        if task in tasks:
            kind = "worst" if task in SPURIOUS else "mean"
            errors[harness.METHODS.index(method), tasks.index(task)] = cell[kind]
    print(harness.heading("Method", *tasks))
    for method, row in zip(harness.METHODS, errors, strict=True):
        shown = [
            harness.figure(error, error == best) if error < np.inf else ""
            for error, best in zip(row, errors.min(0), strict=True)
        ]
        print(harness.row(method, *shown))
    print(f"\n{sum(cell['seconds'] for cell in cells.values()) / 60:.1f} CPU minutes.")


def _sources(tasks: Path, mnist: Path) -> dict[str, dict[str, Any]]:
    digits = {"source": "ColoredMNIST", "root": str(mnist.absolute()), "batch_size": MNIST_BATCH}
    return harness.read_tasks(tasks) | {"ColoredMNIST": digits | {"test_flips": [0.1, 0.9]}}


def main() -> None:
    """Run the cells that the output lacks, the longest first, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_tasks(parser)
    parser.add_argument("mnist", type=Path, help="The folder that holds MNIST/.")
    parser.add_argument("--output", type=Path, default=Path("methods.jsonl"))
    parser.add_argument("--table", action="store_true", help="Print the output, and run nothing.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--models", nargs="+", default=harness.METHODS, choices=harness.METHODS)
    parser.add_argument("--only", nargs="+", choices=SPURIOUS + ORDINARY, help="Some tasks.")
    for name, default in BUDGET.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    budget = {name: getattr(options, name) for name in BUDGET}
    tasks, done = options.only or SPURIOUS + ORDINARY, finished(options.output, budget)
    if not options.table:
        sources = _sources(options.tasks, options.mnist)
        left = [(task, m) for task in tasks for m in options.models if (task, m) not in done]
        left.sort(key=lambda job: (job[1] not in SLOW, job[0] not in SPURIOUS))
        cells = [Cell(task, method, budget, sources[task]) for task, method in left]
        # Only this process writes, and a whole line at a time.
        with (
            options.output.open("a", encoding="utf-8") as output,
            multiprocessing.get_context("spawn").Pool(options.workers) as pool,
        ):
            for found in pool.imap_unordered(measure, cells):
                print(json.dumps(found), file=output, flush=True)
                if "error" in found:
                    print(found["task"], found["method"], found["error"], flush=True)
            pool.close()
            pool.join()
    print_table(finished(options.output, budget), tasks)


if __name__ == "__main__":
    main()
