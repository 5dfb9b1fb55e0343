"""Parquet files that are too large to read at once, a part at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from tcri_lightning.data.tables import formats
from tcri_lightning.data.tables.parquet import ParquetTable, parquet_tables

WHOLE_CELLS = 2**25
"""A table of up to so many cells is read at once."""
PART_CELLS = 2**23


class Part(NamedTuple):
    """Some rows of a file, and how many come before them there."""

    frame: pd.DataFrame
    file: str
    start: int


def large_files(source: str | Path | pd.DataFrame) -> dict[Path, int]:
    """The rows of each Parquet file of a source that is to be read in parts. Otherwise nothing."""
    files = parquet_tables(source)
    cells = sum(file.rows * len(file.fields) for file in files)
    return {file.path: file.rows for file in files} if cells > WHOLE_CELLS else {}


def read_parts(path: Path) -> Iterator[Part]:
    """A Parquet file's rows, in parts of about one size."""
    file = ParquetTable(path)
    count = file.rows * len(file.fields) // PART_CELLS + 1
    with formats.reading(path):
        for start, batch in file.batches(size=file.rows // count + 1):
            yield Part(pa.Table.from_batches([batch]).to_pandas(), str(path), start)
