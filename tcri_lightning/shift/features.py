"""A few numbers that place a row among the training rows, for inputs without columns."""

import torch
from torch import Tensor

COMPONENTS = 8
FAR = 2.0
"""A row is far if it lies this many times as far from the centre as nine in ten held-out ones."""


def fit_axes(features: Tensor) -> dict[str, Tensor]:
    """The centre, scale and main directions of training rows' features."""
    mean, variance = features.mean(0), features.var(0, correction=0)
    # A unit that is nearly always off must not outweigh the rest on the day that it is on.
    scale = (variance + variance.mean()).sqrt().clamp_min(1e-12)
    z = (features - mean) / scale
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        directions = torch.svd_lowrank(z, min(COMPONENTS, *z.shape))[2]
    return {"mean": mean, "scale": scale, "directions": directions}


def coordinates(features: Tensor, axes: dict[str, Tensor]) -> Tensor:
    """Each row's distance from the centre, then from the main directions, then along each."""
    z = (features.to(axes["mean"]) - axes["mean"]) / axes["scale"]
    along, distance = z @ axes["directions"], z.norm(dim=1, keepdim=True)
    rest = (z - along @ axes["directions"].T).norm(dim=1, keepdim=True)
    # Where the directions span everything, the rest is rounding.
    return torch.cat([distance, rest.maximum(1e-3 * distance), along], 1)
