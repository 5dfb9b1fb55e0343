"""Numbers as people write them: with a currency, a percent sign or a unit, or as a time of day."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from tcri_lightning.data.tables import cells, marks
from tcri_lightning.data.tables.sheet import Array, Sheet, fold
from tcri_lightning.errors import UserError

CLOCK = "h:m"
MAX_UNITS = 3
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽]|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|Rs\.?)"
_NUMBER = r"[-+]?(?:\d(?:[\d.,'\s]*\d)?|[.,]\d+)"
_UNIT = r"(?:[^\W\d_]|[%$€£¥₹₩₽°‰/])(?:[^\s\d]|\s[^\W\d]){0,11}?[23]?"
_AMOUNT = (
    rf"^(?P<sign>[-(])?(?P<before>{_CURRENCY})?\s*(?P<number>{_NUMBER})\s*(?P<after>{_UNIT})?\)?$"
)
_TIME = r"(?i)^(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*(?:([ap])\.?m\.?)?$"


class Amounts(NamedTuple):
    """Each cell's number or NaN, its unit or "", and why some marks are unclear, if they are."""

    values: Array
    units: pd.Series
    doubt: str | None = None


def parse(sheet: Sheet, name: str) -> Amounts:
    """Read whichever cells of a column are numbers, with or without a unit."""
    column = cells.present(sheet, name)
    values = cells.maybe_numbers(column)
    units, doubt = pd.Series("", index=column.index, dtype="str"), sheet.doubts.get(fold(name))
    if column.dtype != "str":
        return Amounts(values, units)
    values = values.copy()
    worded = np.isnan(values) & np.asarray(column.str.match(r"[-+(]?\D{0,4}\d"))
    for file in np.unique(sheet.file[worded]):
        rows = worded & (sheet.file == file)
        codes, distinct = column[rows].factorize()
        found, unit, settled = _read(pd.Series(distinct), sheet.form.decimal, sheet.marks[file])
        values[rows], units[rows] = found[codes], unit[codes]
        rows[rows] = settled.unclear[codes]
        doubt = doubt or sheet.complaint(name, rows, settled.problem)
    return Amounts(values, units, doubt)


def _read(
    text: pd.Series, given: str | None, usual: str | None
) -> tuple[Array, Array, marks.Settled]:
    parts = text.str.extract(_AMOUNT)
    unit = parts.before.fillna("") + parts.after.fillna("").str.lower()
    unit = unit.str.replace(r"(?<=\w{3})s$", "", regex=True)
    if usual in (None, marks.UNKNOWN) and parts.before.isin(["$", "£"]).any():
        usual = "."
    # A bare number that is still text has a mark that its column could not settle.
    number = parts.number.where((unit != "") | parts.sign.eq("("))
    settled = marks.settle(number.astype("str"), given, usual)
    values = cells.maybe_numbers(settled.text) * np.where(parts.sign.isna(), 1, -1)
    time = text.str.extract(_TIME)
    hour, minute, second = (time[at].astype(float) for at in range(3))
    hour = hour.where(time[3].isna(), hour % 12 + 12 * time[3].isin(["p", "P"]))
    hours = (hour + minute / 60 + second.fillna(0) / 3600).to_numpy()
    timed = ~np.isnan(hours)
    return np.where(timed, hours, values), np.where(timed, CLOCK, unit), settled


def are_numbers(sheet: Sheet, name: str, rows: Array, few: int = 20) -> bool:
    """Whether most of these rows' cells are numbers, and not codes such as 1a, 1b and 2a."""
    column = cells.present(sheet, name)
    if column.dtype != "str":
        return bool(is_numeric_dtype(column))
    if not cells.has_digits(column):
        return False
    rows = rows[np.asarray(column.notna())[rows]]
    values, units, _ = parse(sheet, name)
    marked = np.asarray(column.str.fullmatch(r"[-+(]?\d[\d., ]*\)?"))
    if not len(rows) or (~np.isnan(values) | marked)[rows].mean() <= 0.5:
        return False
    counts = units.iloc[rows].value_counts(normalize=True)
    if counts.iloc[0] > 0.9 or counts.get("", 0) > 0.5:
        return True
    return bool(column.iloc[rows].nunique() > few and len(counts) <= MAX_UNITS)


def numbers(sheet: Sheet, name: str, unit: str | None = None) -> tuple[Array, str | None]:
    """A column of numbers, and their unit. A cell that is neither one nor missing is refused.

    Args:
        sheet: The table.
        name: The column.
        unit: The unit that the column had in training.
    """
    column = cells.present(sheet, name)
    if column.dtype.kind in "iuf":
        values, units = cells.maybe_numbers(column), None
        if not unit and not np.isinf(values).any():
            return values, unit
    else:
        values, units, doubt = parse(sheet, name)
        if doubt:
            raise UserError(doubt)
    filled = np.asarray(column.notna())
    advice = (
        "Correct it or leave the cell empty. If the column holds codes, list it in categorical."
    )
    problem = f"is not a finite number, in a column of numbers. {advice}"
    sheet.refuse(name, ~np.isfinite(values) & filled, problem)
    bare = filled if units is None else filled & np.asarray(units == "")
    if units is not None and (filled & ~bare).any():
        usual = units[filled & ~bare].mode()[0]
        # A unit on a few cells is more likely a slip, such as 5k or 12O.
        shares = (units == usual)[filled].groupby(sheet.file[filled]).agg(["mean", "sum"])
        unit = unit or (usual if ((shares["mean"] > 0.5) & (shares["sum"] > 1)).any() else None)
        if unit:
            problem = f"has another unit than the column's {unit!r}. Give all cells one unit."
        sheet.refuse(name, filled & ~bare & np.asarray(units != unit), problem)
    if unit == CLOCK:
        sheet.refuse(name, bare, "is not a time such as 14:30, as the column's other cells are.")
    if unit == "%" and 0 < np.abs(values[bare]).max(initial=0) <= 1:
        sheet.refuse(name, bare, "could be a fraction or a percentage. Write it with a % sign.")
    return values, unit
