"""How much a score depends on which rows were drawn, for any metric."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor

from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array, defined_mean

MIN_BLOCKS, MAX_BLOCKS = 20, 100
MAX_VALUES = 5_000_000
MAX_CELLS = 5_000
MAX_ROWS, MIN_UNITS = 500_000, 2_000
"""More rows are thinned, as far as that leaves an environment so many groups, and of each class."""


def spans_environments(env: Array, groups: Array) -> bool:
    """Whether some group has rows in several environments."""
    distinct, member = np.unique(groups, return_inverse=True)
    return len(np.unique(env * len(env) + member)) > len(distinct)


def _blocks(env: Array, groups: Array | None, blocks: int) -> Array:
    """Deal each environment's groups, or rows, into blocks at random, the same for any model.

    A group that spans environments is in the same block in all of them.
    """
    if groups is not None and spans_environments(env, groups):
        env = np.zeros_like(env)
    units = np.arange(len(env)) if groups is None else np.unique(groups, return_inverse=True)[1]
    distinct, member = np.unique(env * len(env) + units, return_inverse=True)
    home = distinct // len(env)
    order = np.lexsort([np.random.default_rng(0).random(len(home)), home])
    place = np.empty_like(order)
    place[order] = np.arange(len(home)) - home.searchsorted(home)
    return np.asarray(place[member] % blocks)


def thinned(
    task: Task, y: Tensor, env: Array, envs: int, groups: Array | None
) -> tuple[Array, Array]:
    """Enough rows to measure a score's spread on, and the share of each environment that they are.

    The variance of a score on all rows is that share of its variance on these.
    """
    if len(env) <= MAX_ROWS:
        return np.arange(len(env)), np.ones(envs)
    sizes, rng = np.bincount(env, minlength=envs), np.random.default_rng(0)
    fewest, draws = sizes, rng.random(len(env))
    if groups is not None:
        member = pd.factorize(groups)[0]
        fewest, draws = count_groups(env, envs, member), draws[member]
    for labels in () if task.regression else y.reshape(len(y), -1).T.numpy():
        width = int(labels.max()) + 2
        counts = np.bincount(env * width + labels.clip(-1) + 1, minlength=envs * width)
        fewest = np.minimum(fewest, np.where(counts, counts, len(y)).reshape(envs, -1).min(1))
    shares = np.maximum(MAX_ROWS / envs / sizes.clip(1), MIN_UNITS / fewest.clip(1)).clip(max=1)
    return np.flatnonzero(draws < shares[env]), shares


def count_groups(env: Array, envs: int, groups: Array | None) -> Array:
    """Each environment's groups, or without any, its rows."""
    return np.bincount(env if groups is None else pd.unique(env + groups * envs) % envs, None, envs)


def deviations(
    task: Task, outputs: Tensor, y: Tensor, env: Array, envs: int, groups: Array | None
) -> dict[str, Array]:
    """By metric, the jackknife's pseudo-values less their mean, shape (environments, blocks).

    Each comes from leaving out one block of rows, in which a group stays whole. They behave like
    independent observations of the score, so two models on the same rows can be paired by them.
    An environment of few groups has fewer blocks, and NaN for the rest.
    """
    affordable = min(MAX_BLOCKS, MAX_VALUES // outputs.numel(), MAX_CELLS // envs)

    def measure(kept: Array) -> dict[str, Array]:
        return task.measure(outputs[kept], y[kept], env[kept], envs)

    return jackknife(measure, env, envs, groups, max(MIN_BLOCKS, affordable))


def jackknife(
    measure: Callable[[Array], dict[str, Array]],
    env: Array,
    envs: int,
    groups: Array | None,
    blocks: int,
) -> dict[str, Array]:
    """`deviations` of whatever `measure` finds in each environment, given a mask of rows."""
    block = _blocks(env, groups, blocks)
    present = np.bincount(env * blocks + block, minlength=envs * blocks).reshape(envs, blocks) > 0
    counts = present.sum(1, keepdims=True)
    without = [measure((block != at) | (counts[env, 0] == 1)) for at in range(blocks)]
    found = {}
    for metric in without[0]:
        values = np.where(present, np.stack([each[metric] for each in without], 1), np.nan)
        # A score that one block alone makes defined has its doubt in `Task.unseen_errors`.
        moved = np.nan_to_num(defined_mean(values)[:, None] - values)
        found[metric] = np.where(present, (counts - 1) * moved, np.nan)
    return found
