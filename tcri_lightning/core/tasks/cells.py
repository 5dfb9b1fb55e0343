"""Sums and ranks within cells, such as environments, in a few passes however many there are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def ratio(above: Array, below: Array) -> Array:
    """A quotient that is NaN where the divisor is 0."""
    return np.asarray(above / np.where(below == 0, np.nan, below))


def cell_means(values: Array, cell: Array, cells: int) -> Array:
    """Each cell's mean."""
    return ratio(np.bincount(cell, values, cells), np.bincount(cell, minlength=cells))


def defined_mean(values: Array) -> Array:
    """The mean over the last dimension, of the values that are not NaN."""
    return ratio(np.nansum(values, -1), (~np.isnan(values)).sum(-1))


def _keys(scores: Array, env: Array, envs: int) -> Array:
    """Integers that sort by environment, then by score. They keep 12 digits of a score."""
    bits = (scores.astype(np.float64) + 0.0).view(np.int64)
    ordered = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    spare = envs.bit_length() + 1
    return np.asarray((ordered >> spare) + (env << (64 - spare)))


def ranking_scores(scores: Array, y: Array, env: Array, envs: int) -> tuple[Array, Array]:
    """AUROC and average precision of each class against the rest, (environments, classes) each.

    Both are NaN where an environment has all or none of its rows in the class.

    Args:
        scores: Shape (classes, rows).
        y: Each row's index into `scores`, or a negative number for a class that is not scored.
        env: Each row's environment.
        envs: The number of environments.
    """
    classes, sizes = len(scores), np.bincount(env, minlength=envs)
    members = np.flatnonzero(y >= 0)
    members = members[np.argsort(y[members].astype(np.int16), kind="stable")]
    bounds = np.searchsorted(y[members], np.arange(classes + 1))
    # For each member, in the order of class, environment and score: the rows that sort before
    # it, those that do not sort after it, and the members that sort before it.
    before, through, members_before = np.empty((3, len(members)), np.int64)
    for at in np.flatnonzero(np.diff(bounds)):
        keys, own = _keys(scores[at], env, envs), slice(bounds[at], bounds[at + 1])
        wanted = np.sort(keys[members[own]])
        keys.sort()
        before[own], through[own] = keys.searchsorted(wanted), keys.searchsorted(wanted, "right")
        members_before[own] = bounds[at] + wanted.searchsorted(wanted)
    cell = np.sort(y[members] * envs + env[members])
    counts = np.bincount(cell, minlength=classes * envs)
    ends, home = sizes.cumsum(), cell % envs
    ranks = (before + through + 1) / 2 - (ends - sizes)[home]
    precisions = (counts.cumsum()[cell] - members_before) / (ends[home] - before)
    others = np.tile(sizes, classes) - counts
    wins = np.bincount(cell, ranks, len(counts)) - counts * (counts + 1) / 2
    area = ratio(wins, counts * others)
    precision = ratio(np.bincount(cell, precisions, len(counts)), counts * (others > 0))
    return area.reshape(classes, envs).T, precision.reshape(classes, envs).T
