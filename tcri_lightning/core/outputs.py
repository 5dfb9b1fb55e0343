"""A predictor's outputs on rows of several environments."""

from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core.tasks import Task
from tcri_lightning.functional import Gap
from tcri_lightning.functional.outliers import usual_rows


class Outputs(NamedTuple):
    """Outputs of shape (rows, outputs), with the encoded targets and each row's environment."""

    values: Tensor
    y: Tensor
    env: Tensor
    task: Task

    @property
    def envs(self) -> int:
        """The number of environments."""
        return int(self.env.max()) + 1

    def of(self, values: Tensor) -> "Outputs":
        """Another predictor's outputs on the same rows."""
        return self._replace(values=values)

    def subset(self, rows: Tensor) -> "Outputs":
        """The rows that a mask marks."""
        return Outputs(self.values[rows], self.y[rows], self.env[rows], self.task)

    def usual(self) -> Tensor:
        """The rows that may judge a model: those of a known class, and without a stray error.

        `values` may hold several predictors' outputs side by side.
        """
        return self.task.known(self.y) & usual_rows(self.task.errors(self.values, self.y), self.env)

    def risks(self) -> Tensor:
        """The mean loss in each environment."""
        members = (self.env == index for index in self.env.unique())
        return torch.cat([self.task.risks(self.values[None, m], self.y[None, m]) for m in members])

    def gap(self, mean_only: bool = False) -> Gap:
        """The invariance gap. `values` may have a third dimension of predictors."""
        return self.task.gap(self.values, self.y, self.env, self.envs, mean_only)
