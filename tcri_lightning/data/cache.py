"""What took long to work out, kept on disk as plain facts and mapped arrays."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from numpy.typing import NDArray

from tcri_lightning.data.mapped import MappedRows
from tcri_lightning.errors import UserError, require
from tcri_lightning.progress import progress
from tcri_lightning.seeds import derive

MAX_BYTES = 20 * 10**9
"""Beyond this, the entries that have gone unused the longest make room for a new one."""
_INDEX, _PARTIAL = "entry.json", "tcri-partial"
_ENTRY = re.compile(r"tcri-[0-9a-f]{16}")


class Entry(NamedTuple):
    """What a builder returned, and the arrays that it wrote, by name."""

    facts: Any
    arrays: dict[str, MappedRows]


class Writer:
    """Writes a new entry's arrays. They are not mapped yet, as a full disk would then crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.layouts: dict[str, tuple[str, list[int]]] = {}

    def append(self, name: str, rows: NDArray[Any]) -> None:
        """Add rows to the end of an array."""
        if len(rows):
            layout = self.layouts.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
            layout[1][0] += len(rows)
            with (self.folder / name).open("ab") as file:
                file.write(rows.ravel().data)


class Cache:
    """A folder of entries. Each appears whole or not at all, and only its owner can read it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()

    def fetch(self, key: object, build: Callable[[Writer], Any], size: int = 0) -> Entry:
        """An entry, which one process builds while any others wait.

        Args:
            key: A value whose `repr` changes whenever the entry would.
            build: Writes the arrays, and returns the facts as JSON can hold them.
            size: About how many bytes the arrays take.
        """
        path = self.folder / f"tcri-{derive(repr(key)):016x}"
        with suppress(OSError, ValueError):
            return _open(path)
        try:
            with self._locked():
                with suppress(OSError, ValueError):
                    return _open(path)
                self._build(path, build, size)
                return _open(path)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror or error}. Make room there, or "
                "set the cache option to another folder."
            ) from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / ".tcri.lock")
        with progress("Waiting for another process to fill the cache", delay=2, unit="s") as bar:
            while not lock.is_locked:
                with suppress(filelock.Timeout):
                    lock.acquire(timeout=1)
                bar.update()
        try:
            yield
        finally:
            lock.release()

    def _build(self, path: Path, build: Callable[[Writer], Any], size: int) -> None:
        partial = self.folder / _PARTIAL
        # What a killed process left, and an entry that could not be opened.
        for stale in (partial, path):
            shutil.rmtree(stale, ignore_errors=True)
        self._make_room(size)
        partial.mkdir(0o700)
        try:
            writer = Writer(partial)
            index = {"facts": build(writer), "arrays": writer.layouts}
            (partial / _INDEX).write_text(json.dumps(index), encoding="utf-8")
            for written in partial.iterdir():
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _make_room(self, size: int) -> None:
        """Processes that have mapped an entry can read on after it has gone."""
        entries = [path for path in self.folder.iterdir() if _ENTRY.fullmatch(path.name)]
        entries.sort(key=lambda path: path.stat().st_mtime_ns)
        sizes = [sum(file.stat().st_size for file in path.glob("*")) for path in entries]
        free = shutil.disk_usage(self.folder).free
        require(
            size <= free + sum(sizes),
            f"The cache needs {size / 1e9:.1f} GB in {self.folder}, and {free / 1e9:.1f} GB are "
            "free. Make room there, or set the cache option to another folder.",
        )
        # An entry that is larger than the limit by itself keeps the small ones that go with it.
        limit = max(MAX_BYTES, 1.5 * size, *(1.5 * each for each in sizes))
        excess = max(sum(sizes) + size - limit, size - free)
        for path, taken in zip(entries, sizes, strict=True):
            if excess > 0:
                shutil.rmtree(path, ignore_errors=True)
                excess -= taken


def _open(path: Path) -> Entry:
    """A missing or cut file raises `OSError` or `ValueError`."""
    index = json.loads((path / _INDEX).read_bytes())
    arrays = {name: MappedRows(path / name, *layout) for name, layout in index["arrays"].items()}
    with suppress(OSError):
        os.utime(path)
    return Entry(index["facts"], arrays)
