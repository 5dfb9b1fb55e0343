"""Distances between environments' features, and between their gradients."""

import torch
from torch import Tensor

from tcri_lightning.functional.kernels import in_bandwidths
from tcri_lightning.functional.losses import loss_gradients
from tcri_lightning.functional.precision import full_precision


@full_precision
def coral(features: Tensor) -> Tensor:
    """The mean squared difference of means plus that of covariances, over pairs of environments.

    Args:
        features: Shape (environments, rows, features).
    """
    means = features.mean(1, keepdim=True)
    centred = features - means
    envs, rows, width = features.shape
    # A covariance has the norm of the rows' products, which are fewer in small environments.
    own = centred @ centred.mT if rows < width else centred.mT @ centred
    pooled = centred.flatten(0, 1).T @ centred.flatten(0, 1) if rows < width else own.sum(0)
    excess = own.square().sum() - pooled.square().sum() / envs
    # The mean squared difference over pairs is twice the unbiased variance.
    return 2 * mean_variance(means) + 2 * excess / ((envs - 1) * ((rows - 1) * width) ** 2)


def mean_variance(values: Tensor) -> Tensor:
    """The unbiased variance along the first dimension, averaged over the others."""
    return (values - values.mean(0)).square().mean() * len(values) / (len(values) - 1)


@full_precision
def mmd(a: Tensor, b: Tensor) -> Tensor:
    """The biased squared maximum mean discrepancy of two samples, each (..., rows, features).

    The kernel is the mean of RBF kernels at a half, one and two median distances.
    """
    z = in_bandwidths(torch.cat([a, b], -2))
    half = z.square().sum(-1) / 2
    wide = ((z @ z.mT - half[..., None] - half[..., None, :]) / 4).clamp(-5, 0).exp()
    middle = wide.square().square()
    kernel = (wide + middle + middle.square().square()) / 3
    rows = a.shape[-2], b.shape[-2]
    signs = torch.cat([z.new_full([rows[0]], 1 / rows[0]), z.new_full([rows[1]], -1 / rows[1])])
    return kernel @ signs @ signs


@full_precision
def loss_mmd(losses: Tensor, signs: Tensor) -> Tensor:
    """The squared MMD between two weightings of the same losses, each of shape (rows,).

    The kernel is the sum of `exp(-g d^2)` over `g` from 0.0001 to 1000, in powers of ten. The
    gradient is taken along with the value, so that no kernel waits for the backward pass.

    Args:
        losses: One number a row.
        signs: The first weighting less the second.
    """
    fixed = losses.detach()
    differences = fixed[:, None] - fixed
    squared = differences.square()
    kernel, slopes = torch.zeros_like(squared), torch.zeros_like(squared)
    for gain in (10.0**power for power in range(-4, 4)):
        part = (squared * -gain).clamp_min_(-60).exp_()
        kernel += part
        slopes.add_(part, alpha=-4 * gain)
    return kernel @ signs @ signs + (signs * (slopes * differences @ signs)) @ (losses - fixed)


@full_precision
def gradient_variances(features: Tensor, outputs: Tensor, y: Tensor) -> Tensor:
    """The variance over rows of the loss's gradient in a linear head's weights and bias.

    A row's gradient is the outer product of its error and its features, so none is stored.

    Args:
        features: What the head reads, (..., rows, features).
        outputs: What it gives, (..., rows, outputs).
        y: Shape (..., rows).

    Returns:
        Shape (..., outputs, features + 1), with the bias last.
    """
    return head_variances(features, loss_gradients(outputs, y))


@full_precision
def head_variances(features: Tensor, errors: Tensor) -> Tensor:
    """`gradient_variances` for any loss, from each row's gradient of it in the outputs."""
    read, rows = torch.cat([features, torch.ones_like(features[..., :1])], -1), features.shape[-2]
    return errors.square().mT @ read.square() / rows - (errors.mT @ read / rows).square()
