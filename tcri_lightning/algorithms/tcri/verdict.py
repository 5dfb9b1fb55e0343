"""What the training environments say about a finished TCRI run."""

from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms.network import apply_in_batches
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.results import Figure, Verdict
from tcri_lightning.functional import Gap
from tcri_lightning.shift.evidence import weigh
from tcri_lightning.shift.separation import SEPARATED, measure_separation
from tcri_lightning.training.selection import Snapshot

MAX_COLUMNS = 200
WEAK_CHECK = 0.02


def figures(gap: Gap) -> Figure:
    """A gap as plain data."""
    return {"value": float(gap.value), "noise": float(gap.noise)}


def find_verdict(
    rows: dict[str, Outputs],
    predictor: str,
    kept: Snapshot,
    signal: Tensor,
    division: dict[str, Any] | None,
) -> Verdict:
    """Three answers, the figures behind them, and the same in plain words.

    Args:
        rows: Each network's validation outputs.
        predictor: The one that predicts: general or pooled.
        kept: Its step.
        signal: The specific branch's signal.
        division: What `divide` found, if anything. It measured the shift on more rows.
    """
    assert kept["gap"] is not None and kept["noise"] is not None
    separation = measure_separation(rows["general"], signal)
    rival = rows.get("pooled", rows["specific"]).values
    shift = division["shift"] if division else figures(weigh(rows["general"], rival).both)
    differ = shift["value"] > shift["noise"]
    separated = separation[0] <= separation[1] + SEPARATED
    invariant = kept["gap"] <= kept["noise"]
    words = [
        "The training environments differ in how the inputs relate to the target."
        if differ
        else "The training environments do not differ enough to tell a cause from an effect.",
        "The branches separated: given the target, they are nearly uncorrelated."
        if separated
        else "The branches did not separate: given the target, they are still correlated.",
        "The general branch predicts."
        if predictor == "general"
        else "No branch was shown to be safer, so a network that reads everything predicts, as "
        "in ERM. It may lean on a spurious feature.",
        "The predictor is invariant across the training environments, within sampling noise."
        if invariant
        else "The predictor is not invariant: the environments differ in a way that it does not "
        "explain, such as prevalence or noise. Expect its error to change in a new one.",
    ]
    if invariant and kept["noise"] > WEAK_CHECK:
        words.append(f"With only {len(signal):,} validation rows, a real shift could go unnoticed.")
    dependence = Figure(value=separation[0], noise=separation[1])
    gap = Figure(value=kept["gap"], noise=kept["noise"])
    return Verdict(differ, separated, invariant, predictor, shift, dependence, gap, words)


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
