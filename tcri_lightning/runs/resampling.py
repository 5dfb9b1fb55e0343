"""How much a score depends on which rows were drawn, for any metric."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array, defined_mean

MIN_BLOCKS, MAX_BLOCKS = 20, 100
MAX_VALUES = 5_000_000
MAX_CELLS = 5_000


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
