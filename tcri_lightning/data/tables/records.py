"""Tables in which a record has several rows, and some cells stand on its first row only."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.data.tables import cells
from tcri_lightning.data.tables.sheet import Array, Sheet, fold
from tcri_lightning.errors import require


def _records(sheet: Sheet, group: str) -> Array:
    """A number for each row's record in its file. A row without one is a record of its own."""
    codes = cells.categories(sheet[group]).factorize()[0]
    return np.where(codes < 0, -1 - np.arange(len(codes)), codes * len(sheet.files) + sheet.file)


def given_once(sheet: Sheet, group: str, targets: list[str]) -> list[str]:
    """The columns that are empty on every row but a record's first."""
    later = np.ones(len(sheet), dtype=bool)
    later[np.unique(_records(sheet, group), return_index=True)[1]] = False
    if later.mean() < 0.1:
        return []
    filled = {key: np.asarray(column.notna()) for key, column in sheet.columns.items()}
    for target in targets:
        del filled[sheet.key(target)]
    return [sheet.names[k] for k, has in filled.items() if has.any() and not has[later].any()]


def fill_records(sheet: Sheet, group: str, names: list[str]) -> Sheet:
    """Repeat these columns' cells on the later rows of each record."""
    records = _records(sheet, group)
    keys = [sheet.key(name) for name in names]
    columns, typed = (
        part | {key: part[key].groupby(records).ffill() for key in keys if key in part}
        for part in (sheet.columns, sheet.typed)
    )
    return replace(sheet, columns=columns, typed=typed)


def attribute_codes(
    sheet: Sheet, name: str | None, needed: bool
) -> tuple[Tensor | None, list[str]]:
    """Each row's place among a column's sorted values, or -1 where it has none, and the values.

    Unless the column is `needed`, a table without it has no attributes.
    """
    if name is None or not (needed or fold(name) in sheet.columns):
        return None, []
    values = cells.present_labels(sheet, name, np.arange(len(sheet)))
    require(not needed or values.notna().any(), f"The attribute {name!r} is empty on every row.")
    codes, names = cells.categories(values).factorize(sort=True)
    return (torch.from_numpy(codes).long(), list(names)) if len(names) else (None, [])


def require_groups(sheet: Sheet, group: str) -> None:
    """Refuse a row without a group."""
    sheet.refuse(group, sheet[group].isna(), "names no group. Fill it in or remove the row.")


def group_codes(sheet: Sheet, group: str, strict: bool = True) -> Tensor:
    """A number for each row's group. Unless `strict`, a row without one is a group of its own."""
    codes = cells.categories(cells.present(sheet, group)).factorize()[0]
    if strict:
        require_groups(sheet, group)
    return torch.from_numpy(np.where(codes < 0, -1 - np.arange(len(codes)), codes))
