"""How much two predictors share once the target is known."""

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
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
    return [rows for rows in sites.site_rows(env) if len(rows) > 20]


def measure_separation(general: Outputs, specific: Tensor) -> tuple[float, float]:
    """`correlation` averaged over rows of uneven environments, and its sampling noise."""
    outputs, y, env, task, cluster = general
    members = _members(env)
    total = measured = even = 0.0
    for m in members:
        total += float(correlation(outputs[m], specific[m], y[m], task)) * len(m)
        design = task.design(y[m], curved=True)
        a, b = (
            F.residuals(task.target_score(v[m], y[m]), design)[:, 0] for v in (outputs, specific)
        )
        products = a * b / (a.std() * b.std()).clamp_min(1e-12)
        own = None if cluster is None else cluster[m]
        measured += float(sites.clustered_squares(products - products.mean(), env[m] * 0, own))
        even += len(products)
    # Clusters and uneven noise make a correlation vary more than that of independent rows.
    inflation = max(1.0, measured / max(1.0, even))
    return total / len(y), inflation * float(sites.limit(len(members))) / len(y)


def entangled(kept: Tensor, dropped: Tensor, design: Tensor, env: Tensor, slack: float) -> bool:
    """Whether some inputs explain any of some others, given the target, as no effects of it would.

    Args:
        kept: The values to be explained, (rows, count).
        dropped: The inputs that might explain them.
        design: The target's columns. Each site has its own relation to them.
        env: Each row's site.
        slack: The share that may be explained beyond sampling noise.
    """
    members = _members(env) or [torch.arange(len(env))]
    explained = torch.zeros(kept.shape[1]).double()
    for m in members:
        own = F.residuals(kept[m], design[m])
        left = F.residuals(own, torch.cat([design[m], dropped[m] - dropped[m].mean(0)], 1))
        share = (own.square().sum(0) - left.square().sum(0)) / own.square().sum(0).clamp_min(1e-6)
        explained += share * max(0, len(m) - design.shape[1])
    chance = sites.limit(len(members) * dropped.shape[1], tests=kept.shape[1])
    return bool(explained.max() > chance + slack * len(env))
