"""HSIC within each class, as Salaudeen and Koyejo (2024) penalise it."""

from typing import Any

import torch
from torch import Tensor

from tcri_lightning.functional import segments
from tcri_lightning.functional.kernels import EQUAL, all_pairs, median_place
from tcri_lightning.functional.precision import full_precision

SLACK = 1.5


@full_precision
def class_hsic(x: Tensor, y: Tensor, classes: Tensor) -> Tensor:
    """TCRI's published penalty: the mean over the classes present of `trace(K H L H) / n`.

    Each class has its own kernels and bandwidths, but `n` counts all rows. So under dependence it
    grows with the rows, and is about `n / classes^2` times `hsic`.

    Bandwidths are exact medians. Most of the gradient lands on the two rows that are the median
    distance apart, so a median of sampled rows would give another gradient altogether. Time and
    memory are quadratic in a class's rows.

    Args:
        x: Shape (..., rows, features).
        y: The same rows, with any number of features.
        classes: Shape (..., rows), counted from 0.

    Returns:
        Shape (...).
    """
    if not x.shape[:-1] == y.shape[:-1] == classes.shape:
        raise ValueError(f"hsic needs the same rows in x and y, not {x.shape} and {y.shape}.")
    dtype, rows = torch.promote_types(x.dtype, y.dtype), classes.shape[-1]
    env = torch.arange(classes.numel(), device=classes.device) // rows
    cell = (classes.flatten() * len(env) + env).unique(return_inverse=True)[1]
    shares = x.new_zeros(len(env), dtype=dtype)
    for places, real in segments.blocks(cell, SLACK):
        both = (z.flatten(0, -2).index_select(0, places.flatten()).to(dtype) for z in (x, y))
        traces = _Traces.apply(*(z.unflatten(0, places.shape) for z in both), real.to(dtype))
        shares = shares.index_add(0, places[:, 0], traces)
    present = 1 + classes.sort(-1).values.diff(dim=-1).count_nonzero(-1)
    return shares.view(classes.shape).sum(-1) / (present * rows)


class _Kernel:
    """The RBF kernels of padded groups of rows (groups, rows, features), at median bandwidths."""

    def __init__(self, x: Tensor, real: Tensor) -> None:
        shares = (real / real.sum(1, keepdim=True))[:, None]
        self.x = x = x - shares @ x
        gram = x @ x.mT
        # Equal rows and padding come out at a distance of 0.
        halves = gram.diagonal(dim1=1, dim2=2) * (1 - EQUAL * torch.finfo(x.dtype).eps) / 2
        halves = halves.where(real > 0, -torch.inf)
        self.exponent = gram.sub_(halves[:, None]).sub_(halves[:, :, None]).clamp_max_(0)
        pairs = all_pairs(x)
        each = self.exponent.flatten(1).index_select(1, pairs[0] * x.shape[1] + pairs[1]).neg_()
        at = median_place(torch.threshold_(each, 0, torch.nan))
        self.pair, self.squared = pairs[:, at[:, 0]], 2 * each.gather(1, at).nan_to_num(0.5)
        self.values = self.exponent.div_(self.squared[..., None]).clamp_min_(-60).exp()
        means = shares @ self.values
        offsets = means - means @ shares.mT / 2
        self.centred = (self.values - offsets).sub_(offsets.mT)
        self.centred.mul_(real[:, None]).mul_(real[:, :, None])

    def gradient(self, terms: Tensor) -> Tensor:
        """That of the sum of `terms`, which are this kernel times constants, and are used up."""
        # Every term would rise with the bandwidth, which is the distance of one pair.
        through = (terms * self.exponent).sum((1, 2))
        group, (first, second) = torch.arange(len(terms), device=terms.device), self.pair
        terms[group, first, second] += through
        terms[group, second, first] += through
        terms.diagonal(dim1=1, dim2=2).sub_(terms.sum(2))
        return terms.mul_(2 / self.squared[..., None]) @ self.x


class _Traces(torch.autograd.Function):
    """Each group's `trace(K H L H)`. Its gradient is taken along, so that no kernel is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, real: Tensor) -> Tensor:
        k, m = _Kernel(x, real), _Kernel(y, real)
        of_k, of_m = m.centred.mul_(k.values), k.centred.mul_(m.values)
        traces = of_k.sum((1, 2))
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(k.gradient(of_k), m.gradient(of_m))
        return traces

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, y_grad = ctx.saved_tensors
        return x_grad * grad[:, None, None], y_grad * grad[:, None, None], None
