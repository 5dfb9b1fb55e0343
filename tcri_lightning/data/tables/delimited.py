"""Finding the header, the delimiter and the decimal mark of a text file, and reading it."""

import codecs
import csv
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_bool_dtype, is_float_dtype, is_numeric_dtype
from pandas.io.common import get_handle

from tcri_lightning.data.tables import limits, marks
from tcri_lightning.data.tables.grid import HEADER_ROWS, Grid, find_header, header_rank
from tcri_lightning.data.tables.lines import check_lines, records
from tcri_lightning.data.tables.sheet import Format, fold
from tcri_lightning.errors import require

DELIMITERS = ",;\t|"
HEAD_CELLS = 100_000
CHUNK_CELLS = 2_000_000


def count_lines(path: Path) -> int:
    """The lines of a file, which may be compressed. One past a limit is refused as it shows."""
    count = size = 0
    with get_handle(path, "rb", compression="infer", is_text=False) as opened:
        while block := opened.handle.read(2**24):
            count, size = count + block.count(b"\n"), size + len(block)
            limits.check_size(path, rows=count - 1, size=size)
    return count


def read_delimited(
    path: Path, anchors: Collection[str], form: Format, verbatim: Collection[str]
) -> Grid:
    """A text table. The `verbatim` columns stay text, and so does any whose marks are in doubt."""
    lines = count_lines(path)
    text = _Delimited(path, anchors, form)
    limits.check_size(path, rows=lines - 1, columns=len(text.header))
    width = max((at + 1 for at, name in enumerate(text.header) if name.strip()), default=1)
    with text.body() as stream:
        real, widest = check_lines(stream, text.delimiter, width, text.first, str(path))
    require(real.any(), f"There are no rows below the header of {path}.")
    header = text.header + [""] * (widest - len(text.header))
    kept = text.doubtful() | {at for at, name in enumerate(header) if fold(name) in verbatim}
    columns = text.read(len(header), len(real), range(len(header)), kept)
    if again := [at for at, cells in columns.items() if at not in kept and _unsettled(cells)]:
        columns |= text.read(len(header), len(real), again, again)
    cells = [column if real.all() else column[real] for column in columns.values()]
    mark = text.mark or (marks.UNKNOWN if text.delimiter == ";" else None)
    return Grid(header, cells, real.nonzero()[0] + text.first, mark)


def _unsettled(cells: pd.Series) -> bool:
    """Whether a column was read as numbers in some chunks only, or with a doubtful mark."""
    if not is_float_dtype(cells):
        return bool(cells.dtype == object)
    values = cells.to_numpy()
    return marks.looks_grouped(values[:: len(values) // 10_000 + 1])


class _Delimited:
    """What the first lines show.

    Attributes:
        first: The number of the first row below the header.
        head: The first rows, with numbered columns.
        mark: The decimal mark that most of their numbers show.
    """

    def __init__(self, path: Path, anchors: Collection[str], form: Format) -> None:
        encoding = form.encoding or "utf-8"
        self.encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self.path, self.form, self.first = path, form, 1
        with self.body() as stream:
            lines = list(itertools.islice(stream, HEADER_ROWS))
        if "\0" in "".join(lines[:2]):
            raise UnicodeError("it holds zero bytes")
        require("".join(lines).strip(), f"{path} is empty.")

        def fit(delimiter: str) -> tuple[tuple[int, bool], int]:
            rows = _first_records(iter(lines), delimiter)
            header = rows[find_header(rows, anchors)]
            return header_rank(header, anchors), len(header)

        self.delimiter = max(DELIMITERS, key=fit)
        rows = _first_records(iter(lines), self.delimiter)
        at = find_header(rows, anchors)
        self.header, self.first = rows[at], at + 2
        with self.body() as stream:
            head = itertools.islice(stream, max(20, HEAD_CELLS // max(50, len(self.header))))
            self.head = pd.DataFrame(_first_records(head, self.delimiter), dtype="str")
        cells = pd.Series(self.head.to_numpy().ravel(), dtype="str")
        self.mark = marks.shown_mark(cells.str.strip())

    @contextmanager
    def body(self) -> Iterator[Any]:
        """The file from row `first` on."""
        with get_handle(self.path, "r", encoding=self.encoding, compression="infer") as opened:
            if self.first > 1:
                list(itertools.islice(records(opened.handle, self.delimiter), self.first - 1))
            yield opened.handle

    def doubtful(self) -> set[int]:
        """The columns that reading with the file's mark could get wrong."""
        likely = self.mark or (marks.UNKNOWN if self.delimiter == ";" else ".")
        if likely == (self.form.decimal or self.mark or "."):
            return set()
        return {at for at, cells in self.head.items() if cells.str.contains(r"\d[.,]\d").any()}

    def read(
        self, width: int, rows: int, wanted: Sequence[int], as_text: Collection[int]
    ) -> dict[int, pd.Series]:
        """Some columns of the first `rows` records."""
        words = self.form.missing_words
        with self.body() as stream:
            chunks = pd.read_csv(
                stream,
                sep=self.delimiter,
                names=range(width),
                index_col=False,
                nrows=rows,
                dtype=dict.fromkeys(as_text, "str"),
                na_values={at: [""] if at in as_text else words for at in range(width)},
                keep_default_na=False,
                decimal=self.mark or ".",
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(100, CHUNK_CELLS // width),
            )
            parts: dict[int, list[pd.Series]] = {at: [] for at in wanted}
            for chunk in chunks:
                for at in wanted:
                    parts[at].append(chunk[at])
        return {at: _joined(parts.pop(at)) for at in wanted}


def _first_records(lines: Iterator[str], delimiter: str) -> list[list[str]]:
    """The records in some lines, up to one that is broken. `check_lines` names that one."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(records(lines, delimiter))
    return rows or [[]]


def _joined(parts: list[pd.Series]) -> pd.Series:
    """One column from its chunks. It holds objects if they are of different kinds."""
    if len({is_numeric_dtype(part) and not is_bool_dtype(part) for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    return pd.concat(parts, ignore_index=True)
