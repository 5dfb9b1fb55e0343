"""Rows of a table."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tcri_lightning.data.inputs.base import Cells, Inputs, NewData, Request
from tcri_lightning.data.tables import cells, parts, records, schema, screening
from tcri_lightning.data.tables.encoder import Encoder
from tcri_lightning.data.tables.sheet import fold
from tcri_lightning.errors import require

LEAST_ROWS, MOST_ROWS, CELLS = 64, 1024, 2**19
"""In a larger batch, an ensemble's layers would not fit the processor's cache."""


class TableInputs(Inputs):
    """What `Table` fitted."""

    kind = "table"
    meaning = (
        "One value per column, in order: a number in its own units; a time of day in hours; a "
        "boolean as 0 or 1; a date as days since 1970-01-01 UTC; a category as its index in "
        "categories, matched in lower case. Missing values and unseen categories are NaN."
    )

    def module(self, frozen: dict[str, Tensor]) -> nn.Module:
        return Encoder(self.state["columns"])

    def preparing(
        self, frozen: dict[str, Tensor], device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        # Dates need float64, which not every device has.
        encoder = self.module(frozen)
        return lambda batch: encoder(batch).to(device)

    def split(self, request: Request) -> tuple[int | None, Iterable[Request]]:
        # Cells that stand on a record's first row only would not reach the next part.
        if self.state["filled"] or not (files := parts.large_files(request.source)):
            return super().split(request)
        each = (part for path in files for part in parts.read_parts(path))
        return sum(files.values()), (request._replace(part=part) for part in each)

    def read(self, request: Request) -> NewData:
        inputs, form = self.state, request.form
        columns: list[schema.Column] = inputs["columns"]
        missing = inputs["missing"] if form.missing is None else form.missing
        form = replace(form, date_order=form.date_order or inputs["date_order"], missing=missing)
        names = [column["name"] for column in columns]
        text = [column["name"] for column in columns if column["kind"] == "category"]
        sheet = request._replace(form=form).sheet(names, text)
        carried = request.carried(sheet)
        if inputs["filled"] and fold(inputs["group"]) in sheet.columns:
            once = [name for name in inputs["filled"] if name in names]
            sheet = records.fill_records(sheet, inputs["group"], once)
        found = screening.screen(sheet, columns, [np.arange(len(sheet))])
        require(request.allow_unseen or not found.objections, "\n".join(found.objections))
        groups = None
        if inputs["group"] and fold(inputs["group"]) in sheet.columns.keys() - sheet.faults.keys():
            groups = len(records.group_codes(sheet, inputs["group"], strict=False).unique())
        read = Cells(found.raw, names, found.strays, found.unseen, groups, sheet.places)
        notes = screening.brief(found.notes)
        rows = min(MOST_ROWS, max(LEAST_ROWS, CELLS // len(self.spec["columns"])))
        return NewData(found.raw.split(rows), carried, notes, found.far, read)

    def example(self) -> Tensor:
        columns = self.state["columns"]
        return torch.zeros(2, len(columns), dtype=schema.raw_dtype(columns))

    def describe(self) -> dict[str, Any]:
        columns = self.state["columns"]
        return {
            "columns": [column["name"] for column in columns],
            "kinds": {column["name"]: column["kind"] for column in columns},
            "categories": {c["name"]: c["levels"] for c in columns if c["kind"] == "category"},
            "booleans": cells.TRUTH,
            "units": {column["name"]: column["unit"] for column in columns if "unit" in column},
        }
