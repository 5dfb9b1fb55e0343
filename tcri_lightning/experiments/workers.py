"""The side of a search's workers and jobs. It imports no torch, which could fix the GPUs."""

import gc
import itertools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from tcri_lightning.errors import import_extra

VISIBLE = "CUDA_VISIBLE_DEVICES"
_held: list[filelock.BaseFileLock] = []
_importing = threading.Event()


def gpu_names(count: int) -> list[str]:
    """What a child process must call each of the `count` GPUs that this one sees."""
    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def start_worker(parent: int, gpus: Sequence[str], seats: Path | None) -> None:
    """End when the process `parent` does, and see only one of `gpus`.

    Workers number themselves by locks in the folder `seats`, so that one which replaces another
    takes over its GPU.
    """
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    gc.disable()  # It would take nearly as long as the imports themselves.
    _importing.set()
    if seats is not None:
        os.environ[VISIBLE] = gpus[_take_seat(seats) % len(gpus)]


def in_worker(run: Callable[[Any], None], trial: Any) -> None:
    """Run a trial. A new worker has made its imports by now, and collects garbage from here on."""
    if _importing.is_set():
        _importing.clear()
        gc.freeze()
        gc.enable()
    run(trial)


def _take_seat(folder: Path) -> int:
    for seat in itertools.count():
        lock = filelock.FileLock(folder / f".worker{seat}.lock", timeout=0)
        with suppress(filelock.Timeout):
            lock.acquire()
            break
    _held.append(lock)
    return seat


def _end_with(parent: int) -> None:
    # Only on Windows does joblib give a handle to wait on, and only elsewhere does the id change.
    if os.name == "nt" and (handle := multiprocessing.parent_process()):
        handle.join()
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(1)


class Requeued:
    """A runner that submitit queues again when its time is up. The trial resumes by itself."""

    def __init__(self, run: Callable[[Any], None]) -> None:
        self.run = run

    def __call__(self, trial: Any) -> None:
        self.run(trial)

    def checkpoint(self, trial: Any) -> Any:
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self, trial)
