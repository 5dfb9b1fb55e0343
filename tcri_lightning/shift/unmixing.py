"""Undoing a linear mix of causes and effects.

Given the target, the two are uncorrelated in every site, and at every value of the target.
"""

from collections.abc import Iterator

import scipy
import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
from tcri_lightning.functional.directions import left_by_site
from tcri_lightning.shift.mechanisms import mechanisms

BANDS, STEPS = 4, 30
MIN_CURVATURE = 0.05
"""Damps a step between two directions whose variances move together, which is mostly noise."""


def unmixings(
    x: Tensor, targets: Tensor, design: Tensor, env: Tensor, curved: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Directions (inputs, count) that would undo the mix if noise shifts, then if slopes do.

    Each set comes with its ties: a matrix of which directions the sites cannot tell apart.
    """
    groups = env
    if curved:
        # The target pins a cause down more at some of its values than at others.
        first = targets[:, 0].contiguous()
        edges = first.quantile(torch.arange(1, BANDS).to(first) / BANDS)
        groups = env * BANDS + torch.bucketize(first, edges)
    by_noise = F.noise_shift_directions(x, design, env)
    by_noise = by_noise @ decorrelate(left_by_site(x @ by_noise, design, env), groups).T
    for directions in (by_noise, F.mean_shift_directions(x, design, env)):
        yield directions, _ties(x @ directions, targets, design, env)


def decorrelate(x: Tensor, groups: Tensor) -> Tensor:
    """The map of centred values under which they are most likely uncorrelated in every group.

    This is Pham's criterion, lowered from the identity by quasi-Newton steps. Unlike one
    eigendecomposition, it lets a group count for more in the directions where it is quiet.
    """
    members, size = sites.site_rows(groups), x.shape[1]
    counts, eye = x.new_tensor([len(rows) for rows in members]), torch.eye(size).to(x)
    sums, shares = torch.stack([x[rows].T @ x[rows] for rows in members]), counts / len(x)
    # Each group borrows as many of all rows as make its covariance invertible.
    covariances = (sums + size * sums.sum(0) / len(x)) / (counts[:, None, None] + size)

    def loss(unmix: Tensor) -> float:
        variances = ((unmix @ covariances) * unmix).sum(2)
        return float(shares @ variances.log().sum(1) / 2 - unmix.slogdet().logabsdet)

    unmix = eye
    for _ in range(STEPS):
        now, enough = unmix @ covariances @ unmix.T, loss(unmix) - 1e-7
        variances = now.diagonal(dim1=1, dim2=2)
        weights = shares[:, None] / variances
        slope, ratios = (weights[:, :, None] * now).sum(0) - eye, weights.T @ variances
        step = (slope.T - ratios.T * slope) / (ratios * ratios.T - 1).clamp_min(MIN_CURVATURE)
        moves = (unmix + length * step @ unmix for length in (1, 1 / 4, 1 / 16))
        if (moved := next((move for move in moves if loss(move) < enough), None)) is None:
            break
        unmix = moved
    return unmix


def _ties(x: Tensor, targets: Tensor, design: Tensor, env: Tensor) -> Tensor:
    """Which directions have steady slopes, and variances that shift alike.

    Any mix of those would have done as well, so each holds a chance share of the same effect.
    """
    spreads = sites.by_site(left_by_site(x, design, env).square(), env).clamp_min(1e-12).log()
    rows = (env.bincount() - design.shape[1]).double().clamp_min(1e-9)[:, None, None]
    # The log of a ratio of two sample variances has a variance of about 4 over the rows.
    ratios = spreads[:, :, None] - spreads[:, None]
    alike = sites.heterogeneity(rows * ratios, rows, 4 * rows) <= sites.limit(env.max())
    steady = ~mechanisms(x, targets, design, env, None).responds
    _, labels = scipy.sparse.csgraph.connected_components(
        (alike & steady & steady[:, None]).numpy(), directed=False
    )
    return torch.as_tensor(labels[:, None] == labels)
