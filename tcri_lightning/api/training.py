"""Bringing a run to its end, in a folder that holds this run and no other."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.config import identity
from tcri_lightning.api.config.identity import Config
from tcri_lightning.api.trainers import announce_hardware, fitting_trainer
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import listing, require
from tcri_lightning.runs import Board, SaveRun, load
from tcri_lightning.runs.assessing import assess
from tcri_lightning.runs.baseline import baseline
from tcri_lightning.runs.checkpoints import read_checkpoint
from tcri_lightning.runs.folder import RunFolder, locked, read_record
from tcri_lightning.seeds import derive
from tcri_lightning.training import internals

Say = Callable[[str], None]


@dataclass
class Job:
    """What to train.

    Attributes:
        model: The method.
        data: Its data.
        config: The seed, the model, the data and the Trainer as plain options.
        trainer: The Trainer's arguments.
        save_every: The seconds between saves of `last.ckpt`.
        ckpt_path: Another run's `last.ckpt` to go on from.
    """

    model: Algorithm
    data: MultiEnvDataModule
    config: Config
    trainer: dict[str, Any]
    save_every: float = 30.0
    ckpt_path: str | None = None

    def __post_init__(self) -> None:
        announce_hardware(self.trainer, self.data)


def silent(line: str) -> None:
    """Say nothing."""


def find_folder(job: Job, run: str | Path | None) -> RunFolder:
    """The folder that the user named, or else one named after the job."""
    _adopt_migrated(job, RunFolder(run) if run else None)
    checksum = derive(str(identity.identity(job.config)), job.data.spec["digest"]) % 16**8
    return RunFolder(run or f"runs/{type(job.model).__name__}-{checksum:08x}")


def _adopt_migrated(job: Job, folder: RunFolder | None) -> None:
    """Read the data as an earlier release did, if this goes on from one of its checkpoints."""
    paths = [folder.model, folder.last] if folder else []
    paths += [Path(job.ckpt_path)] if job.ckpt_path else []
    if path := next(filter(Path.exists, paths), None):
        saved = read_checkpoint(path)["tcri"]
        same = not identity.differences(
            *(_data_options(c) for c in (RunFolder(path.parent).read_config(), job.config))
        )
        if saved["spec"].get("migrated") and same:
            job.data.use_spec(saved["spec"], saved["frozen"])


def _data_options(config: Config) -> Config:
    return identity.identity({"data": config.get("data")})


def _same_rows(job: Job, checkpoint: Config) -> bool:
    data = job.data
    same: bool = checkpoint["tcri"]["spec"]["digest"] == data.spec["digest"]
    return same and (data.trained is None or data.same_training_rows())


def train(
    job: Job, folder: RunFolder, say: Say = silent, lock: bool = True, figures: bool = True
) -> Trainer:
    """Bring a run to its end from wherever it is. Without `figures`, its board gets none."""
    model, data = job.model, job.data
    callbacks: list[Callback] = [SaveRun(folder.path, job.save_every)]
    if not figures:
        callbacks.append(Board(figures=False))
    trainer = fitting_trainer(job.trainer, model, data, folder.path, callbacks)
    require(
        not job.trainer.get("fast_dev_run"),
        "fast_dev_run would save a useless model. Lower max_steps.",
    )
    leads = trainer.is_global_zero
    say = say if leads else silent
    with locked(folder.path) if leads and lock else nullcontext():
        _check_folder(job, folder)
        if folder.model.exists():
            require(not job.ckpt_path, f"{folder.path} is finished. Choose another --run.")
            say(f"{folder.path} already holds this run, finished.")
            if leads and not folder.results.exists():
                folder.update_results(load(folder.model), baseline(data, "train", "val"))
            return trainer
        start = folder.last if folder.last.exists() else job.ckpt_path
        # Setting up ahead of the Trainer puts every refusal before the first write.
        internals.attach(trainer, model, data)
        model.setup("fit")
        if start and start != folder.last:
            _check_start(job, Path(start))
        say("\n".join(data.describe()))
        if start:
            say(f"Resuming from {start}.")
        if leads:
            # Events of an attempt that saved nothing would mix with this one's.
            for stale in [] if start else folder.path.glob("events.out.tfevents.*"):
                stale.unlink()
            identity.write_config(folder, job.config)
        try:
            trainer.fit(model, data, ckpt_path=start, weights_only=True)
        except SystemExit:
            say(f"Stopped at step {trainer.global_step}. The same command resumes.")
            raise
    return trainer


def _check_folder(job: Job, folder: RunFolder) -> None:
    """Refuse a folder that holds anything that this run would overwrite, other than itself."""
    remedy = "Choose another --run, or delete that one."
    saved = next((path for path in (folder.model, folder.last) if path.exists()), None)
    if saved is None:
        ours = folder.config.exists() and folder.config.read_bytes().startswith(
            identity.HEADER.encode()
        )
        names = ["results.json", "search.json"]
        names += [] if ours else ["config.yaml", "hparams.yaml", "events.out.tfevents.*"]
        found = [path.name for name in names for path in folder.path.glob(name)]
        require(
            not found, f"{folder.path} already holds {listing(found, 3)}. Choose another --run."
        )
        return
    checkpoint = read_checkpoint(saved)
    require(not checkpoint["tcri"].get("adapted"), f"{folder.path} holds an adapted run. {remedy}")
    was, now = map(identity.identity, (folder.read_config(), job.config))
    if checkpoint["tcri"]["spec"].get("migrated"):
        now = identity.as_format_1(now)
    changes = identity.differences(was, now)
    require(
        not changes, f"{folder.path} holds a different run: {listing(changes, 3, 200)}. {remedy}"
    )
    require(
        _same_rows(job, checkpoint),
        f"{folder.path} holds a different run: the training rows have changed. {remedy}",
    )


def _check_start(job: Job, path: Path) -> None:
    """Refuse to go on from another run's checkpoint unless it is this model, on these rows."""
    checkpoint = read_checkpoint(path)
    require("optimizer_states" in checkpoint, f"{path} holds only weights. Resume from last.ckpt.")
    require(
        _same_rows(job, checkpoint),
        f"{path} was trained on other rows, or with another seed.",
    )
    identity.check_model(identity.model_options(job.model, checkpoint), checkpoint, path)
    require(
        checkpoint["global_step"] < job.model.steps,
        f"{path} is at step {checkpoint['global_step']} already. Raise max_steps to train on.",
    )


def record_test(
    model: Algorithm,
    data: MultiEnvDataModule,
    folder: RunFolder,
    changed: Config,
    uncertainty: dict[str, Any] | None = None,
) -> None:
    """Save a model's test scores. Those on `changed` data do not replace the run's own."""
    scores, beside = model.scores["test"], baseline(data, "test")
    beside["uncertainty"] = {"test": uncertainty or assess(model)}
    if not changed:
        folder.update_results(model, beside, test=scores, test_notes=data.notes)
        return
    name = " ".join(f"--{key} {value}" for key, value in changed.items())
    earlier = read_record(folder.results) if folder.results.exists() else {}
    others = earlier.get("other_tests", {}) | {name: scores}
    places = [name] if "test" in earlier else [name, "test"]
    beside = {key: dict.fromkeys(places, each["test"]) for key, each in beside.items() if each}
    folder.update_results(model, beside, other_tests=others, test=earlier.get("test", scores))
