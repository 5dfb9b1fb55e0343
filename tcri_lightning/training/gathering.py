"""Bringing all devices' rows together."""

from typing import cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from tcri_lightning.functional.precision import widen
from tcri_lightning.training.internals import attached


class EnvRows(Metric):
    """Collects every row's outputs from all ranks, so that scores, AUROC included, are exact."""

    full_state_update = False
    outputs: list[Tensor]
    y: list[Tensor]
    env: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        for name in ("outputs", "y", "env"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor, y: Tensor, env: Tensor) -> None:
        """Add a batch. Rows whose environment is -1 are padding."""
        self.outputs.append(outputs)
        self.y.append(y)
        self.env.append(env)

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, targets and environments of all rows that are not padding, on the CPU."""
        outputs, y, env = (dim_zero_cat(part).cpu() for part in (self.outputs, self.y, self.env))
        real = env >= 0
        return outputs[real].double(), y[real], env[real]


def gather(model: LightningModule, values: Tensor) -> Tensor:
    """Join all devices' (environments, rows, ...) along the rows, keeping gradients."""
    values, trainer = cast(Tensor, widen(values)), attached(model)
    if trainer is None or trainer.world_size == 1:
        return values
    fixed = values.detach().contiguous()
    parts = list(cast(Tensor, model.all_gather(fixed)))
    if values.requires_grad:
        # Every rank computes the same loss, and DDP will average what should be a sum.
        parts[model.global_rank] = fixed + len(parts) * (values - fixed)
    return torch.cat(parts, 1)
