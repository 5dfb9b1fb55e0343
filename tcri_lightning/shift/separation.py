"""How much two predictors share once the target is known."""

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional import segments

MIN_ROWS = 21
"""An environment with fewer has no correlation worth measuring."""
SEPARATED = 0.01
"""A squared partial correlation below this, beyond sampling noise, counts as none."""
ENTANGLED = 0.05
"""The same for a multiple correlation, to which every slightly misplaced direction adds."""


def correlation(a: Tensor, b: Tensor, y: Tensor, task: Task) -> Tensor:
    """The squared partial correlation of two predictors' scores, given the target."""
    scores = task.target_score(a, y), task.target_score(b, y)
    return F.squared_partial_correlation(*scores, task.given(y, curved=True))


def measure_separation(general: Outputs, specific: Tensor) -> tuple[float, float]:
    """`correlation` averaged over rows of uneven environments, and its sampling noise."""
    outputs, y, env, task, cluster = general
    scores = task.target_score(outputs, y), task.target_score(specific, y)
    products, total, even, count = torch.zeros_like(outputs[:, 0]), 0.0, 0, 0
    for rows, _ in segments.blocks(env, least=MIN_ROWS):
        a, b, design = scores[0][rows], scores[1][rows], task.given(y[rows], curved=True)
        total += float(F.squared_partial_correlation(a, b, design).sum()) * rows.shape[1]
        a, b = (F.residuals(each, design)[..., 0] for each in (a, b))
        both = a * b / (a.std(1, keepdim=True) * b.std(1, keepdim=True)).clamp_min(1e-12)
        products[rows] = both - both.mean(1, keepdim=True)
        even, count = even + rows.numel(), count + len(rows)
    # Clusters and uneven noise make a correlation vary more than that of independent rows.
    measured = float(sites.clustered_squares(products, env, cluster).sum())
    return total / len(y), max(1.0, measured / max(1, even)) * float(sites.limit(count)) / len(y)


def entangled(
    kept: Tensor, dropped: Tensor, y: Tensor, env: Tensor, task: Task, slack: float
) -> bool:
    """Whether some inputs explain any of some others, given the target, as no effects of it would.

    Args:
        kept: The values to be explained, (rows, count).
        dropped: The inputs that might explain them.
        y: The encoded targets. Each site has its own relation to them.
        env: Each row's site.
        task: What they mean.
        slack: The share that may be explained beyond sampling noise.
    """
    blocks = [rows for rows, _ in segments.blocks(env, least=MIN_ROWS)]
    blocks = blocks or [torch.arange(len(env))[None]]
    both, given = torch.cat([kept, dropped], 1), task.given(y, curved=True)
    explained, used = torch.zeros(kept.shape[1]).double(), task.design(y[:2], curved=True).shape[1]
    for rows in blocks:
        own, other = F.residuals(both[rows], given[rows]).tensor_split([kept.shape[1]], 2)
        total, left = (each.square().sum(1) for each in (own, F.residuals(own, other)))
        explained += ((total - left) / total.clamp_min(1e-6)).sum(0) * max(0, rows.shape[1] - used)
    chance = sites.limit(sum(map(len, blocks)) * dropped.shape[1], tests=kept.shape[1])
    return bool(explained.max() > chance + slack * len(env))
