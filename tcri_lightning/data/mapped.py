"""Rows in a file that is mapped into memory, of which only a few pages are resident at a time."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

REGION = 2**21
"""Touching one row can make so many bytes around it resident."""
MAX_REGIONS = 32


class MappedRows:
    """An array on disk. Pickling it passes on only its path.

    Processes that map the same file share it in the system's cache. Pages that a process has
    touched count as its own memory, though, so each read gives them back.
    """

    def __init__(self, path: Path, dtype: str, shape: list[int]) -> None:
        self.path, self.dtype, self.shape = path, dtype, shape
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._rows = np.frombuffer(self._map, dtype).reshape(shape)
        self._width = self._rows.strides[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.dtype, self.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: NDArray[np.int64]) -> NDArray[Any]:
        """A copy of the rows with these numbers, which are not negative."""
        found = np.empty((len(index), *self.shape[1:]), self.dtype)
        order, cuts = index.argsort(kind="stable"), []
        if len(index) > MAX_REGIONS:
            regions = index[order] * self._width // REGION
            cuts = list(np.flatnonzero(np.diff(regions))[MAX_REGIONS - 1 :: MAX_REGIONS] + 1)
        for start, stop in zip([0, *cuts], [*cuts, len(index)], strict=True):
            found[order[start:stop]] = self._rows[index[order[start:stop]]]
            self._release()
        return found

    def whole(self) -> NDArray[Any]:
        """A copy of all rows."""
        found, step = np.empty_like(self._rows), max(1, REGION * MAX_REGIONS // self._width)
        for start in range(0, len(found), step):
            found[start : start + step] = self._rows[start : start + step]
            self._release()
        return found

    def _release(self) -> None:
        # Windows has no such call, and takes the pages back when it needs them.
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
