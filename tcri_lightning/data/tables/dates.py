"""Reading a column's cells as dates."""

from datetime import date

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from tcri_lightning.data.tables import cells
from tcri_lightning.data.tables.sheet import Array, Sheet

_TIME = r"([ T,]+\d{1,2}:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_NUMBERED = r"(\d\d?)[-/.](\d\d?)[-/.]"
_NAMED = rf"(?:\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?)[-, ]+"
DATE = rf"(?i)({_YEAR_FIRST}|({_NUMBERED}|{_NAMED})(\d{{4}}|\d\d)){_TIME}"
_SHORT_YEAR = rf"(?i)^(?P<before>{_NUMBERED}|{_NAMED})(?P<year>\d\d)(?P<after>\D.*|)$"
MIN_GAP_YEARS = 10
YEARS_AHEAD = 10


def days(sheet: Sheet, name: str, span: list[float] | None = None) -> Array:
    """A column of dates, as days since 1970.

    Args:
        sheet: The table. Without its `date_order`, each file must show the order.
        name: The column.
        span: The training dates' first and last day, which settle a two-digit year's century.
    """
    column = cells.present(sheet, name)
    if is_datetime64_any_dtype(column):
        return _since_1970(column)
    text, values = column.astype("str"), np.full(len(column), np.nan)
    dated = text.str.fullmatch(DATE).to_numpy()
    iso = text.str.match(_YEAR_FIRST).to_numpy()
    first = text[iso & dated].str.replace(r"^(\d{4})[/.](\d+)[/.]", r"\1-\2-", regex=True)
    values[iso & dated] = _parse(first, format="mixed", yearfirst=True)
    if (dated & ~iso).any():
        text = _full_years(sheet, name, text.where(dated & ~iso), span)
    order = sheet.form.date_order
    for file in np.unique(sheet.file[dated & ~iso]):
        rows = dated & ~iso & (sheet.file == file)
        fields = cells.extract(text[rows], f"^{_NUMBERED}").astype(float).reindex(text.index)
        shown = [key for key, at in (("dmy", 0), ("mdy", 1)) if (fields[at] > 12).any()]
        if not (order or shown):
            sheet.refuse(
                name,
                (fields[0] - fields[1]).abs() > 0,
                "is an ambiguous date. Set date_order to dmy or mdy, or write it as 2024-01-31.",
            )
        day_first = (order or [*shown, "dmy"][0]) == "dmy"
        problem = f"is not {'day' if day_first else 'month'} first, as the other dates are."
        sheet.refuse(name, fields[int(day_first)] > 12, problem)
        values[rows] = _parse(text[rows], format="mixed", dayfirst=day_first)
    problem = "is not a date, in a column of dates. Correct it or leave the cell empty."
    sheet.refuse(name, np.isnan(values) & column.notna().to_numpy(), problem)
    return values


def _full_years(sheet: Sheet, name: str, text: pd.Series, span: list[float] | None) -> pd.Series:
    """Dates with every year in four digits.

    In training, the years are taken as one stretch, which starts after the longest run of unused
    ones and ends at most ten years from now. Later, each is the one nearest to that stretch.
    """
    parts = cells.extract(text, _SHORT_YEAR)
    years = parts.year.astype(float)
    short, used = years.notna(), np.unique(years.dropna())
    if not len(used):
        return text
    if span:
        last = round(1970 + sum(span) / 2 / 365.25 + 49.5)
    else:
        gaps = np.diff(used, append=used[0] + 100)
        leading = parts[1].nunique()
        year_first = used[0] >= 1 and used[-1] <= 31 and 0 < 2 * leading < len(used)
        if gaps.max() < MIN_GAP_YEARS or (year_first and not sheet.form.date_order):
            problem = "is ambiguous with its two-digit year. Write dates as 2024-01-31."
            sheet.refuse(name, short, problem)
        limit = date.today().year + YEARS_AHEAD
        last = limit - (limit - int(used[gaps.argmax()])) % 100
    full = (last - (last - years[short]) % 100).astype(int).astype("str")
    return text.mask(short, parts.before + full + parts.after.fillna(""))


def _parse(text: pd.Series, **options: object) -> Array:
    return _since_1970(pd.to_datetime(text, errors="coerce", utc=True, **options))


def _since_1970(dates: pd.Series) -> Array:
    moments = pd.to_datetime(dates, utc=True).dt.as_unit("us")
    elapsed = moments - pd.Timestamp("1970-01-01", tz="UTC").as_unit("us")
    return np.asarray((elapsed / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan))
