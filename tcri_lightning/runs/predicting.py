"""Predictions in the user's own labels and units."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Trainer
from pyarrow import parquet

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.inputs import Request, Source, inputs_of
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import listing, require
from tcri_lightning.files import replacing, spreadsheet_text
from tcri_lightning.models.network import evaluating
from tcri_lightning.runs.guarding import FAR, Guard

OUTPUTS = (".csv", ".tsv", ".parquet")


def predict(
    model: Algorithm,
    source: Source,
    carry: Sequence[str] = (),
    trainer: Trainer | None = None,
    allow_unseen: bool = False,
    image_root: str | Path | None = None,
    coverage: float | None = None,
    allow_units: bool = False,
    allow_empty: bool = False,
    **form: Any,
) -> pd.DataFrame:
    """One row per input row, in order: `prediction`, `p_<class>`, and `path` for images.

    Several targets each have `prediction_<target>` and, for labels, `p_<target>_<class>`.

    A DataFrame's index is kept. A row without a usable input has no prediction. If some values lie
    far outside training's, a last column, `far_inputs`, names them. `attrs["notes"]` tells of these
    rows, and of every cell that counted as missing.

    Args:
        model: A trained model.
        source: A table or DataFrame with the model's columns, in any order. For images, a file,
            a folder or a manifest. For a model of arrays, a .npy file.
        carry: Columns to copy into the output, such as an identifier.
        trainer: Runs the model, on its one device. By default the model runs where it is.
        allow_unseen: Predict even if much of a column holds categories that training never saw.
        image_root: The folder that a manifest's paths are relative to. By default its own.
        coverage: Adds `lower` and `upper`, or `prediction_set`, which are meant to hold the truth
            for this share of a new site's rows.
        allow_units: Predict even if a column is plainly in other units than in training.
            `attrs["other_units"]` then names it.
        allow_empty: Give a row without a usable input an average row's prediction.
        form: encoding, decimal, date_order, sheet and missing, as in `Table`.
    """
    cover = None if coverage is None else model.coverage(coverage)
    inputs = inputs_of(model.spec)
    new = inputs.read(Request(source, carry, Format(**form), allow_unseen, image_root))
    guard = Guard(model, new)
    guard.refuse_units(allow_units)
    device = trainer.strategy.root_device if trainer else model.device
    prepare = inputs.module(model.frozen).to(device)
    placed: list[torch.Tensor] = []

    def prepared(batch: torch.Tensor) -> torch.Tensor:
        x: torch.Tensor = prepare(batch.to(device))
        if cover and (distances := model.novelty_of(x)) is not None:
            placed.append(distances)
        return x

    with guard.watching(map(prepared, new.batches)) as batches:
        if trainer is None:
            with evaluating(model):
                parts: Any = [model.predict_step(batch) for batch in batches]
        else:
            require(trainer.world_size == 1, "predict keeps rows in order, so it takes one device.")
            parts = trainer.predict(model, batches)
    values, novelty = torch.cat(parts), torch.cat(placed) if placed else None
    broken = (~values.isfinite()).nonzero()[:, 0].unique() + 1
    require(
        not len(broken), f"Extreme inputs overflow the model in rows {listing(broken.tolist())}."
    )
    made = model.task.columns(values) | (cover.columns(values, novelty) if cover else {})
    shown = values.clone()
    if not allow_empty:
        shown[guard.empty().nonzero()] = torch.nan
        made = guard.without_empty_rows(made)
    made |= guard.flags()
    clash = made.keys() & new.carried.keys()
    require(not clash, f"The output has its own column {listing(clash)}, so it cannot be carried.")
    frame = pd.DataFrame(new.carried | made)
    if isinstance(source, pd.DataFrame):
        frame.index = source.index
    frame.attrs["notes"] = [
        *new.notes,
        *guard.notes,
        *(cover.notes(shown, novelty) if cover else []),
    ]
    if model.adaptation:
        frame.attrs["notes"].append(f"This model was {model.adaptation.label}.")
    frame.attrs |= {"other_units": guard.other_units, "empty_rows": guard.empty_rows}
    return frame


def _replaceable(path: Path, columns: list[str]) -> bool:
    """Whether a file is empty, or an earlier output with exactly these columns."""
    try:
        if not path.stat().st_size:
            return True
        if path.suffix.lower() == ".parquet":
            found = parquet.read_schema(path).names
        else:
            columns = list(map(spreadsheet_text, columns))
            with path.open(encoding="utf-8", newline="") as stream:
                found = next(csv.reader(stream, delimiter=_delimiter(path)))
    except (OSError, ValueError, csv.Error):
        return False
    return [name for name in found if name != FAR] == [name for name in columns if name != FAR]


def _delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _cell_text(cell: object) -> str:
    listed = isinstance(cell, list)
    return json.dumps(cell, ensure_ascii=False) if listed else spreadsheet_text(cell)


def write_predictions(frame: pd.DataFrame, path: Path) -> None:
    """Save as CSV, TSV or Parquet, by the path's ending. No other data are replaced."""
    require(
        not path.exists() or _replaceable(path, list(frame.columns)),
        f"{path} holds other data than these predictions' columns. Choose another --output.",
    )
    with replacing(path) as partial:
        if path.suffix.lower() == ".parquet":
            frame.to_parquet(partial, index=False)
            return
        text = {
            name: column.map(_cell_text, na_action="ignore")
            for name, column in frame.items()
            if not pd.api.types.is_numeric_dtype(column)
        }
        safe = frame.assign(**text).rename(columns=spreadsheet_text)
        safe.to_csv(partial, index=False, sep=_delimiter(path))
