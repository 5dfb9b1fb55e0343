"""Finding, before training, the columns of a table through which sites differ.

A column may be mostly a cause and still hold some of an effect, so mixtures of the numbers compete
with the columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.progress import working
from tcri_lightning.shift import terms
from tcri_lightning.shift.mechanisms import SIGNS
from tcri_lightning.shift.reduction import reduce
from tcri_lightning.shift.separation import SEPARATED
from tcri_lightning.shift.subsets import Evidence, Subsets, probe_targets
from tcri_lightning.shift.unmixing import unmixings

GUARD = 5.0
MAX_MIXED_INPUTS = 128
AS_WELL = 10.0
"""Criteria this close, in chi-squared units, are equal."""
MORE = 1.1
"""Among equal divisions, a later one must explain this many times as much."""


@dataclass(frozen=True)
class Finding:
    """What the search found. Losses and shifts are shares of the target's variance within sites.

    Attributes:
        dropped: The columns to leave out.
        separated: Whether, given the target, what is dropped says nothing about what is kept.
        general: Directions of the inputs to keep, (inputs, count), if no columns would do.
        specific: The other directions.
        differ: Whether the inputs' relation to the target differs between sites, if only in level.
        shift: What sites would gain by probes of their own, with all inputs.
        floor: The smallest such shift that could have been seen.
        loss: The shared probe's error with all inputs.
        kept_loss: Its error with those that are kept.
    """

    differ: bool
    shift: float
    floor: float
    loss: float
    kept_loss: float
    dropped: tuple[str, ...] = ()
    separated: bool = True
    general: Tensor | None = None
    specific: Tensor | None = None

    @property
    def divides(self) -> bool:
        """Whether anything is to be left out."""
        return bool(self.dropped) or self.general is not None

    def figures(self) -> dict[str, Any]:
        """All but the directions, as plain data."""
        return {
            "differ": self.differ,
            "shift": {"value": self.shift, "noise": self.floor},
            "dropped": list(self.dropped),
            "separated": self.separated,
            "mixed": self.general is not None,
            "cost": max(0.0, self.kept_loss / self.loss - 1),
            "smallest_shift": self.floor / self.loss,
        }


def members(columns: list[str], inputs: int) -> dict[str, list[int]]:
    """The inputs of each column. Without names, each input is a column, named by its place."""
    found: dict[str, list[int]] = {}
    for at, name in enumerate(columns or map(str, range(inputs))):
        found.setdefault(name, []).append(at)
    return found


@working("Searching for what shifts")
def find_shift(rows: Evidence, curved: bool = True, guard: float = GUARD) -> Finding:
    """Search the columns, and then the directions.

    Args:
        rows: What to search.
        curved: Whether the network to be trained is nonlinear.
        guard: How many times the training sites' differences a new site's may be.
    """
    columns = members(rows.columns, rows.x.shape[1])
    rows = rows._replace(x=rows.x.double())
    subsets = Subsets(rows, [rows.x[:, own] for own in columns.values()], curved)
    if not (usual := subsets.usual_rows()).all():
        cluster = None if rows.cluster is None else rows.cluster[usual]
        rows = rows._replace(x=rows.x[usual], y=rows.y[usual], env=rows.env[usual], cluster=cluster)
        subsets = Subsets(rows, [rows.x[:, own] for own in columns.values()], curved)
    shape, level = (subsets.test(subsets.everything, aspect) for aspect in ("shape", "level"))
    undivided = Finding(
        differ=bool(max(shape.alarm, level.alarm) > 1),
        shift=float(shape.shift + level.shift),
        floor=float(shape.floor + level.floor),
        loss=float(shape.loss),
        kept_loss=float(shape.loss),
    )
    options = []
    if not (kept := reduce(subsets, guard)).all():
        found = replace(
            undivided,
            kept_loss=subsets.loss(kept),
            dropped=tuple(list(columns)[at] for at in torch.tensor(subsets.screened)[~kept]),
            separated=subsets.separated(kept, ~kept, SEPARATED),
        )
        if subsets.separated(kept, ~kept, slack=0.0):
            # Given the target, a kept column that held some of an effect would follow the others.
            return found
        options.append(_division(found, subsets, kept))
    if shape.alarm > 1:
        options += _among_mixtures(rows, columns, curved, guard, undivided)
    return _best(options, rows.env) if options else undivided


class _Division(NamedTuple):
    """A finding, its two signs of not being a chain, and how much it was free to fit."""

    found: Finding
    misfit: float
    leak: float
    freedom: int


def _division(found: Finding, subsets: Subsets, kept: Tensor) -> _Division:
    """A division is free in each sign of a part that shifts, and a mixture in its angles too."""
    angles = int(kept.sum() * (~kept).sum()) if subsets.mixed else 0
    freedom = SIGNS * int((subsets.suspicion > 1).sum()) + angles
    return _Division(found, subsets.misfit(kept), subsets.leak(kept), freedom)


def _best(options: list[_Division], env: Tensor) -> Finding:
    """The best division by Schwarz's criterion, unless one as invariant explains much more.

    So columns win unless the data show that the kept ones hold some of an effect. Where no division
    fits, the signs count relative to the least.
    """
    least = min(option.misfit + option.leak for option in options)
    dispersion = max(1.0, least / float(sites.limit(env.max())))

    def criterion(option: _Division) -> float:
        return option.misfit / dispersion + option.freedom * math.log(len(env))

    first, *others = sorted(options, key=lambda one: criterion(one) + one.leak / dispersion)
    best = first.found
    for other in others:
        # A leak that the predictions do not show is small, and cannot be what explains so much.
        more = 1 - other.found.kept_loss > MORE * (1 - best.kept_loss)
        if more and criterion(other) <= criterion(first) + AS_WELL:
            best = other.found
    return best


def _among_mixtures(
    rows: Evidence, columns: dict[str, list[int]], curved: bool, guard: float, undivided: Finding
) -> Iterator[_Division]:
    """Divisions of the numbers' mixtures."""
    numbers = [
        own[0] for own in columns.values() if len(own) == 1 and terms.is_number(rows.x[:, own[0]])
    ]
    if len(numbers) < 2 or rows.x.shape[1] > MAX_MIXED_INPUTS:
        return
    axes, targets = torch.eye(rows.x.shape[1]).double(), probe_targets(rows.task, rows.y)
    design = rows.task.design(rows.y, curved=True).double()
    others = [axes[:, own] for own in columns.values() if own[0] not in numbers]
    for directions, ties in unmixings(rows.x[:, numbers], targets, design, rows.env, curved):
        basis = [*(axes[:, numbers] @ directions).split(1, 1), *others]
        ties = torch.block_diag(ties, torch.eye(len(others), dtype=torch.bool))
        subsets = Subsets(rows, [rows.x @ part for part in basis], curved, ties)
        if not (kept := reduce(subsets, guard)).all():
            places = torch.tensor(subsets.screened)[kept].tolist()
            found = replace(
                undivided,
                kept_loss=subsets.loss(kept),
                general=torch.cat([basis[at] for at in places], 1),
                specific=torch.cat([part for at, part in enumerate(basis) if at not in places], 1),
            )
            yield _division(found, subsets, kept)
