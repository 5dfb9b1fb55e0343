"""How each input behaves given the target, and whether that differs between sites."""

from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
from tcri_lightning.functional.directions import centre_within, left_by_site

SIGNS = 3
"""An input can shift in its level, its spread, and its response to the target."""


class Mechanisms(NamedTuple):
    """A value for each input.

    Attributes:
        alarm: The strongest of the signs that it shifts, over the level that chance reaches.
        response: The share of its variance that comes from sites' own slopes on the target.
        responds: Whether that share is beyond noise.
        related: Whether it correlates with the target beyond noise, overall or site by site.
    """

    alarm: Tensor
    response: Tensor
    responds: Tensor
    related: Tensor


def mechanisms(
    x: Tensor, targets: Tensor, design: Tensor, env: Tensor, cluster: Tensor | None
) -> Mechanisms:
    """Describe inputs (rows, inputs) given the targets, which `design` may bend."""
    left, centred = F.residuals(x, design), targets - targets.mean(0)
    fitted = x - x.mean(0) - F.residuals(x, centred)
    signs = (left, left.abs(), left * fitted)
    alarm = torch.stack([sites.differences(sign, env, cluster, SIGNS) for sign in signs])

    x, targets = centre_within(x, env), centre_within(targets, env)
    total, outputs = x.square().sum(0).clamp_min(1e-9), targets.shape[1]
    shared = F.residuals(x, targets).square().sum(0) / total
    own = left_by_site(x, targets, env).square().sum(0) / total
    overall, apart, freedom = len(x) * (1 - shared), len(x) * (shared - own), env.max() * outputs
    return Mechanisms(
        alarm=alarm.amax(0),
        response=(apart - freedom).clamp_min(0) / len(x),
        responds=apart > sites.limit(freedom),
        related=(overall > sites.limit(outputs)) | (apart > sites.limit(freedom)),
    )
