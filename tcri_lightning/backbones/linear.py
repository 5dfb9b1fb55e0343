"""One linear map."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from tcri_lightning.backbones.base import Backbone
from tcri_lightning.core.spec import Spec


class Linear(nn.Sequential):
    """One linear map, whose features are the outputs themselves."""

    def __init__(self, input_shape: list[int], outputs: int) -> None:
        super().__init__(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


class Gain(nn.Module):
    """The head of a linear backbone: a multiplier that stays at 1 unless a method frees it."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gain


class LinearBackbone(Backbone):
    """The default on the features of a frozen network."""

    family = "linear"
    network = Linear
    lr = 2e-2
    space: ClassVar = {"lr": {"log": [0.002, 0.05]}, "weight_decay": {"log": [1e-05, 0.1]}}
    standardizes = linear = dense = True

    @classmethod
    def default_for(cls, spec: Spec) -> str | None:
        return cls.family if spec["inputs"].get("frozen_backbone") else None

    def weight_decay(self, prior: float) -> float:
        return prior

    def head(self, features: int, outputs: int) -> nn.Module:
        return Gain()
