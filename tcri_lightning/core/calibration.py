"""Making probabilities as sure as held-out rows show that they should be."""

import math
from collections.abc import Sequence
from functools import cache

import scipy
import torch
from torch import Tensor

from tcri_lightning.core.outputs import Outputs

PRIOR_SPREAD = 0.3
"""How far from 0 the logarithm of a temperature is expected to be, before any rows are seen."""
MAX_LOG_TEMPERATURE = 6.0
USUAL = 0.9
"""Losses beyond this quantile are large."""
FEW_SITES = 1.5
"""Trained on k sites, a model's squared error is about 1 + this / k times larger at a new one."""


def allowance(sites: int, by_novelty: bool = False) -> float:
    """How many times larger errors are taken to be at a new site than on validation rows.

    Where each row's novelty is allowed for, that accounts for half of the excess.
    """
    return math.sqrt(1 + FEW_SITES / sites / (2 if by_novelty else 1))


def site_weights(env: Tensor) -> Tensor:
    """Weights that sum to 1, under which every environment counts the same."""
    weights = 1 / env.bincount()[env].double()
    return weights / weights.sum()


def effective_rows(rows: Outputs) -> float:
    """How many independent rows these are worth, given unequal sites and alike rows in a group.

    Rows are alike as far as the largest losses come together.
    """
    weights = site_weights(rows.env)
    apart = 1 / float(weights.square().sum())
    if rows.cluster is None:
        return apart
    member = rows.cluster.unique(return_inverse=True)[1]
    groups = 1 / float(member.bincount(weights).square().sum())
    losses = rows.task.losses(rows.values, rows.y)
    large = (losses >= losses.kthvalue(math.ceil(USUAL * len(losses))).values).double()
    if large.all():
        return apart
    parts = weights * (large - weights @ large)
    together = float(member.bincount(parts).square().sum())
    if not member.any():
        return groups
    inflation = together / float(parts.square().sum()) * groups / (groups - 1)
    return max(groups, apart / max(1, inflation))


def temper(outputs: Tensor, temperature: Tensor | float, centre: Tensor) -> Tensor:
    """Logits divided by a temperature, about `centre`. A temperature of 1 changes no bit."""
    return outputs / temperature + centre * (1 - 1 / temperature)


def fit_temperature(views: Sequence[Outputs]) -> float:
    """The temperature of least log loss, drawn toward 1 as far as the rows are few.

    As in Platt's scaling, n rows are taken to have had one more mistake in n + 2. So rows that a
    model separates do not drive it to certainty.

    Args:
        views: Held-out outputs on the same rows, whose classes are known. All count equally.
    """
    task, count = views[0].task, effective_rows(views[0])
    centre, weights = task.centre(), site_weights(views[0].env)
    logits = torch.stack([view.values.double() for view in views]) - centre
    weighted = logits * weights[:, None] * count / len(views)
    even = task.decode(torch.zeros_like(centre))
    aimed = (weighted * task.as_outputs(views[0].y).lerp(even, 2 / (count + 2))).sum()

    @cache
    def slope(log_temperature: float) -> float:
        """Of the loss, which is convex, in the temperature's inverse. The prior is a gamma."""
        temperature = math.exp(log_temperature)
        predicted = task.decode(torch.add(centre, logits, alpha=1 / temperature))
        return float((weighted * predicted).sum() - aimed) + (1 - temperature) / PRIOR_SPREAD**2

    # The root is usually near, and a near bracket saves most of the passes.
    limit = math.copysign(MAX_LOG_TEMPERATURE, slope(0.0))
    for end in (limit / 10, limit):
        if slope(end) * limit <= 0:
            return math.exp(scipy.optimize.brentq(slope, 0, end, xtol=1e-8))
    return math.exp(limit)
