"""A whole predictor: input scaling, a backbone and a linear head."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from tcri_lightning.core.batches import Parts
from tcri_lightning.core.calibration import temper
from tcri_lightning.errors import UserError
from tcri_lightning.shift.search import MAX_MIXED_INPUTS


class Front(nn.Module):
    """A fixed affine map of flat inputs: it standardises, and can whiten or drop directions."""

    mean: Tensor
    gain: Tensor
    mix: Tensor | None

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))
        self.register_buffer("mix", torch.eye(size) if size <= MAX_MIXED_INPUTS else None)

    def standardize(self, x: Tensor) -> Tensor:
        """Inputs on the scale that `fit` found, before any mixing."""
        return (x.to(self.mean.dtype) - self.mean) * self.gain

    def fit(self, x: Tensor, whiten: bool, codes: Sequence[int] = ()) -> None:
        """Learn the scale from training rows. Indicators keep theirs, so rare ones stay small.

        The inputs at the positions `codes` pass unchanged.
        """
        x = x.double()
        # A table's indicator holds a share where its cell was missing.
        mostly = ((x == 0) | (x == 1)).double().mean(0) > 0.5
        indicator, spread = mostly & ((x >= 0) & (x <= 1)).all(0), x.std(0)
        self.mean.copy_(x.mean(0))
        self.gain.copy_(torch.where(indicator, 1, torch.where(spread > 0, 1 / spread, 0)))
        self.mean[list(codes)], self.gain[list(codes)] = 0, 1
        if whiten and self.mix is not None:
            self.read_only(self.mix[:, ~indicator], x, whiten)
            self.mix += indicator.diag()

    def read_columns(self, kept: Tensor, x: Tensor, whiten: bool) -> None:
        """Pass on only the inputs that a mask marks."""
        if self.mix is None:
            self.gain *= kept
        else:
            self.read_only(torch.eye(len(kept))[:, kept], x, whiten)

    def read_only(self, directions: Tensor, x: Tensor, whiten: bool) -> None:
        """Pass on only these directions (size, count) of the standardised inputs."""
        assert self.mix is not None
        span = torch.linalg.qr(directions.double()).Q
        z = self.standardize(x).double() @ span
        values, vectors = torch.linalg.eigh(z.T @ z / len(z))
        gains = (values + 1e-4).rsqrt() if whiten else torch.ones_like(values)
        self.mix.copy_(span @ (vectors * gains) @ vectors.T @ span.T)

    def forward(self, x: Tensor) -> Tensor:
        x = self.standardize(x)
        if self.mix is None:
            return x
        # Rounding here would let a dropped direction back in.
        with torch.autocast(x.device.type, enabled=False):
            return x @ self.mix


def call(backbone: nn.Module, x: Any) -> Tensor:
    """A backbone's features. A dict or a tuple is spread over arguments that can take it."""
    if isinstance(x, Tensor):
        features = backbone(x)
    else:
        signature = inspect.signature(backbone.forward)
        args, kwargs = ((), x) if isinstance(x, Mapping) else (x if type(x) is tuple else (x,), {})
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            args, kwargs = (x,), {}
        features = backbone(*args, **kwargs)
    if not isinstance(features, Tensor):
        raise UserError(
            f"A backbone must return a tensor of features, and not a {type(features).__name__}. "
            "Wrap it in a module that pools its output."
        )
    return features.flatten(1)


class Trunk(nn.Sequential):
    """A front and a backbone that several networks share."""

    def forward(self, x: Any) -> Tensor:
        if isinstance(x, Parts):
            return torch.cat([self.forward(part) for part in x])
        return call(self[1], self[0](x))


class Network(nn.Module):
    """Maps inputs to features, and features to outputs.

    Attributes:
        curve: If set, the features are the backbone's times this, and the inputs themselves.
        temperature: What the head's logits are divided by. It is 1 until training ends.
        centre: The logits that the temperature leaves as they are.
    """

    curve: Tensor | None
    temperature: Tensor
    centre: Tensor

    def __init__(self, front: nn.Module, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.front, self.backbone, self.head = front, backbone, head
        self.register_buffer("curve", None)
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("centre", torch.zeros(()), persistent=False)

    def features(self, x: Any) -> Tensor:
        """Shape (rows, features)."""
        if isinstance(x, Parts):
            return torch.cat([self.features(part) for part in x])
        x = self.front(x)
        features = call(self.backbone, x)
        return features if self.curve is None else torch.cat([features * self.curve, x], 1)

    def calibrated(self, outputs: Tensor) -> Tensor:
        """The head's outputs at the network's temperature."""
        return temper(outputs, self.temperature, self.centre)

    def forward(self, x: Any) -> Tensor:
        return self.calibrated(self.head(self.features(x)))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or changes to BatchNorm, then put every mode back."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def feature_width(backbone: nn.Module, example: Any) -> int:
    """The number of features that a backbone makes of a batch."""
    try:
        with evaluating(backbone):
            return int(call(backbone, _like(backbone, example)).shape[1])
    except (RuntimeError, TypeError, AttributeError) as error:
        shape = (
            f"of shape {list(example.shape[1:])}" if isinstance(example, Tensor) else "like these"
        )
        raise UserError(f"The backbone cannot read inputs {shape}: {error}") from error


def _like(network: nn.Module, x: Any) -> Any:
    """Inputs on a network's device, and with its precision."""
    weight = next(network.parameters(), torch.empty(0))

    def convert(values: Tensor) -> Tensor:
        return values.to(weight.device, weight.dtype if values.dtype.is_floating_point else None)

    return apply_to_collection(x, Tensor, convert)


def apply_in_batches(
    network: nn.Module, x: Any, apply: Callable[[Any], Tensor] | None = None
) -> Tensor:
    """A network's outputs on many rows, or what `apply` makes of them, as float64 on the CPU."""
    apply = apply or network
    parts = x if isinstance(x, Parts) else [x]
    if isinstance(x, Tensor):
        parts = list(x.split(max(32, 2**20 // x[0].numel())))
    with evaluating(network):
        return torch.cat([apply(_like(network, part)).cpu().double() for part in parts])
