"""Using one thread where more would only wait for each other."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from tcri_lightning.datamodules import MultiEnvDataModule

SMALL_STEP = 10**8
"""Weights times rows."""


class OneThreadIfSmall(Callback):
    """On a busy machine, threads that meet after every tiny operation run ten times slower."""

    def __init__(self, data: MultiEnvDataModule) -> None:
        self.data, self.before = data, torch.get_num_threads()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        rows = self.data.batch_size * self.data.step_envs
        work = rows * sum(weights.numel() for weights in pl_module.network.parameters())
        if pl_module.family.dense and work <= SMALL_STEP and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        torch.set_num_threads(self.before)
