"""Directions of the input, ordered by how much they shift between environments given the target.

Causes and effects are uncorrelated given the target in every environment. So if the inputs are a
linear mix of the two, the mix that diagonalises all environments' residual covariances at once
undoes it, whatever the shape of the functions from cause to target to effect.
"""

import torch
from torch import Tensor

from tcri_lightning.functional import segments
from tcri_lightning.functional.conditional import residuals


def noise_shift_directions(x: Tensor, design: Tensor, env: Tensor) -> Tensor:
    """Directions whose variance given the target shifts least come first.

    Args:
        x: Standardised inputs, (rows, features).
        design: The target's columns, from `target_design`.
        env: Each row's environment.

    Returns:
        Shape (features, directions). Directions along which `x` is constant are left out.
    """
    white, covariances, shares = _whitened(x, design, env)
    shifts = covariances - torch.eye(white.shape[1]).to(x)
    return _ordered(white, (shares * shifts @ shifts).sum(0))


def mean_shift_directions(x: Tensor, design: Tensor, env: Tensor) -> Tensor:
    """Directions whose response to the target shifts least come first. See above for shapes.

    An environment's constant offset is not a shift here: it is as likely to sit in the target.
    """
    white, _, _ = _whitened(x, design, env)
    x, design = centre_within(x @ white, env), centre_within(design.to(x), env)
    shifts = residuals(x, design) - left_by_site(x, design, env)
    return _ordered(white, shifts.T @ shifts)


def centre_within(x: Tensor, env: Tensor) -> Tensor:
    """Subtract each environment's mean from its rows of `x` (rows, features)."""
    counts = env.bincount().clamp_min(1)
    return x - (segments.sums(x, env, len(counts)) / counts[:, None])[env]


def left_by_site(x: Tensor, design: Tensor, env: Tensor) -> Tensor:
    """What each site's own least squares on `design` leaves of `x`."""
    left = torch.empty_like(x)
    for rows, _ in segments.blocks(env):
        left[rows] = residuals(x[rows], design[rows])
    return left


def _whitened(x: Tensor, design: Tensor, env: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The map that whitens the pooled residuals, each covariance under it, and their weights."""
    left = [residuals(x[rows], design[rows]) for rows, _ in segments.blocks(env)]
    covariances = torch.cat([part.mT @ part / part.shape[1] for part in left])
    shares = torch.cat([x.new_full([len(part), 1, 1], part.shape[1] / len(x)) for part in left])
    values, vectors = torch.linalg.eigh((shares * covariances).sum(0))
    varying = values > 1e-10 * values.max()
    white = vectors[:, varying] * values[varying].rsqrt()
    return white, white.T @ covariances @ white, shares


def _ordered(white: Tensor, shift: Tensor) -> Tensor:
    vectors: Tensor = torch.linalg.eigh(shift).eigenvectors
    return white @ vectors
