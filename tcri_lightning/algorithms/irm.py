"""Invariant risk minimisation (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019)."""

from typing import Any, Literal

from torch import Tensor

from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.penalized import PenalizedAlgorithm
from tcri_lightning.errors import require
from tcri_lightning.functional import slope_penalty


class IRM(PenalizedAlgorithm):
    """IRMv1: penalises outputs that some environment would rather rescale.

    The objective is `mean_e [R_e + weight * (dR_e(w f)/dw at w = 1)^2]`.

    Args:
        penalty_weight: The penalty's full weight.
        estimator: split_batch multiplies the slopes of two half batches and is unbiased. squared
            squares one slope, which also penalises its sampling noise.
    """

    def __init__(
        self,
        penalty_weight: float = 100.0,
        estimator: Literal["split_batch", "squared"] = "split_batch",
        **kwargs: Any,
    ) -> None:
        super().__init__(penalty_weight=penalty_weight, **kwargs)
        require(estimator in ("split_batch", "squared"), "estimator is split_batch or squared.")
        self.estimator = estimator

    def penalty(self, envs: Envs) -> Tensor:
        gradients = self.task.gradients(envs.outputs, envs.y)
        return slope_penalty(envs.outputs, gradients, self.estimator == "split_batch").mean()
