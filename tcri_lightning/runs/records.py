"""A finished run, measured for comparison with others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import TCRI, Algorithm
from tcri_lightning.algorithms.network import apply_in_batches
from tcri_lightning.algorithms.selection import measure_gap, without_strays
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.files import replacing, write_json
from tcri_lightning.metrics import Evaluated, score
from tcri_lightning.runs.folder import RunFolder
from tcri_lightning.types import FORMAT, EnvBatch

RECORD, ROWS = "record.json", "rows.npz"


def _evaluate(network: nn.Module, batches: Any) -> Evaluated:
    parts = [(apply_in_batches(network, x), y, env) for x, y, env in batches]
    outputs, y, env = (torch.cat(column) for column in zip(*parts, strict=True))
    return Evaluated(outputs, y.double() if y.is_floating_point() else y, env)


def _row_scores(model: Algorithm, rows: Evaluated) -> Tensor:
    """Each row's squared error, or whether its class is right."""
    predicted = model.task.decode(rows.outputs)
    if model.task.regression:
        return (predicted - rows.y).square()
    return predicted.argmax(1) == rows.y


def write_record(model: Algorithm, data: MultiEnvDataModule, folder: RunFolder) -> None:
    """Save a run's scores and gap as `record.json`, and its rows' outputs as `rows.npz`.

    The rows to report are the held-out ones if there are any, and otherwise the validation rows.
    """
    shown = val = _evaluate(model.network, data.pages("val"))
    encoded = EnvBatch(val.outputs, model.task.encode(val.y), val.env)
    arrays = encoded._asdict()
    record: dict[str, Any] = {
        "format": FORMAT,
        "val": score(val, model.task, data.env_names("val")),
    }
    if gap := measure_gap(without_strays(encoded)):
        record["gap"] = {name: float(value) for name, value in gap._asdict().items()}
    if isinstance(model, TCRI) and model.found_spurious_signal:
        arrays["spurious"] = model.signal(_evaluate(model.specific, data.pages("val")).outputs)
    if data.rows("test"):
        shown = _evaluate(model.network, data.pages("test"))
        record["test"] = score(shown, model.task, data.env_names("test"))
        folder.update_results(model, test=record["test"])
    arrays |= {"scores": _row_scores(model, shown), "scores_env": shown.env.short()}
    with replacing(folder.path / ROWS) as partial, partial.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **{k: v.numpy() for k, v in arrays.items()})
    write_json(folder.path / RECORD, record)
