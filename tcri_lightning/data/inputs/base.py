"""How a user's new files become a trained model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeAlias

import pandas as pd
import torch
from torch import Tensor, nn

from tcri_lightning.core.spec import Spec
from tcri_lightning.data.rows import LazyInputs
from tcri_lightning.data.tables.parts import Part
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format, Sheet, fold
from tcri_lightning.errors import require
from tcri_lightning.progress import slow_progress

Source: TypeAlias = str | Path | pd.DataFrame
_KINDS: dict[str, type["Inputs"]] = {}


class Request(NamedTuple):
    """What to read, and how. `predict` describes the fields."""

    source: Source
    carry: Sequence[str]
    form: Format
    allow_unseen: bool = False
    image_root: str | Path | None = None
    part: Part | None = None
    """If set, the only rows of the source to read."""

    @classmethod
    def of(
        cls,
        source: Source,
        carry: Sequence[str] = (),
        allow_unseen: bool | None = None,
        image_root: str | Path | None = None,
        **form: Any,
    ) -> "Request":
        """A request from the options as a user names them."""
        return cls(source, carry, Format(**form), bool(allow_unseen), image_root)

    def sheet(self, needed: Sequence[str], text: Sequence[str] = ()) -> Sheet:
        """The source as a table that has the `needed` columns, with some read as `text`."""
        source = self.part or self.source
        return read_sheet(source, needed, self.form, [*text, *self.carry], same_columns=False)

    def carried(self, sheet: Sheet) -> dict[str, Any]:
        """The columns to copy, as they were typed or as the DataFrame holds them."""
        frame = self.source if isinstance(self.source, pd.DataFrame) else pd.DataFrame()
        own = {fold(name): cells.reset_index(drop=True) for name, cells in frame.items()}
        keys = map(sheet.key, self.carry)
        return {sheet.names[key]: own.get(key, sheet.typed[key]) for key in keys}


class Cells(NamedTuple):
    """Flat inputs, column by column, as a check of the new rows needs them.

    Attributes:
        values: Shape (rows, columns), as `Inputs.module` takes them.
        names: The columns.
        strays: By column, the values of `NewData.far`, which are NaN in `values`.
        unseen: By column, the rows of each category that training never saw.
        groups: The number of groups among the rows, if they name any.
        places: Says where in the user's files the rows of a mask are.
    """

    values: Tensor
    names: Sequence[str]
    strays: Mapping[str, Any] = {}
    unseen: Mapping[str, Mapping[str, int]] = {}
    groups: int | None = None
    places: Callable[[Any], str] | None = None


class NewData(NamedTuple):
    """Batches for `Inputs.module`, the columns to copy into the output, and notes for the user.

    Attributes:
        far: By column, the rows whose value was too far from training's to use.
        cells: The same rows as the batches, if inputs are flat.
        images: The same rows, to read in any order, if they are image files.
    """

    batches: Iterable[Tensor]
    carried: dict[str, Any]
    notes: Sequence[str] = ()
    far: Mapping[str, Any] = {}
    cells: Cells | None = None
    images: LazyInputs | None = None

    @property
    def rows(self) -> int | None:
        """How many there are, if that is known before the batches are read."""
        if self.cells:
            return len(self.cells.values)
        return len(self.carried["path"]) if self.images else None

    def counted(self, title: str) -> Iterator[Tensor]:
        """The batches, with a progress bar if they take long."""
        with slow_progress(title, total=self.rows, unit=" rows") as bar:
            for batch in self.batches:
                yield batch
                bar.update(len(batch))

    def as_written(self) -> Tensor:
        """The cells, with the values that were too far to use."""
        assert self.cells is not None
        values = self.cells.values.clone() if self.far else self.cells.values
        for at, name in enumerate(self.cells.names if self.far else ()):
            if name in self.far:
                values[self.far[name], at] = values.new_tensor(self.cells.strays[name])
        return values


class Inputs(ABC):
    """One kind of input. A source fits its `state` in `fit_inputs`, and checkpoints keep that."""

    kind: ClassVar[str]
    meaning: ClassVar[str]
    """What an exported model takes, in words."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    def __init__(self, spec: Spec) -> None:
        self.spec, self.state = spec, spec["inputs"]

    def module(self, frozen: dict[str, Tensor]) -> nn.Module:
        """What stands between a batch of `read` and the model."""
        return nn.Identity()

    def preparing(
        self, frozen: dict[str, Tensor], device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        """What turns a batch of `read` into the model's inputs on a device."""
        module = self.module(frozen).to(device)
        return lambda batch: module(batch.to(device))

    def split(self, request: Request) -> tuple[int | None, Iterable[Request]]:
        """A request's rows if that is known, and requests for parts that each fit in memory."""
        return None, [request]

    @abstractmethod
    def read(self, request: Request) -> NewData:
        """Read new rows."""

    @abstractmethod
    def example(self) -> Tensor:
        """Two rows of what `module` takes."""

    def describe(self) -> dict[str, Any]:
        """What an exported model's caller needs to know."""
        return {"columns": self.spec["columns"], "kinds": {}, "categories": {}}


def inputs_of(spec: Spec) -> Inputs:
    """The inputs that a description stands for."""
    kind = spec["inputs"].get("kind")
    require(kind in _KINDS, f"No class reads inputs of the kind {kind!r}. Import yours first.")
    return _KINDS[spec["inputs"]["kind"]](spec)
