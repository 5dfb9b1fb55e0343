"""What stands between new rows and a prediction that would mislead."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.core.spec import reads_features
from tcri_lightning.data.inputs import NewData
from tcri_lightning.errors import listing, require
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.shift.adapter import SHIFTING
from tcri_lightning.shift.features import coordinates
from tcri_lightning.shift.profile import Profile
from tcri_lightning.shift.units import Conversion

FAR = "far_inputs"
WHOLE_INPUT = "input"
"""What `far_inputs` holds for an image, or another input without columns."""
MAX_NAMED = 10


def units_text(values: Tensor, usual: float, conversion: Conversion) -> str:
    """Why a column seems to be in other units, given training's median."""
    median, gain = float(values[values != 0].nanmedian()), conversion.gain
    if conversion.offset:
        why = f"as with {conversion.name}"
    else:
        why = f"about {max(gain, 1 / gain):,.1f} times {'larger' if gain > 1 else 'smaller'}"
        why += f", as between {conversion.name}" if conversion.name else ""
    return f"looks like other units: its median is {median:.4g} and training's {usual:.4g}, {why}."


class Guard:
    """Judges one file's rows by a model's summaries of its training sites.

    Attributes:
        notes: What the user should know.
        other_units: By column that is plainly in other units, a message that says so.
        empty_rows: How many rows were left without a prediction.
    """

    def __init__(self, model: Fitted, new: NewData) -> None:
        self.model, self.new, self.empty_rows = model, new, 0
        self.notes: list[str] = []
        self.other_units: dict[str, str] = {}
        self._far: dict[str, Any] = dict(new.far)
        self._ignored = self._ignored_columns()
        if new.cells is None or "columns" not in model.profile:
            return
        profile, names, cells = (
            Profile(**model.profile["columns"]),
            new.cells.names,
            new.as_written(),
        )
        for at, conversion in profile.conversions(cells).items():
            said = (
                f"Column {names[at]!r} {units_text(cells[:, at], profile.median(at), conversion)}"
            )
            if at in self._ignored:
                self.notes.append(f"{said} The model does not read it.")
            else:
                self.other_units[names[at]] = said
        for at, far in profile.far(cells).items():
            if at not in self._ignored:
                self._far[names[at]] = far.numpy() | self._far.get(names[at], False)
        self._far = {name: self._far[name] for name in names if name in self._far}
        blank = set(np.flatnonzero(np.isnan(cells.numpy()).all(0)).tolist()) - set(self._ignored)
        if lost := [names[at] for at in sorted(blank) if names[at] not in new.cells.unseen]:
            self.notes.append(f"No row has a value in {listing(lost)}.")

    def _ignored_columns(self) -> list[int]:
        """The columns that training dropped, unless an adaptation reads them."""
        cells, adapted = self.new.cells, self.model.adapted
        if not cells or (adapted and adapted.adapter and SHIFTING in adapted.adapter.reads):
            return []
        dropped = set(self.model.dropped)
        return [at for at, name in enumerate(cells.names) if name in dropped]

    def refuse_units(self, allowed: bool) -> None:
        """Refuse columns that are plainly in other units, or only note them."""
        said = list(self.other_units.values())[:MAX_NAMED]
        if rest := list(self.other_units)[MAX_NAMED:]:
            said.append(f"So do {listing(rest)}.")
        remedy = (
            "Convert to the units of training. If the values are right as they are, add "
            "--allow_units true (from Python, allow_units=True)."
        )
        require(allowed or not said, "\n".join([*said, remedy]))
        self.notes += said

    @contextmanager
    def watching(self, batches: Iterator[Tensor]) -> Iterator[Iterator[Tensor]]:
        """Place inputs without columns by their features, while the model predicts them."""
        if "features" not in self.model.profile:
            yield batches
            return
        known, far = self.model.profile["features"], []

        def place(features: Tensor) -> Tensor:
            far.append(coordinates(features.detach(), known["axes"])[:, 0] > known["reach"])
            return features

        if reads_features(self.model.spec):
            yield map(place, batches)
        else:
            head = self.model.network.head
            with head.register_forward_pre_hook(lambda _, given: place(given[0])):
                yield batches
        if (marks := torch.cat(far)).any():
            self._far[WHOLE_INPUT] = marks.numpy()

    @cached_property
    def empty(self) -> Any:
        """A mask of the rows that have no value in any column that the model reads."""
        if self.new.cells is None:
            return np.zeros(0, dtype=bool)
        missing = np.isnan(self.new.cells.values.numpy())
        missing[:, self._ignored] = True
        return missing.all(1)

    def without_empty_rows(self, made: dict[str, Any]) -> dict[str, Any]:
        """An output's columns, with nothing in the rows that are `empty`."""
        empty = self.empty
        self.empty_rows = int(empty.sum())
        if not self.empty_rows:
            return made
        self.notes.append(
            f"{self.empty_rows:,} row(s) have no usable input, and get no prediction"
            f"{self._where(empty)}."
        )
        columns = {name: pd.Series(values) for name, values in made.items()}
        # Whole numbers and truth values need a type that can be missing and stay what they are.
        return {
            name: (column.convert_dtypes() if column.dtype.kind in "iub" else column).mask(empty)
            for name, column in columns.items()
        }

    def far(self) -> pd.DataFrame:
        """For each column that has any, which rows lie far outside training's."""
        return pd.DataFrame(self._far)

    def flags(self) -> dict[str, Any]:
        """The column `far_inputs`, if any row needs it."""
        if not self._far:
            return {}
        marks = self.far()
        rows = marks.any(axis=1).to_numpy()
        self.notes.append(
            f"{rows.sum():,} row(s) lie far outside the training data, and {FAR} marks them"
            f"{self._where(rows)}."
        )
        named = np.full(len(marks), "", dtype=object)
        for name, own in self._far.items():
            named[own] = np.where(named[own] == "", name, named[own] + f"; {name}")
        return {FAR: pd.Series(named, dtype="str")}

    def _where(self, rows: Any) -> str:
        cells = self.new.cells
        return f": {cells.places(rows)}" if cells and cells.places else ""
