"""The cache of features: files of a few images each, which any number of processes fill together.

They agree through a lock for each file, and so need no process group, and never wait for a process
that has not started or has died.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import filelock
import numpy as np

from tcri_lightning.files import replacing
from tcri_lightning.progress import slow_progress
from tcri_lightning.seeds import derive

Shard = dict[str, np.ndarray]
"""Values by name, with images first. `keys` says which images."""
PATIENCE = 600
"""Seconds to wait for another process's shard, before making it too."""
_ROUNDED = "rounded-"


@dataclass(frozen=True)
class Shards:
    """A folder of them.

    Attributes:
        folder: One for each recipe.
        rounded: Whether features in half precision will do. Others never see those.
    """

    folder: Path
    rounded: bool

    def stored(self, keys: np.ndarray) -> list[Shard]:
        """What the readable shards hold of these images."""
        files, wanted = sorted(self.folder.glob("*.npz")), set(keys.tolist())
        usable = [file for file in files if self.rounded or not file.name.startswith(_ROUNDED)]
        shown = slow_progress("Reading cached features", iterable=usable, unit="file")
        return [shard for file in shown if (shard := _read(file, wanted))]

    def fill(self, parts: Sequence[np.ndarray], make: Callable[[int], Shard]) -> Iterator[Shard]:
        """A shard for each array of keys, in any order: another process's, or else `make`'s."""
        busy = []
        for at, keys in enumerate(parts):
            if shard := self._obtain(keys, partial(make, at), wait=False):
                yield shard
            else:
                busy.append(at)
        for at in busy:
            yield self._obtain(parts[at], partial(make, at), wait=True)

    def _obtain(self, keys: np.ndarray, make: Callable[[], Shard], wait: bool) -> Shard:
        """Empty if another process is making it, unless we wait."""
        file = self.folder / f"{_ROUNDED if self.rounded else ''}{derive(*keys.tolist()):016x}.npz"
        lock = file.with_suffix(".lock")
        with ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(lock, timeout=PATIENCE if wait else 0))
            except filelock.Timeout:
                if not wait:
                    return {}
            except (OSError, NotImplementedError):
                pass  # Without locks, work is only done twice.
            if not (shard := _read(file, set(keys.tolist()))):
                shard = make() | {"keys": keys}
                with replacing(file) as partial_file, partial_file.open("wb") as stream:
                    np.savez(stream, allow_pickle=False, **shard)
        with suppress(OSError):
            lock.unlink()
        return shard


def _read(file: Path, wanted: set[int]) -> Shard:
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(file) as shard:
        if rows := [at for at, key in enumerate(shard["keys"].tolist()) if key in wanted]:
            return {name: values[rows] for name, values in shard.items()}
    return {}
