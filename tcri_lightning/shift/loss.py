"""TCRI as a loss, for a training loop of the user's own."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.errors import require
from tcri_lightning.functional.precision import widen
from tcri_lightning.shift.separation import correlation

T = TypeVar("T")
MIN_ROWS = 16


class TCRILoss(nn.Module):
    """Trains two predictors to be independent given the target, and finds which one is invariant.

    For `warmup` calls, both learn the target while the penalty on their dependence rises. In the
    last third of those, their invariance gaps are compared. From then on the one with the smaller
    gap is the general one: its gap is penalised too, and the other's risk counts less. Predict
    with `pick`. Calls are counted in training mode only, and checkpoints keep the count.

    After Salaudeen and Koyejo, "Causally Inspired Regularization Enables Domain General
    Representations" (2024), with the changes that the manual lists for the joint schedule. Unlike
    `TCRI`, it does not check that anything shifts, and never falls back to ERM.

    Args:
        penalty_weight: The weight of the squared partial correlation.
        invariance_weight: The weight of the general predictor's gap.
        specific_weight: The weight of the other predictor's risk, once they are oriented.
        warmup: The calls until orientation. Train for at least twice as many.

    Examples:
        >>> loss, first, second = TCRILoss(), nn.Linear(5, 1), nn.Linear(5, 1)
        >>> x, y, env = torch.randn(128, 5), torch.randn(128), torch.arange(128) % 2
        >>> loss(first(x), second(x), y, env).backward()
        >>> loss.pick(first, second)(x).shape
        torch.Size([128, 1])
    """

    calls: Tensor
    lead: Tensor
    """The first predictor's gaps minus the second's, summed while they were compared."""

    def __init__(
        self,
        penalty_weight: float = 10.0,
        invariance_weight: float = 30.0,
        specific_weight: float = 0.1,
        warmup: int = 300,
    ) -> None:
        super().__init__()
        require(
            min(penalty_weight, invariance_weight, specific_weight) >= 0 and warmup >= 3,
            "Weights cannot be negative, and warmup is at least 3.",
        )
        self.penalty_weight, self.invariance_weight = penalty_weight, invariance_weight
        self.specific_weight, self.warmup = specific_weight, warmup
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("lead", torch.zeros(()))

    @property
    def general(self) -> int:
        """Which predictor is the general one: 0 or 1."""
        return int(self.lead > 0)

    def pick(self, first: T, second: T) -> T:
        """Whichever of two networks, or of their outputs, is the general one's."""
        return second if self.general else first

    def forward(self, first: Tensor, second: Tensor, y: Tensor, env: Tensor) -> Tensor:
        """The loss of one batch that holds rows of several environments.

        Args:
            first: One predictor's outputs: (rows,) or (rows, 1) for a number, a logit per class
                or one for two classes, or a column for each of several targets.
            second: The other's.
            y: Floating-point numbers in any units, or integer classes or labels.
            env: An integer for each row's environment.
        """
        with torch.autocast(first.device.type, enabled=False):
            a, b = (_outputs(widen(values), widen(y), env) for values in (first, second))
            return self._loss(a, b)

    def _loss(self, a: Outputs, b: Outputs) -> Tensor:
        done = int(self.calls) / self.warmup
        members = [
            member for index in range(a.envs) if (member := a.env == index).sum() >= MIN_ROWS
        ]
        require(
            len(members) > 1, f"A batch needs {MIN_ROWS} rows each of two environments or more."
        )
        shared = [correlation(a.values[m], b.values[m], a.y[m], a.task) for m in members]
        loss = self.penalty_weight * min(1, 1.5 * done) ** 2 * torch.stack(shared).mean()
        if self.training:
            self.calls += 1
        if done < 1:
            if self.training and done >= 2 / 3:
                with torch.no_grad():
                    self.lead += _gap(a) - _gap(b)
            return loss + a.risks().mean() + b.risks().mean()
        general, specific = self.pick((a, b), (b, a))
        gap = self.invariance_weight * min(1, 3 * (done - 1)) * _gap(general).to(loss.dtype)
        return loss + gap + general.risks().mean() + self.specific_weight * specific.risks().mean()


def _gap(rows: Outputs) -> Tensor:
    return rows.task.gap(rows.values, rows.y, rows.env, rows.envs, mean_only=False).value


def _outputs(values: Tensor, y: Tensor, env: Tensor) -> Outputs:
    """A user's outputs and targets in the shapes and units of a task."""
    values, y = values.reshape(len(env), -1), y.reshape(len(env), -1).squeeze(1)
    if task_like(values, y).regression:
        centre, spread = y.mean(0), y.std(0).clamp_min(1e-12)
        values, y = (values - centre) / spread, (y - centre) / spread
    elif values.shape[1] == 1:
        values = torch.cat([torch.zeros_like(values), values], 1)
    return Outputs(values, y, env.unique(return_inverse=True)[1], task_like(values, y))
