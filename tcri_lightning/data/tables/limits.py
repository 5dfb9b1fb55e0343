"""The largest table that is read."""

from tcri_lightning.errors import require

MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
MAX_BYTES = 10_000_000_000


def check_size(file: object, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    """Refuse a file by what is known of it before it is loaded. `size` is its unpacked bytes."""
    for what, count, limit in (
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", rows * columns, MAX_CELLS),
        ("bytes", size, MAX_BYTES),
    ):
        require(
            count <= limit,
            f"{file} has at least {count:,} {what}, and the limit is {limit:,}. Save a part of it.",
        )
