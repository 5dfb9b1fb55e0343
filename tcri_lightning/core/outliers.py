"""Telling a stray value, such as a slip of the keyboard, from an honest heavy tail."""

import itertools
import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
FEW = 3
MIN_VALUES = 20
MAX_RATIO = 20.0
GROUP_SHARE = 0.02
GROUP_RATIO = 100.0


def usual_range(values: Tensor | Array, few: int = FEW) -> tuple[float, float]:
    """The interval outside which a value is a stray, among these values or later ones.

    Values are ranked by their distance from the median. The farthest `few` are strays if they are
    several times as far as the next: twice under a normal tail, and up to 20 times under a heavy
    one. As many as 2% are, if they are 100 times as far. The interval reaches that same multiple of
    the farthest honest value.
    """
    numbers = values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values
    centre = _median(_sorted_sample(numbers))
    distances = np.abs(numbers - centre)
    distances = distances[distances > 0]
    if not (count := len(distances)):
        return -math.inf, math.inf
    few, sample = min(few, count // 4), _sorted_sample(distances)
    # A group of strays would put the farthest value at least this far beyond the bulk.
    grouped = distances.max() > GROUP_RATIO * _median(sample)
    first = count - 1 - max(few, int(GROUP_SHARE * count) if grouped else 0)
    ordered = sample if len(sample) == count else np.partition(distances, first)
    far = sorted(ordered[first:].tolist(), reverse=True)
    ratio = _jump(sample, count, far[few], few)
    # Among counts and codes, a few steps further is never far.
    slack, honest = 3 * float(distances.min()), far[0]
    for at, (outer, inner) in enumerate(itertools.pairwise(far)):
        if outer > max((ratio if at < few else GROUP_RATIO) * inner, inner + slack):
            honest = inner
    reach = max(ratio * honest, honest + slack)
    return centre - reach, centre + reach


def _sorted_sample(values: Array) -> Array:
    """Enough values for a quantile."""
    return np.sort(values[:: len(values) // 10_000 + 1], kind="stable")


def _median(ordered: Array) -> float:
    return float(ordered[(len(ordered) - 1) // 2])


def _jump(sample: Array, count: int, tail: float, beyond: int) -> float:
    """The ratio of two neighbours in the tail that would be a surprise.

    Distances grow like a power of a normal's: 1 for a normal, about 3 for incomes. It is read from
    a sorted sample of the `count` distances and from `tail`, which has `beyond` values past it.
    """
    if count < MIN_VALUES:
        return MAX_RATIO
    # The bulk must end well short of the tail.
    share = 0.75 if count >= 100 and beyond < count // 5 else 0.5
    bulk = float(sample[int(share * len(sample)) - 1])
    normal = [NormalDist().inv_cdf((1 + p) / 2) for p in (share, 1 - (beyond + 1) / (count + 1))]
    power = min(3.0, max(1.0, math.log(tail / bulk) / math.log(normal[1] / normal[0])))
    return min(MAX_RATIO, math.pow(2 + 40 / count, power**2))


def outside(values: Tensor, limits: tuple[float, float] | list[float]) -> Tensor:
    """Which values lie beyond an interval. NaN does not."""
    return (values < limits[0]) | (values > limits[1])


def isolated(values: Tensor, limits: tuple[float, float] | list[float]) -> Tensor:
    """Which of a new environment's values are beyond training's limits, and strays in it too.

    An environment that is wider or shifted as a whole has none.
    """
    found = outside(values, limits)
    if found.any():
        known = values[~values.isnan()]
        found &= outside(values, usual_range(known, max(FEW, len(known) // 10)))
    return found


def usual_rows(all_errors: Tensor, env: Tensor) -> Tensor:
    """Which rows have no stray among their errors, of shape (rows, predictors).

    One such row would outweigh all others in a mean squared error.
    """
    usual = torch.ones_like(env, dtype=torch.bool)
    for errors in all_errors.T:
        sizes = errors.abs()
        capped = sizes.clamp_max(sizes.kthvalue(math.ceil(0.9 * len(env))).values)
        typical = (env.bincount(capped) + capped.mean()) / (env.bincount() + 1)
        scaled = errors / typical[env].clamp_min(1e-12)
        usual &= ~outside(scaled, usual_range(scaled))
    # An environment keeps its rows if it would lose them all.
    return usual | (env.bincount(usual.double()) == 0)[env]
