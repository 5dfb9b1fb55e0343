"""Reading a column's cells as plain numbers or as labels."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray
from pandas.api.types import is_numeric_dtype

from tcri_lightning.data.tables.sheet import Array, Sheet

TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "0": 0.0}
LONE_MARKS = (".", "-", "--", "\N{EN DASH}", "\N{EM DASH}")
FEW_WORDS = 64


def is_text(cells: pd.Series) -> bool:
    """Whether a sheet's column holds text, and not numbers or dates."""
    return isinstance(cells.dtype, pd.StringDtype)


def among(text: pd.Series, words: Sequence[str]) -> Array:
    """Which cells are one of some words. pandas' `isin` takes ten times as long on few rows."""
    return np.asarray(pc.is_in(pa.array(text.array), pa.array(words, pa.large_string())))


def has_digits(text: pd.Series) -> bool:
    """Whether any cell has one. If not, the many patterns of numbers and dates need no trying."""
    return bool(pc.any(pc.match_substring_regex(pa.array(text.array), r"\d")).as_py())


def lone_marks(sheet: Sheet, name: str) -> Array:
    """The cells that hold only a dot or a dash, unless the user has listed what is missing."""
    column = sheet[name]
    if sheet.form.missing is not None or not is_text(column):
        return np.zeros(len(sheet), dtype=bool)
    return among(column, LONE_MARKS)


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
    return pd.Series(tidied(distinct).take(codes, allow_fill=True))


def tidied(distinct: pd.Index) -> ExtensionArray:
    """The `categories` of distinct cells."""
    if len(distinct) > FEW_WORDS or not is_text(distinct):
        return _tidy(distinct).array
    words = distinct.tolist()
    known = _vocabulary(frozenset(words))
    return pd.array([known[word] for word in words], "str")


@functools.lru_cache(256)
def _vocabulary(words: frozenset[str]) -> dict[str, str]:
    """The columns of a wide table mostly share theirs."""
    return dict(zip(words, _tidy(pd.Index(list(words), "str")), strict=True))


def _tidy(distinct: pd.Index) -> pd.Series:
    return labels(pd.Series(distinct)).str.lower().str.replace(r"\s+", " ", regex=True)


def extract(text: pd.Series, pattern: str) -> pd.DataFrame:
    """A pattern's groups in each cell, matched once for each distinct cell."""
    codes, distinct = text.factorize()
    return pd.Series(distinct).str.extract(pattern).reindex(codes).set_axis(text.index)


def distinct_labels(cells: pd.Series) -> tuple[Array, list[str]]:
    """Each row's index into the sorted labels."""
    codes, distinct = cells.factorize()
    merged, names = labels(pd.Series(distinct)).factorize(sort=True)
    return merged[codes], list(names)


def usual_spellings(codes: Array, names: list[str], counted: Array) -> Array:
    """For each label, its commonest spelling in the `counted` rows, ignoring case and spacing."""
    counts = pd.Series(np.bincount(codes[counted], minlength=len(names)))
    return np.asarray(counts.groupby(categories(pd.Series(names))).transform("idxmax"))
