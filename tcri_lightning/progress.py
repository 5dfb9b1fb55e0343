"""Progress: a bar on a terminal, and in a log a few plain lines."""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

DELAY = 2
"""Seconds that work may take without showing any."""
LONGEST_SILENCE = 60


def progress(title: str, **options: Any) -> Any:
    """A tqdm bar on standard error. Of several ranks, only the first shows it."""
    if any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID")):
        options["disable"] = True
    if sys.stderr.isatty():
        # On a terminal that reports no size, tqdm's own guess would hide every bar.
        columns, lines = shutil.get_terminal_size()
        return tqdm(desc=title, mininterval=0.2, ncols=columns - 1, nrows=lines, **options)
    return _Logged(title, **options)


def slow_progress(title: str, **options: Any) -> Any:
    """`progress` for work that is mostly quick. It shows only once that has taken a while."""
    return progress(title, delay=DELAY, leave=False, **options)


@contextmanager
def working(title: str) -> Iterator[None]:
    """Count the seconds of work that has no steps to count, once it has taken a while."""
    done = threading.Event()

    def tick() -> None:
        if done.wait(DELAY):
            return
        with progress(title, bar_format="{desc}: {n} s", initial=DELAY, leave=False) as bar:
            if not sys.stderr.isatty() and not bar.disable:
                bar.refresh()
            while not done.wait(1):
                bar.update()

    ticking = threading.Thread(target=tick, daemon=True)
    ticking.start()
    try:
        yield
    finally:
        done.set()
        ticking.join()


class _Lines:
    """Writes each state of a bar as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class _Logged(tqdm):  # type: ignore[type-arg]
    """Says nothing of quick work, and of long work ever more rarely."""

    def __init__(self, title: str, **options: Any) -> None:
        options |= {"delay": DELAY, "mininterval": DELAY, "miniters": 0, "smoothing": 0}
        super().__init__(desc=title, file=_Lines(), ncols=0, position=0, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self.mininterval = min(2 * self.mininterval, LONGEST_SILENCE)
        super().display(msg, pos)
