"""The separation penalty of one training step."""

from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.tcri.recipe import Measure
from tcri_lightning.core.tasks import Task
from tcri_lightning.shift.separation import correlation

STEP_BANDWIDTH_ROWS = 64
"""An exact median would take half of HSIC's time, and its noise averages out over the steps."""


def dependence(
    measure: Measure, general: Envs, specific: Envs, task: Task, migrated: bool = False
) -> Tensor:
    """How much the branches share given the target, averaged over environments.

    A `migrated` run goes on with the HSIC that it began with, which no weight turns into today's.
    """
    y, a, b = general.y, general.features, specific.features
    if measure == "correlation":
        return correlation(general.outputs, specific.outputs, y, task).mean()
    if measure == "covariance":
        return F.conditional_covariance(a, b, task.given(y)).abs().sum((-2, -1)).mean()
    if not task.classes:
        design = task.design(y)
        a, b = F.residuals(a, design), F.residuals(b, design)
    elif not migrated:
        return F.class_hsic(a, b, y).mean()
    return F.hsic(a, b, y if task.classes else None, STEP_BANDWIDTH_ROWS, detach=migrated).mean()
