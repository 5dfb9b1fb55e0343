"""The callback that fills a run folder, and saves before an interruption ends the process."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.errors import require
from tcri_lightning.runs.baseline import baseline
from tcri_lightning.runs.checkpoints import read_checkpoint, write_checkpoint
from tcri_lightning.runs.folder import RunFolder


class WholeCheckpoints(TorchCheckpointIO):
    """Gives a Trainer `write_checkpoint` and `read_checkpoint`."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any | None = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class SaveRun(Callback):
    """Writes `last.ckpt` during training, then `model.ckpt` and `results.json`.

    On SIGTERM or Ctrl-C it finishes the step and any validation, saves, and exits with status 143
    or 130. To resume, pass `last.ckpt` to `Trainer.fit` as `ckpt_path`.

    Args:
        run: The run folder. It must not hold a finished model.
        every: The seconds between saves of `last.ckpt`.
    """

    def __init__(self, run: str | Path, every: float = 30.0) -> None:
        require(every >= 0, "The time between saves cannot be negative.")
        self.folder, self.every = RunFolder(run), every
        self._signal, self._saved = 0, 0.0
        self._handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            finished = self.folder.model.exists() or self.folder.results.exists()
            require(not finished, f"{self.folder.path} holds a finished run. Choose another.")
            trainer.strategy.checkpoint_io = WholeCheckpoints()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved = time.monotonic()
        self._signal = signal.SIGTERM if trainer.received_sigterm else 0
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGTERM, signal.SIGINT)
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Here the last step is over, with its validation and whatever ends an epoch.
        if batch_idx % trainer.accumulate_grad_batches:
            return
        number, due = int(self._signal), time.monotonic() - self._saved >= self.every
        if trainer.world_size > 1:
            flags = torch.tensor([number, due], device=pl_module.device)
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
            number, due = flags.tolist()
        if number or due:
            trainer.save_checkpoint(self.folder.last, weights_only=False)
            self._saved = time.monotonic()
        if number:
            raise SystemExit(128 + number)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Algorithm)
        # In this order, a folder without a model can always be resumed.
        trainer.save_checkpoint(self.folder.model, weights_only=True)
        if trainer.is_global_zero:
            data = pl_module.data
            beside = (
                baseline(data, "train", "val") if isinstance(data, MultiEnvDataModule) else None
            )
            self.folder.update_results(pl_module, beside)
        trainer.save_checkpoint(self.folder.last, weights_only=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_handlers()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._restore_handlers()
