"""The Hilbert-Schmidt independence criterion (Gretton et al., 2007) with RBF kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from tcri_lightning.functional.precision import full_precision

BANDWIDTH_ROWS = 256
BLOCK_ENTRIES = 2**20
GPU_BLOCK_ENTRIES = 2**26
EQUAL = 16
"""Two rows are equal if their squared distance is within so many roundings of their norms'."""


def all_pairs(x: Tensor) -> Tensor:
    """The places (2, pairs) of every two rows of `x`. A lone row is paired with itself."""
    rows = x.shape[-2]
    return torch.triu_indices(rows, rows, min(1, rows - 1), device=x.device)


def median_place(values: Tensor) -> Tensor:
    """Where along the last dimension the lower median lies, NaN aside. Shape (..., 1)."""
    if not torch.are_deterministic_algorithms_enabled():
        return values.nanmedian(-1, keepdim=True).indices
    # CUDA's median refuses to say which of several equal values it took.
    middle = (values.isfinite().sum(-1, keepdim=True) - 1).clamp_min(0) // 2
    return values.nan_to_num(torch.inf).argsort(stable=True).gather(-1, middle)


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """All pairs of rows (2, pairs), and their squared distances. Equal rows get NaN."""
    x = x.detach() - x.detach().mean(-2, keepdim=True)
    gram = x @ x.mT
    norms = gram.diagonal(dim1=-2, dim2=-1)
    sums = norms.unsqueeze(-1) + norms.unsqueeze(-2)
    squared = sums - 2 * gram
    squared.masked_fill_(squared <= EQUAL * torch.finfo(x.dtype).eps * sums, torch.nan)
    pairs = all_pairs(x)
    return pairs, squared.flatten(-2).index_select(-1, pairs[0] * x.shape[-2] + pairs[1])


@full_precision
def median_distance(x: Tensor, sample: int = BANDWIDTH_ROWS) -> Tensor:
    """The median distance between distinct rows of `x` (..., rows, features), shape (...).

    It comes from at most `sample` evenly spaced rows. Where all rows are equal it is 1. Autograd
    follows it, or else a kernel that ignores the features' scale would seem to fall with it.
    """
    x = x[..., :: math.ceil(x.shape[-2] / sample), :]
    pairs, squared = _pairs(x)
    at = median_place(squared)
    first, second = (x.take_along_dim(rows[..., None], -2) for rows in pairs[:, at])
    known = squared.gather(-1, at).isfinite()
    return (first - second).square().sum(-1).where(known, 1.0).sqrt()[..., 0]


def in_bandwidths(x: Tensor, sample: int = BANDWIDTH_ROWS, detach: bool = False) -> Tensor:
    """Centre `x` and measure it in median distances. Kernels ignore a shift, so autograd can."""
    x = x.unsqueeze(-1) if x.ndim == 1 else x
    x = x - x.detach().mean(-2, keepdim=True)
    return x / median_distance(x.detach() if detach else x, sample)[..., None, None]


@full_precision
def hsic(
    x: Tensor,
    y: Tensor,
    groups: Tensor | None = None,
    sample: int = BANDWIDTH_ROWS,
    detach: bool = False,
) -> Tensor:
    """The biased estimate `trace(K H L H) / n^2`, where `H = I - 11'/n`.

    Kernels are `exp(-d^2 / (2 s^2))`, with `s` from `median_distance`. Time is quadratic in the
    rows and memory is linear, since kernels are built a block at a time.

    Args:
        x: Shape (..., rows, features), or (rows,).
        y: The same rows, with any number of features.
        groups: Shape (..., rows). If given, the estimate is taken within each group, such as a
            class, and averaged over the groups present. Groups share the bandwidths.
        sample: The most rows from which a bandwidth is estimated.
        detach: Make the bandwidths constants to autograd. The gradient then shrinks the inputs.

    Returns:
        Shape (...).

    Examples:
        >>> x = torch.linspace(-1, 1, 100)
        >>> bool(hsic(x, x**2) > 10 * hsic(x, torch.arange(100.0) % 3))
        True
    """
    x, y = in_bandwidths(x, sample, detach), in_bandwidths(y, sample, detach)
    if x.shape[:-1] != y.shape[:-1]:
        raise ValueError(f"hsic needs the same rows in x and y, not {x.shape} and {y.shape}.")
    dtype = torch.promote_types(x.dtype, y.dtype)
    value: Tensor = _BlockHSIC.apply(x.to(dtype), y.to(dtype), groups)
    return value


@full_precision
def random_feature_hsic(x: Tensor, y: Tensor, features: int = 256, seed: int = 0) -> Tensor:
    """An approximation of `hsic` in time linear in the rows, from random Fourier features."""
    generator = torch.Generator().manual_seed(seed)

    def embed(z: Tensor) -> Tensor:
        z = in_bandwidths(z)
        angles = z @ torch.randn(z.shape[-1], features // 2, generator=generator).to(z)
        waves = torch.cat([angles.cos(), angles.sin()], -1) / math.sqrt(features // 2)
        return waves - waves.mean(-2, keepdim=True)

    a, b = embed(x), embed(y)
    return (a.mT @ b / a.shape[-2]).square().sum((-2, -1))


class _Kernel:
    """Blocks of rows of one RBF kernel, zero between groups, and what centres them."""

    def __init__(self, x: Tensor, groups: Tensor | None, blocks: list[slice]) -> None:
        half = x.square().sum(-1, keepdim=True) / -2
        ones = torch.ones_like(half)
        # With these two columns, one matrix product gives -d^2 / 2.
        self.left, self.right = torch.cat([x, half, ones], -1), torch.cat([x, ones, half], -1).mT
        self.x_and_one = torch.cat([x, ones], -1)
        self.groups = groups
        self.only: Tensor | None = None
        if len(blocks) == 1:
            self.only = self.block(blocks[0])
        self.row_sums = torch.cat([self.block(rows).sum(-1) for rows in blocks], -1)

    def block(self, rows: slice) -> Tensor:
        if self.only is not None:
            return self.only
        kernel = (self.left[..., rows, :] @ self.right).clamp_(-60, 0).exp_()
        if self.groups is not None:
            kernel *= self.groups[..., rows, None] == self.groups[..., None, :]
        return kernel

    def offsets(self, sizes: Tensor) -> Tensor:
        """The vector `c` such that the centred kernel is `K[i, j] - c[i] - c[j]`."""
        means = self.row_sums / sizes
        return means - _group_sums(means, self.groups) / sizes / 2

    def gradient(self, weighted: Tensor, rows: slice) -> Tensor:
        pulled = weighted @ self.x_and_one
        return 2 * (pulled[..., :-1] - pulled[..., -1:] * self.x_and_one[..., rows, :-1])


def _group_sums(values: Tensor, groups: Tensor | None) -> Tensor:
    """For each row, the sum of `values` over its group."""
    if groups is None:
        return values.sum(-1, keepdim=True).expand_as(values)
    first = torch.searchsorted(groups.sort(-1).values, groups.contiguous())
    return torch.zeros_like(values).scatter_add_(-1, first, values).gather(-1, first)


class _BlockHSIC(torch.autograd.Function):
    """Takes the gradient along with the value, so that no kernel waits for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, groups: Tensor | None) -> Tensor:
        entries = BLOCK_ENTRIES if x.is_cpu else GPU_BLOCK_ENTRIES
        height = max(16, entries // x[..., 0].numel())
        blocks = [slice(start, start + height) for start in range(0, x.shape[-2], height)]
        k, m = _Kernel(x, groups, blocks), _Kernel(y, groups, blocks)
        sizes = _group_sums(torch.ones_like(x[..., 0]), groups)
        weights = 1 / (sizes.square() * (1 / sizes).sum(-1, keepdim=True))
        k_offsets, m_offsets = k.offsets(sizes), m.offsets(sizes)
        values, x_grads, y_grads = [], [], []
        for rows in blocks:
            k_block, m_block = k.block(rows), m.block(rows)
            product = (m_block - m_offsets[..., None, :]).sub_(m_offsets[..., rows, None])
            values.append(product.mul_(k_block).sum(-1))
            if any(ctx.needs_input_grad):
                x_grads.append(k.gradient(product, rows))
                k_block.sub_(k_offsets[..., None, :]).sub_(k_offsets[..., rows, None])
                y_grads.append(m.gradient(k_block.mul_(m_block), rows))
        if x_grads:
            ctx.save_for_backward(
                *(torch.cat(g, -2) * weights[..., None] for g in (x_grads, y_grads))
            )
        return (torch.cat(values, -1) * weights).sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, y_grad = ctx.saved_tensors
        return x_grad * grad[..., None, None], y_grad * grad[..., None, None], None
