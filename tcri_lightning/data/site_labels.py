"""The labels that some of a new site's rows may have."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.core.outliers import isolated
from tcri_lightning.core.spec import Spec
from tcri_lightning.core.tasks import task_of
from tcri_lightning.core.tasks.imbalance import spelling
from tcri_lightning.data.images import folders
from tcri_lightning.data.inputs import Request, inputs_of
from tcri_lightning.data.tables import cells
from tcri_lightning.data.tables.labelled import read_labelled
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format, Sheet, fold
from tcri_lightning.errors import listing, require


class Labels(NamedTuple):
    """Of `total` rows, those at the positions `rows` have the prepared targets `y`."""

    total: int
    rows: Tensor
    y: Tensor
    notes: list[str]


def target_columns(spec: Spec) -> list[str]:
    """The names of a table's targets, where its description has them."""
    roles = spec["inputs"].get("roles", {})
    return list(spec.get("targets", [])) or [name for name in roles if roles[name] == "target"]


def find_labels(spec: Spec, request: Request, names: Sequence[str], needed: bool) -> Labels | None:
    """The labels in a table's columns, or in the names of the folders that hold images.

    Args:
        spec: The trained model's.
        request: The site's rows.
        names: The columns of the targets.
        needed: Whether it is a mistake if there are no such columns.
    """
    inputs = spec["inputs"]
    path = None if isinstance(request.source, pd.DataFrame) else Path(request.source).expanduser()
    images = inputs["kind"] == "images"
    if path and (path.suffix.lower() in {".npy", *folders.SUFFIXES} or (images and path.is_dir())):
        require(not needed, f"{path} is no table, so it has no column {listing(names)}.")
        classes = set(map(spelling, spec["classes"])) if images and path.is_dir() else set()
        parents = [image.parent for image in folders.find_images(path)] if classes else []
        # The site's own folder may be named anything, even like a class.
        found = [p.name if p != path and spelling(p.name) in classes else None for p in parents]
        return given_labels(spec, found) if any(found) else None
    if request.form.missing is None:
        request = request._replace(form=replace(request.form, missing=inputs.get("missing")))
    anchors = [inputs["column"]] if images else inputs_of(spec).describe()["columns"]
    sheet = request.sheet(anchors, [] if task_of(spec).regression else names)
    if not needed and not any(fold(name) in sheet.columns for name in names):
        return None
    return _read(spec, sheet, list(names))


def given_labels(spec: Spec, values: Any) -> Labels:
    """Labels from a sequence or an array with one entry a row, and None or NaN for no label."""
    frame = pd.DataFrame(values.cpu().numpy() if isinstance(values, Tensor) else values)
    names = list(spec.get("targets", ["label"]))
    require(
        frame.shape[1] == len(names),
        f"labels must have {len(names)} value(s) for each row, and has {frame.shape[1]}.",
    )
    # With a number beside it, a row without a label is still a row.
    frame = frame.set_axis(names, axis=1).assign(**{"#": np.arange(len(frame))})
    return _read(spec, read_sheet(frame, names, Format()), names)


def _read(spec: Spec, sheet: Sheet, names: list[str]) -> Labels:
    task, total = task_of(spec), len(sheet)
    marked = [
        sheet[name].isna() if task.classes else cells.present(sheet, name).isna() for name in names
    ]
    if np.any(marked, axis=0).all():
        return Labels(total, torch.zeros(0, dtype=torch.long), torch.zeros(0), [])
    table = read_labelled(sheet, names, None, None, spec, lambda envs: [], [])
    left, whole = (pd.MultiIndex.from_arrays([s.file, s.row]) for s in (table.sheet, sheet))
    rows, y = torch.tensor(whole.get_indexer(left)), task.prepare(table.y, table.labels)
    usable, notes = task.known(y), []
    if strange := task.unknown_labels(table.y, table.labels):
        said = f"a class that training never saw: {listing(dict.fromkeys(strange), 5)}"
        require(
            usable.any(),
            f"Every label is {said}. Write them as {listing(task.classes)}, or ignore the labels.",
        )
        notes.append(f"Ignored {len(strange):,} label(s) of {said}.")
    for values, limits in zip(table.columns(), spec["target_limits"], strict=False):
        if (far := isolated(torch.tensor(values), limits)).any():
            usable &= ~far
            places = table.sheet.places(far.numpy())
            notes.append(f"Ignored {int(far.sum()):,} label(s) far from all others: {places}.")
    return Labels(total, rows[usable], y[usable], notes)
