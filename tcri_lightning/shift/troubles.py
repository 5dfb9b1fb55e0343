"""What is wrong with a new site's columns, judged by the spread among the training sites."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.shift.profile import CUTS, EMPTY, SPREAD, ZERO, Profile, code_marks, marks
from tcri_lightning.shift.spread import needed_surprise, share_surprise
from tcri_lightning.shift.swaps import find_swaps, swapped
from tcri_lightning.shift.units import Conversion

Kind = Literal["units", "codes", "empty", "unseen", "shifted"]


class Trouble(NamedTuple):
    """One finding about one column.

    Attributes:
        share: The share of the new rows that it is about, if it is about some.
        usual: That share in training.
        codes: The two that seem swapped, some unseen ones, or the one whose share changed most.
        conversion: The other units.
    """

    kind: Kind
    share: float | None = None
    usual: float | None = None
    codes: tuple[float, ...] = ()
    conversion: Conversion | None = None


def find_troubles(
    profile: Profile, cells: Tensor, unseen: Mapping[int, int], independent: float = 1.0
) -> dict[int, list[Trouble]]:
    """The findings about each column that has any.

    Args:
        profile: The training sites.
        cells: The new rows, as `fit_profile` takes them.
        unseen: By column, how many of its NaN cells hold a category that training never saw.
        independent: The share of the rows that count as independent, if they come in groups.
    """
    site = torch.zeros(len(cells), dtype=torch.long)
    [hits], [rows] = marks(cells, profile.cuts, site)
    for at, count in unseen.items():
        hits[EMPTY, at] -= count
    shares = hits / rows
    surprise = share_surprise(shares, rows * independent, profile.bounds.double())
    needed = needed_surprise(len(profile.kinds))
    conversions = profile.conversions(cells)
    usual_units = cells.clone() if conversions else cells
    for at, conversion in conversions.items():
        usual_units[:, at] = conversion.undo(cells[:, at])
    swaps = find_swaps(usual_units, profile.swaps, independent, needed) if profile.swaps else {}
    found = {}
    for at, kind in enumerate(profile.kinds):
        own, usual, odd = shares[:, at].tolist(), profile.shares[:, at].tolist(), surprise[:, at]
        troubles = []
        if own[EMPTY] > usual[EMPTY] and odd[EMPTY] > needed:
            troubles.append(Trouble("empty", own[EMPTY], usual[EMPTY]))
        if count := unseen.get(at, 0):
            share, rare = count / len(cells), profile.codes.get(at, {}).get("rare", 0.0)
            bounds = torch.tensor([0, min(1, 3 * rare)])
            if share_surprise(torch.tensor(share), rows[EMPTY, at], bounds) > needed:
                troubles.append(Trouble("unseen", share))
        if at in conversions:
            troubles.append(Trouble("units", conversion=conversions[at]))
        elif at in swaps:
            troubles.append(Trouble("codes", codes=swaps[at]))
        elif at in profile.codes:
            # Losing some cells changes the shares of the rest, which is no second trouble.
            troubles = troubles or _code_troubles(profile, at, cells[:, at], independent, needed)
        elif kind == "number" and odd[ZERO] > max(needed, float(odd[SPREAD].max())):
            troubles.append(Trouble("shifted", own[ZERO], usual[ZERO], (0.0,)))
        elif kind == "number" and odd[SPREAD].max() > needed:
            troubles.append(Trouble("shifted"))
        if troubles:
            found[at] = troubles
    return found


def _code_troubles(
    profile: Profile, at: int, values: Tensor, independent: float, needed: float
) -> list[Trouble]:
    known, site = profile.codes[at], torch.zeros(len(values), dtype=torch.long)
    [hits], [rows] = code_marks(values, known["levels"], site)
    shares, levels, bounds = hits / rows, known["levels"].tolist(), known["bounds"].double()
    surprise = share_surprise(shares, rows * independent, bounds)
    if surprise[-1] > needed and profile.kinds[at] == "number":
        others = values[~values.isnan() & ~torch.isin(values, known["levels"].to(values))]
        return [Trouble("unseen", float(shares[-1]), codes=tuple(others.unique()[:10].tolist()))]
    # Less will do where a swap explains it, since chance seldom mirrors two shares.
    if surprise[:-1].max() <= needed / 2:
        return []
    change = (shares - known["shares"])[:-1]
    pair = [int(change.argmax()), int(change.argmin())]
    shares_back = shares.clone()
    shares_back[pair] = shares[pair[::-1]]
    if share_surprise(shares_back, rows * independent, bounds).max() < 1:
        return [Trouble("codes", codes=tuple(levels[place] for place in pair))]
    if surprise[:-1].max() <= needed:
        return []
    most = int(surprise[:-1].argmax())
    return [Trouble("shifted", float(shares[most]), float(known["shares"][most]), (levels[most],))]


def mended(profile: Profile, at: int, values: Tensor, troubles: list[Trouble]) -> Tensor:
    """A column as it might be without its troubles. Unknown cells get draws like training's."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(len(values), generator=generator, dtype=torch.float64)
    for trouble in troubles:
        if trouble.conversion:
            values = trouble.conversion.undo(values)
        elif trouble.kind == "codes":
            values = swapped(values, *trouble.codes)
        elif trouble.kind == "shifted":
            # Each row keeps its rank, so that only the shift is undone.
            given = ~values.isnan()
            ranks = values[given].argsort(stable=True).argsort()
            values = values.clone()
            values[given] = _training_values(profile, at, (ranks + 0.5) / len(ranks)).to(values)
        else:
            known = ~values.isnan()
            if trouble.kind == "unseen" and profile.kinds[at] == "number":
                known = torch.isin(values, profile.codes[at]["levels"].to(values))
            values = values.where(known, _training_values(profile, at, draws).to(values))
    return values


def _training_values(profile: Profile, at: int, ranks: Tensor) -> Tensor:
    """A column's training quantiles at ranks from 0 to 1."""
    if known := profile.codes.get(at):
        levels, order = known["levels"].sort()
        ends = known["shares"][order].double().cumsum(0)
        chosen: Tensor = levels[torch.searchsorted(ends / ends[-1], ranks).clamp_max(len(ends) - 1)]
        return chosen
    cuts, zeros = profile.cuts[:, at].numpy(), float(profile.shares[ZERO, at])
    start = (1 - zeros) * np.interp(0, cuts, CUTS)
    places = ranks.numpy()
    others = np.where(places < start, places, places - zeros) / max(1 - zeros, 1e-9)
    zero = (places >= start) & (places < start + zeros)
    return torch.from_numpy(np.where(zero, 0, np.interp(others, CUTS, cuts)))
