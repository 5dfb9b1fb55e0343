"""Which step's weights a run keeps, judged on validation rows of the training environments."""

from typing import NotRequired, TypedDict

from torch import Tensor, nn

from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.results import Rule

TIE = 0.01
"""Losses this close count as equal, and the later step wins: its learning rate is less noisy."""
PROGRESS = 0.002
"""A loss has improved if it fell by this share."""


class Snapshot(TypedDict):
    """One network at one validation, in values that a checkpoint can hold."""

    step: int
    improved: int
    """The last step at which the loss improved."""
    rule: Rule
    strength: float
    """The share of its full weight that the penalty had; 1 without a penalty."""
    loss: float
    """The loss that the rule compares. Once kept: the lowest among the steps that tied."""
    gap: float | None
    noise: float | None
    outputs: Tensor
    site_outputs: NotRequired[Tensor]
    """Those of an ensemble's members that never trained on the row's site."""
    weights: dict[str, Tensor]


def judge(rows: Outputs, step: int, strength: float | None, penalty: float = 0.0) -> Snapshot:
    """Rank a network by its outputs.

    A network without a penalty is ranked by its mean validation loss. That would favour the
    spurious feature in a penalised one, which is ranked first by how far its penalty has ramped
    up, then by the invariance rule: among steps whose gap is within sampling noise, the lowest
    worst-environment loss. If no step passes, the last one is kept.

    Args:
        rows: Its outputs on the validation rows.
        step: The optimizer steps taken.
        strength: The share of its full weight that the penalty has, or None without a penalty.
        penalty: The weighted penalty on these rows, where it can be measured. It joins the loss.
    """
    usual = rows.subset(rows.usual())
    risks, gap = usual.risks(), usual.gap() if usual.envs > 1 else None
    rule: Rule = "validation"
    if strength is not None:
        rule = "invariance" if gap is not None and gap.within_noise else "last"
    return Snapshot(
        step=step,
        improved=step,
        rule=rule,
        strength=1.0 if strength is None else strength,
        loss=float(risks.mean()) if strength is None else float(risks.max()) + penalty,
        gap=None if gap is None else float(gap.value),
        noise=None if gap is None else float(gap.noise),
        outputs=rows.values.clone(),
        weights={},
    )


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a module's state, on the CPU."""
    return {key: value.detach().to("cpu", copy=True) for key, value in module.state_dict().items()}


def keep_better(best: dict[str, Snapshot], name: str, new: Snapshot, network: nn.Module) -> None:
    """Store a later snapshot, with a copy of its weights, unless the network's best is better."""
    if old := best.get(name):
        was, now = ((kept["strength"], kept["rule"] != "last") for kept in (old, new))
        if now < was:
            return
        if now == was and new["rule"] != "last":
            if new["loss"] > old["loss"] + TIE * abs(old["loss"]):
                return
            if new["loss"] > old["loss"] - PROGRESS * abs(old["loss"]):
                new["improved"] = old["improved"]
            new["loss"] = min(new["loss"], old["loss"])
    new["weights"] = weights_of(network)
    best[name] = new
