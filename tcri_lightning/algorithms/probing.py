"""A linear probe before fine-tuning (Kumar et al., 2022).

The first gradients through a random head bend pretrained features for nothing.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

from tcri_lightning.algorithms.lines import fit_lines
from tcri_lightning.models.network import Network, apply_in_batches

if TYPE_CHECKING:
    from tcri_lightning.algorithms.base import Algorithm

MOST_ROWS, ROWS_A_STEP = 5_000, 16


@torch.no_grad()
def fit_heads(model: "Algorithm", networks: Iterable[Network], precision: float) -> None:
    """Fit the heads of networks that still have the same backbone, on a sample of training rows.

    Args:
        model: One that is about to take its first step.
        networks: Those to get the head.
        precision: Of the prior on the weights of standardised features.
    """
    heads = {network: network.head for network in networks if isinstance(network.head, nn.Linear)}
    if not heads:
        return
    first, rows = next(iter(heads)), min(MOST_ROWS, ROWS_A_STEP * model.steps)
    pages = [
        (apply_in_batches(first, page.x, first.features).float(), page.y)
        for page in model.data.sample_pages("train", rows)
    ]
    features, y = (torch.cat(parts) for parts in zip(*pages, strict=True))
    # One scale for all, so that a feature that is nearly always off gets no huge weight.
    scale, weights = features.var(0).mean().sqrt().clamp_min(1e-12), torch.ones(1, len(y)) / len(y)
    targets = model.task.encode(y, features.dtype)
    line = fit_lines(features / scale, targets, weights, model.task, precision / len(y) / 2)
    slopes, intercepts = model.trainer.strategy.broadcast((line[0] / scale, line[1]))
    for head in heads.values():
        head.weight.copy_(slopes.T)
        head.bias.copy_(intercepts)
