"""How far a test's scores, probabilities and intervals can be trusted."""

import math
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.core.coverage import LEVEL, check_level
from tcri_lightning.core.results import Summary, Tested
from tcri_lightning.core.scores import summarize
from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array, cell_means, ratio
from tcri_lightning.errors import UserError
from tcri_lightning.progress import working
from tcri_lightning.runs.resampling import count_groups, jackknife, spans_environments, thinned

CONFIDENCE = 0.95
BLOCKS = 30
BINS = 15
INTERVAL_LEVELS = np.arange(1, 10) / 10


def _probability_error(probabilities: Tensor, y: Tensor, env: Array, envs: int) -> Array:
    """The expected calibration error: of the second of two classes, or else of the likeliest."""
    p, truth = probabilities.numpy(), y.numpy()
    sure, right = (p[:, 1], truth == 1) if p.shape[1] == 2 else (p.max(1), p.argmax(1) == truth)
    cell = env * BINS + (sure * BINS).astype(int).clip(0, BINS - 1)
    gaps = np.bincount(cell, sure - right, envs * BINS).reshape(envs, BINS)
    return ratio(np.abs(gaps).sum(1), np.bincount(env, minlength=envs))


def _calibration_error(model: Algorithm, rows: Tested) -> Array | None:
    """For numbers, how far the intervals' coverage is from their level, over several levels."""
    task, env, envs = model.task, rows.env.long().numpy(), len(rows.names)
    predictions, each = task.decode(rows.outputs), []
    if not task.regression:
        targets = rows.y.reshape(len(env), -1).T
        for (_, own), y in zip(task.singles(predictions).values(), targets, strict=True):
            each.append(_probability_error(own, y, env, envs))
    elif model.calibration:
        for level in INTERVAL_LEVELS:
            held = model.coverage(level).check(predictions, rows.y, rows.novelty)[0]
            each.append(np.abs(cell_means(held, env, envs) - level))
    return np.mean(each, 0) if each else None


def _bounds(
    task: Task, metric: str, value: float, variance: float, freedom: float, units: float
) -> list[float] | None:
    """A confidence interval that stays within the values which the metric can take."""
    if not (freedom > 0 and math.isfinite(value + variance)):
        return None
    reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom))
    if metric == "coverage" or task.is_share(metric):
        # Wilson's, with the number of independent rows that would vary as much.
        spread = value * (1 - value)
        pull = reach**2 * (variance / spread if spread > 1e-12 else max(1 / units, variance**0.5))
        half = math.sqrt(pull * spread + pull**2 / 4)
        return [min(1, max(0, (value + pull / 2 + side * half) / (1 + pull))) for side in (-1, 1)]
    higher = task.higher_is_better()[metric]
    error = 1 - value if higher else value
    factor = math.exp(min(reach * math.sqrt(variance) / error, 50)) if error > 0 else 1
    return [1 - error * factor, 1 - error / factor] if higher else [error / factor, error * factor]


def _confidence(
    task: Task, metric: str, values: Array, moved: Array, unseen: Array, rows: Tested
) -> dict[str, Any]:
    """A metric's interval in each environment and for their mean, from its pseudo-values."""
    env = rows.env.long().numpy()
    groups = None if rows.groups is None else rows.groups.numpy()
    units = count_groups(env, len(values), groups)
    blocks = (~np.isnan(moved)).sum(1)
    parts = np.nan_to_num(moved) / np.sqrt((blocks * (blocks - 1)).clip(1))[:, None]
    variances = np.square(parts).sum(1) + unseen**2
    each = zip(rows.names, values.tolist(), variances, blocks - 1, units, strict=True)
    envs = {name: _bounds(task, metric, *figures) for name, *figures in each}
    used = np.isfinite(values)
    if not used.any() or (blocks[used] < 2).any():
        return {"mean": None, "envs": envs}
    total, count = variances[used].sum(), units[used].sum()
    if groups is not None and spans_environments(env, groups):
        total = np.square(parts[used].sum(0)).sum() + np.square(unseen[used]).sum()
        freedom, count = blocks[used].max() - 1, len(np.unique(groups))
    else:
        # Welch and Satterthwaite's degrees of freedom.
        shares = variances[used] / total if total else 1 / used.sum()
        freedom = 1 / (shares**2 / (blocks[used] - 1)).sum()
    mean = _bounds(
        task, metric, float(values[used].mean()), total / used.sum() ** 2, freedom, count
    )
    return {"mean": mean, "envs": envs}


@working("Finding confidence intervals")
def assess(model: Algorithm, level: float = LEVEL) -> dict[str, Any]:
    """Coverage, calibration error and confidence intervals of the model's latest test.

    A model that stored no held-out errors has no `coverage`, `width` or `set_size`.

    Args:
        model: A model that `Trainer.test` has scored in this process.
        level: The coverage that the intervals or sets aim at.
    """
    check_level(level)
    if (rows := model.tested) is None:
        raise UserError("The model has not been tested. Hold out environments, and test it first.")
    task, env, envs = model.task, rows.env.long().numpy(), len(rows.names)

    def summary(values: Array, higher: bool) -> Summary:
        return summarize(dict(zip(rows.names, values.tolist(), strict=True)), higher)

    found: dict[str, Any] = {}
    held = None
    if model.calibration:
        coverage, predictions = model.coverage(level), task.decode(rows.outputs)
        held, sizes = coverage.check(predictions, rows.y, rows.novelty)
        found = {"level": coverage.level, "coverage": summary(cell_means(held, env, envs), True)}
        size = "width" if task.regression else "set_size"
        found |= {size: summary(cell_means(sizes, env, envs), False)}
        found["notes"] = coverage.notes(predictions, rows.novelty)
    if (error := _calibration_error(model, rows)) is not None:
        found["calibration_error"] = summary(error, False)

    def measure(kept: Array | slice) -> dict[str, Array]:
        scores = task.measure(rows.outputs[kept], rows.y[kept], env[kept], envs)
        if held is not None:
            scores["coverage"] = cell_means(held[kept], env[kept], envs)
        return scores

    groups = None if rows.groups is None else rows.groups.numpy()
    some, shares = thinned(task, rows.y, env, envs, groups)
    own = None if groups is None else groups[some]
    moved = jackknife(lambda kept: measure(some[kept]), env[some], envs, own, BLOCKS)
    moved = {metric: values * np.sqrt(shares)[:, None] for metric, values in moved.items()}
    unseen = task.unseen_errors(rows.y, env, envs)
    found["confidence_level"], found["grouped"] = CONFIDENCE, rows.groups is not None
    found["confidence_intervals"] = {
        metric: _confidence(
            task, metric, values, moved[metric], unseen.get(metric, np.zeros(envs)), rows
        )
        for metric, values in measure(slice(None)).items()
    }
    return found
