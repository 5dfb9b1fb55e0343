"""Small networks that run as one, each a straight line and a correction to it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tcri_lightning.backbones.base import Backbone, suits_ensemble
from tcri_lightning.core.spec import Spec
from tcri_lightning.errors import require

TAIL = 0.005
"""The share of rows at each end of an input's range that the bins leave out."""
MAX_BIN_INPUTS = 384
EMBEDDING = 4
LEAST_STEPS, MOST_STEPS = 300, 20_000


def _uniform(inputs: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(*shape).uniform_(-1, 1) / math.sqrt(inputs))


class Bins(nn.Module):
    """Inputs, and for each number a ramp from 0 to 1 between each pair of its quantiles.

    After Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep
    Learning" (2022).

    Attributes:
        limits: Each input is clipped to these.
    """

    numbers: Tensor
    limits: Tensor
    edges: Tensor
    slopes: Tensor
    centre: Tensor

    def __init__(self, size: int, numbers: Sequence[int], bins: int) -> None:
        super().__init__()
        bins = min(bins, MAX_BIN_INPUTS // max(1, len(numbers)))
        numbers = numbers if bins > 1 else []
        self.size = size + bins * len(numbers)
        self.register_buffer("numbers", torch.tensor(list(numbers), dtype=torch.long))
        self.register_buffer("limits", torch.tensor([[-math.inf], [math.inf]]).repeat(1, size))
        self.register_buffer("edges", torch.zeros(bins, len(numbers)))
        self.register_buffer("slopes", torch.zeros(bins, len(numbers)))
        self.register_buffer("centre", torch.zeros(self.size))

    def fit(self, x: Tensor, clip: bool) -> None:
        """Place the ramps on training rows. With `clip`, nothing moves beyond those rows' range."""
        x = x.to(self.limits)
        self.limits[0], self.limits[1] = x.aminmax(dim=0) if clip else (-math.inf, math.inf)
        if len(self.numbers):
            ordered = x[:, self.numbers].sort(0).values
            places = torch.linspace(TAIL, 1 - TAIL, len(self.edges) + 1) * (len(x) - 1)
            edges = ordered[places.round().long()]
            self.edges.copy_(edges[:-1])
            self.slopes.copy_(torch.where(edges.diff(dim=0) > 1e-5, 1 / edges.diff(dim=0), 0))
            if clip:
                varies = edges[0] < edges[-1]
                self.limits[:, self.numbers[varies]] = edges[[0, -1]][:, varies]
        self.centre += self(x).mean(0)

    def clip(self, x: Tensor) -> Tensor:
        """Inputs within their limits."""
        return x.clamp(*self.limits.unbind())

    def forward(self, x: Tensor) -> Tensor:
        x = self.clip(x)
        if self.edges.numel():
            ramps = (x.index_select(1, self.numbers)[:, None] - self.edges) * self.slopes
            x = torch.cat([x, ramps.clamp(0, 1).flatten(1)], 1)
        return x - self.centre


class Ensemble(nn.Module):
    """Members that share no hidden weights, and run in one matrix product a layer.

    Its features are the members' mean last layer times `blend`, then their lines' mean outputs.
    Packing follows Laurent et al., "Packed-Ensembles for Efficient Uncertainty Estimation" (2023).

    Args:
        input_shape: The number of inputs, in a list.
        outputs: The width of a prediction.
        numbers: The inputs that are quantities. By default all.
        embedded: The inputs that are codes from 1 up, by position, with their highest code.
        members: How many networks.
        width: The units in each of a member's layers.
        depth: Its layers.
        dropout: The share of units that training leaves out.
        bins: The most ramps that a number gets.

    Attributes:
        blend: From 0 for the lines alone, to 1 for their full correction.
        gain: What the lines' weights are multiplied by. A small one makes them move slowly.
        straight: Whether the lines go straight on beyond the bins' limits. If not, a row out there
            is drawn in toward the centre, which keeps its direction.
    """

    blend: Tensor
    gain: Tensor
    straight: Tensor
    plain: Tensor

    def __init__(
        self,
        input_shape: list[int],
        outputs: int,
        numbers: Sequence[int] | None = None,
        embedded: Mapping[str, int] | None = None,
        members: int = 10,
        width: int = 48,
        depth: int = 2,
        dropout: float = 0.0,
        bins: int = 12,
    ) -> None:
        super().__init__()
        require(len(input_shape) == 1, "The ensemble backbone takes flat inputs. Use mlp or cnn.")
        require(
            min(members, width, depth) > 0 and bins >= 0 and 0 <= dropout < 1,
            "An ensemble needs members, a width and a depth of at least 1, bins from 0, and a "
            "dropout from 0 to below 1.",
        )
        [size], embedded = input_shape, embedded or {}
        self.members, self.dropout = members, dropout
        self.bins = Bins(size, range(size) if numbers is None else numbers, bins)
        sizes = [self.bins.size, *[width] * (depth - 1)]
        self.first = _uniform(sizes[0], sizes[0], members * width)
        self.weights = nn.ParameterList(_uniform(n, members, n, width) for n in sizes[1:])
        # Flat, so that they are not decayed.
        self.biases = nn.ParameterList(_uniform(n, members * width) for n in sizes)
        self.slopes = nn.Parameter(torch.zeros(size, members * outputs))
        self.intercepts = nn.Parameter(torch.zeros(members * outputs))
        self.codes = [int(at) for at in embedded]
        self.tables = nn.ModuleList(
            nn.Embedding(levels + 1, members * EMBEDDING, padding_idx=0)
            for levels in embedded.values()
        )
        for table in self.tables.parameters():
            nn.init.zeros_(table)
        self.readers = nn.ParameterList(
            _uniform(EMBEDDING, members, EMBEDDING, width) for _ in embedded
        )
        plain = torch.ones(size).index_fill(0, torch.tensor(self.codes, dtype=torch.long), 0)
        self.register_buffer("plain", plain)
        self.register_buffer("blend", torch.ones(()))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("straight", torch.tensor(True))

    def without_codes(self, x: Tensor) -> Tensor:
        """The inputs that are quantities or indicators, and zero for the others."""
        return x * self.plain if self.codes else x

    def line_inputs(self, plain: Tensor) -> Tensor:
        """What the lines read of inputs without codes."""
        excess = (plain.abs() / self.bins.limits.abs().amax(0).clamp_min(1)).amax(1, keepdim=True)
        return torch.where(self.straight, plain, plain / excess.clamp_min(1))

    def each(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's last layer (members, rows, width) and its line (members, rows, outputs)."""
        plain, each = self.without_codes(x), (self.members, -1)
        hidden = torch.addmm(self.biases[0], self.bins(plain), self.first)
        hidden = hidden.unflatten(1, each).transpose(0, 1)
        for at, table, reader in zip(self.codes, self.tables, self.readers, strict=True):
            hidden = hidden + table(x[:, at].long()).unflatten(1, each).transpose(0, 1) @ reader
        hidden = self._activate(hidden)
        for layer, weight in enumerate(self.weights, 1):
            bias = self.biases[layer].view(self.members, 1, -1)
            hidden = self._activate(torch.baddbmm(bias, hidden, weight))
        lines = torch.addmm(self.intercepts, self.line_inputs(plain) * self.gain, self.slopes)
        return hidden, lines.unflatten(1, each).transpose(0, 1)

    def _activate(self, hidden: Tensor) -> Tensor:
        hidden = hidden.relu_()
        return torch.dropout(hidden, self.dropout, self.training) if self.dropout else hidden

    def pool(self, hidden: Tensor, lines: Tensor) -> Tensor:
        """The features, from what `each` gave."""
        return torch.cat([self.blend * hidden.mean(0), lines.mean(0)], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(*self.each(x.to(self.blend.dtype)))


class Correction(nn.Linear):
    """The head of an ensemble: its last features are outputs, and the others add to them."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features - outputs, outputs, bias=False)

    def each(self, hidden: Tensor) -> Tensor:
        """What members' last layers add to their lines."""
        return super().forward(hidden)

    def forward(self, features: Tensor) -> Tensor:
        hidden, lines = features.split([self.in_features, self.out_features], 1)
        return torch.add(lines, self.each(hidden))


class EnsembleBackbone(Backbone):
    """The default for tables and other flat inputs."""

    family = "ensemble"
    network = Ensemble
    lr = 8e-3
    space: ClassVar = {"lr": {"log": [0.002, 0.02]}, "weight_decay": {"log": [1e-07, 0.001]}}
    standardizes = dense = packed = True
    numbers: list[int] | None = None
    embedded: dict[str, int] | None = None

    @classmethod
    def default_for(cls, spec: Spec) -> str | None:
        return cls.family if suits_ensemble(spec) else None

    def weight_decay(self, prior: float) -> float:
        # The outputs are a mean over members, so each feels the decay that many times over.
        return prior / (2 * int(self.args.get("members", 10)))

    def steps(self, rows: int) -> int:
        return min(MOST_STEPS, max(LEAST_STEPS, 10 * round(0.7 * math.sqrt(rows))))

    def expect(self, spec: Spec) -> None:
        self.numbers, self.embedded = spec.get("numbers"), spec.get("embedded")

    def given(self, input_shape: list[int], outputs: int) -> dict[str, Any]:
        layout = {"numbers": self.numbers, "embedded": self.embedded}
        return super().given(input_shape, outputs) | layout

    def head(self, features: int, outputs: int) -> nn.Module:
        return Correction(features, outputs)

    def meet(self, network: nn.Module, x: Tensor) -> None:
        assert isinstance(network, Ensemble)
        network.bins.fit(network.without_codes(x), clip=False)
