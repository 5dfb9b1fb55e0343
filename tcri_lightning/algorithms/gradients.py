"""The base of methods that make their own gradient from several passes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.func import functional_call

from tcri_lightning.algorithms.base import Algorithm
from tcri_lightning.core.batches import join
from tcri_lightning.functional.precision import widen
from tcri_lightning.training import internals


class Passes:
    """One step's batches, on which the network can be run with any weights.

    Weights and gradients are flat vectors. Environments are numbered as in `step_envs`.

    Attributes:
        weights: The network's trainable weights.
        sizes: How many of them each of its tensors holds.
        risks: By environment, its risk in the first pass over it.
    """

    def __init__(self, model: Algorithm, inputs: Tensor | list[Any], y: Tensor) -> None:
        self._model, self._inputs, self._y = model, inputs, y
        self._named = {k: p for k, p in model.network.named_parameters() if p.requires_grad}
        self.weights = torch.cat([p.flatten() for p in self._named.values()])
        self.sizes = [p.numel() for p in self._named.values()]
        self.risks: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._inputs)

    def gradient(
        self, envs: Sequence[int], at: Tensor | None = None, graph: bool = False
    ) -> Tensor:
        """The gradient of some environments' mean risk, over all devices.

        Args:
            envs: The environments, which make one pass together.
            at: The weights at which to take it. By default the network's.
            graph: Whether it can itself be differentiated in `weights`.
        """
        model, device = self._model, self.weights.device.type
        at = self.weights if at is None else at.detach().requires_grad_()
        parts = zip(self._named.items(), at.split(self.sizes), strict=True)
        weights = {name: part.view_as(like) for (name, like), part in parts}
        full = torch.autocast(device, enabled=False)
        # No loss scaling protects these gradients from rounding to zero in float16.
        with full if torch.get_autocast_dtype(device) == torch.float16 else nullcontext():
            outputs = functional_call(
                model.network, weights, (join([self._inputs[e] for e in envs]),)
            )
        with full:
            y = torch.stack([self._y[env] for env in envs])
            risks = model.task.risks(widen(outputs).unflatten(0, y.shape[:2]), y)
            [own] = torch.autograd.grad(risks.mean(), at, create_graph=graph)
        self.risks = dict(zip(envs, self._shared(risks.detach()), strict=True)) | self.risks
        return self._shared(own)

    def each(self, graph: bool = False) -> Tensor:
        """Every environment's `gradient`, shape (environments, weights)."""
        return torch.stack([self.gradient([env], graph=graph) for env in range(len(self))])

    def _shared(self, own: Tensor) -> Tensor:
        trainer = internals.attached(self._model)
        if trainer is None or trainer.world_size == 1:
            return own
        # Each device differentiates its own part, and DDP averages the results.
        return cast(Tensor, trainer.strategy.reduce(own.detach().clone())) + (own - own.detach())


class GradientAlgorithm(Algorithm):
    """Hands the optimizer a `direction` in place of a loss's gradient.

    Clipping, your own optimizer, DDP and resuming then work as for any method.
    """

    min_envs = 2
    whole_batch = True

    def direction(self, passes: Passes) -> Tensor:
        """What stands for the gradient of `passes.weights`. It must pass over every environment."""
        raise NotImplementedError

    def run_step(self, inputs: Tensor | list[Any], y: Tensor) -> tuple[Tensor, Tensor]:
        passes = Passes(self, inputs, y)
        direction = self.direction(passes).detach()
        risks = torch.stack([passes.risks[env] for env in range(len(passes))])
        return risks.mean() + ((passes.weights - passes.weights.detach()) * direction).sum(), risks
