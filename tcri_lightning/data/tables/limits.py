"""The largest table that is read, and the largest that is loaded."""

from tcri_lightning.errors import require

MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
MAX_BYTES = 10_000_000_000
LOADED_ROWS, LOADED_CELLS = 2_000_000, 50_000_000
"""Parquet files with more are read a chunk at a time."""
FEW_ROWS = 50_000
"""So few rows gain nothing from chunks, however wide they are."""


def check_size(file: object, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    """Refuse a file by what is known of it before it is loaded. `size` is its unpacked bytes."""
    part, parquet = "Save a part of it.", "Save it as Parquet, which need not fit in memory."
    for what, count, limit, remedy in (
        ("rows", rows, MAX_ROWS, part),
        ("columns", columns, MAX_COLUMNS, part),
        ("cells", rows * columns, MAX_CELLS, parquet),
        ("bytes", size, MAX_BYTES, parquet),
    ):
        require(
            count <= limit,
            f"{file} has at least {count:,} {what}, and the limit is {limit:,}. {remedy}",
        )


def is_large(rows: int, columns: int) -> bool:
    """Whether Parquet files of this size in all are read a chunk at a time."""
    return rows > LOADED_ROWS or (rows > FEW_ROWS and rows * columns > LOADED_CELLS)
