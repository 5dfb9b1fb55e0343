"""New data for a trained model: from the user's files to batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.images import folders, pixels
from tcri_lightning.data.images.bands import is_tiff
from tcri_lightning.data.images.frozen import BATCH, frozen_network
from tcri_lightning.data.tables import amounts, records, schema, screening
from tcri_lightning.data.tables.encoder import Encoder
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format, Sheet, fold
from tcri_lightning.errors import UserError, require

Source: TypeAlias = str | Path | pd.DataFrame
ROWS = 4096


class Request(NamedTuple):
    """What to read, and how. `predict` describes the fields."""

    source: Source
    carry: Sequence[str]
    form: Format
    allow_unseen: bool = False
    image_root: str | Path | None = None


class NewData(NamedTuple):
    """Batches for `preprocessing`, the columns to copy into the output, and notes for the user.

    Attributes:
        far: By column, the rows whose value was too far from training's to use.
    """

    batches: Iterable[Tensor]
    carried: dict[str, Any]
    notes: Sequence[str] = ()
    far: Mapping[str, Any] = {}


def preprocessing(model: Algorithm) -> nn.Module:
    """What stands between a batch of `NewData` and the model."""
    inputs = model.spec["inputs"]
    if inputs["kind"] == "table":
        return Encoder(inputs["columns"])
    if inputs.get("frozen_backbone"):
        require(model.frozen, "This trial was saved without its frozen backbone. Use best/.")
        return frozen_network(inputs, model.frozen)
    return nn.Identity()


def read_new(model: Algorithm, request: Request) -> NewData:
    """Read whatever kind of input the model was trained on."""
    reader = {"table": _table, "images": _images, "array": _array}[model.spec["inputs"]["kind"]]
    return reader(model, request)


def _sheet(request: Request, needed: Sequence[str], text: Sequence[str] = ()) -> Sheet:
    verbatim = [*text, *request.carry]
    return read_sheet(request.source, needed, request.form, verbatim, same_columns=False)


def _carried(sheet: Sheet, request: Request) -> dict[str, Any]:
    """The columns to copy, as they were typed or as the DataFrame holds them."""
    frame = request.source if isinstance(request.source, pd.DataFrame) else pd.DataFrame()
    own = {fold(name): cells.reset_index(drop=True) for name, cells in frame.items()}
    keys = map(sheet.key, request.carry)
    return {sheet.names[key]: own.get(key, sheet.typed[key]) for key in keys}


def _table(model: Algorithm, request: Request) -> NewData:
    inputs, form = model.spec["inputs"], request.form
    columns: list[schema.Column] = inputs["columns"]
    missing = inputs["missing"] if form.missing is None else form.missing
    form = replace(form, date_order=form.date_order or inputs["date_order"], missing=missing)
    names = [column["name"] for column in columns]
    text = [column["name"] for column in columns if column["kind"] == "category"]
    sheet = _sheet(request._replace(form=form), names, text)
    carried = _carried(sheet, request)
    if inputs["filled"] and fold(inputs["group"]) in sheet.columns:
        once = [name for name in inputs["filled"] if name in names]
        sheet = records.fill_records(sheet, inputs["group"], once)
    found = screening.screen(sheet, columns, [np.arange(len(sheet))])
    require(request.allow_unseen or not found.objections, "\n".join(found.objections))
    notes = screening.brief(found.notes)
    if (empty := found.raw.isnan().all(1).numpy()).any():
        notes.append(
            f"{empty.sum():,} row(s) have no input at all, and get an average row's prediction: "
            f"{sheet.places(empty)}."
        )
    return NewData(found.raw.split(ROWS), carried, notes, found.far)


def _images(model: Algorithm, request: Request) -> NewData:
    inputs, source = model.spec["inputs"], request.source
    path = None if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    if path and (path.is_dir() or path.suffix.lower() in folders.SUFFIXES):
        require(not request.carry, "Carrying a column through needs a manifest as the input.")
        paths = folders.find_images(path)
        require(paths, f"There are no images in {path}.")
        carried = {"path": [str(image) for image in paths]}
    else:
        column, root = inputs["column"], request.image_root
        sheet = _sheet(request, [column], [column])
        paths = folders.listed(sheet, column, Path(root).expanduser() if root else None)
        carried = _carried(sheet, request) | {"path": sheet.as_typed(column)}
    bands = inputs.get("bands")
    images = pixels.ImageInputs(paths, inputs["size"], bands)

    def batches() -> Iterator[Tensor]:
        try:
            yield from (images.read(rows, None) for rows in torch.arange(len(paths)).split(BATCH))
        except UserError:
            pixels.refuse_damaged(pixels.find_damaged(paths, bands))
            raise

    if model.spec["screened"] and not bands:
        pixels.refuse_damaged(pixels.find_damaged(list(filter(is_tiff, paths)), None, strict=True))
    return NewData(batches(), carried)


def _array(model: Algorithm, request: Request) -> NewData:
    source, carry = request.source, request.carry
    shape, names, carried = model.spec["input_shape"], model.spec["columns"], {}
    if not isinstance(source, pd.DataFrame) and Path(source).suffix == ".npy":
        require(not carry, "Carrying a column through needs a table as the input.")
        try:
            values = np.load(source).astype(float)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read {source}: {error}") from error
    else:
        require(names, f"This model takes arrays. Give a .npy file of shape {['rows', *shape]}.")
        sheet = _sheet(request, names)
        values = np.stack([amounts.numbers(sheet, name)[0] for name in names], 1)
        carried = _carried(sheet, request)
    require(
        list(values.shape[1:]) == shape and len(values) and np.isfinite(values).all(),
        f"The input must be finite numbers of shape {['rows', *shape]}, with none missing.",
    )
    dtype = torch.long if model.spec["inputs"].get("integers") else torch.float32
    return NewData(torch.tensor(values, dtype=dtype).split(ROWS // 16), carried)
