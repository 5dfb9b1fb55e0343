"""Both branches train together on all inputs, and are oriented halfway."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tcri_lightning.algorithms.tcri.schedule import Schedule
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.models.network import Network, apply_in_batches
from tcri_lightning.shift.evidence import fits_a_chain


class Joint(Schedule):
    """The published way to train. The robust recipe adds orientation and an invariance term."""

    name = "joint"

    def defaults(self, steps: int) -> dict[str, Any]:
        model = self.model
        if model.recipe != "robust":
            return {}
        if not model.task.regression:
            return {"penalty_weight": 10.0}
        penalised = model.given.get("penalty_weight") != 0
        return {"penalty_weight": 300.0, "invariance_weight": 30.0 if penalised else 0.0}

    def arrange(self, twin: Network) -> Network | None:
        if self.model.recipe == "robust":
            # A scale-free penalty's noise swamps a linear branch's weights, but not its gain.
            for branch in (self.model.network, self.model.specific):
                branch.head.requires_grad_(True)
        return twin

    def before_step(self, step: int) -> None:
        if self.model.orients and step == self.model.steps // 2:
            self._orient()

    def _orient(self) -> None:
        """Make the branch with the smaller gap on training rows the general one."""
        model = self.model
        x, y, env = model.data.train_sample(model.sample_size(2**27))
        general, specific = (
            Outputs(apply_in_batches(network, x), model.task.encode(y), env, model.task).gap()
            for network in (model.network, model.specific)
        )
        # Ranks must agree, though BatchNorm or rounding could make their estimates differ.
        if model.trainer.strategy.broadcast(bool(specific.value < general.value)):
            _exchange(model.network, model.specific, model.trainer.optimizers[0])
            model.restart_average()
            model.best = {name: kept for name, kept in model.best.items() if name == "pooled"}

    def is_safer(self, branch: Outputs, other: Tensor, pooled: Tensor) -> bool:
        return super().is_safer(branch, other, pooled) and fits_a_chain(branch, other, pooled)


@torch.no_grad()
def _exchange(a: Network, b: Network, optimizer: Optimizer) -> None:
    """Swap two networks' weights, with the optimizer's memory of them."""
    for first, second in zip(a.parameters(), b.parameters(), strict=True):
        if first.requires_grad:
            state = optimizer.state
            state[first], state[second] = state[second], state[first]
    weights = copy.deepcopy(a.state_dict())
    a.load_state_dict(b.state_dict())
    b.load_state_dict(weights)
