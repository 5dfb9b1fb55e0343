"""Scores with their standard errors over seeds and over rows."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Runs = list[dict[str, NDArray[Any]]]
"""For each seed, each environment's scores row by row, or other values that behave like them."""
Unseen = Mapping[str, float]
"""By environment, a standard error that its rows' spread does not show."""
_NONE: Unseen = MappingProxyType({})


class Estimate(TypedDict):
    """A mean over seeds. `seeds` and `rows` are standard errors, and `error` combines them."""

    value: float
    seeds: float | None
    rows: float
    error: float


def _estimate(values: list[float], row_variances: list[float]) -> Estimate:
    seeds = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    # Seeds usually share their rows, so more of them do not shrink this part.
    rows = math.sqrt(np.mean(row_variances))
    return Estimate(
        value=float(np.mean(values)), seeds=seeds, rows=rows, error=math.hypot(seeds or 0, rows)
    )


def _variance(rows: NDArray[Any], unseen: float) -> float:
    """Of the mean of these rows."""
    return float(np.var(rows)) / max(1, len(rows) - 1) + unseen**2


def by_group(rows: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """An independent value for each group, with the rows' mean and that mean's true variance."""
    member = np.unique(groups, return_inverse=True)[1]
    sums = np.bincount(member, rows - rows.mean())
    return np.asarray(rows.mean() + sums * len(sums) / len(rows))


def _worst(run: dict[str, NDArray[Any]], higher: bool) -> str:
    return (min if higher else max)(run, key=lambda env: run[env].mean())


def _in_envs(pairs: list[tuple[dict[str, NDArray[Any]], str]], unseen: Unseen) -> Estimate:
    values = [run[env].mean() for run, env in pairs]
    return _estimate(values, [_variance(run[env], unseen.get(env, 0)) for run, env in pairs])


def in_env(runs: Runs, env: str, unseen: Unseen = _NONE) -> Estimate:
    """One environment's score, over the seeds that have one."""
    return _in_envs([(run, env) for run in runs if env in run], unseen)


def mean(runs: Runs, unseen: Unseen = _NONE) -> Estimate:
    """The mean over environments."""
    values = [float(np.mean([rows.mean() for rows in run.values()])) for run in runs]
    sums = [sum(_variance(run[env], unseen.get(env, 0)) for env in run) for run in runs]
    return _estimate(values, [total / len(run) ** 2 for total, run in zip(sums, runs, strict=True)])


def worst(runs: Runs, higher: bool, unseen: Unseen = _NONE) -> Estimate:
    """Each seed's worst environment. `higher` says whether higher scores are better."""
    return _in_envs([(run, _worst(run, higher)) for run in runs], unseen)


def gain(
    runs: Runs, baseline: Runs, kind: Literal["mean", "worst"], higher: bool, unseen: Unseen = _NONE
) -> Estimate:
    """How much better `runs` are than the `baseline`, paired by seed and, where it can be, row."""
    sign = 1 if higher else -1
    pairs = list(zip(runs, baseline, strict=True))
    if kind == "mean":
        return mean([{env: sign * (a[env] - b[env]) for env in a} for a, b in pairs], unseen)
    values, variances = [], []
    for a, b in pairs:
        own, other = _worst(a, higher), _worst(b, higher)
        values.append(sign * (a[own].mean() - b[other].mean()))
        doubt = unseen.get(own, 0)
        apart = _variance(a[own], doubt) + _variance(b[other], unseen.get(other, 0))
        variances.append(_variance(a[own] - b[own], doubt) if own == other else apart)
    return _estimate(values, variances)


def beyond_noise(found: Estimate, comparisons: int, seeds: int) -> bool:
    """Whether a gain would arise by chance less than once in 40 times, over all comparisons.

    A spread over few seeds is itself uncertain, so its part gets Student's quantile.
    """
    rate = 0.025 / comparisons
    over_seeds = stats.t.isf(rate, seeds - 1) * found["seeds"] if found["seeds"] else 0.0
    return found["value"] > math.hypot(over_seeds, stats.norm.isf(rate) * found["rows"])
