"""Dense layers."""

import math
from typing import ClassVar

from torch import Tensor, nn

from tcri_lightning.backbones.base import Backbone, suits_ensemble
from tcri_lightning.core.spec import Spec
from tcri_lightning.errors import require


class MLP(nn.Module):
    """ReLU layers, with a linear path beside them so that a straight line is easy to learn."""

    def __init__(
        self,
        input_shape: list[int],
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.0,
        shortcut: bool = True,
    ) -> None:
        super().__init__()
        require(width > 0 and depth > 0, "An MLP needs a width and a depth of at least 1.")
        size = math.prod(input_shape)
        self.hidden = nn.Sequential()
        for layer in range(depth):
            self.hidden.extend([nn.Linear(width if layer else size, width), nn.ReLU(inplace=True)])
            if dropout:
                self.hidden.append(nn.Dropout(dropout))
        self.shortcut = nn.Linear(size, width, bias=False) if shortcut else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        features: Tensor = self.hidden(x)
        return features if self.shortcut is None else features + self.shortcut(x)


class MLPBackbone(Backbone):
    """The default for inputs that are neither flat nor images."""

    family = "mlp"
    network = MLP
    lr = 3e-3
    space: ClassVar = {"lr": {"log": [0.0005, 0.01]}, "weight_decay": {"log": [1e-05, 0.1]}}
    standardizes = dense = True

    @classmethod
    def default_for(cls, spec: Spec) -> str | None:
        suits = len(spec["input_shape"]) not in (0, 3) and not spec["inputs"].get("frozen_backbone")
        return cls.family if suits and not suits_ensemble(spec) else None

    def weight_decay(self, prior: float) -> float:
        return prior

    def straightened(self, network: nn.Module) -> bool:
        assert isinstance(network, MLP)
        if network.shortcut is None:
            return False
        # A ReLU at zero passes no gradient, so these stay zero.
        for parameter in network.hidden.parameters():
            nn.init.zeros_(parameter)
        return True
