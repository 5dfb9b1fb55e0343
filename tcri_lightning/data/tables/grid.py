"""One file's cells below its header, as its reader gives them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pandas as pd

from tcri_lightning.data.tables.sheet import Array, fold

HEADER_ROWS = 100


class Grid(NamedTuple):
    """A header, a column for each of its cells, the rows' numbers, and the usual decimal mark.

    The columns' index counts from 0.
    """

    header: Sequence[object]
    columns: list[pd.Series]
    rows: Array
    mark: str | None = None


def header_rank(cells: Sequence[object], anchors: Collection[str]) -> tuple[int, bool]:
    """How much a row looks like the header, which names the `anchors`."""
    filled = {fold(cell) for cell in cells if isinstance(cell, str) or not pd.isna(cell)} - {""}
    return len(filled & set(map(fold, anchors))), len(filled) > 1


def find_header(rows: Sequence[Sequence[object]], anchors: Collection[str]) -> int:
    """The index of the first row that looks most like the header."""
    perfect, ranks = (len(set(map(fold, anchors))), True), []
    for row in rows[:HEADER_ROWS]:
        ranks.append(header_rank(row, anchors))
        if ranks[-1] == perfect:
            break
    return ranks.index(max(ranks))
