"""The score to expect at a new site, from the scores of the training sites."""

import math

import numpy as np
import scipy
from torch import Tensor

from tcri_lightning.core.calibration import allowance
from tcri_lightning.core.coverage import LEVEL
from tcri_lightning.core.results import Expected, Range
from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array

MIN_SITES = 3


def _next_value(both: Array, worse: float) -> Array:
    """The low end, the middle and the high end of Student's interval for one more site's error.

    Args:
        both: Each site's error where it was held out, and where it was not.
        worse: How much further the interval reaches on its worse side.
    """
    values, count, end = both[0], both.shape[1], (1 + LEVEL) / 2
    half = scipy.stats.t.ppf(end, count - 1) * values.std(ddof=1) * math.sqrt(1 + 1 / count)
    # The held-out sites share their training rows, so what being new cost them varies too little.
    # A truly new site may pay none of it, or twice as much.
    half = math.hypot(half, scipy.stats.norm.ppf(end) * max(0, values.mean() - both[1].mean()))
    return np.asarray(values.mean() + np.array([-half, worse / 2, half + worse]))


def _range(task: Task, metric: str, values: Array, rows: Array, worse: float) -> Range:
    """Sites' errors are taken to be log-normal, or logit-normal where they are shares."""
    higher = task.metrics[metric]
    errors = 1 - values if higher else values
    if task.is_share(metric):
        # Half a row keeps a faultless site finite, and is taken out again.
        ends = scipy.special.expit(
            _next_value(scipy.special.logit((errors * rows + 0.5) / (rows + 1)), worse)
        )
        ends = ((ends * (np.median(rows) + 1) - 0.5) / np.median(rows)).clip(0, 1)
    else:
        floor = max(errors.max() * 1e-6, np.finfo(float).tiny)
        ends = np.exp(_next_value(np.log(errors.clip(floor)), worse).clip(max=700))
    low, middle, high = sorted((1 - ends if higher else ends).tolist())
    return Range(low=low, middle=middle, high=high)


def expect(
    task: Task, outputs: Tensor, y: Tensor, env: Tensor, new: Tensor | None
) -> Expected | None:
    """For each metric that enough sites have, the range in which a new site's score should fall.

    Args:
        task: The task.
        outputs: Outputs on the validation rows.
        y: Their targets, as batches carry them.
        env: Their sites.
        new: The outputs of networks that never saw the row's site. Without any, the range reaches
            further on its worse side.
    """
    home, sizes = env.long().numpy(), env.bincount().numpy()
    views, ranges = (outputs if new is None else new, outputs), {}
    measured = [task.measure(view, y, home, len(sizes)) for view in views]
    worse = 2 * math.log(allowance(len(sizes))) if new is None else 0
    for metric in task.metrics:
        both = np.stack([own[metric] for own in measured])
        defined = np.isfinite(both).all(0)
        if defined.sum() >= MIN_SITES:
            ranges[metric] = _range(task, metric, both[:, defined], sizes[defined], worse)
    if not ranges:
        return None
    main = task.main_metric if task.main_metric in ranges else next(iter(ranges))
    return Expected(level=LEVEL, metric=main, ranges=ranges)
