"""One number a row."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.core.tasks.cells import Array, cell_means, ratio
from tcri_lightning.errors import require
from tcri_lightning.functional.precision import compact_dtype


class Regression(Task):
    """A network has one output, in standard deviations of the training target."""

    name = "regression"
    regression = True
    metrics: ClassVar = {"mse": False, "mae": False, "r2": True}
    steady_metric = "mse"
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

    def measure(self, outputs: Tensor, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        errors, target = (self.decode(outputs) - y).numpy(), y.double().numpy()
        # Measured from one of its own rows, a constant target has a variance of exactly 0.
        origin = np.zeros(envs)
        origin[env] = target
        target = target - origin[env]
        variance = cell_means((target - cell_means(target, env, envs)[env]) ** 2, env, envs)
        mse, mae = cell_means(errors**2, env, envs), cell_means(np.abs(errors), env, envs)
        return {"mse": mse, "mae": mae, "r2": 1 - ratio(mse, variance)}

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
