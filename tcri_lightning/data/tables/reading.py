"""Reading files, as people save them, into one `Sheet`."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from tcri_lightning.collecting import uncollected
from tcri_lightning.core.spec import FORMULA_ERRORS
from tcri_lightning.data.tables import formats, limits, marks
from tcri_lightning.data.tables.cells import among
from tcri_lightning.data.tables.grid import Grid
from tcri_lightning.data.tables.parts import Part
from tcri_lightning.data.tables.sheet import Array, Format, Sheet, fold
from tcri_lightning.errors import UserError, listing, require
from tcri_lightning.progress import working


@working("Reading the table")
@uncollected()
def read_sheet(
    source: str | Path | pd.DataFrame | Part,
    anchors: Collection[str],
    form: Format,
    verbatim: Collection[str] = (),
    same_columns: bool = True,
) -> Sheet:
    """Read a DataFrame, or every file that `find_tables` finds, end to end.

    Args:
        source: What to read.
        anchors: Columns that every file must have. They locate its header.
        form: How the files were saved.
        verbatim: Columns to read as text, and to keep as typed too.
        same_columns: Whether to refuse files whose other columns differ.
    """
    wanted = {fold(name) for name in verbatim}
    if isinstance(source, pd.DataFrame):
        parts = [sheet_of(formats.frame_grid(source), "the DataFrame", form, wanted)]
    elif isinstance(source, Part):
        parts = [
            sheet_of(formats.frame_grid(source.frame, source.start), source.file, form, wanted)
        ]
    else:
        parts = [
            sheet_of(formats.read_grid(path, anchors, form, wanted), str(path), form, wanted)
            for path in formats.find_tables(source)
        ]
    return join_sheets(parts, anchors, same_columns)


def join_sheets(parts: list[Sheet], anchors: Collection[str], same_columns: bool = True) -> Sheet:
    """The sheets of single files, end to end. They give up their columns."""
    first = parts[0]
    for part in parts:
        for anchor in anchors:
            part.key(anchor)
        # A column that one site lacks would otherwise pass for a column of missing values.
        for has, lacks in ((first, part), (part, first)):
            extra = [name for key, name in has.names.items() if key not in lacks.names]
            require(
                not (extra and same_columns),
                f"{has.files[0]} has columns that {lacks.files[0]} lacks: {listing(extra)}. "
                "Give all files the same columns; cells may be empty.",
            )
    keys = [key for key in first.names if all(key in part.names for part in parts)]
    return Sheet(
        {key: _join([part.columns.pop(key) for part in parts]) for key in keys},
        {key: first.names[key] for key in keys},
        [part.files[0] for part in parts],
        np.repeat(np.arange(len(parts)), [len(part) for part in parts]),
        np.concatenate([part.row for part in parts]),
        first.form,
        [part.marks[0] for part in parts],
        {key: _join([part.typed[key] for part in parts]) for key in keys if key in first.typed},
        {key: fault for part in reversed(parts) for key, fault in part.faults.items()},
        {key: doubt for part in reversed(parts) for key, doubt in part.doubts.items()},
    )


def sheet_of(grid: Grid, file: str, form: Format, verbatim: set[str]) -> Sheet:
    """One file's grid, with its cells tidied."""
    limits.check_size(file, len(grid.rows), len(grid.header))
    require(len(grid.rows), f"There are no rows below the header of {file}.")
    names = [" ".join(str(cell).split()) for cell in grid.header]
    keys = pd.Series([fold(name) for name in names if name])
    require(len(keys), f"{file} has no header.")
    twice = keys[keys.duplicated()]
    require(twice.empty, f"{file} has more than one column named {listing(twice)}. Rename one.")
    named = {fold(name): name for name in names if name}
    sheet = Sheet({}, named, [file], np.zeros_like(grid.rows), grid.rows, form, [grid.mark])
    last = max(at for at, name in enumerate(names) if name)
    for at, name in enumerate(names):
        cells = grid.columns[at]
        # Before the last name, a column without one is a row index that was saved along.
        if name:
            _add(sheet, fold(name), cells, fold(name) in verbatim)
        elif (
            at > last and (filled := cells.notna() & (cells.astype("str").str.strip() != "")).any()
        ):
            raise UserError(
                f"{file}, row {grid.rows[filled][0]} has more cells than the header. Quote cells "
                "that hold the delimiter, and give every column a name."
            )
    return sheet


def _add(sheet: Sheet, key: str, cells: pd.Series, verbatim: bool) -> None:
    """Put a column into a sheet, with missing cells as NA and numbers written plainly."""
    codes = sheet.form.missing_codes
    if cells.dtype == object and infer_dtype(cells) in ("integer", "floating"):
        cells = cells.infer_objects()
    if cells.dtype.kind in "iufM":
        if verbatim:
            sheet.typed[key] = cells
        sheet.columns[key] = cells.mask(cells.isin(codes)) if codes else cells
        return
    words, stored = sheet.form.missing_words, _stored_numbers(cells)
    text = cells.astype("str").str.strip()
    if verbatim:
        sheet.typed[key] = _masked(text, among(text, [""]))
    text = _masked(text, among(text.str.lower(), [word.lower() for word in words]))
    text = text.str.replace("^\N{MINUS SIGN}", "-", regex=True)
    settled = marks.settle(_masked(text, stored), sheet.form.decimal, sheet.marks[0])
    text = settled.text.mask(stored, text) if stored.any() else settled.text
    if codes:
        text = text.mask(pd.to_numeric(text, errors="coerce").isin(codes))
    sheet.columns[key] = text
    if doubt := sheet.complaint(key, settled.unclear, settled.problem):
        sheet.doubts[key] = doubt
    problem = "is a formula's error. Mend the formula, list it in missing, or drop the column."
    if fault := sheet.complaint(key, among(text, FORMULA_ERRORS), problem):
        sheet.faults[key] = fault


def _masked(cells: pd.Series, marked: Array) -> pd.Series:
    return cells.mask(marked) if marked.any() else cells


def _stored_numbers(cells: pd.Series) -> Array:
    """The cells that a workbook holds as numbers beside text. Their marks are in no doubt."""
    if cells.dtype != object:
        return np.zeros(len(cells), dtype=bool)
    return np.array([isinstance(cell, int | float) for cell in cells], dtype=bool)


def _join(parts: list[pd.Series]) -> pd.Series:
    """One column from its files, as text unless they all hold numbers, or all dates."""
    if len(parts) == 1:
        return parts[0]
    if not all(map(is_numeric_dtype, parts)) and len({str(part.dtype) for part in parts}) > 1:
        parts = [part.astype("str") for part in parts]
    return pd.concat(parts, ignore_index=True)
