"""Targets that cannot be taken as they are: strays, and classes that training never saw."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tcri_lightning.core.outliers import isolated, outside, usual_range
from tcri_lightning.core.spec import Split
from tcri_lightning.core.tasks import Task, kind_of
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import listing, require


def _columns(y: Tensor) -> Tensor:
    return y.reshape(len(y), -1).T


def find_limits(envs: dict[str, Rows]) -> list[list[float]]:
    """For each regression target, the interval outside which it is a stray."""
    y = torch.cat([rows.y for rows in envs.values()])
    return [list(usual_range(column)) for column in _columns(y)] if kind_of(y).regression else []


def drop_far(
    parts: dict[Split, dict[str, Rows]], limits: list[list[float]], where: Callable[[str, int], str]
) -> list[str]:
    """Take the rows with a stray target out of all splits, and return a note if there are any."""
    places = []
    for split, envs in parts.items() if limits else ():
        beyond = isolated if split == "test" else outside
        for name, rows in envs.items():
            columns = _columns(rows.y)
            far = torch.stack([beyond(*pair) for pair in zip(columns, limits, strict=True)])
            for column, row in far.nonzero().tolist():
                places.append(f"{columns[column, row]:g} ({where(name, int(rows.positions[row]))})")
            if far.any():
                envs[name] = rows.subset((~far.any(0)).nonzero()[:, 0])
                require(
                    len(envs[name]),
                    f"The target {places[-1]} lies far from all others, and {name!r} has too few "
                    "rows to spare it. Correct it, or set keep_far.",
                )
    note = (
        f"Dropped {len(places):,} row(s) whose target lies far from all others: "
        f"{listing(places, 5, 500)}. To use them, set keep_far."
    )
    return [note] if places else []


def unknown_labels(envs: dict[str, Rows], task: Task, labels: Any) -> list[str]:
    """A note for each environment that has classes which training never saw."""
    return [
        f"{len(strange):,} of {len(rows):,} rows of {name} have a class that training never saw, "
        f"and count as errors: {listing(dict.fromkeys(strange), 5)}."
        for name, rows in envs.items()
        if (strange := task.unknown_labels(rows.y, labels))
    ]
