"""Every private name of Lightning and torch that this package relies on.

`tests/test_internals.py` pins each, so that an upgrade that moves one fails there.
"""

from types import FrameType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.parsing import collect_init_args


def attached(model: LightningModule) -> Trainer | None:
    """A model's Trainer, or None. `model.trainer` raises without one."""
    return model._trainer


def datamodule(trainer: Trainer) -> Any:
    """A Trainer's DataModule, or None."""
    return vars(trainer).get("datamodule")


def attach(trainer: Trainer, model: LightningModule, data: Any) -> None:
    """Connect a model and its data ahead of `fit`."""
    model.trainer = data.trainer = trainer
    vars(trainer)["datamodule"] = data


def will_log(trainer: Trainer) -> bool:
    """Whether the values logged in this training step get written."""
    return trainer._logger_connector.should_update_logs


def event_writer(logger: TensorBoardLogger) -> Any:
    """What takes a logger's summaries as they are. It is opened again if it was closed."""
    return logger.experiment._get_file_writer()


def constructor_arguments(frame: FrameType, base: type) -> dict[str, Any]:
    """The arguments of the outermost constructor, which alone are sure to rebuild a subclass."""
    return collect_init_args(frame, [], classes=(base,))[-1]


def cli_hyperparameters() -> dict[str, Any] | None:
    """While a plain LightningCLI builds a model, what it expects to find in checkpoints."""
    given: dict[str, Any] | None = _given_hyperparameters.get()
    return given


def fit_loaders(trainer: Trainer) -> tuple[Any, Any]:
    """The training and validation loaders that `fit` was given, in any way, or None."""
    sources = trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source
    train, val = (source.dataloader() if source.is_defined() else None for source in sources)
    return train, val


def serve_from(trainer: Trainer, data: Any) -> None:
    """Let a DataModule serve this `fit`, in place of what it was given."""
    data.trainer = trainer
    trainer.fit_loop._data_source.instance = data.train_dataloader()
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = data.val_dataloader()


def validation_loader(trainer: Trainer) -> Any:
    """The loader with which this `fit` has validated, or None. Its workers are still running."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return None if combined is None else combined.iterables


def log_validation(trainer: Trainer, values: dict[str, float]) -> None:
    """Give callbacks and loggers final values, as `log_dict` does at a validation's end in `fit`.

    That keeps a Metric for each key, which takes longer than validating a small model.
    """
    tensors = dict(zip(values, torch.tensor(list(values.values())).unbind(), strict=True))
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    trainer._logger_connector.log_metrics(tensors)


def place_loops(checkpoint: dict[str, Any], trainer: Trainer, epoch_steps: int) -> None:
    """Set a checkpoint's place in the loops from its step alone.

    Epochs may have had another length when it was saved, and Lightning's own place depends on the
    hook that saved it.
    """
    step, loops = checkpoint["global_step"], checkpoint["loops"]["fit_loop"]
    epoch, within = divmod(step, epoch_steps)
    checkpoint["epoch"] = epoch
    each, begun = trainer.accumulate_grad_batches, epoch + (within > 0)
    batches, validation = (loops[f"epoch_loop.{k}batch_progress"] for k in ("", "val_loop."))
    for part, count in (("total", step), ("current", within)):
        loops["epoch_progress"][part].update(
            ready=begun, started=begun, processed=epoch, completed=epoch
        )
        batches[part] = dict.fromkeys(batches[part], count * each)
        validation[part] = dict.fromkeys(validation[part], 0)
    batches["is_last_batch"] = False
    # Resuming by steps at an epoch's start, Lightning counts one empty turn of its loop.
    empty_turn = within == 0 and trainer.max_steps != -1
    loops["epoch_loop.state_dict"]["_batches_that_stepped"] = step - empty_turn


def take_average(callback: StochasticWeightAveraging, model: LightningModule) -> None:
    """Give a model the averaged weights. The callback does so only if `max_epochs` is reached."""
    if callback.n_averaged and callback._average_model is not None:
        callback.transfer_weights(callback._average_model, model)


def returns_state_dict_only(trainer: Trainer) -> bool:
    """Whether this process was spawned, and hands its parent nothing but a state dict."""
    return getattr(trainer.strategy.launcher, "_start_method", None) is not None


class UncapturedAdam(torch.optim.Adam):
    """Adam that is never captured in a CUDA graph."""

    def _accelerator_graph_capture_health_check(self) -> None:
        """Without a GPU, this looks for its driver on every step."""
