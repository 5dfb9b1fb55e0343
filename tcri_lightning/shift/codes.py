"""Categories with too many labels for indicators, as numbers that a probe can read."""

from collections.abc import Iterable

import torch

from tcri_lightning.shift.subsets import Evidence, probe_targets

FOLDS = 5


def with_codes_read(rows: Evidence, codes: Iterable[int]) -> Evidence:
    """Replace each input that is a code by what its label says of the target.

    That is the label's mean target in other folds, so that no row sees its own target or its
    group's. Several targets are mixed in the way that labels differ most.
    """
    if not (codes := list(codes)):
        return rows
    x, targets = rows.x.clone(), probe_targets(rows.task, rows.y)
    targets = targets - targets.mean(0)
    units = torch.arange(len(x)) if rows.cluster is None else rows.cluster
    fold = units.unique(return_inverse=True)[1] % FOLDS
    for at in codes:
        label = x[:, at].unique(return_inverse=True)[1]
        cell = label * FOLDS + fold
        both = torch.cat([targets, torch.ones_like(targets[:, :1])], 1)
        sums = both.new_zeros((int(label.max()) + 1) * FOLDS, both.shape[1]).index_add(
            0, cell, both
        )
        others = sums.unflatten(0, (-1, FOLDS)).sum(1)[label] - sums[cell]
        means = others[:, :-1] / (others[:, -1:] + 1)
        values = means @ torch.linalg.eigh(means.T @ means).eigenvectors[:, -1]
        x[:, at] = (values - values.mean()) / values.std().clamp_min(1e-12)
    return rows._replace(x=x)
