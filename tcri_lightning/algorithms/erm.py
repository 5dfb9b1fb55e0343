"""Empirical risk minimisation."""

from torch import Tensor

from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.core.spec import Serving


class ERM(Algorithm):
    """Minimises the mean of the training environments' risks: the baseline to beat.

    If the data are balanced over an attribute, one network's logits get the offsets
    `log P(attribute | class)` in the loss, and rows are drawn evenly.
    """

    fits_only = True

    def serving(self) -> Serving:
        plain = self.fits_only and self.members is None and self.task.loss is None
        return super().serving()._replace(offsets=plain)

    def objective(self, envs: Envs) -> Tensor:
        if (offsets := self.step_values("offsets")) is None:
            return super().objective(envs)
        return self.task.risks(envs.outputs + offsets, envs.y).mean()
