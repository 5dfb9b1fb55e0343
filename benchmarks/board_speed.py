"""The time of a default fit into a run folder, over that in a checkout without the figures.

A process in each checkout stays alive, and they take turns fit by fit. The difference is smaller
than a busy machine's drift between whole processes.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import harness

WORKER = """
import json, sys, tempfile, time
import tcri_lightning
from tcri_lightning import fit
print(tcri_lightning.__file__, flush=True)
for line in sys.stdin:
    start = time.process_time()
    fit(run=tempfile.mkdtemp(dir="."), **json.loads(line))
    print(time.process_time() - start, flush=True)
"""


def ask(worker: "subprocess.Popen[str]", line: str = "") -> str:
    """A worker's next answer."""
    assert worker.stdin and worker.stdout
    print(line, end="", file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


def main() -> None:
    """Print the median of the pairs' ratios of CPU time."""
    task, other, pairs = harness.race_on_table(__doc__, "--before", rounds=12)
    task["data"] = str(task.pop("path"))
    taken, workers = np.zeros((pairs, 2)), []
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        for checkout in (Path(__file__).resolve().parents[1], other):
            env = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            command, pipe = [sys.executable, "-c", WORKER], subprocess.PIPE
            worker = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=env, cwd=scratch, text=True
            )
            workers.append(stack.enter_context(worker))
            if not Path(ask(worker)).is_relative_to(checkout):
                raise SystemExit(f"{checkout} holds no tcri_lightning.")
        for pair in range(pairs):
            for at in (pair % 2, 1 - pair % 2):
                taken[pair, at] = float(ask(workers[at], json.dumps(task) + "\n"))
    now, before = np.median(taken, 0)
    ratio = np.median(taken[:, 0] / taken[:, 1])
    print(f"now {now:.2f} s, before {before:.2f} s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
