"""Parquet files, read a chunk of rows or a few columns at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from tcri_lightning.data.tables import formats, limits
from tcri_lightning.data.tables.sheet import fold

CHUNK_CELLS = 2**23
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2**12, 2**19


class ParquetTable:
    """One file, of which only the footer is read until rows are asked for.

    Attributes:
        rows: How many it has.
        fields: Its columns' names.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with formats.reading(path):
            self._footer = parquet.read_metadata(path)
            self.fields: list[str] = self._footer.schema.to_arrow_schema().names
        self.rows: int = self._footer.num_rows
        self._named = {fold(name): name for name in self.fields}
        limits.check_size(path, columns=len(self.fields))

    def batches(
        self, names: Collection[str] | None = None, size: int | None = None
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each chunk's first row and cells: of all columns, or those of `names` that there are."""
        fields = None
        if names is not None:
            keys = dict.fromkeys(map(fold, names))
            fields = [self._named[key] for key in keys if key in self._named]
        fitting = CHUNK_CELLS // len(fields or self.fields)
        size = size or min(MAX_CHUNK_ROWS, max(MIN_CHUNK_ROWS, fitting))
        # Without a buffer, a whole row group would be loaded, however large.
        options = {"metadata": self._footer, "buffer_size": 2**16, "pre_buffer": False}
        start = 0
        with formats.reading(self.path), parquet.ParquetFile(self.path, **options) as file:
            for batch in file.iter_batches(size, columns=fields):
                yield start, batch
                start += len(batch)


def parquet_tables(source: object) -> list[ParquetTable]:
    """The tables at a path if they are all Parquet files, and otherwise none."""
    paths = formats.find_tables(source) if isinstance(source, str | Path) else []
    if any(path.suffix.lower() != ".parquet" or not path.is_file() for path in paths):
        return []
    return [ParquetTable(path) for path in paths]
