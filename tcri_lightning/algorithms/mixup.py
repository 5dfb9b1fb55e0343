"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018), between environments."""

from typing import Any

import numpy as np
from torch import Tensor

from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.errors import require
from tcri_lightning.seeds import derive


class Mixup(Algorithm):
    """Trains on `s x_a + (1 - s) x_b` with the loss `s L(y_a) + (1 - s) L(y_b)`.

    Rows `a` and `b` come from different environments, and `s` is drawn anew in each step.

    Args:
        alpha: `s` follows Beta(alpha, alpha). At 0 nothing is mixed.
    """

    min_envs = 2

    def __init__(self, alpha: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(alpha >= 0, "alpha cannot be negative.")
        self.alpha = alpha

    def build_extras(self) -> None:
        require(
            self.spec["input_shape"] and not self.spec["inputs"].get("integers"),
            "Mixup can only blend floating-point inputs of one shape.",
        )
        require(not self.spec.get("embedded"), "Mixup cannot blend categories that are embedded.")

    def share(self) -> float:
        """This step's `s`, which is the same on every device."""
        rng = np.random.default_rng(derive(self.seed, "mixup", self.global_step))
        return rng.beta(self.alpha, self.alpha) if self.alpha else 1.0

    def forward_envs(self, x: Any, y: Tensor) -> Envs:
        others = self.partners(x.unflatten(0, y.shape[:2])).flatten(0, 1)
        return super().forward_envs(others.lerp(x, self.share()), y)

    def objective(self, envs: Envs) -> Tensor:
        others = self.task.risks(envs.outputs, self.partners(envs.y))
        return others.mean().lerp(envs.risks.mean(), self.share())
