"""Batches, whose inputs are a tensor or whatever a user's loader collates."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tcri_lightning.errors import UserError, listing

TARGET_KEYS = ("y", "label", "labels", "target", "targets")


class Batch(NamedTuple):
    """One environment's share of a training step. `y` is a class index or in the user's units."""

    x: Any
    y: Tensor


class EnvBatch(NamedTuple):
    """Rows from any mix of environments. `env` indexes the split's names; -1 marks padding."""

    x: Any
    y: Tensor
    env: Tensor


@dataclass
class FoldBatch:
    """Rows that know their fold, if they are cross-fitted. It unpacks as the other batches do.

    Attributes:
        weights: In a sample, how much each row counts. Each environment's sum to 1.
        beliefs: On request, the probability of each attribute, (rows, values).
        offsets: On request, what to add to the logits in the loss, (rows, classes).
    """

    x: Any
    y: Tensor
    fold: Tensor | None
    env: Tensor | None = None
    weights: Tensor | None = None
    beliefs: Tensor | None = None
    offsets: Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y) if self.env is None else (self.x, self.y, self.env))

    def __getitem__(self, at: int) -> Any:
        return tuple(self)[at]


def fold_of(batch: Any) -> Tensor | None:
    """Each row's fold, if a batch is cross-fitted."""
    return batch.fold if isinstance(batch, FoldBatch) else None


class Stacked(NamedTuple):
    """A training step's rows, with environments first. The last three are as in `FoldBatch`.

    Attributes:
        inputs: Each environment's, in one tensor or in a list.
    """

    names: list[str]
    inputs: Tensor | list[Any]
    y: Tensor
    fold: Tensor | None = None
    beliefs: Tensor | None = None
    offsets: Tensor | None = None

    @classmethod
    def of(cls, step: Mapping[str, Batch | FoldBatch]) -> "Stacked":
        """From each environment's batch."""
        if isinstance(step, Step) and (whole := step.untouched):
            return whole

        def field(name: str) -> Any:
            values = [getattr(part, name, None) for part in step.values()]
            return None if values[0] is None else torch.stack(cast(list[Tensor], values))

        return cls(list(step), [part.x for part in step.values()], *map(field, cls._fields[2:]))

    def part(self, at: int) -> Batch | FoldBatch:
        """One environment's batch."""
        fold, beliefs, offsets = (None if each is None else each[at] for each in self[3:])
        if fold is beliefs is offsets is None:
            return Batch(self.inputs[at], self.y[at])
        return FoldBatch(self.inputs[at], self.y[at], fold, beliefs=beliefs, offsets=offsets)


class Step(MutableMapping[str, Batch | FoldBatch]):
    """A training step: each environment's batch, by name.

    The rows are cut into those batches only when something asks for them, and our methods do not.

    Attributes:
        untouched: The rows, until then.
    """

    def __init__(self, rows: Stacked | Mapping[str, Batch | FoldBatch]) -> None:
        self.untouched = rows if isinstance(rows, Stacked) else None
        if not isinstance(rows, Stacked):
            self._parts = dict(rows)

    @cached_property
    def _parts(self) -> dict[str, Batch | FoldBatch]:
        rows, self.untouched = self.untouched, None
        assert rows is not None
        return {name: rows.part(at) for at, name in enumerate(rows.names)}

    def __getitem__(self, name: str) -> Batch | FoldBatch:
        return self._parts[name]

    def __setitem__(self, name: str, batch: Batch | FoldBatch) -> None:
        self._parts[name] = batch

    def __delitem__(self, name: str) -> None:
        del self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return repr(self._parts)


class Parts(list[Any]):
    """Inputs that cannot be stacked, such as sequences padded to different lengths."""


def join(inputs: Sequence[Any] | Tensor) -> Any:
    """Several batches of inputs as one: stacked if their shapes allow, and otherwise `Parts`."""
    if isinstance(inputs, Tensor):
        return inputs.flatten(0, 1)
    first = inputs[0]
    if _stackable(inputs):
        return torch.cat(list(inputs))
    if isinstance(first, Mapping) and all(_stackable([x[key] for x in inputs]) for key in first):
        return {key: torch.cat([x[key] for x in inputs]) for key in first}
    return Parts(inputs)


def _stackable(values: Sequence[Any]) -> bool:
    return all(isinstance(v, Tensor) and v.shape[1:] == values[0].shape[1:] for v in values)


def unpack(item: Any, labelled: bool = True) -> tuple[Any, Any]:
    """The input and the target of a user's sample or batch.

    It is `(x, y)`, `(x1, x2, ..., y)`, or a mapping with one of `TARGET_KEYS`. A mapping's other
    entries are the input, or are replaced by the only tensor among them.

    Args:
        item: The sample or batch.
        labelled: Whether it must have a target. Otherwise the target may be None.
    """
    if isinstance(item, Mapping):
        key = next((key for key in TARGET_KEYS if key in item), None)
        if key or not labelled:
            x = {name: value for name, value in item.items() if name != key}
            arrays = [value for value in x.values() if getattr(value, "ndim", None) is not None]
            return arrays[0] if len(arrays) == 1 else x, item[key] if key else None
    elif isinstance(item, tuple | list) and len(item) > 1:
        return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
    elif not labelled:
        return item[0] if isinstance(item, tuple | list) else item, None
    found = f"has the keys {listing(item)}" if isinstance(item, Mapping) else "is not"
    raise UserError(
        f"A sample must be an (x, y) pair, or a mapping with its target under one of "
        f"{listing(TARGET_KEYS)}. This one {found}."
    )
