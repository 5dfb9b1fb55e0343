"""Numbers that stand for a missing value, such as -999."""

import statistics

import numpy as np

from tcri_lightning.data.tables.sheet import Array

_NINES = [10.0**digits - less for digits in range(2, 13) for less in (1, 2, 3)]
_OTHERS = [float(digit * count) for digit in "678" for count in range(2, 7)]
_DECIMALS = [float(f"{'9' * count}.{end}") for count in range(3, 7) for end in ("9", "99", "999")]
_UNSIGNED = [*_NINES, *_OTHERS, *_DECIMALS, 99.9]
USUAL = np.array([*_UNSIGNED, *(-code for code in _UNSIGNED), -999.25, -99.99, -9, -8, -7])
_USUAL = frozenset(USUAL.tolist())
PLAIN_FROM = 1_000
MIN_REPEATS = 4
MIN_DISTINCT = 10


def find_codes(values: Array, known: list[float] | None = None) -> list[float]:
    """The values that are codes and not measurements.

    A code lies far from the rest of its column. It is either a usual one, or a whole number that
    occurs far more often than the others do.

    Args:
        values: One column. NaN is ignored.
        known: The lowest and highest values of training rows, if these rows are new.
    """
    values = values[~np.isnan(values)]
    found: list[float] = []
    if not len(values) or (len(values) > PLAIN_FROM and _has_plain_ends(values)):
        return found
    distinct, counts = count_values(values)
    usual = np.zeros(len(distinct), dtype=bool)
    near = np.searchsorted(distinct, USUAL).clip(max=len(distinct) - 1)
    usual[near[distinct[near] == USUAL]] = True
    often = max(MIN_REPEATS, 3 * statistics.median(counts[:: len(counts) // 1000 + 1].tolist()) + 1)
    if (~usual).sum() > MIN_DISTINCT:
        rest, times = distinct[~usual], counts[~usual]
        for end, others in ((0, rest[1:]), (-1, rest[:-1])):
            repeated = times[end] >= often and rest[end] % 1 == 0 and rest[end] != 0
            low, high = _bounds(others, known)
            if repeated and max(low - rest[end], rest[end] - high) > 2 * (high - low):
                found.append(float(rest[end]))
    if not usual.any():
        return sorted(found)
    rest = distinct[~usual & ~np.isin(distinct, found)]
    if known or len(rest) > 1:
        low, high = _bounds(rest, known)
        for code, times in zip(distinct[usual].tolist(), counts[usual], strict=True):
            # The longer a code and the more it repeats, the less likely it is to be measured.
            share = 1 if abs(code) < 999 else 0.1 if times >= often else 0.5
            far = max(low - code, code - high) > share * (high - low)
            # In a column of amounts, a negative number is out of place however near it is.
            if far or (code <= -99 and low >= 0):
                found.append(code)
    return sorted(found)


def count_values(values: Array) -> tuple[Array, Array]:
    """The distinct values in order, and how often each occurs."""
    ordered = values if (values[1:] >= values[:-1]).all() else np.sort(values)
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return ordered[starts[:-1]], starts[1:] - starts[:-1]


def quartiles(values: Array) -> list[float]:
    """As `np.quantile` gives them, which takes ten times as long on a short column."""
    places = np.array([0.25, 0.5, 0.75]) * (len(values) - 1)
    found: list[float] = np.interp(
        places, np.arange(len(values)), np.sort(values, kind="stable")
    ).tolist()
    return found


def _has_plain_ends(values: Array) -> bool:
    """Whether the extremes are fractions that lie near the bulk, so that no code can be far."""
    ends = [float(values.min()), float(values.max())]
    if not all(end % 1 and end not in _USUAL for end in ends):
        return False
    low, _, high = quartiles(values[:: len(values) // 1000 + 1])
    return ends[1] - ends[0] < 20 * (high - low)


def _bounds(distinct: Array, known: list[float] | None) -> tuple[float, float]:
    """The range of sorted values, without an outermost one that might be a slip."""
    inner = distinct[1:-1] if len(distinct) > 100 else distinct
    ends = [*inner[:1], *inner[-1:], *(known or [])]
    return min(ends), max(ends)
