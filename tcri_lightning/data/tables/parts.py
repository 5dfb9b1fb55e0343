"""Parquet files that are too large to read at once, a part at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from tcri_lightning.data.tables import formats, limits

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
    paths = [] if isinstance(source, pd.DataFrame) else formats.find_tables(source)
    if any(path.suffix.lower() != ".parquet" for path in paths):
        return {}
    rows, cells = {}, 0
    for path in paths:
        with formats.reading(path):
            stored = parquet.read_metadata(path)
        limits.check_size(path, columns=stored.num_columns)
        rows[path], cells = stored.num_rows, cells + stored.num_rows * stored.num_columns
    return rows if cells > WHOLE_CELLS else {}


def read_parts(path: Path) -> Iterator[Part]:
    """A Parquet file's rows, in parts of about one size."""
    # Without a buffer, a whole row group would be loaded, however large.
    with (
        formats.reading(path),
        parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file,
    ):
        rows, start = file.metadata.num_rows, 0
        count = rows * file.metadata.num_columns // PART_CELLS + 1
        for batch in file.iter_batches(rows // count + 1):
            yield Part(pa.Table.from_batches([batch]).to_pandas(), str(path), start)
            start += len(batch)
