"""Telling a column in other units from one that has really shifted.

Other units multiply every value, so they move the logarithm of a column's magnitude and keep its
spread. Real sites do that too, by modest factors. So a column counts only if it lies much further
from the training sites than they do from each other, and a modest factor only if a known
conversion explains it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core.sites import by_site
from tcri_lightning.shift.spread import quantiles

MIN_VALUES, MANY_VALUES, LONG_FILE = 5, 20, 200
LEAST_FACTOR, ANY_FACTOR, VAST_FACTOR = 1.8, 8.0, 30.0
"""Less than the first is never plain, and less than the second needs a known conversion. A column
around zero needs the third, since a site that is simply noisier looks the same."""
SITE_SPREADS, ERRORS = 5.0, 3.0
TAIL = 0.02
FACTORS = {
    2.20462: "kilograms and pounds",
    2.54: "inches and centimetres",
    3.28084: "metres and feet",
    3.6: "m/s and km/h",
    4.184: "calories and joules",
    7.0: "weeks and days",
    7.50062: "kPa and mmHg",
}
TEMPERATURES = [
    ("Fahrenheit for Celsius", 1.8, 32.0, (-60, 60)),
    ("Celsius for Fahrenheit", 1 / 1.8, -32 / 1.8, (-60, 140)),
    ("Kelvin for Celsius", 1.0, 273.15, (-60, 60)),
    ("Celsius for Kelvin", 1.0, -273.15, (210, 335)),
]
"""A name, the gain and offset from training's scale, and where training's values must lie."""


class Magnitudes(NamedTuple):
    """A column's training values other than zero. All but the last two describe log |value|.

    Attributes:
        least, low, high, most: The extremes, and the quantiles that cut off `TAIL`.
        lowest_site, highest_site: The extremes of the sites' medians.
        within: The standard deviation within a site.
        between: That of the sites' medians. The fewer the sites, the nearer it is to `within`.
        negative: The share of negative values.
        deviation: The standard deviation of the values themselves.
    """

    least: float
    low: float
    high: float
    most: float
    lowest_site: float
    highest_site: float
    within: float
    between: float
    negative: float
    deviation: float


class Conversion(NamedTuple):
    """New values are about `gain` times training's, plus `offset`."""

    gain: float
    offset: float = 0.0
    name: str | None = None

    def undo(self, values: Tensor) -> Tensor:
        """New values in training's units."""
        return (values - self.offset) / self.gain

    @property
    def vast(self) -> bool:
        """Whether it is more than real sites differ by, whatever their other columns do."""
        return not self.offset and abs(math.log(self.gain)) > math.log(VAST_FACTOR)


def fit_magnitudes(values: Tensor, site: Tensor) -> Tensor:
    """Each column's `Magnitudes` as a row, from values in which zero is NaN."""
    logs = values.abs().log()
    ends = quantiles(logs, torch.tensor([0, TAIL, 1 - TAIL, 1]))
    parts = logs[site.argsort(stable=True)].split(site.bincount().tolist())
    medians = torch.stack([part.nanmedian(0).values for part in parts])
    within = _deviation(logs - medians[site])
    rows = by_site(~logs.isnan(), site)
    medians = medians.where(rows >= rows.amax(0).clamp_max(MIN_VALUES), math.nan)
    squares = (medians - medians.nanmean(0)).square().nansum(0)
    between = ((within**2 + squares) / (~medians.isnan()).sum(0)).sqrt()
    sites = quantiles(medians, torch.tensor([0.0, 1.0]))
    negative = (values < 0).sum(0) / rows.sum(0)
    deviation = _deviation(values - values.nanmean(0))
    return torch.stack([*ends, *sites, within, between, negative, deviation], 1)


def _deviation(offsets: Tensor) -> Tensor:
    """A normal's standard deviation, from the mean distance, which heavy tails sway less."""
    return offsets.abs().nanmean(0) * math.sqrt(math.pi / 2)


def other_units(
    values: Tensor, known: Magnitudes, usual: Tensor, reaches_zero: bool
) -> Conversion | None:
    """The conversion that a column has plainly been through, if any.

    Args:
        values: The new cells.
        known: Training's magnitudes.
        usual: Training's low, median and high value.
        reaches_zero: Whether training's values did, so that very small ones are no surprise.
    """
    values = values[values.isfinite() & (values != 0)].double()
    if len(values) < MIN_VALUES or math.isnan(known.within):
        return None
    if _independent(values) >= MANY_VALUES:
        return _temperature(values, known, usual) or _factor(values, known, many=True)
    found = _factor(values, known, many=False)
    # A few readings at dawn are tiny too.
    dawn = found and reaches_zero and found.gain < 1 and len(values) < LONG_FILE
    return None if dawn else found


def _independent(values: Tensor) -> float:
    """How many distinct values there are, or fewer if each follows the last, as in a short log."""
    ranks = values.argsort(stable=True).argsort().double()
    follows = float(torch.corrcoef(torch.stack([ranks[1:], ranks[:-1]]))[0, 1].clamp_min(0))
    share = 1 if len(values) >= LONG_FILE else (1 - follows) / (1 + follows)
    return min(len(values.unique()), share * len(values))


def _share(marks: Tensor) -> float:
    return float(marks.double().mean())


def _alike(spread: float, known: float, ratio: float = 2.0) -> bool:
    return known / ratio <= spread <= known * ratio


def _temperature(values: Tensor, known: Magnitudes, usual: Tensor) -> Conversion | None:
    low, median, high = usual.tolist()
    if _share((values < low) | (values > high)) < 0.75:
        return None
    for name, gain, offset, (coldest, hottest) in TEMPERATURES:
        back = (values - offset) / gain
        if (
            coldest <= low <= high <= hottest
            and abs(float(back.median()) - median) < known.deviation
            and _alike(float(_deviation(back - back.mean())), known.deviation, 1.4)
            # Around zero, a wider site would also pass for one in Celsius.
            and abs(float(values.median()) - median) > ERRORS * known.deviation
        ):
            return Conversion(gain, offset, name)
    return None


def _factor(values: Tensor, known: Magnitudes, many: bool) -> Conversion | None:
    logs = values.abs().log()
    median, sites = float(logs.median()), known.highest_site - known.lowest_site
    step = median - (known.lowest_site + known.highest_site) / 2
    gap, spread = abs(step) - sites / 2, float(_deviation(logs - median))
    # Rows that vary less than a site's do, such as one hour's, say no more than a single row.
    unseen = known.within**2 - (2 * spread) ** 2
    error = math.sqrt(max(math.pi / 2 * max(spread, known.within) ** 2 / len(logs), unseen))
    sure = gap - ERRORS * error

    def beyond(low: float, high: float) -> float:
        return _share(logs > high if step > 0 else logs < low)

    # No factor changes signs, or spreads the logarithms.
    centred = 0.1 < known.negative < 0.9
    turned = not centred and abs(_share(values < 0) - known.negative) > 0.15
    if turned or spread > 3 * known.within:
        return None
    if sure > math.log(VAST_FACTOR) + sites and (many or beyond(known.least, known.most) > 0.75):
        return Conversion(math.exp(step))
    if centred:
        return None
    least = math.log(LEAST_FACTOR)
    disjoint = gap > least + sites and beyond(known.least - least, known.most + least) >= 0.9
    apart = (
        many
        and sure > max(least, SITE_SPREADS * known.between)
        and beyond(known.low, known.high) >= 0.75
        and _alike(spread, known.within)
    )
    if not (disjoint or apart):
        return None
    if not many:
        # A column that spans much already could span more in a few rows of an odd hour.
        wide = min(math.log(VAST_FACTOR), 2 * (known.high - known.low))
        return Conversion(math.exp(step)) if abs(step) > max(math.log(ANY_FACTOR), wide) else None
    if gap > math.log(ANY_FACTOR):
        return Conversion(math.exp(step))
    factor = min(FACTORS, key=lambda each: abs(math.log(each) - abs(step)))
    fits = abs(math.log(factor) - abs(step)) <= sites / 2 + known.between + min(error, known.within)
    if fits and _alike(spread, known.within, 1.4):
        return Conversion(factor if step > 0 else 1 / factor, name=FACTORS[factor])
    return Conversion(math.exp(step)) if disjoint and abs(step) > math.log(ANY_FACTOR) else None
