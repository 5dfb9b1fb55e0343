"""What the training sites' columns look like, as summaries that hold no rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.core.sites import by_site
from tcri_lightning.shift.spread import quantiles, share_span
from tcri_lightning.shift.swaps import fit_swaps
from tcri_lightning.shift.units import TAIL, Conversion, Magnitudes, fit_magnitudes, other_units

CUTS = torch.tensor([0, TAIL, 0.1, 0.25, 0.5, 0.75, 0.9, 1 - TAIL, 1])
USUAL = [1, 4, 7]
"""The places in `CUTS` of a low, the median and a high value."""
EMPTY, ZERO, SPREAD = 0, 1, slice(2, None)
"""The places of a column's shares: empty cells, zeros, and values below or between cuts."""
MAX_CODES = 32
ROWS_PER_CODE = 10
UNIT_ROWS = 50_000
"""Units are judged on a sample of about so many rows at most."""


class Profile(NamedTuple):
    """Summaries of columns. `_asdict` gives tensors and plain data, for a checkpoint.

    Attributes:
        kinds: number, boolean, category or date.
        cuts: The `CUTS` quantiles of each column's values other than zero, (cuts, columns).
        extent: The lowest and the highest value, (2, columns).
        shares: Those of `marks`, over all sites.
        bounds: The interval in which each of them is unremarkable.
        magnitudes: Each column's `Magnitudes`.
        codes: By column that holds codes, its commonest `levels`, the `shares` of those and of all
            others, their `bounds`, and the share of rows whose code is `rare`: seen only once.
        swaps: What `fit_swaps` gave.
    """

    kinds: list[str]
    cuts: Tensor
    extent: Tensor
    shares: Tensor
    bounds: Tensor
    magnitudes: Tensor
    codes: dict[int, dict[str, Any]]
    swaps: dict[str, Any] | None

    def of_kind(self, *kinds: str) -> Tensor:
        """A mask of the columns of some kinds."""
        return torch.tensor([kind in kinds for kind in self.kinds])

    def median(self, at: int) -> float:
        """The median of a column's values other than zero."""
        return float(self.cuts[USUAL[1], at])

    def conversions(self, cells: Tensor) -> dict[int, Conversion]:
        """By column, the other units that new rows are plainly in."""
        if len(cells) > UNIT_ROWS:
            drawn = torch.randint(
                len(cells), [UNIT_ROWS], generator=torch.Generator().manual_seed(0)
            )
            cells = cells[drawn.unique()]
        usual = self.cuts[USUAL]
        low, high = self.magnitudes[:, 1:3].T.exp()
        values, sizes = cells.numpy(), np.abs(cells.numpy())
        unusual = (values < usual[0].numpy()) | (values > usual[2].numpy())
        unusual |= (sizes < low.numpy()) | (sizes > high.numpy())
        odd, given = (torch.from_numpy(m.sum(0)) for m in (unusual & (sizes > 0), sizes > 0))
        suspects = self.of_kind("number") & (2 * odd > given)
        found, zero = {}, (self.extent[0] <= 0) & (self.extent[1] >= 0)
        for at in suspects.nonzero()[:, 0].tolist():
            known = Magnitudes(*self.magnitudes[at].tolist())
            if conversion := other_units(cells[:, at], known, usual[:, at], bool(zero[at])):
                found[at] = conversion
        # Other units leave the remaining columns as they were. A real shift takes many along.
        moved, rest = int(suspects.sum()) - len(found), self.kinds.count("number") - len(found)
        if moved <= 1:
            return found
        # Values that training has seen, however seldom, could be real, as a dying sensor's are.
        least, most = self.magnitudes[:, [0, 3]].T.exp().numpy()
        unheard = (
            torch.from_numpy(((sizes > 0) & ((sizes < least) | (sizes > most))).sum(0)) / given
        )
        return {
            at: conversion
            for at, conversion in found.items()
            if unheard[at] > 0.75 and (conversion.vast or moved <= rest / 4)
        }

    def far(self, cells: Tensor) -> dict[int, Tensor]:
        """By column that has any, the numbers outside training's range by over half its width.

        Amounts cannot go far below their range, so for them its ratio counts too.
        """
        low, high = self.extent
        least, most = low - (high - low) / 2, high + (high - low) / 2
        tiny = torch.where(low > 0, low * (low / high).clamp_max(0.5), -math.inf)
        values = cells.numpy()
        lowest, highest = (torch.from_numpy(end.reduce(values)) for end in (np.fmin, np.fmax))
        beyond = (lowest < least) | (lowest < tiny) | (highest > most)
        found = {}
        for at in (beyond & self.of_kind("number") & (low < high)).nonzero()[:, 0].tolist():
            own = cells[:, at].contiguous()
            far = (own < least[at]) | (own > most[at]) | ((own > 0) & (own < tiny[at]))
            if at in self.codes:
                # One step beyond a few whole numbers is the next count or year.
                far &= (own < low[at] - 1) | (own > high[at] + 1) | (own % 1 != 0)
            if far.any():
                found[at] = far
        return found


def marks(cells: Tensor, cuts: Tensor, site: Tensor) -> tuple[Tensor, Tensor]:
    """By site, the counts behind each column's shares and the rows that they are out of.

    Both have the shape (sites, shares, columns). Zeros are counted apart, as no unit changes them.
    """
    empty, zero = by_site(cells.isnan(), site), by_site(cells == 0, site)
    values = cells.where(cells != 0, math.nan)
    below = [by_site(values < cuts[0], site), *(by_site(values <= cut, site) for cut in cuts[1:])]
    spread = [*below, *(below[-1 - at] - below[at] for at in range(1, len(cuts) // 2))]
    rows = site.bincount()[:, None].expand_as(empty)
    totals = [rows, rows - empty, *[rows - empty - zero] * len(spread)]
    return torch.stack([empty, zero, *spread], 1).double(), torch.stack(totals, 1).double()


def code_marks(values: Tensor, levels: Tensor, site: Tensor) -> tuple[Tensor, Tensor]:
    """By site, the rows of each level and then of all others, and the rows that have a value."""
    hits, rows = by_site(values[:, None] == levels, site), by_site(~values.isnan(), site)[:, None]
    return torch.cat([hits, rows - hits.sum(1, keepdim=True)], 1).double(), rows.double()


def fit_profile(
    cells: Tensor, site: Tensor, kinds: Sequence[str], ranges: Tensor | None = None
) -> Profile:
    """Summarise training rows.

    Args:
        cells: Shape (rows, columns), with a category as its index, and NaN for a missing value.
        site: Each row's site, from 0 up.
        kinds: Each column's kind.
        ranges: The lowest and highest values beyond this sample, where they are known.
    """
    values = cells.where(cells != 0, math.nan)
    cuts = quantiles(values, CUTS)
    hits, rows = marks(cells, cuts, site)
    zero = torch.where(hits[:, ZERO].sum(0) > 0, 0, math.nan).to(cuts)
    ranges = zero.expand(2, -1) if ranges is None else ranges.to(cuts)
    extent = torch.stack([cuts[0].fmin(zero).fmin(ranges[0]), cuts[-1].fmax(zero).fmax(ranges[1])])
    whole = (cuts.nan_to_num(0) % 1 == 0).all(0).tolist()
    codes = {
        at: found
        for at, kind in enumerate(kinds)
        if kind != "date" and whole[at] and (found := _fit_codes(cells[:, at], site, kind))
    }
    numbers = torch.tensor([kind == "number" for kind in kinds])
    ends = torch.stack([cuts[USUAL[0]].fmin(zero), cuts[USUAL[2]].fmax(zero)])
    levels = {at: own["levels"] for at, own in codes.items()}
    return Profile(
        list(kinds),
        cuts,
        extent,
        (hits.sum(0) / rows.sum(0)).float(),
        share_span(hits, rows).float(),
        fit_magnitudes(values, site),
        codes,
        fit_swaps(cells, site, levels, ends.where(numbers, math.nan)),
    )


def _fit_codes(values: Tensor, site: Tensor, kind: str) -> dict[str, Any] | None:
    given = values[~values.isnan()]
    levels, counts = given.unique(return_counts=True)
    few = len(levels) <= min(MAX_CODES, len(given) / ROWS_PER_CODE)
    if not len(given) or (kind == "number" and not few):
        return None
    levels = levels[counts.argsort(descending=True, stable=True)[:MAX_CODES]]
    hits, rows = code_marks(values, levels, site)
    return {
        "levels": levels,
        "shares": (hits.sum(0) / rows.sum()).float(),
        "bounds": share_span(hits, rows).float(),
        "rare": int((counts == 1).sum()) / len(given),
    }
