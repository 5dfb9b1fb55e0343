"""What `Table` asks of its rows, and the answers of a table that is in memory."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.collecting import uncollected
from tcri_lightning.data.rows import LazyInputs, Rows, checksum
from tcri_lightning.data.tables import labelled, records, roles, schema, screening
from tcri_lightning.data.tables.encoder import EncodedInputs, Encoder
from tcri_lightning.data.tables.schema import Column
from tcri_lightning.data.tables.sheet import Array, Sheet

ENCODED_AHEAD = 2**22
"""A table of up to this many input values is encoded once, and a larger one batch by batch."""


class Account(NamedTuple):
    """The notes and objections of `Screened`, and the held-out rows that training has too."""

    notes: list[str]
    objections: list[str]
    shared: int


class Contents(Protocol):
    """The rows that have a target. The attributes are those of `Labelled`.

    Of `sheet`, only the columns' names may be relied on.
    """

    sheet: Sheet
    env: Array
    names: list[str]
    labels: list[Any] | None
    targets: list[labelled.Target]

    def y(self) -> Tensor:
        """Every row's target."""

    def where(self, position: int) -> str:
        """A row's file and number."""

    def identifiers(self, keys: list[str], dropped: set[str]) -> tuple[list[str], str | None]:
        """The identifiers among these columns, and the one that would make a group."""

    def group_codes(self, group: str, strict: bool) -> Tensor:
        """As in `records`."""

    def attribute_codes(self, name: str | None, needed: bool) -> tuple[Tensor | None, list[str]]:
        """As in `records`."""

    def fit_columns(
        self, forced: dict[str, bool], rows: Array, screened: bool
    ) -> list[Column | None]:
        """`fit_column` on these rows, for each name with whether it must be a category."""

    def screen(self, columns: list[Column], held: list[str]) -> Account:
        """Check and keep the raw inputs of all rows. The methods below need this first."""

    def refuse_copies(self, targets: list[str], columns: list[Column]) -> None:
        """As in `roles`."""

    def raw(self, positions: Tensor) -> Tensor:
        """Some rows' raw inputs."""

    def encoded(self, encoder: Encoder) -> Tensor | LazyInputs:
        """A network's inputs for all rows."""

    def digest(self, rows: Rows) -> int:
        """A checksum of the cells. Encoded values differ in their last bits between processors."""


def fit_column(
    sheet: Sheet, name: str, forced: bool, judged: Array, rows: Array, envs: Array, screened: bool
) -> Column | None:
    """Infer a column's kind from the rows `judged`, and describe it from `rows`."""
    kind = "category" if forced else schema.infer_kind(sheet, name, judged)
    return schema.fit_column(sheet, name, kind, rows, envs, screened)


def shared_rows(keys: Array, y: Array, training: Array, others: Array) -> int:
    """How many of the `others` equal a training row, by `row_keys`, which it overwrites, and y."""
    first = y.reshape(len(y), -1)[:, 0]
    keys += first.view(np.uint64) if first.dtype == np.float64 else first.astype(np.uint64)
    seen, new = keys[training], keys[others]
    seen.sort()
    new.sort()
    return int((seen.take(seen.searchsorted(new), mode="clip") == new).sum()) if len(seen) else 0


class Loaded:
    """The `Contents` of a table that was read whole."""

    def __init__(self, table: labelled.Labelled) -> None:
        self.sheet, self.env, self.names = table.sheet, table.env, table.names
        self.labels, self.targets = table.labels, table.targets
        self._table = table
        self._raw: Tensor

    def y(self) -> Tensor:
        return self._table.y

    def where(self, position: int) -> str:
        return self.sheet.where(position)

    def identifiers(self, keys: list[str], dropped: set[str]) -> tuple[list[str], str | None]:
        found = roles.identifiers(self._table, [k for k in keys if k not in self.sheet.faults])
        return list(found), roles.choose_group(self._table, found, dropped)

    def group_codes(self, group: str, strict: bool) -> Tensor:
        return records.group_codes(self.sheet, group, strict)

    def attribute_codes(self, name: str | None, needed: bool) -> tuple[Tensor | None, list[str]]:
        return records.attribute_codes(self.sheet, name, needed)

    @uncollected()
    def fit_columns(
        self, forced: dict[str, bool], rows: Array, screened: bool
    ) -> list[Column | None]:
        judged, envs = self._table.training, self.env[rows]
        return [
            fit_column(self.sheet, *pair, judged, rows, envs, screened) for pair in forced.items()
        ]

    def screen(self, columns: list[Column], held: list[str]) -> Account:
        members = labelled.members(self.env, self.names)
        new = [members[name].numpy() for name in held]
        found, shared = screening.screen(self.sheet, columns, new), 0
        # The cells are no longer needed.
        self._raw, self.sheet = found.raw, replace(self.sheet, columns={}, typed={})
        self._table = table = self._table._replace(sheet=self.sheet)
        if new:
            keys = screening.row_keys(found.raw)
            shared = shared_rows(keys, table.y.numpy(), table.training, np.concatenate(new))
        return Account(found.notes, found.objections, shared)

    def refuse_copies(self, targets: list[str], columns: list[Column]) -> None:
        roles.refuse_copies(targets, columns, self._raw, self._table)

    def raw(self, positions: Tensor) -> Tensor:
        return self._raw.index_select(0, positions)

    def encoded(self, encoder: Encoder) -> Tensor | LazyInputs:
        small = len(self._raw) * len(encoder.names) <= ENCODED_AHEAD
        return encoder.forward(self._raw) if small else EncodedInputs(self._raw, encoder)

    def digest(self, rows: Rows) -> int:
        value = checksum(rows.y)
        for part in rows.positions.split(2**16):
            value = checksum(self.raw(part).nan_to_num(torch.pi), value)
        return value
