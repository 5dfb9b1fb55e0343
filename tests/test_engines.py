"""Where trials run: worker processes, their GPUs, and jobs that run out of time."""

import functools
import gc
import multiprocessing
import os
import signal
import time
from pathlib import Path

import filelock
import pytest
import submitit
from helpers import read_json, table_options
from joblib import Parallel, delayed

from tcri_lightning.api import searching
from tcri_lightning.errors import UserError
from tcri_lightning.experiments import engines
from tcri_lightning.experiments.trials import Trial
from tcri_lightning.experiments.workers import VISIBLE, gpu_names, start_worker


def small(csv):
    budget = ["--trials=1", "--seeds=1", "--trainer.max_steps=10", "--models=[ERM]", "--run=run"]
    return ["compare", *table_options(csv), *budget, "--model.backbone=linear"]


def test_gpus_keep_the_names_that_the_user_gave(monkeypatch):
    monkeypatch.delenv(VISIBLE, raising=False)
    assert gpu_names(2) == ["0", "1"]
    monkeypatch.setenv(VISIBLE, "5, GPU-8f2a,-1,3")
    assert gpu_names(2) == ["5", "GPU-8f2a"]


def test_workers_share_the_gpus_evenly(tmp_path):
    def gpu(number):
        (tmp_path / f"{number}.started").touch()
        while len(list(tmp_path.glob("*.started"))) < 4:
            time.sleep(0.01)
        return os.environ[VISIBLE]

    pool = Parallel(4, initializer=start_worker, initargs=(os.getpid(), ["5", "7"], tmp_path))
    assert sorted(pool(map(delayed(gpu), range(4)))) == ["5", "5", "7", "7"]


@pytest.mark.parametrize(("devices", "expected"), [(1, (2, ["0", "1"])), ([1], (1, []))])
def test_compare_takes_a_worker_for_each_gpu(devices, expected, monkeypatch):
    monkeypatch.delenv(VISIBLE, raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert searching.placement(searching.Budget(), {"devices": devices}, gpu=True) == expected


def _search(folder):
    def endless(trial):
        with filelock.FileLock(folder / "busy"):
            (folder / "started").touch()
            time.sleep(60)

    # A real trial would make the worker import torch.
    trial = type("Light", (), {"done": False})()
    list(engines.on_this_machine(endless, [trial], 2))


def test_workers_end_with_a_killed_search(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tcri_lightning.cli.compare"])
    search = context.Process(target=_search, args=(tmp_path,))
    search.start()
    while not (tmp_path / "started").exists():
        assert search.is_alive()
        time.sleep(0.05)
    search.kill()
    filelock.FileLock(tmp_path / "busy").acquire(timeout=10)


@pytest.fixture
def in_process(monkeypatch):
    """Runs a cluster's jobs here, and lists the arrays' sizes."""
    sizes, submit = [], submitit.AutoExecutor.map_array

    def map_array(self, run, trials):
        sizes.append(len(trials))
        return submit(self, run, trials)

    executor = submitit.AutoExecutor
    monkeypatch.setattr(executor, "map_array", map_array)
    monkeypatch.setattr(submitit, "AutoExecutor", lambda logs, **_: executor(logs, cluster="debug"))
    monkeypatch.setattr(submitit.helpers, "as_completed", lambda jobs, **_: jobs)
    return sizes


def trials(count):
    return [Trial(Path("trials").absolute(), "ERM", {}, {}, {"n": n}) for n in range(count)]


def test_no_array_passes_the_limit(in_process, monkeypatch):
    monkeypatch.setattr(engines, "MAX_JOBS", 3)
    ran = []
    assert len(list(engines.on_cluster(ran.append, trials(7), Path("jobs"), "slurm", {}))) == 7
    assert in_process == [3, 3, 1] and len({trial.name for trial in ran}) == 7


def test_a_search_does_not_pick_without_a_trial_that_ran_out_of_time(
    in_process, tcri, csv, monkeypatch
):
    train, calls = searching.train, []

    def once_too_slow(*args, **options):
        calls.append(args)
        if len(calls) == 1:
            raise submitit.core.utils.UncompletedJobError("timed-out too many times")
        return train(*args, **options)

    monkeypatch.setattr(searching, "train", once_too_slow)
    words = [*small(csv), "--trials=2", "--cluster=slurm"]
    assert "1 job(s) ended before their trial did" in tcri(*words, status=2)
    assert not Path("run/best").exists()
    tcri(*words)
    assert read_json("run/summary.json")["failed"] == [] and len(calls) == 4


def test_a_login_node_needs_no_gpu_and_a_job_without_one_is_tried_again(
    in_process, tcri, csv, monkeypatch
):
    monkeypatch.setattr("lightning.pytorch.accelerators.CUDAAccelerator.is_available", bool)
    words = [*small(csv), "--cluster=slurm", "--trainer.accelerator=cuda"]
    assert "Every trial failed" in tcri(*words, status=2) and in_process == [1]
    assert "one device" in tcri(*words, "--trainer.devices=[0,1]", status=2)
    tcri(*words, "--trainer.accelerator=cpu")


def test_a_job_that_times_out_is_queued_again():
    def slow_at_first(trial):
        if not Path("tried").exists():
            Path("tried").touch()
            os.kill(os.getpid(), signal.SIGUSR2)
        Path("finished").touch()

    trial = type("Light", (), {"done": False, "name": "light"})()
    run = functools.partial(engines.on_cluster, slow_at_first, [trial], Path("jobs"), "local")
    with pytest.raises(UserError, match="ended before"):
        list(run({"requeues": 0, "timeout_min": 5}))
    Path("tried").unlink()
    list(run({"timeout_min": 5}))
    assert Path("finished").exists()


def test_a_worker_collects_garbage_while_it_runs_a_trial(tmp_path):
    def note(trial):
        (tmp_path / "collects").write_text(str(gc.isenabled()))

    list(engines.on_this_machine(note, [type("Light", (), {"done": False})()], 2))
    assert (tmp_path / "collects").read_text() == "True"
