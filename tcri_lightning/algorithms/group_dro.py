"""Group distributionally robust optimisation (Sagawa, Koh, Hashimoto and Liang, 2020)."""

from typing import Any

import torch
from torch import Tensor

from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.errors import require


class GroupDRO(Algorithm):
    """Minimises `sum_e q_e R_e`, where each step multiplies `q_e` by `exp(step_size * R_e)`.

    Args:
        step_size: How fast weight moves to the worst environment.
    """

    min_envs = 2
    whole_batch = fits_only = True
    log_weights: Tensor

    def __init__(self, step_size: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(step_size >= 0, "step_size cannot be negative.")
        self.step_size = step_size

    def build_extras(self) -> None:
        self.register_buffer("log_weights", torch.zeros(len(self.spec["train_envs"])))

    def objective(self, envs: Envs) -> Tensor:
        places, risks = self.step_places(), envs.risks.detach()
        # Against the step's mean, so that an environment loses nothing by waiting for its turn.
        moved = self.log_weights.index_add(0, places, self.step_size * (risks - risks.mean()))
        self.log_weights.copy_(moved.log_softmax(0))
        weights = self.log_weights[places].softmax(0)
        self.record("largest_weight", weights.max())
        return weights @ envs.risks
