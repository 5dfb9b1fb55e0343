"""What the sources of images share: the option of a frozen backbone, and where it runs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy

from tcri_lightning.data.images import extracting, frozen
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.rows import Extracted, LazyInputs


class Extracts(MultiEnvDataModule):
    """A source that can serve a frozen backbone's features in place of its images.

    They are extracted when the data are first read: on the attached Trainer's devices, or else on
    those of the Trainer that a command is about to make, or else on the machine's accelerator.
    """

    frozen_backbone: str | None
    frozen_weights: str | None
    cache: Path
    coming_trainer: Callable[[], Trainer] | None = None
    """Makes a Trainer with the hardware of the one that will be attached."""

    def fit_frozen(self, images: int, bands: int, size: int) -> dict[str, Any]:
        """Fetch any frozen backbone's weights, and return what `fit_inputs` says of it."""
        if name := self.frozen_backbone:
            self.frozen = frozen.pretrained_weights(name, bands, size, self.frozen_weights)
        half = images >= extracting.HALF_PRECISION_IMAGES
        return {"frozen_backbone": name, "half_precision": half}

    def extract(
        self, images: LazyInputs, stamps: Sequence[object], inputs: dict[str, Any]
    ) -> Extracted:
        """As `extracting.extract`, with this source's weights, cache and devices."""
        return extracting.extract(images, stamps, inputs, self.frozen, self.cache, self._devices)

    def _devices(self) -> list[torch.device]:
        trainer = self.trainer or (self.coming_trainer() if self.coming_trainer else None)
        return own_devices(trainer) if trainer else [_usual_device()]


def own_devices(trainer: Trainer) -> list[torch.device]:
    """This rank's device. Before the other ranks have been started, theirs too."""
    strategy = trainer.strategy
    if isinstance(strategy, ParallelStrategy) and strategy.cluster_environment:
        external = strategy.cluster_environment.creates_processes_externally
        if not external and not torch.distributed.is_initialized():
            return list(dict.fromkeys(strategy.parallel_devices or [strategy.root_device]))
    return [strategy.root_device]


def _usual_device() -> torch.device:
    """The accelerator, if there is one. Ranks that a launcher has started take one each."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device(found.type, rank % torch.get_device_module(found).device_count())
