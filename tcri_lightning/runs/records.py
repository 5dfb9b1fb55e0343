"""A finished run, measured for comparison with others."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.algorithms import TCRI, Algorithm
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.scores import score
from tcri_lightning.core.spec import FORMAT, Serving, Split
from tcri_lightning.core.tasks import Task
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.files import replacing, write_json
from tcri_lightning.models.network import Network, apply_in_batches
from tcri_lightning.runs.baseline import baseline
from tcri_lightning.runs.folder import RunFolder
from tcri_lightning.runs.resampling import deviations

RECORD, ROWS = "record.json", "rows.npz"


def _evaluate(
    model: Algorithm, network: Network, data: MultiEnvDataModule, split: Split
) -> list[Tensor]:
    """A split's outputs, targets and environments."""

    def apply(x: Any) -> Tensor:
        # If the model was cross-fitted, the validation split was its first fold.
        first = x.new_zeros(len(x)).long() if split == "val" and model.members else None
        return model.held_out(network, x, first)

    parts = [(apply_in_batches(network, x, apply), y, env) for x, y, env in data.pages(split)]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def reported_split(data: MultiEnvDataModule) -> Split:
    """The held-out rows if there are any, and otherwise the validation rows."""
    return "test" if data.rows("test") else "val"


def row_figures(
    task: Task, data: MultiEnvDataModule, outputs: Tensor, y: Tensor, env: Tensor
) -> dict[str, Any]:
    """What standard errors need, from a predictor's outputs on the rows to report.

    The first metric has a value for each row. All have `deviations` and `unseen` errors, in the
    order of `metrics`.
    """
    split = reported_split(data)
    envs, groups, home = len(data.rows(split)), data.groups(split), env.long().numpy()
    members = None if groups is None else groups.numpy()
    moved, unseen = (
        deviations(task, outputs, y, home, envs, members),
        task.unseen_errors(y, home, envs),
    )
    arrays = {
        "scores": task.row_scores(outputs, y).numpy(),
        "scores_env": env.short().numpy(),
        "metrics": np.array(list(moved)),
        "deviations": np.stack(list(moved.values())),
        "unseen": np.stack([unseen.get(metric, np.zeros(envs)) for metric in moved]),
    }
    return arrays if members is None else arrays | {"scores_groups": members}


def save_record(folder: Path, record: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Write both files. `record.json` comes last, and so marks the folder as finished."""
    with replacing(folder / ROWS) as partial, partial.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)
    write_json(folder / RECORD, {"format": FORMAT} | record)


def write_record(model: Algorithm, data: MultiEnvDataModule, folder: RunFolder) -> None:
    """Save a run's scores and gap as `record.json`, and its rows' outputs as `rows.npz`."""
    task = model.task
    # Trials are compared on the same rows, though only some are cross-fitted.
    data.serve(Serving())
    splits: list[Split] = ["val", "test"] if data.rows("test") else ["val"]
    found = {split: _evaluate(model, model.network, data, split) for split in splits}
    record: dict[str, Any] = {
        split: score(outputs, y, env, task, data.env_names(split), model.own_metrics)
        for split, (outputs, y, env) in found.items()
    }
    record["metric"] = task.main_metric
    outputs, y, env = found["val"]
    val = Outputs(outputs, task.encode(y), env, task, data.groups("val"))
    arrays = {"x": val.values, "y": val.y, "env": val.env}
    if val.cluster is not None:
        arrays["groups"] = val.cluster
    unseen = task.unseen_errors(y, env.long().numpy(), len(data.rows("val")))
    record["val_unseen"] = {m: np.nan_to_num(errors).tolist() for m, errors in unseen.items()}
    if val.envs > 1:
        gap = val.subset(val.usual()).gap()
        record["gap"] = {name: float(value) for name, value in gap._asdict().items()}
    if isinstance(model, TCRI) and model.found_spurious_signal:
        arrays["spurious"] = model.signal(_evaluate(model, model.specific, data, "val")[0])
    if "test" in record:
        folder.update_results(model, baseline(data, "test"), test=record["test"])
    figures = row_figures(task, data, *found[splits[-1]])
    save_record(folder.path, record, {k: v.numpy() for k, v in arrays.items()} | figures)
