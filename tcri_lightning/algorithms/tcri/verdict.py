"""What the training environments say about a finished TCRI run."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.core import sites
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.results import Figure, Verdict
from tcri_lightning.errors import listing
from tcri_lightning.functional import Gap
from tcri_lightning.models.network import apply_in_batches
from tcri_lightning.shift.evidence import weigh
from tcri_lightning.shift.separation import SEPARATED, measure_separation
from tcri_lightning.training.selection import Snapshot

MAX_COLUMNS = 200
WEAK_CHECK = 0.02
_SEPARATION = {
    True: "The branches separated: given the target, they are nearly uncorrelated.",
    False: "The branches did not separate: given the target, they are still correlated.",
    None: "The search found no inputs that are worth dropping, so no branches were trained.",
}
_UNMARKED = "The general branch was trained so that it gains nothing by reading what shifts."


def figures(gap: Gap) -> Figure:
    """A gap as plain data."""
    return {"value": float(gap.value), "noise": float(gap.noise)}


def find_verdict(
    rows: dict[str, Outputs],
    predictor: str,
    kept: Snapshot,
    signal: Tensor | None,
    search: dict[str, Any] | None,
    shortcuts: list[dict[str, Any]],
) -> Verdict:
    """Three answers, the figures behind them, and the same in plain words.

    Args:
        rows: Each network's validation outputs.
        predictor: The one that predicts: general or pooled.
        kept: Its step.
        signal: The specific branch's signal, if there are branches.
        search: The figures of the search among flat inputs, if it ran. It saw more rows.
        shortcuts: Those of the marks that were found on images.
    """
    assert kept["gap"] is not None and kept["noise"] is not None
    gap = Figure(value=kept["gap"], noise=kept["noise"])
    separated = dependence = None
    if signal is not None:
        shared, noise = measure_separation(rows["general"], signal)
        separated, dependence = shared <= noise + SEPARATED, Figure(value=shared, noise=noise)
    if search:
        shift, differ, smallest = search["shift"], search["differ"], search["smallest_shift"]
    else:
        shift = figures(weigh(rows["general"], rows.get("pooled", rows["specific"]).values).both)
        differ, smallest = shift["value"] > shift["noise"], math.expm1(2 * shift["noise"])
    if shortcuts:
        shift, differ = Figure(value=max(each["shift"] for each in shortcuts), noise=1.0), True
    divided = search if search and (search["dropped"] or search["mixed"]) else None
    invariant, said = _invariance(rows[predictor], gap, predictor == "pooled", differ)
    words = [
        "The training environments differ in how the inputs relate to the target."
        if differ
        else "The training environments do not differ enough to tell a cause from an effect. A "
        f"shift that adds less than {smallest:.1%} to their error could not have been seen.",
        *(_mark(each, predictor == "general") for each in shortcuts),
        _UNMARKED if shortcuts and predictor == "general" else _SEPARATION[separated],
        _predicting(predictor, divided),
        said,
    ]
    return Verdict(
        environments_differ=differ,
        separated=separated,
        invariant=invariant,
        predictor=predictor,
        shift=shift,
        dependence=dependence,
        gap=gap,
        summary=words,
        dropped=divided["dropped"] if divided else [],
        cost=divided["cost"] if divided else None,
        smallest_shift=smallest,
    )


def _mark(shortcut: dict[str, Any], removed: bool) -> str:
    shares = shortcut["agreement"]
    most, least = max(shares, key=shares.get), min(shares, key=shares.get)
    view = f"the images' {shortcut['view']}"
    goes = f"goes with the class in {shares[most]:.0%} of {most} and {shares[least]:.0%} of {least}"
    if removed:
        return f"A shortcut shows in {view}. It {goes}."
    return (
        f"Something in {view} {goes}, but it may be their content. Check whether the labels are "
        f"noisier in {least}."
    )


def _predicting(predictor: str, divided: dict[str, Any] | None) -> str:
    if predictor == "pooled":
        return (
            "Nothing was shown to be safer, so a network that reads everything predicts, as in "
            "ERM. It may lean on a spurious feature."
        )
    if divided is None:
        return "The general branch predicts."
    left_out = listing(divided["dropped"], 20) or "a mixture of columns that shifts"
    return (
        f"The general branch predicts, without {left_out}. On known sites, that adds about "
        f"{divided['cost']:.0%} to the squared error."
    )


def _invariance(
    rows: Outputs, gap: Figure, reads_all: bool, differ: bool
) -> tuple[bool | None, str]:
    """Whether a predictor is invariant, or None if the rows cannot tell, and the reason."""
    if gap["value"] > gap["noise"]:
        return False, (
            "The predictor is not invariant: the environments differ in a way that it does not "
            "explain, such as prevalence or noise. Expect its error to change in a new one."
        )
    unknown = "Whether the predictor is invariant is unknown:"
    if 2 * len(rows.y) * rows.gap().information < sites.limit(rows.task.outputs):
        return None, f"{unknown} it does no better than chance, and so passes any such test."
    if gap["noise"] > WEAK_CHECK:
        return None, f"{unknown} {len(rows.y):,} validation rows are too few to show a real shift."
    losses = rows.task.losses(rows.values, rows.y)[:, None]
    if reads_all and (differ or sites.differences(losses, rows.env, rows.cluster) > 1):
        return None, f"{unknown} it reads all inputs, and their use differs between sites."
    return True, "The predictor is invariant across the training environments, within noise."


def reliance(network: nn.Module, x: Tensor, columns: list[str]) -> dict[str, float]:
    """Each column's share of the change in a network's outputs when that column is shuffled."""
    outputs = apply_in_batches(network, x)
    shuffled = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    changes = {}
    for column in dict.fromkeys(columns):
        member = torch.tensor([name == column for name in columns])
        moved = apply_in_batches(network, torch.where(member, shuffled, x)) - outputs
        changes[column] = float(moved.square().mean())
    total = sum(changes.values()) or 1.0
    return {name: changes[name] / total for name in sorted(changes, key=lambda n: -changes[n])}
