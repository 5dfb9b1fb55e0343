"""Running trials on existing engines: joblib on one machine, submitit on a cluster."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import UserError, import_extra, listing, require
from tcri_lightning.experiments.trials import FAILURE, Trial
from tcri_lightning.experiments.workers import Requeued, in_worker, start_worker
from tcri_lightning.files import write_json

Runner = Callable[[Trial], None]
MAX_JOBS = 1_000
"""By default, SLURM refuses an array of more than 1,001."""
REQUEUES = 3


def note_failure(trial: Trial, error: str, final: bool = False) -> None:
    """Record why a trial has no result. Unless that is `final`, the next search tries again."""
    write_json(trial.path / FAILURE, {"format": FORMAT, "error": error, "final": final})


def on_this_machine(
    run: Runner, trials: list[Trial], workers: int, gpus: Sequence[str] = ()
) -> Iterator[None]:
    """Run trials in processes that are reused and spread over `gpus`. Yield as each one ends."""
    seats = trials[0].root.parent if gpus else None
    pool = partial(Parallel, workers, initializer=start_worker, initargs=(os.getpid(), gpus, seats))
    ended = 0
    with contextlib.suppress(BrokenExecutor):
        ends = pool(return_as="generator_unordered", batch_size=1)
        for _ in ends(delayed(in_worker)(run, trial) for trial in trials):
            ended += 1
            yield
    # A worker was killed, perhaps for memory. One at a time, it takes only its own trial along.
    for trial in [trial for trial in trials if not trial.done] if ended < len(trials) else []:
        try:
            pool()([delayed(in_worker)(run, trial)])
        except BrokenExecutor:
            note_failure(trial, "Its process was killed, perhaps for lack of memory.")
        yield


def ends_job(error: Exception) -> bool:
    """Whether an error inside a trial is submitit's, which has run out of time for good."""
    return type(error).__module__.startswith("submitit.")


def on_cluster(
    run: Runner, trials: list[Trial], logs: Path, cluster: str, options: dict[str, Any]
) -> Iterator[None]:
    """Run trials as submitit job arrays, one after another, and yield as each trial ends.

    Raises:
        UserError: If the cluster cut any short. A pick without them would depend on its luck.
    """
    submitit = import_extra("submitit", "slurm")
    options = {"name": "tcri", "timeout_min": 240, **options}
    size, requeues = options.pop("max_jobs", MAX_JOBS), options.pop("requeues", REQUEUES)
    require(isinstance(size, int) and size > 0, "max_jobs is a whole number, from 1.")
    require(isinstance(requeues, int) and requeues >= 0, "requeues is a whole number, from 0.")
    folder, limit = str(logs).replace("%", "%%"), {f"{cluster}_max_num_timeout": requeues}
    cut_short = []
    for start in range(0, len(trials), size):
        some = trials[start : start + size]
        try:
            executor = submitit.AutoExecutor(folder, cluster=cluster, **limit)
            executor.update_parameters(**options)
            jobs = dict(zip(executor.map_array(Requeued(run), some), some, strict=True))
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            reason = "\n".join(str(error).strip().splitlines()[:6])
            raise UserError(f"Cannot submit to {cluster}: {reason}") from error
        try:
            for job in submitit.helpers.as_completed(list(jobs), poll_frequency=1):
                trial = jobs.pop(job)
                if job.exception() and not trial.done:
                    cut_short.append(f"{trial.name} ({job.paths.stderr})")
                yield
        finally:
            for job in jobs:
                job.cancel(check=False)
    require(
        not cut_short,
        f"{len(cut_short):,} job(s) ended before their trial did, so nothing was picked: "
        f"{listing(cut_short, 3, 300)}. The same command resumes them. If they ran out of time or "
        "memory, raise timeout_min, requeues or mem_gb in --cluster_args.",
    )
