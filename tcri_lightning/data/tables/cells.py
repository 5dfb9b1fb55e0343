"""Reading a column's cells as plain numbers or as labels."""

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from tcri_lightning.data.tables.sheet import Array, Sheet

TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "0": 0.0}
LONE_MARKS = (".", "-", "--", "\N{EN DASH}", "\N{EM DASH}")


def is_text(cells: pd.Series) -> bool:
    """Whether a sheet's column holds text, and not numbers or dates."""
    return isinstance(cells.dtype, pd.StringDtype)


def lone_marks(sheet: Sheet, name: str) -> Array:
    """The cells that hold only a dot or a dash, unless the user has listed what is missing."""
    column = sheet[name]
    if sheet.form.missing is not None or not is_text(column):
        return np.zeros(len(sheet), dtype=bool)
    return np.asarray(column.isin(LONE_MARKS))


def present(sheet: Sheet, name: str) -> pd.Series:
    """A column in which a lone mark is no value, such as one of numbers or dates."""
    column = sheet[name]
    if is_text(column) and (marked := lone_marks(sheet, name)).any():
        return column.mask(marked)
    return column


def present_labels(sheet: Sheet, name: str, rows: Array) -> pd.Series:
    """A column of labels. A dash is one of them if these rows pair it with + or one other label."""
    marked = lone_marks(sheet, name)
    if not marked.any():
        return sheet[name]
    others = sheet[name].mask(marked)
    seen = others.iloc[rows].dropna()
    return sheet[name] if seen.nunique() == 1 or (seen == "+").any() else others


def maybe_numbers(cells: pd.Series) -> Array:
    """Each cell's number, or NaN where it has none."""
    if isinstance(stored := cells.values, np.ndarray) and stored.dtype.kind in "iuf":
        return stored.astype(float, copy=False)
    if not is_numeric_dtype(cells):
        codes, distinct = cells.astype("str").factorize()
        parsed = pd.to_numeric(distinct, errors="coerce").to_numpy(float, na_value=np.nan)
        cells = pd.Series(np.append(parsed, np.nan)[codes])
    return np.asarray(cells.to_numpy(float, na_value=np.nan))


def labels(cells: pd.Series) -> pd.Series:
    """Cells as text, the same whether a whole number was saved as 1 or as 1.0."""
    text = cells.astype("str").str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    return text.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1", regex=True).str.normalize("NFC")


def categories(cells: pd.Series) -> pd.Series:
    """`labels` without the differences that typing makes: case and spacing."""
    codes, distinct = cells.factorize()
    tidy = labels(pd.Series(distinct)).str.lower().str.replace(r"\s+", " ", regex=True)
    return tidy.reindex(codes).reset_index(drop=True)


def distinct_labels(cells: pd.Series) -> tuple[Array, list[str]]:
    """Each row's index into the sorted labels."""
    codes, distinct = cells.factorize()
    merged, names = labels(pd.Series(distinct)).factorize(sort=True)
    return merged[codes], list(names)


def usual_spellings(codes: Array, names: list[str], counted: Array) -> Array:
    """For each label, its commonest spelling in the `counted` rows, ignoring case and spacing."""
    counts = pd.Series(np.bincount(codes[counted], minlength=len(names)))
    return np.asarray(counts.groupby(categories(pd.Series(names))).transform("idxmax"))
