"""Passes over Parquet files that are too large to load, and samples of their rows."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from tcri_lightning.data.tables import formats
from tcri_lightning.data.tables.cells import is_text
from tcri_lightning.data.tables.parquet import ParquetTable
from tcri_lightning.data.tables.reading import join_sheets, sheet_of
from tcri_lightning.data.tables.schema import MAX_CATEGORIES
from tcri_lightning.data.tables.sheet import Array, Format, Sheet, fold
from tcri_lightning.errors import require
from tcri_lightning.progress import progress

SAMPLE = 2**19
"""The rows by which a column is judged."""
MAX_RARE_NUMBERS = 1_000


def draw(positions: Array, count: int, run: int = 1) -> Array:
    """About `count` of these positions in their order, at random in runs of neighbours."""
    if len(positions) <= count:
        return positions
    rng = np.random.default_rng(0)
    runs = rng.choice(len(positions) // run, max(1, count // run), replace=False, shuffle=False)
    return np.asarray(positions[(np.sort(runs)[:, None] * run + np.arange(run)).ravel()])


class _Chunk(NamedTuple):
    start: int
    file: int
    rows: Array
    cells: pa.RecordBatch


class Scan:
    """Files end to end. A row's position counts only the rows that have not been dropped.

    Args:
        parts: The files.
        form: How they were saved.
        verbatim: As for `read_sheet`.
        dropped: The rows to pass over, counted through all files, in order.
    """

    def __init__(
        self,
        parts: list[ParquetTable],
        form: Format,
        verbatim: Collection[str],
        dropped: Array | None = None,
    ) -> None:
        self.parts, self.form, self.verbatim = parts, form, verbatim
        self.dropped = np.zeros(0, dtype=np.int64) if dropped is None else dropped
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self._kept_before = self.dropped - np.arange(len(self.dropped))

    def __len__(self) -> int:
        return int(self._starts[-1]) - len(self.dropped)

    def _origins(self, positions: Array) -> Array:
        return np.asarray(positions + self._kept_before.searchsorted(positions, "right"))

    def without(self, positions: Array) -> "Scan":
        """The other rows."""
        dropped = np.sort(np.concatenate([self.dropped, self._origins(positions)]))
        return Scan(self.parts, self.form, self.verbatim, dropped)

    def where(self, position: int) -> str:
        """A row's file and number."""
        origin = self._origins(np.array(position))
        file = self._starts.searchsorted(origin, "right") - 1
        return f"{self.parts[file].path}, row {origin - self._starts[file] + 1}"

    def head(self, file: int, rows: int) -> Sheet:
        """A file's first rows."""
        _, cells = next(self.parts[file].batches(size=rows))
        return self._sheet(file, cells, np.arange(len(cells)))

    def _sheet(self, file: int, cells: pa.RecordBatch | pa.Table, rows: Array) -> Sheet:
        """What `read_sheet` makes of these cells, which lie in a file's `rows`, counted from 0."""
        path = self.parts[file].path
        with formats.reading(path):
            grid = formats.frame_grid(cells.to_pandas())._replace(rows=rows + 1)
        return sheet_of(grid, str(path), self.form, set(map(fold, self.verbatim)))

    def _chunks(self, names: Collection[str]) -> Iterator[_Chunk]:
        position = 0
        for file, part in enumerate(self.parts):
            for start, stored in part.batches(names):
                cells = _without_views(stored)
                rows, first = start + np.arange(len(cells)), self._starts[file] + start
                low, high = self.dropped.searchsorted([first, first + len(cells)])
                if low < high:
                    kept = np.delete(np.arange(len(cells)), self.dropped[low:high] - first)
                    rows, cells = rows[kept], cells.take(kept)
                if len(rows):
                    yield _Chunk(position, file, rows, cells)
                position += len(rows)

    def sheets(self, names: Collection[str], title: str) -> Iterator[tuple[Array, int, Sheet]]:
        """Some columns of all rows, a chunk at a time, with the rows' positions and their file."""
        with progress(title, total=len(self), unit="row", unit_scale=True, delay=1) as bar:
            for start, file, rows, cells in self._chunks(names):
                sheet = self._sheet(file, cells, rows)
                yield start + np.arange(len(rows)), file, sheet
                bar.update(len(rows))

    def take(self, names: Collection[str], positions: Array) -> Sheet:
        """Some columns of the rows at these positions, which are in order."""
        found: dict[int, list[tuple[pa.RecordBatch, Array]]] = {}
        for start, file, rows, cells in self._chunks(names):
            low, high = positions.searchsorted([start, start + len(rows)])
            if low < high:
                own = positions[low:high] - start
                found.setdefault(file, []).append((cells.take(own), rows[own]))
            if high == len(positions):
                break
        sheets = []
        for file, pieces in found.items():
            batches, numbers = zip(*pieces, strict=True)
            cells, rows = pa.Table.from_batches(batches), np.concatenate(numbers)
            sheets.append(self._sheet(file, cells, rows))
        return join_sheets(sheets, names, same_columns=False)

    def sample(self, names: Collection[str], drawn: Array, among: Array) -> tuple[Array, Sheet]:
        """The rows `drawn` from `among`, and one more for each rare value that they lack.

        So a category, a class or a flag that occurs once in millions of rows is not lost.

        Returns:
            The rows' positions, and their cells.
        """
        sheet, rare = self.take(names, drawn), []
        for name in names if len(drawn) < len(among) else ():
            column = sheet[name]
            most = MAX_CATEGORIES
            if not is_text(column) and fold(name) not in sheet.typed:
                most = MAX_RARE_NUMBERS
            if column.iloc[: 4 * most].nunique() <= most:
                rare.append(np.setdiff1d(self._lacking(name, drawn, among, most), drawn))
        if not any(map(len, rare)):
            return drawn, sheet
        drawn = np.union1d(drawn, np.concatenate(rare))
        return drawn, self.take(names, drawn)

    def _lacking(self, name: str, drawn: Array, among: Array, most: int) -> Array:
        """For each value that no `drawn` row has, a row of `among`. It stops after `most`."""
        # For each value met so far, its first row, or -1 once a drawn row has it.
        met = pa.table({"value": pa.array([], pa.string()), "row": pa.array([], pa.int64())})
        for start, _, rows, cells in self._chunks([name]):
            own, sampled = (
                each[slice(*each.searchsorted([start, start + len(rows)]))]
                for each in (among, drawn)
            )
            values = cells.column(0)
            if pa.types.is_nested(values.type):
                return drawn[:0]
            if pa.types.is_dictionary(values.type):
                values = values.dictionary_decode()
            marks = start + np.arange(len(rows))
            marks[sampled - start] = -1
            new = _lowest(pa.table({"value": values, "row": marks}).take(own - start))
            # Files may store the same column in different types.
            text = pa.array(new["value"].to_pandas().astype("str"), pa.string())
            met = _lowest(pa.concat_tables([met, new.set_column(0, "value", text)]))
            if len(met) > 2 * most:
                break
        return np.asarray(met["row"].filter(compute.greater_equal(met["row"], 0)))


def _without_views(cells: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow cannot take rows from views of text."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    fields = [field.with_type(plain.get(field.type, field.type)) for field in cells.schema]
    return cells.cast(pa.schema(fields, cells.schema.metadata))


def _lowest(table: pa.Table) -> pa.Table:
    grouped = table.group_by("value", use_threads=False).aggregate([("row", "min")])
    return pa.table({"value": grouped["value"], "row": grouped["row_min"]})


class Names:
    """Joins the chunks of a column of labels, each of which has numbered its own.

    Args:
        column: The column's name.
        rows: The rows of all chunks.
    """

    def __init__(self, column: str | None, rows: int) -> None:
        self.column = column
        self._codes = np.full(rows, -1, dtype=np.int32)
        self._numbers: dict[str, int] = {}

    def add(self, positions: Array, codes: Array, names: list[str]) -> None:
        """Take a chunk, in which each row has its index into `names`, or -1."""
        own = [self._numbers.setdefault(name, len(self._numbers)) for name in names]
        self._codes[positions] = np.array([*own, -1])[codes]
        require(
            len(self._numbers) <= MAX_CATEGORIES,
            f"Column {self.column!r} has more than {MAX_CATEGORIES:,} values, which are too many "
            "for environments, classes or an attribute. Check its name, and the task.",
        )

    def sorted(self) -> tuple[Array, list[str]]:
        """Each row's index into the sorted names, or -1."""
        ranks, names = pd.Series(list(self._numbers), dtype="str").factorize(sort=True)
        return np.append(ranks, -1).astype(np.int32)[self._codes], list(names)
