"""The validation split inside each training environment, and folds for cross-fitting."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.core.tasks import kind_of
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import require
from tcri_lightning.seeds import derive

MIN_ROWS = 4


def too_small(envs: dict[str, Rows]) -> dict[str, str]:
    """The environments that cannot give rows to both training and validation, and their sizes."""
    small = {}
    for name, rows in envs.items():
        if len(rows) < MIN_ROWS:
            small[name] = f"{name!r} has {len(rows)} row(s)"
        elif rows.groups is not None and len(rows.groups.unique()) < 2:
            small[name] = f"{name!r} has one group"
    return small


def split_environments(
    envs: dict[str, Rows], fraction: float, seed: int
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """Training and validation rows of each environment.

    Rows are stratified by class, unless they have groups: then whole groups are drawn, and a
    group that spans environments is on the same side in all of them.
    """
    train, val = {}, {}
    sides: dict[int, bool] = {}
    for name in sorted(envs):
        rows = envs[name]
        rng = np.random.default_rng(derive(seed, "split", name))
        if rows.groups is None:
            held = _stratified(rows.y, fraction, rng)
        else:
            held = _grouped(rows.groups, fraction, rng, sides)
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
    return order[y[order].argsort(stable=True)] if _is_one_class(y) else order


def _stratified(y: Tensor, fraction: float, rng: np.random.Generator) -> Tensor:
    """Evenly spaced rows of a shuffle sorted by class. Every class keeps a row for training."""
    order = _shuffled_by_class(y, rng)
    count = min(max(1, round(fraction * len(y))), len(y) - 2)
    held = torch.zeros(len(y), dtype=torch.bool)
    held[order[((torch.arange(count).double() + 0.5) * len(y) / count).long()]] = True
    if _is_one_class(y):
        kept = held & torch.isin(y, y[~held])
        held = kept if kept.any() else held
    return held


def _grouped(
    groups: Tensor, fraction: float, rng: np.random.Generator, sides: dict[int, bool]
) -> Tensor:
    """Draw groups until the fraction is reached, keeping the `sides` chosen in earlier calls."""
    names, member, counts = groups.unique(return_inverse=True, return_counts=True)
    sizes = dict(zip(names.tolist(), counts.tolist(), strict=True))
    held = sum(size for group, size in sizes.items() if sides.get(group))
    # Drawn in order of appearance, so that the split does not depend on how groups are numbered.
    free = [group for group in dict.fromkeys(groups.tolist()) if group not in sides]
    for group in rng.permutation(free).tolist():
        wanted = not held or held + sizes[group] / 2 <= fraction * len(groups)
        sides[group] = wanted and held + sizes[group] < len(groups)
        held += sizes[group] * sides[group]
    return torch.tensor([sides[group] for group in sizes])[member]
