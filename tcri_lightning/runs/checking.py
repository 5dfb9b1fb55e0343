"""A new site's unlabelled rows beside the training sites."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.algorithms import Algorithm, profiling
from tcri_lightning.core.spec import FORMAT
from tcri_lightning.data.inputs import NewData, Request, inputs_of
from tcri_lightning.errors import listing, require
from tcri_lightning.files import write_json
from tcri_lightning.models.network import apply_in_batches
from tcri_lightning.runs.guarding import Guard, units_text
from tcri_lightning.shift.features import coordinates
from tcri_lightning.shift.profile import Profile
from tcri_lightning.shift.troubles import Trouble, find_troubles, mended

MEASURES = ("by", "decisions")
MOVED_ROWS = 2_000
MOVED_VALUES = 2**28
"""Troubled columns are weighed on fewer rows where they would read more values than this."""


@dataclass(frozen=True)
class Check:
    """What `check.json` holds. docs/check.md describes the entries.

    Attributes:
        rows: The new rows.
        columns: Each troubled column's findings, from the column that moves predictions most.
        findings: Those about the rows as a whole.
        moves: How far each troubled column moves the predictions.
        disagreement: How far the stable and the pooled predictors disagree, if the run has both.
        empty_rows: The rows that `predict` would give no prediction.
        far_rows: The rows that it would flag.
        notes: What reading the rows left out.
        summary: All of it in words.
    """

    rows: int
    columns: dict[str, list[dict[str, Any]]]
    findings: list[dict[str, Any]]
    moves: dict[str, dict[str, float]]
    disagreement: dict[str, Any] | None
    empty_rows: int
    far_rows: int
    notes: list[str]
    summary: list[str]

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not (self.columns or self.findings)

    def write(self, path: Path) -> None:
        """Save as JSON, in place of nothing but an earlier check."""
        require_replaceable(path)
        write_json(path, {"format": FORMAT, "ok": self.ok, **asdict(self)})


def require_replaceable(path: Path) -> None:
    """Refuse to write a check over anything else."""
    require(path.suffix.lower() == ".json", f"A check is written as .json, and not as {path.name}.")
    try:
        ours = not path.exists() or not path.stat().st_size
        ours = ours or json.loads(path.read_bytes()).keys() >= {"format", "ok", "columns", "moves"}
    except (OSError, ValueError, AttributeError):
        ours = False
    require(ours, f"{path} holds other data than a check. Choose another --output.")


def check_rows(model: Algorithm, request: Request) -> Check:
    """Read new rows, and compare them with the model's summaries of its training sites."""
    known, inputs = model.profile, inputs_of(model.spec)
    require(
        known.keys() & {"columns", "features"} or not model.spec["input_shape"],
        "This model holds no summary of its training sites to check against: it is from release "
        "0.1.0, or was saved before its training ended. Train it again with tcri fit.",
    )
    new = inputs.read(request._replace(allow_unseen=True))
    guard, independent = Guard(model.fitted(), new), known.get("independent", 1.0)
    if new.cells and new.cells.groups:
        independent = new.cells.groups / len(new.cells.values)
    placed, pairs, rows = _pass(model, new)
    columns, moves = _check_columns(model, new, independent) if "columns" in known else ({}, {})
    findings, far = [], int(guard.far().any(axis=1).sum())
    if placed is not None:
        far = int((placed[:, 0] > known["features"]["reach"]).sum())
        findings += _check_features(known["features"], placed, independent)
    disagreement = _disagreement(model, pairs, independent) if pairs else None
    summary = [
        f"{name} {' It '.join(each['message'] for each in own)} {_moves_text(model, moves[name])}"
        for name, own in columns.items()
    ]
    summary += [finding["message"] for finding in findings]
    said = _disagreement_text(model, disagreement)
    if disagreement and disagreement["unusual"]:
        findings.append({"kind": "disagreement", "message": said})
    if not (columns or findings):
        summary.append(
            f"Nothing sets these {rows:,} row(s) apart from the training sites. Only labels can "
            "show whether the inputs relate to the target as they do there."
        )
    empty = int(guard.empty.sum())
    if empty or far:
        summary.append(
            f"{empty:,} row(s) have no usable input, and {far:,} lie far outside the training data."
        )
    summary.append(said)
    return Check(rows, columns, findings, moves, disagreement, empty, far, [*new.notes], summary)


def _pass(model: Algorithm, new: NewData) -> tuple[Tensor | None, list[Tensor], int]:
    """The rows' coordinates and both predictors' outputs, where the model has them, and a count."""
    known, placed, pairs, rows = model.profile, [], [], 0
    prepare = inputs_of(model.spec).preparing(model.frozen, model.device)
    for batch in new.counted("Checking"):
        x, rows = prepare(batch), rows + len(batch)
        if "features" in known:
            placed.append(coordinates(profiling.features_of(model, x), known["features"]["axes"]))
        if "disagreement" in known:
            pairs.append(profiling.stable_and_pooled(model, x, known["disagreement"]["line"]))
    both = [torch.cat(parts) for parts in zip(*pairs, strict=True)]
    return torch.cat(placed) if placed else None, both, rows


def predictions(model: Algorithm, cells: Tensor) -> Tensor:
    """Predictions for flat rows in the user's units."""
    prepare = inputs_of(model.spec).preparing(model.frozen, model.device)
    parts = map(prepare, cells.split(4096))
    return torch.cat([apply_in_batches(model, x, model.predict_step) for x in parts])


def _check_columns(
    model: Algorithm, new: NewData, independent: float
) -> tuple[dict[str, list[dict[str, Any]]], dict[str, dict[str, float]]]:
    assert new.cells is not None
    profile, names, cells = Profile(**model.profile["columns"]), new.cells.names, new.as_written()
    unseen = {names.index(name): sum(own.values()) for name, own in new.cells.unseen.items()}
    troubles = find_troubles(profile, cells, unseen, independent)
    count = min(MOVED_ROWS, max(32, MOVED_VALUES // (len(names) * max(1, len(troubles)))))
    rows = torch.linspace(0, len(cells) - 1, min(len(cells), count), dtype=torch.float64).long()
    sample, moves = new.cells.values[rows], {}
    before = predictions(model, sample) if troubles else sample
    for at, own in troubles.items():
        changed = sample.clone()
        changed[:, at] = mended(profile, at, cells[rows, at], own)
        moves[at] = _means(profiling.differences(model, before, predictions(model, changed)))
    order = sorted(troubles, key=lambda at: -moves[at]["by"])
    described = model.spec["inputs"].get("columns") or [{}] * len(names)
    columns = {
        names[at]: [
            _finding(trouble, cells[:, at], profile.median(at), described[at], new)
            for trouble in troubles[at]
        ]
        for at in order
    }
    return columns, {names[at]: moves[at] for at in order}


def _means(differences: Tensor) -> dict[str, float]:
    """The mean distance of two sets of predictions, and the share of decisions that differ."""
    return dict(zip(MEASURES, differences.nan_to_num(0, 0, 0).mean(0).tolist(), strict=False))


def _label(code: float, column: dict[str, Any]) -> str:
    if column.get("kind") == "category":
        return repr(column["levels"][int(code)])
    return str(bool(code)).lower() if column.get("kind") == "boolean" else f"{code:g}"


def _finding(
    trouble: Trouble, values: Tensor, usual: float, column: dict[str, Any], new: NewData
) -> dict[str, Any]:
    """A trouble as plain data, with a `message` that follows the column's name."""
    assert new.cells is not None
    found: dict[str, Any] = {"share": trouble.share, "training_share": trouble.usual}
    labels = [_label(code, column) for code in trouble.codes]
    if trouble.conversion:
        found |= {"gain": trouble.conversion.gain, "offset": trouble.conversion.offset}
        message = units_text(values, usual, trouble.conversion)
    elif trouble.kind == "codes":
        message = f"looks coded otherwise: {labels[0]} and {labels[1]} seem to have changed places."
    elif trouble.kind == "unseen":
        own = new.cells.unseen.get(column.get("name", ""))
        labels = list(map(repr, own))[:10] if own else labels
        message = f"holds values that training never saw in {trouble.share:.1%} of rows: "
        message += f"{listing(labels, 5)}."
    elif trouble.share is not None:
        what = "empty" if trouble.kind == "empty" else labels[0]
        message = (
            f"is {what} in {trouble.share:.0%} of rows, and in {trouble.usual:.0%} in training."
        )
    else:
        low, median, high = np.nanquantile(values[values != 0], [0.1, 0.5, 0.9]).tolist()
        message = (
            f"is spread as at no training site: its median is {median:.4g} and training's "
            f"{usual:.4g}, and most values lie from {low:.4g} to {high:.4g}. If that is no real "
            "shift, check its units."
        )
    kept = {key: value for key, value in found.items() if value is not None}
    return {"kind": trouble.kind, "message": message, **kept}


def _check_features(
    known: dict[str, Any], placed: Tensor, independent: float
) -> list[dict[str, Any]]:
    profile = Profile(**known["profile"])
    if not find_troubles(profile, placed, {}, independent):
        return []
    ratio = float(placed[:, 0].median()) / max(profile.median(0), 1e-12)
    message = (
        "The inputs' features are spread as at no training site. A typical input lies "
        f"{ratio:.2g} times as far from the training rows' centre as a validation row."
    )
    return [{"kind": "features", "message": message, "distance": ratio}]


def _disagreement(model: Algorithm, pair: list[Tensor], independent: float) -> dict[str, Any]:
    known = model.profile["disagreement"]
    apart = profiling.differences(model, *pair)
    found, sites = _means(apart), dict(zip(MEASURES, known["sites"], strict=False))
    odd = [
        MEASURES[at] for at in find_troubles(Profile(**known["profile"]), apart, {}, independent)
    ]
    unusual = any(found[name] > sites[name][1] for name in odd)
    return {**found, "training_sites": sites, "unusual": unusual}


def _amount(model: Algorithm, change: dict[str, Any]) -> str:
    if model.task.regression:
        return f"{change['by']:.2g} standard deviations of the target"
    return f"{change['by']:.2g} in probability, and {change['decisions']:.0%} of decisions"


def _moves_text(model: Algorithm, change: dict[str, float]) -> str:
    if change["by"] < 1e-6:
        return "That does not move the predictions."
    return f"That moves the predictions by about {_amount(model, change)}."


def _disagreement_text(model: Algorithm, found: dict[str, Any] | None) -> str:
    if found is None:
        return "This run has one predictor, so there is no stable and pooled one to compare."
    most = {name: high for name, (_, high) in found["training_sites"].items()}
    said = (
        f"The stable and the pooled predictors differ by {_amount(model, found)}. At a training "
        f"site they differ by at most {_amount(model, most)}."
    )
    if found["unusual"]:
        said += " So what the stable one leaves out behaves otherwise here."
    return said
