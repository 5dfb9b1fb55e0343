"""A table's environments and targets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.core.spec import Label, Spec
from tcri_lightning.core.tasks import task_of
from tcri_lightning.data.tables import amounts, cells
from tcri_lightning.data.tables.codes import find_codes
from tcri_lightning.data.tables.formats import unpacked
from tcri_lightning.data.tables.sheet import Array, Sheet
from tcri_lightning.errors import listing, require

TaskName = Literal["regression", "classification"]
MAX_NUMBERED_CLASSES = 10
TOTALS = r"(?i)((.+ )?(sub)?totals?|sum|summe|gesamt|average|mean|all|overall):?"


class Target(TypedDict):
    """How the target column was read in training. The fields are those of `Column`."""

    unit: NotRequired[str]
    codes: NotRequired[list[float]]
    range: NotRequired[list[float]]


class Known(NamedTuple):
    """How a target was read in training, and its classes."""

    read: Target
    classes: list[Label]


class Labelled(NamedTuple):
    """The rows that have a target.

    Attributes:
        env: Each row's index into `names`.
        training: The numbers of the rows in training environments.
        y: Each row's number, or its index into `labels`. Several targets have a column and a list
            of labels each.
    """

    sheet: Sheet
    env: Array
    names: list[str]
    training: Array
    y: Tensor
    labels: list[Any] | None
    targets: list[Target]

    def columns(self) -> Array:
        """The targets as numbers, of shape (targets, rows)."""
        return np.asarray(self.y.double().reshape(len(self.y), -1).T.numpy())


def read_labelled(
    sheet: Sheet,
    targets: list[str],
    env: str | None,
    task: TaskName | None,
    trained: Spec | None,
    training_names: Callable[[list[str]], list[str]],
    notes: list[str],
) -> Labelled:
    """Find each row's environment and targets. Rows that are dropped get a note for each kind."""

    def locate(sheet: Sheet) -> tuple[Array, list[str], Array]:
        codes, names = environments(sheet, env)
        return codes, names, np.flatnonzero(marked(codes, names, training_names(names)))

    def drop(sheet: Sheet, rows: Array, note: str) -> Sheet:
        require(not rows.all(), none_labelled(targets))
        if rows.any():
            notes.append(note)
        return sheet.without(rows)

    sheet = sheet.without(_blank(sheet, targets[0]))
    totals = _totals(sheet, targets[0], env)
    sheet = drop(
        sheet, totals, f"Dropped {totals.sum():,} row(s) of totals: {sheet.places(totals)}."
    )
    for target in targets:
        empty = np.asarray(sheet[target].isna())
        sheet = drop(sheet, empty, dropped_note(empty.sum(), target))
    codes, names, training = locate(sheet)
    read: list[Target] = []
    for at, target in enumerate(targets):
        known = known_targets(trained)[at] if trained else None
        coded, found = coded_targets(sheet, target, training, known)
        read.append(found)
        if coded.any():
            written = listing(cells.labels(sheet[target][coded].drop_duplicates()), 5)
            sheet = drop(sheet, coded, dropped_note(coded.sum(), target, written))
            codes, names, training = locate(sheet)
    labels: list[Any] | None = None
    if task_of(trained).regression if trained else _regression(sheet, targets, training, task):
        columns = [numbers(sheet, *pair) for pair in zip(targets, read, strict=True)]
    else:
        classes = [_classes(sheet, target, training) for target in targets]
        columns, labels = [column for column, _ in classes], [own for _, own in classes]
    if len(targets) > 1:
        return Labelled(sheet, codes, names, training, torch.stack(columns, 1), labels, read)
    return Labelled(sheet, codes, names, training, columns[0], labels and labels[0], read)


def none_labelled(targets: list[str]) -> str:
    """The refusal of a table in which every row was dropped."""
    return f"No row has a value in {listing(map(repr, targets))}."


def dropped_note(count: int, target: str, written: str = "") -> str:
    """The note on rows whose target is empty, or is `written` as something that means so."""
    how = f", which is written as {written}" if written else ""
    return f"Dropped {count:,} row(s) with no {target}{how}."


def known_targets(trained: Spec) -> list[Known]:
    """What a model knows of each of its targets."""
    stored = trained["inputs"].get("targets")
    return [
        Known(stored[at].copy() if stored else {}, own["classes"])
        for at, own in enumerate(trained.get("targets", {"": trained}).values())
    ]


def _regression(sheet: Sheet, targets: list[str], training: Array, task: TaskName | None) -> bool:
    tasks = {target: task or infer_task(sheet, target, training) for target in targets}
    kinds = listing(f"{kind} for {target}" for target, kind in tasks.items())
    require(
        len(set(tasks.values())) == 1,
        f"The targets are of different kinds: {kinds}. Set task, or train a model for each kind.",
    )
    return tasks[targets[0]] == "regression"


def numbers(sheet: Sheet, target: str, read: Target) -> Tensor:
    """A target's values. Their unit is checked against `read`, or else entered there."""
    values, unit = amounts.numbers(sheet, target, read.get("unit"))
    if unit:
        read["unit"] = unit
    return torch.tensor(values)


def _blank(sheet: Sheet, target: str) -> Array:
    blank = np.array(sheet[target].isna())
    for column in sheet.columns.values() if blank.any() else ():
        blank &= np.asarray(column.isna())
    return np.zeros_like(blank) if blank.all() else blank


def coded_targets(
    sheet: Sheet, target: str, training: Array, known: Known | None
) -> tuple[Array, Target]:
    """The rows whose target is a lone mark or a code for missing, as `known` or else as found."""
    read: Target = known.read if known else {}
    marks = cells.lone_marks(sheet, target)
    if sheet.form.missing is not None or (known and "codes" not in read):
        return np.zeros_like(marks), read
    values = amounts.parse(sheet, target).values
    if known:
        marks = marks & ~np.asarray(sheet[target].isin(known.classes))
    else:
        read["codes"] = find_codes(values[training])
        usual = values[training][np.isfinite(values[training])]
        usual = usual[~np.isin(usual, read["codes"])]
        if len(usual) and usual.min() < usual.max():
            read["range"] = [float(usual.min()), float(usual.max())]
        marks = np.asarray(cells.present_labels(sheet, target, training).isna())
    codes = [*read["codes"], *(find_codes(values, read["range"]) if "range" in read else [])]
    return marks | np.isin(values, codes), read


def _totals(sheet: Sheet, target: str, env: str | None) -> Array:
    last = np.append(sheet.file[1:] != sheet.file[:-1], True)
    apart = last if env is None else sheet[env].isna().to_numpy()
    found = np.zeros(len(sheet), dtype=bool)
    first = next(iter(sheet.columns.values()))
    if first.dtype == "str":
        named = first.str.fullmatch(TOTALS).to_numpy()
        found |= named & apart & (env is not None or named.sum() <= len(sheet.files))
    if env is not None and sheet[env].dtype == "str":
        counts = sheet[env][sheet[env].str.fullmatch(TOTALS)].value_counts()
        found |= sheet[env].isin(counts.index[counts <= len(sheet.files)]).to_numpy()
    values = amounts.parse(sheet, target).values
    for end in np.flatnonzero(last):
        above = values[:end][sheet.file[:end] == sheet.file[end]]
        above = above[np.isfinite(above)]
        if len(above) > 3 and values[end] > 2 * np.abs(above).max():
            found[end] |= np.isclose(values[end], above.sum(), rtol=1e-4, atol=0)
    return found


def environments(sheet: Sheet, env: str | None) -> tuple[Array, list[str]]:
    """Each row's index into the environments' names. Without a column, these name the files."""
    if env is None:
        paths = [unpacked(Path(file)) for file in sheet.files]
        for names in ([p.stem for p in paths], [p.parent.name for p in paths], sheet.files):
            if len(set(names)) == len(names):
                break
        return sheet.file, names
    column, typed = sheet[env], sheet.as_typed(env)
    if typed.dtype == "str":
        column = column.mask(typed == "NA", "NA")  # It may well be North America.
    sheet.refuse(
        env,
        column.isna(),
        "names no environment. Fill it in or remove the row. If it stands on a record's first row "
        "only, name the records' column as the group.",
    )
    codes, names = cells.distinct_labels(column)
    usual = cells.usual_spellings(codes, names, np.arange(len(codes)))[codes]
    if (twins := usual != codes).any():
        problem = f"differs from {names[usual[twins][0]]!r} only in case or spacing."
        sheet.refuse(env, twins, f"{problem} Spell them alike.")
    return codes, names


def infer_task(sheet: Sheet, target: str, training: Array) -> TaskName:
    """Classes are text, two values, or up to ten whole numbers that count from 0 or 1."""
    if not amounts.are_numbers(sheet, target, training):
        return "classification"
    values = amounts.numbers(sheet, target)[0]
    levels, counts = np.unique(values[training], return_counts=True)
    odd = counts == 1
    if odd.sum() == 1 and len(levels) > 2 and counts[~odd].min() >= 10:
        sheet.refuse(
            target,
            (values == levels[odd]) & (_are_classes(levels[~odd]) != _are_classes(levels)),
            "is the only cell that is not one of the classes. Correct it, or set task.",
        )
    return "classification" if _are_classes(levels) else "regression"


def _are_classes(levels: Array) -> bool:
    counted = len(levels) <= MAX_NUMBERED_CLASSES and levels[0] in (0, 1)
    return len(levels) == 2 or bool(counted and (np.diff(levels) == 1).all())


def _classes(sheet: Sheet, target: str, training: Array) -> tuple[Tensor, list[Label]]:
    codes, labels = spell_classes(*cells.distinct_labels(sheet[target]), training)
    return torch.from_numpy(codes), labels


def spell_classes(codes: Array, names: list[str], training: Array) -> tuple[Array, list[Label]]:
    """Each row's index into the labels. Spellings that differ in case are one class."""
    codes = cells.usual_spellings(codes, names, training).astype(codes.dtype)[codes]
    whole = pd.Series(names).str.fullmatch(r"0|-?[1-9]\d{0,17}")
    as_numbers = whole[pd.unique(codes[training])].all()
    found: list[Label] = [int(n) if as_numbers and whole[at] else n for at, n in enumerate(names)]
    return codes, found


def marked(codes: Array, names: list[str], wanted: list[str]) -> Array:
    """Whether each row is in one of the `wanted` environments."""
    return np.asarray(np.isin(names, wanted)[codes])


def members(codes: Array, names: list[str]) -> dict[str, Tensor]:
    """The row numbers in each environment."""
    order = torch.from_numpy(
        np.argsort(codes.astype(np.min_scalar_type(len(names))), kind="stable")
    )
    counts = np.bincount(codes, minlength=len(names)).tolist()
    return dict(zip(names, order.split(counts), strict=True))
