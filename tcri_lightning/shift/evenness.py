"""Whether a fit is as sure of the target in one site as in another."""

import torch
from torch import Tensor

from tcri_lightning.core import sites

NEWTON_STEPS = 10


def uneven_errors(errors: Tensor, env: Tensor, cluster: Tensor | None) -> float:
    """Cochran's Q for the size of the errors, as a mean over targets."""
    sizes = errors.abs() - errors.abs().mean(0)
    sums, noise = sites.by_site(sizes, env), sites.clustered_squares(sizes, env, cluster)
    return float(sites.heterogeneity(sums, env.bincount().double()[:, None], noise).mean())


def uneven_odds(fits: Tensor, indicators: Tensor, env: Tensor, cluster: Tensor | None) -> float:
    """Cochran's Q for the slope of a class's log-odds on its fit, as a mean over classes.

    Each site has its own intercept. Least squares cannot see this: its weight on an effect hardly
    moves as the effect goes from strong to very strong.
    """
    fits = fits / fits.std(0).clamp_min(1e-12)
    logits = torch.zeros_like(fits)
    for _ in range(NEWTON_STEPS):
        errors, weights = indicators - logits.sigmoid(), logits.sigmoid() * (-logits).sigmoid()
        # One row's worth of weight bounds the steps where classes separate.
        total = sites.by_site(weights, env) + 1
        centred = fits - (sites.by_site(weights * fits, env) / total)[env]
        sizes = sites.by_site(weights * centred.square(), env)
        slope = (errors * centred).sum(0) / (sizes.sum(0) + 1)
        logits = logits + (sites.by_site(errors, env) / total)[env] + slope * centred
    noise = torch.maximum(sites.clustered_squares(errors * centred, env, cluster), sizes)
    return float(sites.heterogeneity(sites.by_site(errors * centred, env), sizes, noise).mean())
