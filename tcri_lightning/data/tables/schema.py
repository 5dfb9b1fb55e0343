"""What each column is, and its statistics on training rows, as plain data."""

from typing import Literal, NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch

from tcri_lightning.core.outliers import usual_range
from tcri_lightning.data.tables import amounts, cells, dates
from tcri_lightning.data.tables.codes import count_values, find_codes, quartiles
from tcri_lightning.data.tables.sheet import Array, Sheet
from tcri_lightning.errors import listing, require
from tcri_lightning.functional.precision import compact_dtype

Kind = Literal["number", "boolean", "category", "date"]
MAX_CATEGORIES = 100_000
MAX_LEVELS = 32
FEW = 20
SHORT = 10_000
REACH = 100
"""A value more standard deviations than this from the mean is out of reach, in any environment."""
HEAVY_TAIL = 2.0
"""A tail is heavy if the standard deviation is this many times what the quartiles imply."""


class Column(TypedDict):
    """One input column. Missing cells and unseen categories count as the training average."""

    name: str
    kind: Kind
    mean: NotRequired[float]
    scale: NotRequired[float]
    unit: NotRequired[str]
    tail: NotRequired[list[float]]
    """The centre, width and gain of a further, logarithmic input, for a heavy tail."""
    levels: NotRequired[list[str] | list[float]]
    """A category's labels, or the values of a number that takes few. Each gets an indicator.

    Very many labels are embedded instead.
    """
    shares: NotRequired[list[float]]
    """How often each level occurs."""
    closed: NotRequired[bool]
    """Whether the training environments share their labels, so that a new one should too."""
    span: NotRequired[list[float]]
    """A date's first and last day. Its trend is not carried beyond them."""
    periods: NotRequired[list[float]]
    """The cycles, in days or for a time in hours, that the column covers."""
    codes: NotRequired[list[float]]
    """The numbers that stand for a missing value."""
    range: NotRequired[list[float]]
    """The lowest and highest training value, against which new codes are found."""
    limits: NotRequired[list[float]]
    """Beyond these a value counts as missing, unless its whole environment is wider."""
    reach: NotRequired[list[float]]
    """Beyond these a value always counts as missing."""


def infer_kind(sheet: Sheet, name: str, rows: Array) -> Kind:
    """A column's kind, by what most of its cells in these rows hold."""
    column = cells.present(sheet, name)
    if not cells.is_text(column):
        return "date" if column.dtype.kind == "M" else "number"
    text = column.iloc[rows].dropna()
    words = set(cells.tidied(text.factorize()[1]).tolist())
    if len(words) == 1 and cells.lone_marks(sheet, name)[rows].any():
        return "category"
    if words <= cells.TRUTH.keys():
        return "boolean" if words - {"0", "1"} else "number"
    if not cells.has_digits(text):
        return "category"
    if text.str.fullmatch(dates.DATE).mean() > 0.5:
        return "date"
    # Beside 0 and 1, a word is a stray one and not a third category.
    return "number" if amounts.are_numbers(sheet, name, rows) else "category"


def raw_values(sheet: Sheet, column: Column) -> Array:
    """Every row's number, truth value, day or category index. Missing or unseen ones are NaN."""
    name, kind = column["name"], column["kind"]
    if kind == "number":
        return amounts.numbers(sheet, name, column.get("unit"))[0]
    if kind == "date":
        return dates.days(sheet, name, column.get("span"))
    known = cells.TRUTH if kind == "boolean" else {v: at for at, v in enumerate(column["levels"])}
    codes, distinct = sheet[name].factorize()
    found = [known.get(label, np.nan) for label in cells.tidied(distinct).tolist()]
    return np.asarray(np.array([*found, np.nan])[codes])


def fit_column(
    sheet: Sheet, name: str, kind: Kind, rows: Array, envs: Array, screened: bool
) -> Column | None:
    """Describe a column from these rows, or return None if it is constant in them.

    Args:
        sheet: The table.
        name: The column.
        kind: What it holds.
        rows: The training rows.
        envs: Their environments.
        screened: Whether strays are left out of the statistics, and limits are set.
    """
    column = Column(name=name, kind=kind)
    if kind == "category":
        return _fit_category(sheet, column, rows, envs)
    if kind == "number":
        values, unit = amounts.numbers(sheet, name)
        if unit:
            column["unit"] = unit
    else:
        values = raw_values(sheet, column)
    values = values[rows]
    values = values[~np.isnan(values)]
    if len(values) <= SHORT:
        values.sort()  # The stable sorts below then take no time.
    if kind != "boolean" and len(values):
        if sheet.form.missing is None:
            column["codes"] = find_codes(values)
            values = values[~np.isin(values, column["codes"])] if column["codes"] else values
        if screened:
            low, high = column["limits"] = _rounded(*usual_range(values))
            values = values[(values >= low) & (values <= high)]
    if not len(values) or values.min() == values.max():
        return None
    column["mean"], column["scale"] = _rounded(values.mean(), values.std())
    if "codes" in column:
        column["range"] = _rounded(values.min(), values.max())
    if kind == "date":
        span, timed = np.ptp(values), (values % 1 != 0).any()
        column["span"] = [float(values.min()), float(values.max())]
        column["periods"] = [p for p in (365.25, 7.0, 1.0) if span >= 0.9 * p and (p > 1 or timed)]
    elif kind == "number":
        _fit_number(column, values)
    return column


def _rounded(*values: float) -> list[float]:
    """So that the last bit of a parser's result cannot change the model."""
    return [float(f"{value:.12g}") for value in values]


def _fit_number(column: Column, values: Array) -> None:
    mean, scale = column["mean"], column["scale"]
    if "limits" in column:
        reach = max(REACH * scale, 2 * (values.max() - mean), 2 * (mean - values.min()))
        column["reach"] = _rounded(mean - reach, mean + reach)
    if column.get("unit") == amounts.CLOCK and values.max() <= 24 and np.ptp(values) > 12:
        column["periods"] = [24.0]
    if _few_whole(values[:: len(values) // 50 + 1]) and (values == np.floor(values)).all():
        levels, counts = count_values(values)
        # Few whole numbers are often codes, such as an hour or a type of pain.
        if 2 < len(levels) <= min(MAX_LEVELS, len(values) / FEW):
            column["levels"], column["shares"] = levels.tolist(), (counts / len(values)).tolist()
            return
    sample = values[:: len(values) // 20_000 + 1]
    low, centre, high = quartiles(sample)
    # Standardising alone would squeeze most such values into a sliver.
    if 0 < HEAVY_TAIL * (high - low) / 1.349 < scale:
        distances = (sample - centre) / (high - low)
        spread = (np.sign(distances) * np.log1p(np.abs(distances))).std()
        column["tail"] = _rounded(centre, high - low, 1 / spread)


def _few_whole(sample: Array) -> bool:
    return bool(sample[0] % 1 == 0) and len(set(sample.tolist())) <= MAX_LEVELS


def _fit_category(sheet: Sheet, column: Column, rows: Array, envs: Array) -> Column | None:
    name = column["name"]
    codes, distinct = cells.present_labels(sheet, name, rows).iloc[rows].factorize()
    merged, levels = pd.factorize(cells.tidied(distinct), sort=True)
    codes, homes = merged[codes[codes >= 0]], envs[codes >= 0]
    shares = np.bincount(codes) / len(codes)
    require(
        len(shares) <= MAX_CATEGORIES,
        f"Column {name!r} has {len(shares):,} categories, and the limit is {MAX_CATEGORIES:,}. "
        "List it in drop, name it as the group, or merge its rare values.",
    )
    column["levels"], column["shares"] = levels.tolist(), shares.tolist()
    home = np.zeros(len(shares), dtype=homes.dtype)
    home[codes] = homes
    shared = np.bincount(codes, home[codes] != homes) > 0
    column["closed"] = bool(shares[shared].sum() > 0.9 or envs.min() == envs.max())
    return column if len(shares) > 1 else None


def raw_dtype(columns: list[Column]) -> torch.dtype:
    """float32, unless a date or a number far from zero needs more digits."""
    exact = [c["kind"] == "date" for c in columns]
    exact += [compact_dtype(c["mean"], c["scale"]) == torch.float64 for c in columns if "mean" in c]
    return torch.float64 if any(exact) else torch.float32


def describe(columns: list[Column]) -> list[str]:
    """A line for each kind of column."""
    plurals = {
        "number": "Numbers",
        "boolean": "Booleans",
        "category": "Categories",
        "date": "Dates",
    }
    names: dict[str, list[str]] = {kind: [] for kind in plurals}
    for column in columns:
        unit = f" ({column['unit']})" if "unit" in column else ""
        names[column["kind"]].append(column["name"] + unit)
    return [f"{plurals[kind]}: {listing(found, 30)}." for kind, found in names.items() if found]
