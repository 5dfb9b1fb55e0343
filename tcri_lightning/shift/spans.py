"""The directions in which a site's rows vary."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_COLUMNS = 512
FLAT = 1e-8
"""A variance below this is rounding: in itself, or as a share of the largest one."""


def varying(values: Tensor, skipped: Sequence[int] = ()) -> Tensor:
    """The positions of the columns that vary, or of the `MAX_COLUMNS` that vary most."""
    spread = values.var(0, correction=0)
    spread[list(skipped)] = 0
    most = spread.argsort(descending=True, stable=True)[:MAX_COLUMNS]
    return most[spread[most] > FLAT].sort().values


def axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The principal axes (columns, axes) along which rows vary, widest first, and the variances."""
    values, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
    kept = values > FLAT * values.sum().clamp_min(1)
    return vectors[:, kept].flip(1), values[kept].flip(0)


def whitening(centred: Tensor) -> Tensor:
    """The map (columns, axes) that leaves rows uncorrelated and of variance 1."""
    vectors, values = axes(centred)
    return vectors * values.rsqrt()
