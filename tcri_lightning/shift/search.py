"""Finding, before training, the columns of a table through which sites differ.

A column may be mostly a cause and still hold some of an effect, so mixtures of the numbers compete
with the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.shift import terms
from tcri_lightning.shift.separation import SEPARATED
from tcri_lightning.shift.subsets import Evidence, Subsets

GUARD = 5.0
MAX_MIXED_INPUTS = 128
AS_WELL = 10.0
"""Misfits this close, in chi-squared units, are equal."""
MORE = 1.1
"""A division that is estimated less precisely must explain this many times as much."""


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


def find_shift(rows: Evidence, curved: bool = True, guard: float = GUARD) -> Finding:
    """Search the columns, and then the directions.

    Args:
        rows: What to search.
        curved: Whether the network to be trained is nonlinear.
        guard: How many times the training sites' differences a new site's may be.
    """
    columns = members(rows.columns, rows.x.shape[1])
    rows = rows._replace(x=rows.x.double())
    search = Subsets(rows, [rows.x[:, own] for own in columns.values()], curved, guard)
    if not (usual := search.usual_rows()).all():
        cluster = None if rows.cluster is None else rows.cluster[usual]
        rows = rows._replace(x=rows.x[usual], y=rows.y[usual], env=rows.env[usual], cluster=cluster)
        search = Subsets(rows, [rows.x[:, own] for own in columns.values()], curved, guard)
    shape, level = (search.probes.test(search.everything, a)[0] for a in ("shape", "level"))
    differ = bool(max(shape.alarm, level.alarm) > 1)
    figures = (
        differ,
        float(shape.shift + level.shift),
        float(shape.floor + level.floor),
        float(shape.loss),
    )
    kept = search.reduce(["shape", "balance", "level"])
    names = [list(columns)[at] for at, keep in zip(search.screened, kept, strict=True) if not keep]
    separated = not names or search.separated(kept, ~kept, SEPARATED)
    found = Finding(*figures, search.loss(kept), tuple(names), separated)
    if shape.alarm <= 1 or (names and search.is_clear(kept)):
        return found
    options = [(search.misfit(kept), found)] if names else []
    for misfit, loss, general, specific in _among_directions(rows, columns, curved, guard):
        options.append((misfit, Finding(*figures, loss, general=general, specific=specific)))
    least = min((misfit for misfit, _ in options), default=0)
    best, *others = [option for misfit, option in options if misfit <= least + AS_WELL] or [found]
    for other in others:
        if 1 - other.kept_loss > MORE * (1 - best.kept_loss):
            best = other
    return best


def _among_directions(
    rows: Evidence, columns: dict[str, list[int]], curved: bool, guard: float
) -> Iterator[tuple[float, float, Tensor, Tensor]]:
    """Divisions of the numbers' mixtures: the misfit, the loss and the two sides of each."""
    numbers = [
        own[0] for own in columns.values() if len(own) == 1 and terms.is_number(rows.x[:, own[0]])
    ]
    if len(numbers) < 2 or rows.x.shape[1] > MAX_MIXED_INPUTS:
        return
    axes, design = (
        torch.eye(rows.x.shape[1]).double(),
        rows.task.design(rows.y, curved=True).double(),
    )
    others = [axes[:, own] for own in columns.values() if own[0] not in numbers]
    for unmix in (F.noise_shift_directions, F.mean_shift_directions):
        basis = [
            *(axes[:, numbers] @ unmix(rows.x[:, numbers], design, rows.env)).split(1, 1),
            *others,
        ]
        search = Subsets(rows, [rows.x @ part for part in basis], curved, guard, mixed=True)
        # Not the level: with sites' causes apart, some mixture of them cancels any offset.
        if not (own := search.reduce(["shape"], effects_only=True)).all():
            kept = [at for at, keep in zip(search.screened, own, strict=True) if keep]
            general = torch.cat([basis[at] for at in kept], 1)
            specific = torch.cat([part for at, part in enumerate(basis) if at not in kept], 1)
            yield search.misfit(own), search.loss(own), general, specific
