"""From a sheet to a model's raw inputs, with an account of each cell that is not taken as is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.collecting import uncollected
from tcri_lightning.core.outliers import isolated
from tcri_lightning.data.tables import cells
from tcri_lightning.data.tables.codes import USUAL, find_codes
from tcri_lightning.data.tables.schema import Column, raw_dtype, raw_values
from tcri_lightning.data.tables.sheet import Array, Sheet
from tcri_lightning.errors import listing
from tcri_lightning.progress import slow_progress

MAX_NOTES = 10
UNSEEN_SHARE = 1 / 3
UNSEEN_ROWS = 5


@dataclass
class Screened:
    """Raw inputs, in which codes for missing, strays and unseen categories are NaN.

    Attributes:
        raw: Shape (rows, columns).
        far: By column, the rows whose value was too far from training's to use.
        strays: By column, those values.
        unseen: By column, the rows of each category that training never saw.
        notes: What the user should know.
        objections: Why scores or predictions on the new rows would mislead.
    """

    raw: Tensor
    far: dict[str, Array] = field(default_factory=dict)
    strays: dict[str, Array] = field(default_factory=dict)
    unseen: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)


@uncollected()
def screen(sheet: Sheet, columns: list[Column], new: Sequence[Array]) -> Screened:
    """Read all columns. `new` has the rows of each environment that training did not see."""
    found = Screened(torch.empty(len(sheet), len(columns), dtype=raw_dtype(columns)))
    for start in slow_progress("Checking cells", iterable=range(0, len(columns), 16), unit="block"):
        block = [_column(sheet, column, new, found) for column in columns[start : start + 16]]
        with np.errstate(over="ignore"):
            stacked = np.array(block, dtype=found.raw.numpy().dtype)
        found.raw[:, start : start + 16] = torch.from_numpy(stacked).T
    return found


def brief(notes: list[str]) -> list[str]:
    """The first of many notes."""
    more = len(notes) - MAX_NOTES
    return notes if more <= 1 else [*notes[:MAX_NOTES], f"There are {more:,} more such notes."]


def _column(sheet: Sheet, column: Column, new: Sequence[Array], found: Screened) -> Array:
    name, values = column["name"], raw_values(sheet, column)
    marks = cells.lone_marks(sheet, name) & np.isnan(values)
    coded = _coded(values, column, new)
    if (marks | coded).any():
        written = cells.labels(sheet[name][marks | coded].drop_duplicates())
        count = (marks | coded).sum()
        found.notes.append(f"{count:,} cell(s) of {name} count as missing: {listing(written, 5)}.")
        values = np.where(coded, np.nan, values)
    if column["kind"] in ("category", "boolean"):
        _report_unseen(sheet, column, np.isnan(values) & ~marks, new, found)
    elif "limits" in column and (far := _far(values, column, new)).any():
        found.far[name], found.strays[name] = far, values[far]
        found.notes.append(
            f"{far.sum():,} cell(s) of {name} lie far from all others, and count as missing: "
            f"{listing(cells.labels(sheet[name][far].head(3)))} ({sheet.places(far)})."
        )
        values = np.where(far, np.nan, values)
    return values


def _coded(values: Array, column: Column, new: Sequence[Array]) -> Array:
    """The cells that hold one of training's codes, or one that a new environment brings."""
    coded = np.zeros(len(values), dtype=bool)
    if "range" not in column:
        return coded
    low, high = column["range"]
    beyond = (values < low) | (values > high)
    if column["codes"]:
        coded[beyond] = np.isin(values[beyond], column["codes"])
    suspects = beyond & ~coded
    if suspects.any():
        usual = np.intersect1d(values[suspects], USUAL)
        coded[suspects] = np.isin(values[suspects], find_codes(usual, column["range"]))
        for rows in new:
            if suspects[rows].any():
                # Beside a wider environment's other values, 99 may be a measurement after all.
                codes = [*column["codes"], *find_codes(values[rows], column["range"])]
                coded[rows] = beyond[rows] & np.isin(values[rows], codes)
    return coded


def _far(values: Array, column: Column, new: Sequence[Array]) -> Array:
    low, high = column["limits"]
    far: Array = (values < low) | (values > high)
    for rows in new if far.any() else ():
        if column["kind"] == "date":
            far[rows] = False  # Later dates are expected, and the trend stays flat there.
        elif far[rows].any():
            far[rows] = isolated(torch.tensor(values[rows]), column["limits"]).numpy()
    if "reach" in column:
        far |= (values < column["reach"][0]) | (values > column["reach"][1])
    return far


def _report_unseen(
    sheet: Sheet, column: Column, unread: Array, new: Sequence[Array], found: Screened
) -> None:
    name = column["name"]
    filled = np.asarray(sheet[name].notna())
    unseen = unread & filled
    if not unseen.any():
        return
    counts = sheet[name][unseen].value_counts()
    found.unseen[name] = {str(label): int(count) for label, count in counts.items()}
    found.notes.append(
        f"{unseen.sum():,} row(s) have a {name} that training never saw, which counts as missing: "
        f"{listing(counts.index, 5)}."
    )
    if not column.get("closed", column["kind"] == "boolean"):
        return
    for rows in new:
        strange = rows[unseen[rows]]
        if len(strange) >= max(UNSEEN_ROWS, UNSEEN_SHARE * filled[rows].sum()):
            values = listing(map(repr, sheet[name].iloc[strange].value_counts().index), 5)
            known = listing(map(repr, column.get("levels", ["yes", "no"])), 5)
            found.objections.append(
                f"{sheet.where(strange[0])}, column {name!r}: {len(strange):,} of {len(rows):,} "
                f"rows hold {values}, and training saw {known}. Spell them as in training. If "
                "they are new categories, set allow_unseen, and they count as missing."
            )
            return


def row_keys(raw: Tensor) -> Array:
    """64 bits for each row, which are equal where the rows are."""
    rng = np.random.default_rng(0)
    keys = np.zeros(len(raw), dtype=np.uint64)
    odd = rng.integers(2**62, size=raw.shape[1], dtype=np.uint64) * 2 + 1
    step = max(1, 2**16 // raw.shape[1])
    for start in range(0, len(raw), step):
        bits = raw[start : start + step].nan_to_num(torch.pi).double().numpy().view(np.uint64)
        keys[start : start + step] = (bits ^ (bits >> 32)) @ odd
    return keys
