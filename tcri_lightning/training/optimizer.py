"""The default optimizer, and optimizers that were made before there were weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tcri_lightning.training.internals import UncapturedAdam


class Adam(UncapturedAdam):
    """Decays weights but not biases or normalisation gains, with little work per step."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, fused: bool
    ) -> None:
        trained = [p for p in parameters if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in trained if p.ndim <= 1]},
        ]
        super().__init__(groups, lr=lr, fused=fused)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


def refill(configured: Any, placeholder: nn.Parameter, parameters: list[nn.Parameter]) -> None:
    """Put real weights into whichever optimizers hold the placeholder.

    Args:
        configured: Anything that `configure_optimizers` may return.
        placeholder: What an unbuilt model gave as its parameters.
        parameters: The built model's.
    """
    if isinstance(configured, torch.optim.Optimizer):
        for group in configured.param_groups:
            if any(held is placeholder for held in group["params"]):
                group["params"] = [p for p in parameters if p.requires_grad]
                configured.state.clear()
    elif isinstance(configured, Mapping | list | tuple):
        for part in configured.values() if isinstance(configured, Mapping) else configured:
            refill(part, placeholder, parameters)
