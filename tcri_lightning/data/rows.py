"""The rows of one environment, wherever their inputs are kept."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LazyInputs(ABC):
    """Inputs that are read or computed a batch at a time."""

    fixed = False
    """Whether they are tensors of one shape that ignore `seeds`, and so can be read ahead."""

    @abstractmethod
    def read(self, index: Tensor, seeds: Tensor | None) -> Any:
        """The inputs at these positions. In training, `seeds` has one per row for augmentation."""


class Extracted(NamedTuple):
    """The images behind frozen features, and their `looks`."""

    images: LazyInputs
    features: Tensor
    looks: dict[str, Tensor]


@dataclass(frozen=True)
class Rows:
    """Inputs and targets. Subsets share the inputs and copy only an index.

    Attributes:
        x: All inputs, as a tensor or read on demand.
        y: These rows' targets: floating point for regression, integers for classes. Several
            targets a row have the shape (rows, targets).
        index: These rows' positions in `x`. None means all of it, in order.
        groups: Rows of one group, such as a patient, stay on one side of the validation split.
        weights: How often each row is drawn in training, relative to the others.
        folds: Each row's fold, while the rows are cross-fitted.
        attributes: Each row's place in the source's `attribute_names`, or -1 if it is unknown.
        beliefs: The probability of each of the training environments' attributes. Like the next
            two, a source does not set it.
        balance: The weights under which the attribute says nothing of the target.
        offsets: What the attribute says of each class, as logits.
    """

    x: Tensor | LazyInputs
    y: Tensor
    index: Tensor | None = None
    groups: Tensor | None = None
    weights: Tensor | None = None
    folds: Tensor | None = None
    attributes: Tensor | None = None
    beliefs: Tensor | None = None
    balance: Tensor | None = None
    offsets: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def positions(self) -> Tensor:
        """These rows' positions in `x`."""
        return torch.arange(len(self)) if self.index is None else self.index

    def subset(self, rows: Tensor) -> "Rows":
        """The rows with these numbers."""
        own: dict[str, Any] = {name: v[rows] for name, v in self._by_row().items()}
        # Counting all positions first would cost as much for a few rows as for millions.
        direct = self.index is None and rows.dtype == torch.long
        return replace(self, index=rows.clone() if direct else self.positions[rows], **own)

    def _by_row(self) -> dict[str, Tensor]:
        return {k: v for k, v in vars(self).items() if v is not None and k not in ("x", "index")}

    def with_values(self, values: Mapping[str, Any]) -> "Rows":
        """These rows with other values in some fields."""
        return replace(self, **values)

    def weighted(self, factors: Tensor) -> "Rows":
        """These rows, drawn so many times more often."""
        return replace(self, weights=factors if self.weights is None else self.weights * factors)

    def followed_by(self, other: "Rows") -> "Rows":
        """These rows and others that share their inputs."""
        own: dict[str, Any] = {
            name: torch.cat([each, other._by_row()[name]]) for name, each in self._by_row().items()
        }
        return replace(self, index=torch.cat([self.positions, other.positions]), **own)

    def inputs(self, rows: Tensor, seeds: Tensor | None = None) -> Any:
        """The inputs of the rows with these numbers."""
        index = rows if self.index is None else self.index[rows]
        if isinstance(self.x, Tensor):
            return self.x.index_select(0, index)
        return self.x.read(index, seeds)

    def digest(self) -> int:
        """A checksum of the targets, and of the inputs if they are in memory."""
        inputs = checksum(self.x[self.positions]) if isinstance(self.x, Tensor) else 0
        return checksum(self.y, inputs)


def checksum(values: Tensor, start: int = 0) -> int:
    """The CRC-32 of a tensor's bytes."""
    return zlib.crc32(values.contiguous().flatten().view(torch.uint8).numpy().data, start)
