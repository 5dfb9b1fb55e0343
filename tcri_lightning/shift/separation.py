"""How much two predictors share once the target is known."""

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task

SEPARATED = 0.01
"""A squared partial correlation below this, beyond sampling noise, counts as none."""
ENTANGLED = 0.05
"""The same for a multiple correlation, to which every slightly misplaced direction adds."""


def correlation(a: Tensor, b: Tensor, y: Tensor, task: Task) -> Tensor:
    """The squared partial correlation of two predictors' scores, given the target."""
    scores = task.target_score(a, y), task.target_score(b, y)
    return F.squared_partial_correlation(*scores, task.design(y, curved=True))


def _members(env: Tensor) -> list[Tensor]:
    """The rows of each environment that has enough of them for a correlation."""
    members = [env == index for index in env.unique()]
    return [member for member in members if member.sum() > 20]


def measure_separation(general: Outputs, specific: Tensor) -> tuple[float, float]:
    """`correlation` averaged over rows of uneven environments, and its sampling noise."""
    outputs, y, env, task = general
    members = _members(env)
    total = sum(float(correlation(outputs[m], specific[m], y[m], task) * m.sum()) for m in members)
    return total / len(y), F.chi_squared_limit(len(members)) / len(y)


def entangled(general: Outputs, inputs: Tensor) -> bool:
    """Whether some inputs explain a predictor's score, given the target, as no effects would.

    Among many divisions of correlated causes, two scores are uncorrelated by chance in some. One
    score is hardly ever uncorrelated with every input of the other side.
    """
    outputs, y, env, task = general
    members, explained = _members(env), 0.0
    for m in members:
        design = task.design(y[m], curved=True).to(inputs)
        score = F.residuals(task.target_score(outputs[m], y[m]), design)
        left = F.residuals(score, torch.cat([design, inputs[m] - inputs[m].mean(0)], 1))
        explained += float((1 - left.square().sum() / score.square().sum()) * m.sum())
    return explained > F.chi_squared_limit(len(members) * inputs.shape[1]) + ENTANGLED * len(y)
