"""A finished run, measured for comparison with others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import TCRI, Algorithm
from tcri_lightning.algorithms.network import apply_in_batches
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.scores import score
from tcri_lightning.core.spec import FORMAT, Split
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.files import replacing, write_json
from tcri_lightning.runs.folder import RunFolder

RECORD, ROWS = "record.json", "rows.npz"


def _evaluate(network: nn.Module, batches: Any) -> list[Tensor]:
    """A split's outputs, targets and environments."""
    parts = [(apply_in_batches(network, x), y, env) for x, y, env in batches]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def write_record(model: Algorithm, data: MultiEnvDataModule, folder: RunFolder) -> None:
    """Save a run's scores and gap as `record.json`, and its rows' outputs as `rows.npz`.

    The rows to report are the held-out ones if there are any, and otherwise the validation rows.
    """
    task = model.task
    splits: list[Split] = ["val", "test"] if data.rows("test") else ["val"]
    found = {split: _evaluate(model.network, data.pages(split)) for split in splits}
    record: dict[str, Any] = {"format": FORMAT}
    for split, (outputs, y, env) in found.items():
        record[split] = score(outputs, y, env, task, data.env_names(split), model.own_metrics)
    arrays = {"scores": task.row_scores(outputs, y), "scores_env": env.short()}
    outputs, y, env = found["val"]
    val = Outputs(outputs, task.encode(y), env, task, data.groups("val"))
    arrays |= {"x": val.values, "y": val.y, "env": val.env}
    for key, split in (("groups", "val"), ("scores_groups", splits[-1])):
        if (groups := data.groups(split)) is not None:
            arrays[key] = groups
    if val.envs > 1:
        gap = val.subset(val.usual()).gap()
        record["gap"] = {name: float(value) for name, value in gap._asdict().items()}
    if isinstance(model, TCRI) and model.found_spurious_signal:
        arrays["spurious"] = model.signal(_evaluate(model.specific, data.pages("val"))[0])
    if "test" in record:
        folder.update_results(model, test=record["test"])
    with replacing(folder.path / ROWS) as partial, partial.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **{k: v.numpy() for k, v in arrays.items()})
    write_json(folder.path / RECORD, record)
