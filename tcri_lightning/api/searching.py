"""What `compare` and `reproduce` share: methods with their spaces, and running a search."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from tcri_lightning.api import trainers
from tcri_lightning.api.config.identity import UNSET, Config, as_format_1, differences
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.training import Say, train
from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import UserError, listing, require
from tcri_lightning.experiments import engines
from tcri_lightning.experiments.search import Search
from tcri_lightning.experiments.trials import Trial
from tcri_lightning.experiments.workers import gpu_names
from tcri_lightning.files import visible, write_json
from tcri_lightning.progress import progress
from tcri_lightning.runs import load
from tcri_lightning.runs.folder import RunFolder, locked, read_record
from tcri_lightning.runs.records import write_record

ONE_DEVICE = "Each trial takes one device. Use --workers or --cluster."


@dataclass(kw_only=True)
class Budget:
    """How much a search runs, and where.

    Attributes:
        trials: Trials per method. The first is its defaults.
        seeds: New seeds on which each winner is run again.
        workers: Trials at a time. By default one per core, up to 8, or one per GPU.
        cluster: slurm or local, to run each trial as a submitit job.
        cluster_args: submitit's parameters, and max_jobs and requeues.
    """

    trials: int = 8
    seeds: int = 3
    workers: int | None = None
    cluster: str | None = None
    cluster_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("trials", "seeds", "workers"):
            count = getattr(self, name)
            require(count is None or count >= 1, f"--{name} must be at least 1.")
        require(self.cluster or not self.cluster_args, "--cluster_args needs --cluster.")
        require(not (self.cluster and self.workers), "--workers does not apply to --cluster.")


def planning_trainer(cli: TcriCLI, budget: Budget) -> Trainer:
    """A Trainer like each trial's. For a cluster it is on the CPU, as a login node has no GPU."""
    options = dict(cli.config_init["trainer"])
    if budget.cluster:
        devices = options["devices"]
        count = len(devices) if isinstance(devices, list) else devices
        require(str(count) == "1", ONE_DEVICE)
        options |= {"accelerator": "cpu", "devices": 1, "precision": None}
    trainers.announce_hardware(options, cli.datamodule)
    trainer = trainers.new_trainer(options, None, [])
    require(trainer.world_size == 1, ONE_DEVICE)
    return trainer


def run_trial(start: Path, frame: pd.DataFrame | None, trial: Trial) -> None:
    """Train and measure a trial as if `tcri` had started in `start`, or record why that failed."""
    os.chdir(start)
    sys.path += [str(start)] * (str(start) not in sys.path)
    # A worker of a search that was killed may still be at it.
    with locked(trial.path, wait=True):
        if trial.done:
            return
        try:
            quiet = {"trainer": trial.config.get("trainer", {}) | {"enable_progress_bar": False}}
            cli, folder = TcriCLI(trial.config | quiet, frame=frame), RunFolder(trial.path)
            # Reading the data fills `frozen`, which is too large to keep in every trial.
            cli.datamodule.describe()
            cli.datamodule.frozen = {}
            trainer = train(cli.job(), folder, lock=False, figures=False)
            model = load(folder.model, cli.model.given_backbone).to(trainer.strategy.root_device)
            model.own_metrics = cli.model.own_metrics
            write_record(model, cli.datamodule, folder)
        except UserError as error:
            # Another machine may have the disk space or the GPU.
            passing = isinstance(error.__cause__, OSError | MisconfigurationException)
            engines.note_failure(trial, str(error), final=not passing)
        except Exception as error:  # One method's bug must not end the search.
            if engines.ends_job(error):
                raise
            engines.note_failure(trial, f"{type(error).__name__}: {error}"[:500])


@contextmanager
def claimed(folder: Path, identity: Config) -> Iterator[None]:
    """Be the only writer of a folder that is empty or holds this search."""
    marker = folder / "search.json"
    with locked(folder):
        if marker.exists():
            stored = read_record(marker)
            was = {key: v for key, v in stored["identity"].items() if (key, v) not in UNSET}
            changes = differences(was, as_format_1(identity) if stored["format"] == 1 else identity)
            require(
                not changes,
                f"{folder} holds a different search: {listing(changes, 3, 200)}. "
                "Choose another --run, or delete that one.",
            )
        else:
            found = [
                entry.name for entry in visible(folder) if entry.suffix not in (".log", ".out")
            ]
            require(not found, f"{folder} already holds {listing(found, 3)}. Choose another --run.")
            write_json(marker, {"format": FORMAT, "identity": identity})
        yield


def placement(budget: Budget, trainer: Config, gpu: bool) -> tuple[int, list[str]]:
    """The number of workers, and the GPUs to share out. A list of devices keeps them on its one."""
    gpus = gpu_names(torch.cuda.device_count()) if gpu and str(trainer["devices"]) == "1" else []
    return budget.workers or (max(1, len(gpus)) if gpu else min(8, joblib.cpu_count())), gpus


def run_search(
    search: Search, budget: Budget, say: Say, frame: pd.DataFrame | None = None, gpu: bool = False
) -> None:
    """Run whatever a search has left to do, on the engine that the options name."""
    workers, gpus = placement(budget, search.base["trainer"], gpu)
    total, run = search.count(), partial(run_trial, Path.cwd(), frame)
    say(f"This search makes {total:,} runs. The same command resumes it.")
    with _exit_on_sigterm(), progress("Runs", total=total, unit="run") as bar:

        def execute(trials: list[Trial]) -> None:
            left = [trial for trial in trials if not trial.done]
            bar.update(len(trials) - len(left))
            if budget.cluster:
                logs, more = search.root.parent / "jobs", budget.cluster_args or {}
                ends = engines.on_cluster(run, left, logs, budget.cluster, more)
            else:
                ends = engines.on_this_machine(run, left, workers, gpus)
            for _ in ends if left else ():
                bar.update()

        search.run(execute)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Raising lets the engine stop its workers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
