"""Rows of one or more files, which remember where they came from."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tcri_lightning.core.spec import MISSING
from tcri_lightning.errors import UserError, listing, unknown

Array = NDArray[Any]


def fold(name: object) -> str:
    """A column's name without the differences that do not matter: case and spacing."""
    return " ".join(str(name).split()).casefold()


@dataclass(frozen=True)
class Format:
    """What a file cannot always say about itself. `Table` describes the fields."""

    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    missing: Sequence[str | int | float] | None = None

    @cached_property
    def missing_codes(self) -> list[float]:
        """The numbers among `missing_words`."""
        number = r"[-+]?\d+\.?\d*(e[-+]?\d+)?"
        return [float(word) for word in self.missing_words if re.fullmatch(number, word)]

    @property
    def missing_words(self) -> list[str]:
        """The texts that stand for no value."""
        return ["", *map(str, MISSING if self.missing is None else self.missing)]


@dataclass(frozen=True)
class Sheet:
    """Columns of numbers, dates or stripped text, with missing cells as NA.

    Attributes:
        columns: By folded name. Numbers in text have a decimal point and no thousands marks.
        names: Each column's name as the user wrote it, by folded name.
        files: The files' names.
        file: Each row's index into `files`.
        row: Each row's number in its file, as a spreadsheet shows it.
        form: How the files were read.
        marks: For each file, the decimal mark that its numbers show, if any.
        typed: The cells of some columns as they were typed.
        faults: By column, why it cannot be used at all.
        doubts: By column, why it cannot be used as numbers.
    """

    columns: dict[str, pd.Series]
    names: dict[str, str]
    files: list[str]
    file: Array
    row: Array
    form: Format
    marks: list[str | None]
    typed: dict[str, pd.Series] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row)

    def key(self, name: str) -> str:
        """The folded name of a column that must exist."""
        if (key := fold(name)) not in self.columns:
            raise unknown("column", name, self.names.values(), listing(self.files, 3))
        return key

    def __getitem__(self, name: str) -> pd.Series:
        if fault := self.faults.get(key := self.key(name)):
            raise UserError(fault)
        return self.columns[key]

    def as_typed(self, name: str) -> pd.Series:
        """A column that was read verbatim."""
        return self.typed[self.key(name)]

    def without(self, dropped: Array) -> "Sheet":
        """The rows that the mask does not mark."""
        if not dropped.any():
            return self
        columns, typed = (
            {key: cells[~dropped].reset_index(drop=True) for key, cells in part.items()}
            for part in (self.columns, self.typed)
        )
        file, row = self.file[~dropped], self.row[~dropped]
        return replace(self, columns=columns, typed=typed, file=file, row=row)

    def where(self, index: int) -> str:
        """A row's file and number."""
        return f"{self.files[self.file[index]]}, row {self.row[index]}"

    def places(self, marked: Array) -> str:
        """The first few rows that a mask marks."""
        rows = np.flatnonzero(marked)
        more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
        return "; ".join(map(self.where, rows[:3].tolist())) + more

    def complaint(self, name: str, bad: Iterable[bool], problem: str) -> str | None:
        """A message that points to the first of the cells that `bad` marks, if any."""
        if not len(places := np.flatnonzero(np.asarray(bad))):
            return None
        cell = self.columns[fold(name)].iloc[places[0]]
        shown = "the cell" if pd.isna(cell) else repr(str(cell)[:60])
        others = f" ({len(places) - 1:,} more like it)" if len(places) > 1 else ""
        column = self.names[fold(name)]
        return f"{self.where(places[0])}, column {column!r}{others}: {shown} {problem}"

    def refuse(self, name: str, bad: Iterable[bool], problem: str) -> None:
        """Raise the `complaint`, if there is one."""
        if message := self.complaint(name, bad, problem):
            raise UserError(message)
