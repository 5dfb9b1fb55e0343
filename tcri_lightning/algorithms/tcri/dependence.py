"""The separation penalty of one training step."""

from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.tcri.recipe import Measure
from tcri_lightning.core.tasks import Task
from tcri_lightning.shift.separation import correlation

STEP_BANDWIDTH_ROWS = 64
"""An exact median would take half of HSIC's time, and its noise averages out over the steps."""


def dependence(measure: Measure, general: Envs, specific: Envs, task: Task) -> Tensor:
    """How much the branches share given the target, averaged over environments."""
    y = general.y
    if measure == "correlation":
        return correlation(general.outputs, specific.outputs, y, task).mean()
    a, b = general.features, specific.features
    if measure == "hsic" and task.classes:
        return F.hsic(a, b, groups=y, sample=STEP_BANDWIDTH_ROWS).mean()
    design = task.design(y)
    if measure == "hsic":
        a, b = F.residuals(a, design), F.residuals(b, design)
        return F.hsic(a, b, sample=STEP_BANDWIDTH_ROWS).mean()
    return F.conditional_covariance(a, b, design).abs().sum((-2, -1)).mean()
