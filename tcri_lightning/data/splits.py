"""The validation split inside each training environment, and folds for cross-fitting."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from tcri_lightning.core.tasks import kind_of
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import require
from tcri_lightning.progress import progress
from tcri_lightning.seeds import derive

MIN_ROWS = 4


def too_small(envs: dict[str, Rows]) -> dict[str, str]:
    """The environments that cannot give rows to both training and validation, and their sizes."""
    small = {}
    for name, rows in envs.items():
        if len(rows) < MIN_ROWS:
            small[name] = f"{name!r} has {len(rows)} row(s)"
        elif rows.groups is not None and rows.groups.min() == rows.groups.max():
            small[name] = f"{name!r} has one group"
    return small


def split_environments(
    envs: dict[str, Rows], fraction: float, seed: int, most: int | None = None
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Training and validation rows of each environment.

    Rows are stratified by class, unless they have groups: then whole groups are drawn, and a
    group that spans environments is on the same side in all of them. If the fraction would make
    more than `most` validation rows, no environment gives more than an equal share of those.
    """
    train, val, sides = {}, {}, _Sides(envs)
    share = math.inf
    if most is not None and fraction * sum(map(len, envs.values())) > most:
        share = most / len(envs)
    for name in progress("Splitting rows", iterable=sorted(envs), unit="env", delay=1):
        rows = envs[name]
        rng = np.random.default_rng(derive(seed, "split", name))
        own = min(fraction, share / len(rows))
        if rows.groups is None:
            held = _stratified(rows.y, own, rng)
        else:
            held = sides.draw(rows.groups, own, rng)
        require(
            held.any() and not held.all(),
            f"Environment {name!r} has too few groups to keep some for validation and train on "
            "the rest. Check the group column.",
        )
        train[name] = rows.subset((~held).nonzero()[:, 0])
        val[name] = rows.subset(held.nonzero()[:, 0])
    return {name: train[name] for name in envs}, {name: val[name] for name in envs}


def cross_fit(
    train: dict[str, Rows], val: dict[str, Rows], folds: int, seed: int
) -> dict[str, Rows]:
    """Each environment's rows with their folds. The validation rows are fold 0.

    The others are dealt in turn, by class or as whole groups, and a group is in one fold only.
    """
    joined: dict[str, Rows] = {}
    dealt: dict[int, int] = {}
    turn = 0
    for name in sorted(train):
        rows, rng = train[name], np.random.default_rng(derive(seed, "folds", name))
        if rows.groups is None:
            turns, turn = turn + _shuffled_by_class(rows.y, rng).argsort(), turn + len(rows)
        else:
            for group in rng.permutation(list(dict.fromkeys(rows.groups.tolist()))).tolist():
                dealt.setdefault(group, len(dealt))
            turns = torch.tensor([dealt[group] for group in rows.groups.tolist()])
        held = replace(val[name], folds=torch.zeros(len(val[name]), dtype=torch.long))
        joined[name] = replace(rows, folds=1 + turns % (folds - 1)).followed_by(held)
    return {name: joined[name] for name in train}


def _is_one_class(y: Tensor) -> bool:
    return y.ndim == 1 and not kind_of(y).regression


def _shuffled_by_class(y: Tensor, rng: np.random.Generator) -> Tensor:
    order = torch.from_numpy(rng.permutation(len(y)))
    if not _is_one_class(y):
        return order
    # In a narrow type, the sort takes a fraction of the time and memory.
    narrow = np.result_type(*(np.min_scalar_type(int(end)) for end in y.aminmax()))
    return order[y.cpu().numpy().astype(narrow)[order.numpy()].argsort(kind="stable")]


def _stratified(y: Tensor, fraction: float, rng: np.random.Generator) -> Tensor:
    """Evenly spaced rows of a shuffle sorted by class. Every class keeps a row for training."""
    order = _shuffled_by_class(y, rng)
    count = min(max(1, round(fraction * len(y))), len(y) - 2)
    held = torch.zeros(len(y), dtype=torch.bool)
    held[order[((torch.arange(count).double() + 0.5) * len(y) / count).long()]] = True
    if _is_one_class(y):
        kept = held.clone()
        kept[held] = torch.from_numpy(np.isin(y[held].cpu(), y[~held].cpu()))
        held = kept if kept.any() else held
    return held


class _Sides:
    """The side of the split that each group has been given, in any environment."""

    def __init__(self, envs: dict[str, Rows]) -> None:
        each = [_distinct(rows.groups.numpy()) for rows in envs.values() if rows.groups is not None]
        self.groups = _distinct(np.concatenate(each or [np.zeros(0)]))
        self.settled, self.held = np.zeros((2, len(self.groups)), dtype=bool)

    def draw(self, groups: Tensor, fraction: float, rng: np.random.Generator) -> Tensor:
        """The rows of the groups that are held, after drawing more until they make the fraction."""
        # In order of appearance, so that the split does not depend on how groups are numbered.
        member, names = pd.factorize(groups.numpy())
        places, sizes = self.groups.searchsorted(names), np.bincount(member)
        held, wanted = int(sizes[self.held[places]].sum()), fraction * len(groups)
        for at in rng.permutation(np.flatnonzero(~self.settled[places])):
            if held and held + 0.5 > wanted:
                break
            size = int(sizes[at])
            if (not held or held + size / 2 <= wanted) and held + size < len(groups):
                self.held[places[at]] = True
                held += size
        self.settled[places] = True
        return torch.from_numpy(self.held[places][member])


def _distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, whose hash table would be several times as large."""
    values = np.sort(values)
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])
