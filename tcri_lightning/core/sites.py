"""The one test behind every "differs between sites": do some values' means differ by site?

Each site's sum is set against the squares of its own clusters' sums. That allows for rows that
belong together, for small sites, and for noise that is heavy-tailed or uneven.
"""

import scipy
import torch
from torch import Tensor

from tcri_lightning.functional import segments

FALSE_ALARMS = 1e-3


def by_site(values: Tensor, env: Tensor) -> Tensor:
    """The sum of each site's rows. A mask is counted."""
    values = values.float() if values.dtype == torch.bool else values
    return segments.sums(values, env, int(env.max()) + 1)


def site_rows(env: Tensor) -> list[Tensor]:
    """The places of each site's rows, for the sites that have some."""
    return [rows for rows in env.argsort(stable=True).split(env.bincount().tolist()) if len(rows)]


def clustered_squares(values: Tensor, env: Tensor, cluster: Tensor | None) -> Tensor:
    """The variance of each site's sum of values whose mean is zero."""
    if cluster is None:
        return by_site(values.square(), env)
    _, member = (cluster * (int(env.max()) + 1) + env).unique(return_inverse=True)
    home = env.new_zeros(int(member.max()) + 1).scatter(0, member, env)
    return by_site(by_site(values, member).square(), home)


def heterogeneity(sums: Tensor, sizes: Tensor, noise: Tensor, dim: int = 0) -> Tensor:
    """Cochran's Q: how far sites' sums are from any common multiple of their sizes."""
    noise = noise + 1e-12 * noise.amax(dim, keepdim=True) + 1e-30
    precision = (sizes.square() / noise).sum(dim, keepdim=True).clamp_min(1e-30)
    common = (sums * sizes / noise).sum(dim, keepdim=True) / precision
    return ((sums - common * sizes).square() / noise).sum(dim)


def limit(freedom: Tensor | int, tests: Tensor | int = 1) -> Tensor:
    """What the largest of some chi-squared statistics exceeds at the rate `FALSE_ALARMS`."""
    degrees, count = (torch.as_tensor(value).clamp_min(1).numpy() for value in (freedom, tests))
    return torch.as_tensor(scipy.special.chdtri(degrees, FALSE_ALARMS / count))


def differences(
    values: Tensor,
    env: Tensor,
    cluster: Tensor | None,
    tests: Tensor | int = 1,
    known: Tensor | None = None,
) -> Tensor:
    """For each column, its statistic over the level that noise reaches in `tests` tries.

    If `known` is given, only the values that it marks with 1 count.
    """
    freedom: Tensor | int
    if known is None:
        centred, counts = values - values.mean(0), env.bincount().double()[:, None]
        variance, freedom = centred.var(0), len(counts) - 1
    else:
        counts = by_site(known, env)
        centred = (values - (values * known).sum(0) / counts.sum(0)) * known
        variance, freedom = centred.square().sum(0) / (counts.sum(0) - 1), (counts > 0).sum(0) - 1
    # A site whose values are all alike, as rare ones often are, could still have had others.
    noise = torch.maximum(clustered_squares(centred, env, cluster), counts * variance)
    return heterogeneity(by_site(centred, env), counts, noise) / limit(freedom, tests)
