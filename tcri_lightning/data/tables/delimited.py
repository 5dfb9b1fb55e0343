"""Finding the header, the delimiter and the decimal mark of a text file, and reading it."""

import codecs
import csv
import functools
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from tcri_lightning.data.tables import limits, marks
from tcri_lightning.data.tables.grid import HEADER_ROWS, Grid, find_header, header_rank
from tcri_lightning.data.tables.lines import Lines, check_lines, records
from tcri_lightning.data.tables.sheet import Format, fold
from tcri_lightning.errors import require

DELIMITERS = ",;\t|"
HEAD_CELLS = 100_000
HEAD_CHARACTERS = 2**19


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
        found = check_lines(stream, text.delimiter, width, text.first, str(path))
    real = found.real
    require(real.any(), f"There are no rows below the header of {path}.")
    header = text.header + [""] * (found.widest - len(text.header))
    kept = text.doubtful() | {at for at, name in enumerate(header) if fold(name) in verbatim}
    columns = text.read(len(header), found, kept)
    if again := [at for at, cells in columns.items() if at not in kept and _unsettled(cells)]:
        columns |= text.read(len(header), found, set(again), only=again)
    cells = list(columns.values())
    mark = text.mark or (marks.UNKNOWN if text.delimiter == ";" else None)
    return Grid(header, cells, real.nonzero()[0] + text.first, mark)


def _unsettled(cells: pd.Series) -> bool:
    """Whether a column was read as numbers in some chunks only, or with a doubtful mark."""
    if cells.dtype.kind != "f":
        return bool(cells.dtype == object)
    values = cells.to_numpy()
    return marks.looks_grouped(values[:: len(values) // 10_000 + 1])


class _Delimited:
    """What the first lines show.

    Attributes:
        first: The number of the first row below the header.
        head: The first rows' cells, by their column's number.
        mark: The decimal mark that most of their numbers show.
    """

    def __init__(self, path: Path, anchors: Collection[str], form: Format) -> None:
        encoding = form.encoding or "utf-8"
        self.encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self.path, self.form, self.first = path, form, 1
        with self.body() as stream:
            lines = stream.readlines(HEAD_CHARACTERS)[:HEADER_ROWS]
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
            rows = _first_records(head, self.delimiter)
        places = np.concatenate([np.arange(len(row)) for row in rows])
        self.head = pd.Series(list(itertools.chain(*rows)), index=places, dtype="str")
        self.mark = marks.shown_mark(self.head.str.strip())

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
        return set(self.head.index[self.head.str.contains(r"\d[.,]\d")].tolist())

    def read(
        self, width: int, lines: Lines, as_text: Collection[int], only: Sequence[int] | None = None
    ) -> dict[int, pd.Series]:
        """All columns or `only` some, of the records that are rows.

        A column holds objects if pandas took it for numbers in some of its chunks only.
        """
        mixed = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
        real, below_one_line = lines.real, self.first == 2 and "".join(self.header).isprintable()
        with self.body() as stream, mixed:
            # Given a whole file by its path, pandas reads it with several threads.
            whole = below_one_line and lines.to_the_end and real.all()
            frame = pd.read_csv(
                self.path.absolute() if whole else stream,
                encoding=self.encoding,
                skiprows=int(whole),
                nrows=None if whole else len(real),
                sep=self.delimiter,
                names=range(width),
                index_col=False,
                # Behind a space, which a sheet strips, an NA in text stays as it was typed.
                converters=dict.fromkeys(as_text, functools.cache(" ".__add__)),
                na_values=self.form.missing_words,
                keep_default_na=False,
                decimal=self.mark or ".",
                skipinitialspace=True,
                skip_blank_lines=False,
            )
        frame = frame if only is None else frame[only]
        return dict((frame if real.all() else frame[real].reset_index(drop=True)).items())


def _first_records(lines: Iterator[str], delimiter: str) -> list[list[str]]:
    """The records in some lines, up to one that is broken. `check_lines` names that one."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(records(lines, delimiter))
    return rows or [[]]
