"""Several numbers a row."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.regression import Regression
from tcri_lightning.core.tasks.several import Several


class MultiRegression(Several):
    """Each target is standardised, so all weigh equally in the loss."""

    name = "multi-target regression"
    regression = True
    metrics: ClassVar = Regression.metrics
    steady_metric = Regression.steady_metric
    single = Regression

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.mean = [part["target_mean"] for part in spec["targets"].values()]
        self.scale = [part["target_scale"] for part in spec["targets"].values()]

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 2 and y.is_floating_point()

    def encode(self, y: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        y = y.to(torch.promote_types(y.dtype, dtype))
        return ((y - y.new_tensor(self.mean)) / y.new_tensor(self.scale)).to(dtype)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs * outputs.new_tensor(self.scale) + outputs.new_tensor(self.mean)

    def reported(self, at: int) -> dict[str, str]:
        return {"r2": "r2"}

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        each = zip(self.parts, predictions.T.numpy(), strict=True)
        return {f"prediction_{name}": values for name, values in each}

    def export_dtype(self) -> torch.dtype:
        exact = any(part.export_dtype() == torch.float64 for part in self.parts.values())
        return torch.float64 if exact else torch.float32

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square().mean(-1)

    def own_gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        return 2 * (outputs - y) / self.outputs

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs - y.repeat(1, outputs.shape[1] // self.outputs)

    def design(self, y: Tensor, curved: bool = False) -> Tensor:
        each = [F.target_design(column, curved=curved) for column in y.unbind(-1)]
        return torch.cat([each[0], *(design[..., 1:] for design in each[1:])], -1)

    def as_outputs(self, y: Tensor) -> Tensor:
        return y.double()
