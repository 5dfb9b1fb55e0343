"""Running trials on existing engines: joblib on one machine, submitit on a cluster."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import UserError, import_extra
from tcri_lightning.experiments.trials import FAILURE, Trial
from tcri_lightning.files import write_json

Runner = Callable[[Trial], None]


def note_failure(trial: Trial, error: str, final: bool = False) -> None:
    """Record why a trial has no result. Unless that is `final`, the next search tries again."""
    write_json(trial.path / FAILURE, {"format": FORMAT, "error": error, "final": final})


def on_this_machine(run: Runner, trials: list[Trial], workers: int) -> Iterator[None]:
    """Run trials in processes that are reused, and yield as each one ends."""
    ended = 0
    with contextlib.suppress(BrokenExecutor):
        pool = Parallel(workers, return_as="generator_unordered", batch_size=1)
        for _ in pool(delayed(run)(trial) for trial in trials):
            ended += 1
            yield
    # A worker was killed, perhaps for memory. One at a time, it takes only its own trial along.
    for trial in [trial for trial in trials if not trial.done] if ended < len(trials) else []:
        try:
            Parallel(workers)([delayed(run)(trial)])
        except BrokenExecutor:
            note_failure(trial, "Its process was killed, perhaps for lack of memory.")
        yield


def on_cluster(
    run: Runner, trials: list[Trial], logs: Path, cluster: str, options: dict[str, Any]
) -> Iterator[None]:
    """Run trials as one submitit job array, and yield as each one ends."""
    submitit = import_extra("submitit", "slurm")
    try:
        executor = submitit.AutoExecutor(str(logs).replace("%", "%%"), cluster=cluster)
        executor.update_parameters(**{"name": "tcri", "timeout_min": 240} | options)
        jobs = dict(zip(executor.map_array(run, trials), trials, strict=True))
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        reason = "\n".join(str(error).strip().splitlines()[:6])
        raise UserError(f"Cannot submit to {cluster}: {reason}") from error
    try:
        for job in submitit.helpers.as_completed(list(jobs), poll_frequency=1):
            trial = jobs.pop(job)
            if job.exception() and not trial.done:
                note_failure(trial, f"Its job ended early. See {job.paths.stderr}.")
            yield
    finally:
        for job in jobs:
            job.cancel(check=False)
