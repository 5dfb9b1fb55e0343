"""Which step's weights a run keeps, judged on validation rows of the training environments."""

from typing import Literal, TypedDict

import torch
from torch import Tensor, nn

from tcri_lightning.functional import Gap, invariance_gap, losses
from tcri_lightning.functional.outliers import usual_rows
from tcri_lightning.types import EnvBatch

Rule = Literal["validation", "invariance", "last"]
TIE = 0.01
"""Losses this close count as equal, and the later step wins: its learning rate is less noisy."""


class Candidate(TypedDict):
    """One network at one validation, in values that a checkpoint can hold."""

    step: int
    rule: Rule
    strength: float
    """The share of its full weight that the penalty had; 1 without a penalty."""
    loss: float
    """The loss that the rule compares. Once kept: the lowest among the steps that tied."""
    gap: float | None
    noise: float | None
    outputs: Tensor
    weights: dict[str, Tensor]


def env_losses(outputs: Tensor, y: Tensor, env: Tensor) -> Tensor:
    """The mean loss in each environment. Rows of a class that training never saw are skipped."""
    known = torch.ones_like(env, dtype=torch.bool) if y.is_floating_point() else y >= 0
    env = env[known]
    return env.bincount(losses(outputs[known], y[known])) / env.bincount()


def without_strays(rows: EnvBatch) -> EnvBatch:
    """The rows that `usual_rows` keeps, by the outputs in `x`."""
    usual = usual_rows(*rows)
    return rows if usual.all() else EnvBatch(*(part[usual] for part in rows))


def measure_gap(rows: EnvBatch, mean_only: bool = False) -> Gap | None:
    """The gap of rows whose `x` holds outputs, or None with a single environment."""
    envs = int(rows.env.max()) + 1
    return invariance_gap(rows.x, rows.y, rows.env, envs, mean_only) if envs > 1 else None


def judge(rows: EnvBatch, step: int, strength: float | None, penalty: float = 0.0) -> Candidate:
    """Rank a network by its outputs, `rows.x`.

    A network without a penalty is ranked by its mean validation loss. That would favour the
    spurious feature in a penalised one, which is ranked first by how far its penalty has ramped
    up, then by the invariance rule: among steps whose gap is within sampling noise, the lowest
    worst-environment loss. If no step passes, the last one is kept.

    Args:
        rows: Validation outputs, encoded targets and environments.
        step: The optimizer steps taken.
        strength: The share of its full weight that the penalty has, or None without a penalty.
        penalty: The weighted penalty on these rows, where it can be measured. It joins the loss.
    """
    usual = without_strays(rows)
    risks, gap = env_losses(*usual), measure_gap(usual)
    rule: Rule = "validation"
    if strength is not None:
        rule = "invariance" if gap is not None and gap.within_noise else "last"
    return Candidate(
        step=step,
        rule=rule,
        strength=1.0 if strength is None else strength,
        loss=float(risks.mean()) if strength is None else float(risks.max()) + penalty,
        gap=None if gap is None else float(gap.value),
        noise=None if gap is None else float(gap.noise),
        outputs=rows.x,
        weights={},
    )


def keep_better(best: dict[str, Candidate], name: str, new: Candidate, network: nn.Module) -> None:
    """Store a later candidate, with a copy of its weights, unless the network's best is better."""
    if old := best.get(name):
        was, now = ((kept["strength"], kept["rule"] != "last") for kept in (old, new))
        if now < was:
            return
        if now == was and new["rule"] != "last":
            if new["loss"] > old["loss"] * (1 + TIE):
                return
            new["loss"] = min(new["loss"], old["loss"])
    new["weights"] = {k: v.detach().to("cpu", copy=True) for k, v in network.state_dict().items()}
    best[name] = new
