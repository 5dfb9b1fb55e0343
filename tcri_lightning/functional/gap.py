"""The invariance gap: what the environment still says of the target, given a predictor."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning.functional import segments
from tcri_lightning.functional.devices import beside_float64
from tcri_lightning.functional.losses import entropy, losses
from tcri_lightning.functional.precision import full_precision

SLACK = 3.0
PULL = 0.01


class Gap(NamedTuple):
    """An estimate of `I(Y; e | scores)` in nats per row."""

    value: Tensor
    noise: Tensor
    """What `value` exceeds once in a thousand samples when nothing shifts."""
    information: Tensor
    """The log-loss that the shared head saves over a constant prediction."""

    @property
    def within_noise(self) -> bool:
        """Whether the sample is consistent with invariance."""
        return bool(self.value <= self.noise)


def chi_squared_limit(freedom: int) -> float:
    """The 99.9% point of a chi-squared variable, by the Wilson-Hilferty approximation."""
    spread, normal = 2 / (9 * max(freedom, 1)), NormalDist().inv_cdf(0.999)
    return max(freedom, 1) * (1 - spread + normal * math.sqrt(spread)) ** 3


@full_precision
def invariance_gap(
    scores: Tensor, y: Tensor, env: Tensor, envs: int, mean_only: bool = False
) -> Gap:
    """The log-loss of one shared head minus that of a head per environment.

    For regression a head is a linear function of the scores with its own Gaussian variance. For
    classes it is logistic, with a temperature for each predictor and a bias for each class. When
    nothing shifts, twice the row count times the gap is about chi-squared.

    Args:
        scores: Outputs of one predictor, (rows, outputs), or of several, (rows, outputs, count).
        y: Shape (rows,).
        env: Each row's environment, from 0 to `envs - 1`.
        envs: The number of environments.
        mean_only: For regression, let each environment keep its own variance under the shared
            head too, so that only a shift in the conditional mean counts.
    """
    scores = scores.unsqueeze(-1) if scores.ndim == 2 else scores
    if y.is_floating_point():
        return _gaussian_gap(scores[:, 0], y.to(scores.dtype), env, envs, mean_only)
    x, y, env = map(beside_float64, (scores, y, env))
    found = _logistic_gap(x.double(), y, env, envs)
    return found if x is scores else Gap(*(figure.float().to(scores.device) for figure in found))


def _standardize(x: Tensor) -> Tensor:
    x = x - x.mean(0)
    return x * (x.square().mean(0) + 1e-20).rsqrt()


def _gaussian_gap(x: Tensor, y: Tensor, env: Tensor, envs: int, mean_only: bool) -> Gap:
    rows, y = len(y), _standardize(y)
    design = torch.cat([torch.ones_like(x[:, :1]), _standardize(x)], 1)
    width = design.shape[1]

    def by_env(values: Tensor) -> Tensor:
        return segments.sums(values, env, envs)

    grams, moments = by_env(design[:, :, None] * design[:, None, :]), by_env(design * y[:, None])
    counts = grams[:, 0, 0].detach()
    ridge = 64 * torch.finfo(y.dtype).eps * rows * torch.eye(width, dtype=y.dtype, device=y.device)

    def variances(errors: Tensor) -> Tensor:
        return by_env(errors.square()) / counts.clamp_min(1) + 1e-8

    def shared_errors(weights: Tensor) -> Tensor:
        gram = (grams * weights[:, None, None]).sum(0)
        head: Tensor = torch.linalg.solve_ex(gram + ridge, weights @ moments).result
        return y - design @ head

    own_errors = y - (design * torch.linalg.solve_ex(grams + ridge, moments).result[env]).sum(1)
    own = variances(own_errors)
    pooled = variances(shared_errors(torch.ones_like(own)))
    shared = (pooled * counts).sum() / rows
    # Heavy tails and uneven variance widen the estimate's spread beyond the Gaussian one.
    squares = (own_errors.square() / own[env]).detach()
    spread = (squares[:, None] * design.detach().square()).mean(0).max().clamp_min(1)
    if mean_only:
        gaps, freedom = (variances(shared_errors(own.min() / own)) / own).log(), width
    else:
        gaps, freedom = (shared / own).log() + pooled / shared - 1, width + 1
        spread = torch.maximum(spread, (squares.square().mean() - 1) / 2)
    # An environment with hardly more rows than its head has weights fits them exactly: skip it.
    value = (gaps * counts * (counts > width + 2)).sum() / (2 * rows)
    noise = spread * chi_squared_limit(freedom * (envs - 1)) / (2 * rows)
    return Gap(value, noise, -shared.log() / 2)


def _logistic_gap(x: Tensor, y: Tensor, env: Tensor, envs: int) -> Gap:
    rows, classes, count = x.shape
    x = x - x.mean(1, keepdim=True)
    x = x - x.mean(0)
    x = x * (x.square().mean((0, 1)) + 1e-20).rsqrt()
    every = torch.ones_like(y[None], dtype=torch.bool)
    start = _fit_logistic(x.detach()[None], y[None], every, x.new_zeros(count + classes))
    shared = _logistic_losses(x[None], y[None], every, start)[0] / rows
    own = x.new_zeros(())
    for places, real in segments.blocks(env, SLACK):
        heads = _fit_logistic(x.detach()[places], y[places], real, start[0])
        own = own + _logistic_losses(x[places], y[places], real, heads).sum() / rows
    noise = chi_squared_limit((count + classes - 1) * (envs - 1)) / (2 * rows)
    return Gap(shared - own, x.new_tensor(noise), entropy(y) - shared)


def _logits(x: Tensor, heads: Tensor) -> Tensor:
    gains, biases = heads[:, : x.shape[3]], heads[:, x.shape[3] :]
    return (x * gains[:, None, None]).sum(3) + biases[:, None]


def _logistic_losses(x: Tensor, y: Tensor, real: Tensor, heads: Tensor) -> Tensor:
    """Each head's summed loss on its own rows of `x` (heads, rows, classes, count)."""
    return (losses(_logits(x, heads), y) * real).sum(1)


def _fit_logistic(x: Tensor, y: Tensor, real: Tensor, start: Tensor) -> Tensor:
    """Newton's method. A slight pull toward `start` bounds a head when classes separate."""
    found = start.repeat(len(x), 1)
    moving, heads, eye = torch.arange(len(x), device=x.device), found, torch.eye(len(start)).to(x)

    def objective(heads: Tensor) -> Tensor:
        return _logistic_losses(x, y, real, heads) + PULL / 2 * (heads - start).square().sum(1)

    current = objective(heads)
    for _ in range(50):
        slope, hessian = _derivatives(x, y, real, heads)
        slope += PULL * (heads - start)
        step = torch.linalg.solve(hessian + PULL * eye, slope)
        if not (still := (step * slope).sum(1) > 1e-4).any():
            break
        if not still.all():
            parts = x, y, real, moving, heads, step, current
            x, y, real, moving, heads, step, current = (each[still] for each in parts)
        while (worse := (lower := objective(heads - step)) > current).any():
            step = step / (1 + worse[:, None])
        heads, current = heads - step, lower
        found[moving] = heads
    return found


def _derivatives(x: Tensor, y: Tensor, real: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients and Hessians of `_logistic_losses`."""
    p = torch.softmax(_logits(x, heads), 2) * real[..., None]
    error = p.scatter_add(2, y[..., None], -real[..., None].to(p))
    centred = x - (p[..., None] * x).sum(2, keepdim=True)
    weighted = p[..., None] * centred
    cross = weighted.sum(1)
    of_gains = torch.cat([weighted.flatten(1, 2).mT @ centred.flatten(1, 2), cross.mT], 2)
    of_biases = torch.cat([cross, p.sum(1).diag_embed() - p.mT @ p], 2)
    slope = torch.cat([(error[..., None] * x).sum((1, 2)), error.sum(1)], 1)
    return slope, torch.cat([of_gains, of_biases], 1)
