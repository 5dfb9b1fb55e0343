"""Linear dependence between two representations once the target is regressed out."""

import torch
from torch import Tensor

from tcri_lightning.functional.precision import full_precision

KNOTS = 7


@full_precision
def target_design(y: Tensor, classes: int = 0, curved: bool = False) -> Tensor:
    """The columns on which to regress out a target of shape (..., rows).

    Args:
        y: Targets.
        classes: The number of classes, which become indicator columns. Unused for regression,
            where the columns are 1 and the standardised target.
        curved: For regression, add smooth steps of the target. Two features that both bend with
            the target would otherwise look dependent.
    """
    if not y.is_floating_point():
        return (y.unsqueeze(-1) == torch.arange(classes, device=y.device)).float()
    centred = y - y.mean(-1, keepdim=True)
    z = (centred / centred.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-12)).unsqueeze(-1)
    columns = [torch.ones_like(z), z]
    if curved:
        columns.append(torch.tanh(2 * (z - torch.linspace(-2, 2, KNOTS, device=y.device))))
    return torch.cat(columns, -1)


@full_precision
def residuals(x: Tensor, design: Tensor) -> Tensor:
    """What least squares on `design` (..., rows, k) leaves of `x` (..., rows, features).

    A `design` of shape (..., rows) holds classes, and stands for their indicators.
    """
    if design.ndim < x.ndim and not design.is_floating_point():
        return _centre_in_classes(x, design)
    design = design.to(x.dtype)
    x = x - x.mean(-2, keepdim=True)
    gram = design.mT @ design
    # The ridge covers absent classes and repeated targets, without a check that would sync.
    ridge = 8 * torch.finfo(x.dtype).eps * gram.diagonal(dim1=-2, dim2=-1) + 1e-12
    weights = torch.linalg.solve_ex(gram + torch.diag_embed(ridge), design.mT @ x).result
    left: Tensor = x - design @ weights
    return left


def _centre_in_classes(x: Tensor, classes: Tensor) -> Tensor:
    # A class's place among the sorted rows serves as its number, however many classes there are.
    ordered, classes = classes.sort(-1).values, classes.contiguous()
    first, end = (torch.searchsorted(ordered, classes, right=r)[..., None] for r in (False, True))
    places = first.expand_as(x)
    return x - torch.zeros_like(x).scatter_add(-2, places, x).gather(-2, places) / (end - first)


@full_precision
def conditional_covariance(a: Tensor, b: Tensor, design: Tensor) -> Tensor:
    """The cross-covariance `S_ab - S_ay S_yy^-1 S_yb`, shape (..., a features, b features)."""
    return residuals(a, design).mT @ residuals(b, design) / a.shape[-2]


@full_precision
def squared_partial_correlation(a: Tensor, b: Tensor, design: Tensor) -> Tensor:
    """The squared correlation of `a` and `b` given the target, averaged over pairs of features.

    Unlike a covariance, it does not fall when a branch shrinks. A constant scores 0.
    """
    left = residuals(torch.cat([a, b], -1), design)
    unit = left * (left.square().sum(-2, keepdim=True) + 1e-8).rsqrt()
    return (unit[..., : a.shape[-1]].mT @ unit[..., a.shape[-1] :]).square().mean((-2, -1))
