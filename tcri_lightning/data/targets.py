"""What the training environments say about the target."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from tcri_lightning.data.rows import Rows, compact_dtype
from tcri_lightning.errors import require
from tcri_lightning.functional.outliers import usual_range
from tcri_lightning.types import Label, Spec

MAX_CLASSES = 2_000


def find_classes(envs: dict[str, Rows], labels: Sequence[Label] | None) -> list[Label]:
    """The sorted labels that occur. Targets index `labels`, or are the labels if it is None."""
    codes = torch.cat([rows.y for rows in envs.values()]).unique().tolist()
    classes = sorted(code if labels is None else labels[code] for code in codes)
    require(
        len(classes) > 1,
        f"Every training row has the class {classes[0]!r}, so there is nothing to learn.",
    )
    require(
        len(classes) <= MAX_CLASSES,
        f"The target has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
        "If it is a quantity, set the task to regression.",
    )
    return classes


def find_moments(envs: dict[str, Rows]) -> tuple[float, float]:
    """The mean and standard deviation of a regression target."""
    y = torch.cat([rows.y for rows in envs.values()]).double()
    require(y.max() > y.min(), "The target is the same in every training row: nothing to learn.")
    return float(y.mean()), float(y.std())


def find_limits(envs: dict[str, Rows]) -> list[float]:
    """The interval outside which a regression target is a stray."""
    return list(usual_range(torch.cat([rows.y for rows in envs.values()])))


def unknown_labels(rows: Rows, spec: Spec, labels: Sequence[Label] | None) -> list[Label]:
    """The label of each row whose class training never saw."""
    if spec["task"] == "regression":
        return []
    codes = rows.y[encode_targets(rows, spec, labels).y < 0].tolist()
    return [code if labels is None else labels[code] for code in codes]


def _spelling(label: Label) -> str:
    return " ".join(str(label).lower().split())


def encode_targets(rows: Rows, spec: Spec, labels: Sequence[Label] | None) -> Rows:
    """Rows with targets as batches carry them. A class that training never saw becomes -1."""
    if spec["task"] == "regression":
        return replace(rows, y=rows.y.to(compact_dtype(spec["target_mean"], spec["target_scale"])))
    place = {_spelling(label): index for index, label in enumerate(spec["classes"])}
    codes, which = rows.y.unique(return_inverse=True)
    names = [_spelling(code if labels is None else labels[code]) for code in codes.tolist()]
    return replace(rows, y=torch.tensor([place.get(name, -1) for name in names])[which])
