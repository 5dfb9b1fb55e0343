"""Tables in which a record has several rows, and some cells stand on its first row only."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.data.tables import cells
from tcri_lightning.data.tables.sheet import Array, Sheet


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


def group_codes(sheet: Sheet, group: str, strict: bool = True) -> Tensor:
    """A number for each row's group. Unless `strict`, a row without one is a group of its own."""
    codes = cells.categories(cells.present(sheet, group)).factorize()[0]
    if strict:
        sheet.refuse(group, sheet[group].isna(), "names no group. Fill it in or remove the row.")
    return torch.from_numpy(np.where(codes < 0, -1 - np.arange(len(codes)), codes))
