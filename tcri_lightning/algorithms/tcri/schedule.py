"""What every way of training TCRI's two branches has in common."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms.base import Envs
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.models.network import Network
from tcri_lightning.shift.evidence import weigh

if TYPE_CHECKING:
    from tcri_lightning.algorithms.tcri.module import TCRI


def usual_rows(rows: dict[str, Outputs]) -> dict[str, Outputs]:
    """Every network's outputs on the rows where none has a stray error."""
    first = next(iter(rows.values()))
    usual = first.of(torch.cat([each.values for each in rows.values()], 1)).usual()
    return {name: each.subset(usual) for name, each in rows.items()}


class Schedule:
    """Trains both branches at every step, beside an unpenalised network that reads everything.

    A schedule keeps no state: its modules lie on the model, where checkpoints find them.
    """

    name: ClassVar[str]
    rival_name: ClassVar[str] = "pooled"
    branches: ClassVar[bool] = True
    """Whether there are two branches at all."""
    apart: ClassVar[bool] = False
    """Whether the penalty is not what keeps the predictor safe, so that members can train apart."""

    def __init__(self, model: "TCRI") -> None:
        self.model = model

    def defaults(self, steps: int) -> dict[str, Any]:
        """The settings in which this schedule differs from the others."""
        return {}

    def arrange(self, twin: Network) -> Network | None:
        """Add what the schedule needs, and return the rival. `twin` copies the general branch."""
        return twin

    def before_step(self, step: int) -> None:
        """Do whatever is due before an optimizer step."""

    def idle(self, step: int) -> str | None:
        """The branch that a step leaves alone."""
        return "specific" if 0 < self.model.settings.stage_steps <= step else None

    def unused(self, step: int) -> list[nn.Module]:
        """What gets no gradient in a step."""
        idle = self.idle(step)
        return [self.model.networks()[idle]] if idle else []

    def retired(self, step: int) -> bool:
        """Whether the specific branch is idle and nothing reads it, so that it need not run."""
        return self.idle(step) == "specific" and not self.model.settings.penalty_weight

    def features(self, name: str, x: Any) -> Tensor:
        """One network's features."""
        return self.model.networks()[name].features(x)

    def outputs(self, name: str, x: Any, features: Tensor) -> Tensor:
        """One network's outputs in a step, given the features of these inputs."""
        outputs: Tensor = self.model.networks()[name].head(features)
        return outputs

    def general_terms(self, general: Envs, specific: Envs | None) -> tuple[Tensor, Envs | None]:
        """The general branch's risk, and the pass from which it is to be separated."""
        return general.risks.mean(), specific

    def specific_risk(self, specific: Envs) -> Tensor:
        """What the specific branch's shared head minimises."""
        return specific.risks.mean()

    def by_row(self) -> dict[str, Tensor] | None:
        """What the steps need to know of each training row."""
        return None

    def judged(self, name: str, rows: Outputs) -> Outputs | None:
        """Outputs whose plain loss ranks a network's steps, if it does not favour what shifts."""
        return None

    def signal(self, outputs: Tensor) -> Tensor:
        """What the general branch is separated from, given the specific one's outputs."""
        return outputs

    def reader(self) -> nn.Module:
        """What gives the shifting signal of some inputs, for relearning it at a new site."""
        return self.model.specific

    def choose(self, rows: dict[str, Outputs], orient: bool) -> str:
        """The network to keep: a branch only if it is safer than the one that reads everything.

        Args:
            rows: Each network's validation outputs at its best step.
            orient: Whether the specific branch may turn out to be the general one.
        """
        rows, others = usual_rows(rows), {"general": "specific", "specific": "general"}
        safer = [
            name
            for name in (others if orient else ["general"])
            if self.is_safer(rows[name], rows[others[name]].values, rows["pooled"].values)
        ]
        return min(safer, key=lambda name: float(rows[name].risks().max()), default="pooled")

    def is_safer(self, branch: Outputs, other: Tensor, pooled: Tensor) -> bool:
        """Whether a branch should predict in place of the pooled network."""
        # A gap is measured through fitted heads, which would turn an inverted branch around.
        targets = branch.task.as_outputs(branch.y)
        predictions = branch.values if branch.task.regression else branch.task.decode(branch.values)
        upright = (predictions * (targets - targets.mean(0))).sum() > 0
        return bool(upright) and weigh(branch, pooled).favours_branch


class Pooled(Schedule):
    """The search has left nothing for branches to find, so one network trains as in ERM."""

    name = "pooled"
    branches = False
    apart = True
