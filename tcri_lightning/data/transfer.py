"""Bringing batches to the model's device."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor

from tcri_lightning.core.batches import Step, unpack
from tcri_lightning.functional.devices import has_float64


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


def to_device(batch: Any, device: torch.device, dataloader_idx: int = 0) -> Any:
    """A batch of ours or of the user's, on a device.

    If that has no float64, such targets stay on the CPU, since they keep their digits in float32
    only once they are standardised. All else becomes float32.
    """
    if device.type == "cpu":
        return batch
    if isinstance(batch, Step) and batch.untouched:
        return Step(to_device(batch.untouched, device))
    if has_float64(device):
        return move_data_to_device(batch, device)
    parts = batch.values() if isinstance(batch, Mapping) else [batch]
    targets = [part.y for part in parts if hasattr(part, "y")] or [unpack(batch, False)[1]]
    exact = set(map(id, targets))

    def move(part: _Movable) -> Any:
        if isinstance(part, Tensor) and part.dtype == torch.float64:
            return part if id(part) in exact else part.float().to(device)
        return part.to(device)

    return apply_to_collection(batch, _Movable, move)
