"""One number a row."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.errors import require
from tcri_lightning.functional.precision import compact_dtype


class Regression(Task):
    """A network has one output, in standard deviations of the training target."""

    name = "regression"
    regression = True
    metrics: ClassVar = {"mse": False, "mae": False, "r2": True}
    outputs = 1

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.mean, self.scale = spec["target_mean"], spec["target_scale"]

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 1 and y.is_floating_point()

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        y, subject = train.double(), " ".join(["The target", *names])
        require(
            y.max() > y.min(), f"{subject} is the same in every training row: nothing to learn."
        )
        return cls.blank(1) | {"target_mean": float(y.mean()), "target_scale": float(y.std())}

    @classmethod
    def blank(cls, outputs: int) -> TargetSpec:
        return TargetSpec(task=cls.name, classes=[], target_mean=0.0, target_scale=1.0)

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        return y.to(self.export_dtype())

    def encode(self, y: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return ((y.to(torch.promote_types(y.dtype, dtype)) - self.mean) / self.scale).to(dtype)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1) * self.scale + self.mean

    def measure(self, outputs: Tensor, y: Tensor) -> dict[str, float]:
        errors, y = self.decode(outputs) - y, y.double()
        mse, varies = float(errors.square().mean()), y.max() > y.min()
        r2 = 1 - mse / float(y.var(correction=0)) if varies else math.nan
        return {"mse": mse, "mae": float(errors.abs().mean()), "r2": r2}

    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (self.decode(outputs) - y).square()

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        return {"prediction": predictions.numpy()}

    def export_dtype(self) -> torch.dtype:
        return compact_dtype(self.mean, self.scale)

    def for_loss(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.squeeze(-1), y

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs - y[:, None]

    def as_outputs(self, y: Tensor) -> Tensor:
        return y[:, None].double()
