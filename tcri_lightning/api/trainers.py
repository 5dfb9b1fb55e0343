"""The Trainer of a workflow, and its progress bar."""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.backbones.base import DEFAULT_STEPS
from tcri_lightning.data.images.source import Extracts
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import UserError
from tcri_lightning.progress import progress, slow_progress
from tcri_lightning.runs import Board, BoardLogger
from tcri_lightning.training.threads import OneThreadIfSmall

VALIDATIONS, PATIENCE = 10, 3
DEFAULTS: dict[str, Any] = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
_NOT_APPLICABLE = (
    "does not have many workers",
    "dataloader is not resumable",
    "is smaller than the logging interval",
    r"module\(s\) in eval mode",
    "sync_dist=True",
    "it is recommended to use `Trainer\\(devices=1",
    "LeafSpec",
    "but have no logger configured",
    "`srun` command is available",
)


def quiet_lightning() -> None:
    """Silence Lightning's banners, and its advice that our loaders and metrics make needless."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for text in _NOT_APPLICABLE:
        warnings.filterwarnings("ignore", f"(?s).*{text}")


class Progress(ProgressBar):
    """One bar over a run's steps, whatever its epochs, and one for scoring that takes long."""

    def __init__(self) -> None:
        super().__init__()
        self.shown = True
        self.bar: Any = None
        self.scoring: Any = None

    def disable(self) -> None:
        self.shown = False

    def enable(self) -> None:
        self.shown = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name, done = type(pl_module).__name__, trainer.global_step
        self.bar = progress(name, total=pl_module.steps, initial=done, disable=not self.shown)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def _start_scoring(self, title: str, batches: Any) -> None:
        total = sum(batches) if isinstance(batches, list) else batches
        self.scoring = slow_progress(title, total=total, unit="batch", disable=not self.shown)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_scoring("Validating", trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_scoring("Testing", trainer.num_test_batches)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.scoring.update()

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.scoring.update()

    def on_test_end(self, *args: Any, **kwargs: Any) -> None:
        if self.scoring is not None:
            self.scoring.close()
        self.scoring = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_test_end()
        if self.bar is not None:
            latest = trainer.callback_metrics
            keys = latest.keys() & {"val/mse/worst", "val/accuracy/worst"}
            self.bar.set_postfix({key: float(latest[key]) for key in keys}, refresh=False)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            # A run that stopped early is complete.
            self.bar.total = self.bar.n
        self.on_exception()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self.on_test_end()
        if self.bar is not None:
            self.bar.close()
        self.bar = None


class StopWhenIdle(Callback):
    """Ends a run whose members train apart once nothing has improved for so many steps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and pl_module.members and pl_module.idle_steps >= self.steps:
            trainer.should_stop = True


def has_no_length(options: dict[str, Any]) -> bool:
    """Whether a Trainer's options leave the length of the run to us."""
    return options.get("max_steps") in (None, -1) and options.get("max_epochs") is None


def announce_hardware(given: dict[str, Any], data: MultiEnvDataModule | None) -> None:
    """Let data that are read before their Trainer is made use its devices."""
    if isinstance(data, Extracts):
        hardware = {key: given[key] for key in given.keys() & {"accelerator", "devices"}}
        data.coming_trainer = partial(new_trainer, hardware, None, [])


def fitting_trainer(
    given: dict[str, Any],
    model: Algorithm,
    data: MultiEnvDataModule,
    run: Path | None = None,
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    """The Trainer for a fit. Unless the user gives its length, that follows the data."""
    announce_hardware(given, data)
    callbacks = [*callbacks, OneThreadIfSmall(data)]
    if has_no_length(given) and model.may_train_apart(data.spec):
        steps = max(model.family_for(data.spec).steps(data.train_rows), given.get("min_steps") or 0)
        given = given | {"max_steps": steps}
        if given.get("val_check_interval") is None and given.get("limit_train_batches") is None:
            each = given.get("accumulate_grad_batches", 1)
            given["val_check_interval"] = steps // VALIDATIONS * each
        callbacks.append(StopWhenIdle(steps // VALIDATIONS * PATIENCE))
    return new_trainer(given, run, callbacks)


def new_trainer(given: dict[str, Any], run: Path | None, callbacks: list[Callback]) -> Trainer:
    """The user's Trainer with our callbacks, logging to TensorBoard in `run` if given."""
    quiet_lightning()
    options = DEFAULTS | given
    options["default_root_dir"] = run
    if has_no_length(given):
        options["max_steps"] = DEFAULT_STEPS
    elif options.get("max_steps") is None:
        options["max_steps"] = -1
    own = options.get("callbacks") or []
    options["callbacks"] = everyone = [*(own if isinstance(own, list) else [own]), *callbacks]
    has_bar = any(isinstance(callback, ProgressBar) for callback in everyone)
    if options.get("enable_progress_bar") is not False and not has_bar:
        everyone.append(Progress())
    if options.get("logger") in (None, True):
        options["logger"] = run is not None and BoardLogger(run)
    if run is not None and not any(isinstance(callback, Board) for callback in everyone):
        everyone.append(Board())
    if options.get("enable_checkpointing") is None:
        options["enable_checkpointing"] = any(isinstance(c, ModelCheckpoint) for c in everyone)
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The Trainer's options do not work here: {error}") from error
