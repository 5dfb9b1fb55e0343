"""The summaries of its training sites that a model keeps, against which new rows are checked."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.algorithms.lines import fit_lines
from tcri_lightning.core.sites import by_site
from tcri_lightning.core.spec import EnvData, Spec, Split, reads_features
from tcri_lightning.models.network import apply_in_batches
from tcri_lightning.shift.features import FAR, coordinates, fit_axes
from tcri_lightning.shift.profile import fit_profile

if TYPE_CHECKING:
    from tcri_lightning.algorithms.chooser import Chooser

MAX_UNNAMED = 200
"""A flat array with more inputs than this, and no names for them, is judged as a whole."""
CELLS, LEAST_ROWS, MOST_ROWS = 2**20, 500, 10_000
FLAT_ROWS, IMAGE_ROWS = 2_000, 500


def has_columns(spec: Spec) -> bool:
    """Whether inputs are judged column by column, and not by their features."""
    inputs, shape = spec["inputs"], spec["input_shape"]
    if inputs.get("kind") != "array":
        return bool(inputs.get("kind") == "table")
    few = len(shape) == 1 and (bool(spec["columns"]) or shape[0] <= MAX_UNNAMED)
    return few and not inputs.get("integers")


def before_training(data: EnvData) -> dict[str, Any]:
    """The summaries that need no trained network, so that every checkpoint has them."""
    spec = data.spec
    if not has_columns(spec):
        return {}
    columns = spec["inputs"].get("columns") or [{"kind": "number"}] * spec["input_shape"][0]
    rows = min(MOST_ROWS, max(LEAST_ROWS, CELLS // len(columns)))
    cells, site = data.raw_sample(rows)
    ranges = [column.get("range", [math.nan] * 2) for column in columns]
    known = torch.tensor(ranges, dtype=torch.float64).T
    profile = fit_profile(cells, site, [column["kind"] for column in columns], known)
    groups = data.sample_groups(rows)
    independent = 1.0 if groups is None else len(groups.unique()) / len(groups)
    return {"columns": profile._asdict(), "independent": independent}


def after_training(model: "Chooser") -> dict[str, Any]:
    """The summaries of the chosen weights' features, and of how its predictors disagree."""
    spec, found = model.spec, dict[str, Any]()
    if not spec["input_shape"] or spec.get("migrated") or not model.data.env_names("val"):
        return found
    rows = FLAT_ROWS if len(spec["input_shape"]) == 1 else IMAGE_ROWS
    with torch.autocast(model.device.type, enabled=False):
        if not has_columns(spec):
            found["features"] = _describe_features(model, rows)
        if getattr(getattr(model, "verdict", None), "predictor", None) == "general":
            found["disagreement"] = _describe_disagreement(model, rows)
    return found


def features_of(model: "Chooser", x: Tensor) -> Tensor:
    """What a batch of inputs is judged by, if it has no columns."""
    if reads_features(model.spec):
        return x.cpu().float()
    return apply_in_batches(model.network, x, model.network.features).float()


def _describe_features(model: "Chooser", rows: int) -> dict[str, Any]:
    def sample(split: Split) -> tuple[Tensor, Tensor]:
        pages = [(features_of(model, p.x), p.env) for p in model.data.sample_pages(split, rows)]
        return torch.cat([x for x, _ in pages]), torch.cat([site for _, site in pages])

    # Rows that trained the network or chose the axes lie closer than fresh ones do.
    axes, (features, site) = fit_axes(sample("train")[0]), sample("val")
    placed = coordinates(features, axes)
    usual = placed[:, 0]
    return {
        "axes": axes,
        "profile": fit_profile(placed, site, ["number"] * placed.shape[1])._asdict(),
        "reach": max(FAR * float(usual.quantile(0.9)), 1.25 * float(usual.max())),
    }


def _branches(model: "Chooser", x: Tensor) -> Tensor:
    networks = model.networks()
    return torch.cat([apply_in_batches(networks[name], x) for name in ("general", "specific")], 1)


def stable_and_pooled(model: "Chooser", x: Tensor, line: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both predictions. Without a pooled network, `line` combines the two branches into one."""
    if line is None:
        stable, pooled = (apply_in_batches(model.networks()[n], x) for n in ("general", "pooled"))
    else:
        both = _branches(model, x)
        stable, pooled = both[:, : model.task.outputs], both @ line[:-1] + line[-1]
    return model.task.decode(stable), model.task.decode(pooled)


def differences(model: "Chooser", one: Tensor, other: Tensor) -> Tensor:
    """How two sets of predictions differ in each row, shape (rows, 1 or 2).

    The first column is their distance, in probability or in the target's standard deviations. For
    classes, the second is 1 where they decide otherwise.
    """
    task = model.task
    if task.regression:
        change = (task.encode(one) - task.encode(other)).abs()
        return change.reshape(len(one), -1).mean(1, keepdim=True).float()
    change, first, second = (one - other).abs(), task.columns(one), task.columns(other)
    decided = [name for name in first if name.startswith("prediction")]
    flips = np.any([np.asarray(first[name]) != np.asarray(second[name]) for name in decided], 0)
    distance = change.sum(1) / 2 if task.classes else change.mean(1)
    return torch.stack([distance.float(), torch.tensor(flips).float()], 1)


def _describe_disagreement(model: "Chooser", rows: int) -> dict[str, Any]:
    line = None
    if "pooled" not in model.networks() and model.task.many_classes:
        # Too many weights to fit. Separated branches' logits add up, with the prior counted twice.
        eye, prior = torch.eye(model.task.outputs).double(), model.task.constant()
        line = torch.cat([eye, eye, 0 * eye[:1] if prior is None else -prior[None]])
    elif "pooled" not in model.networks():
        pages = [(_branches(model, p.x), p.y) for p in model.data.sample_pages("train", rows)]
        both, y = (torch.cat(parts) for parts in zip(*pages, strict=True))
        weights = torch.full([1, len(y)], 1 / len(y), dtype=both.dtype)
        encoded = model.task.encode(y, both.dtype)
        slopes, intercepts = fit_lines(both, encoded, weights, model.task, 1 / len(y))
        line = torch.cat([slopes, intercepts[None]]).double()
    each = [
        (differences(model, *stable_and_pooled(model, page.x, line)), page.env)
        for page in model.data.sample_pages("val", rows)
    ]
    apart, site = (torch.cat(parts) for parts in zip(*each, strict=True))
    means = by_site(apart, site) / site.bincount()[:, None]
    return {
        "line": line,
        "sites": torch.stack(means.aminmax(dim=0), 1).tolist(),
        "profile": fit_profile(apart, site, ["number"] * apart.shape[1])._asdict(),
    }
