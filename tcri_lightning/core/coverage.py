"""Intervals and sets of classes that hold the truth for a given share of a new site's rows.

This is conformal prediction on errors pooled over sites. It needs only decoded predictions, and
the quantiles that a `Calibration` stores.
"""

import math
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from tcri_lightning.core.calibration import allowance, site_weights
from tcri_lightning.core.results import Calibration, Spread
from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.cells import Array
from tcri_lightning.core.tasks.classification import Classification
from tcri_lightning.errors import UserError, require

LEVEL = 0.9
"""The coverage that is reported, unless the user names another."""
STORED_LEVELS = np.r_[np.arange(40) / 40, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 0.9999]
MAX_BINS, BIN_ROWS = 5, 50
"""An interval's width follows the prediction through so many bins, of at least so many rows."""
STRAY = 0.99
"""Errors beyond this quantile do not widen their bin."""


def check_level(level: object) -> None:
    """Refuse a coverage that is not a share."""
    require(
        isinstance(level, float | np.floating) and 0 < level < 1,
        f"coverage is a share above 0 and below 1, such as 0.9, and not {level!r}.",
    )


def _odds_against(probabilities: Tensor) -> Array:
    """For each class, the logarithm of how many times likelier the likeliest is."""
    logs = np.log(probabilities.double().numpy().clip(np.finfo(float).tiny))
    return np.asarray(logs.max(1, keepdims=True) - logs)


def _scales(predictions: Array, errors: Array, rows: float) -> tuple[Array, Array]:
    """Typical predictions from low to high, and the mean size of the errors near each."""
    bins = int(np.clip(rows // BIN_ROWS, 1, MAX_BINS))
    edges = np.quantile(predictions, np.arange(1, bins) / bins)
    place = np.unique(edges.searchsorted(predictions), return_inverse=True)[1]
    sizes, errors = np.bincount(place), errors.clip(max=np.quantile(errors, STRAY))
    prior = BIN_ROWS / MAX_BINS * len(errors) / rows
    scales = (np.bincount(place, errors) + prior * errors.mean()) / (sizes + prior)
    return np.bincount(place, predictions) / sizes, scales if scales.all() else scales + 1


def _levels(rows: float) -> Array:
    """Those at which quantiles are stored, up to the highest that so many rows can vouch for."""
    top = rows / (rows + 1)
    return np.asarray(np.r_[STORED_LEVELS[top > STORED_LEVELS], top])


def spreads(task: Task, predictions: Tensor, y: Tensor, env: Tensor, rows: float) -> list[Spread]:
    """Summarise each target's held-out errors, with every environment counting the same.

    Args:
        task: The task.
        predictions: Decoded outputs.
        y: Known targets, as batches carry them.
        env: Each row's environment.
        rows: How many independent rows these are worth.
    """
    found, weights = [], site_weights(env).numpy()
    # A new row is one more among the held-out ones, and might be the worst.
    shares = (_levels(rows) * (rows + 1) / rows).clip(max=1)
    targets = y.reshape(len(y), -1).T.numpy()
    for (single, own), truth in zip(task.singles(predictions).values(), targets, strict=True):
        if single.regression:
            errors = np.abs(own.numpy() - truth)
            centres, scales = _scales(own.numpy(), errors, rows)
            errors = errors / np.interp(own.numpy(), centres, scales)
        else:
            errors, centres, scales = _odds_against(own)[np.arange(len(y)), truth], *np.ones((2, 0))
        quantiles = np.quantile(errors, shares, weights=weights, method="inverted_cdf")
        found.append(
            Spread(centres=centres.tolist(), scales=scales.tolist(), quantiles=quantiles.tolist())
        )
    return found


class Coverage:
    """A model's intervals or sets at one level.

    Args:
        task: The model's task.
        calibration: What it stored of its held-out errors.
        level: The share of rows whose truth is to be held.
    """

    def __init__(self, task: Task, calibration: Calibration | None, level: float) -> None:
        check_level(level)
        if calibration is None:
            raise UserError(
                "This model stored no held-out errors, so it has no coverage. It is from release "
                "0.1.0, or was trained without validation. Train a new run, or leave coverage out."
            )
        self.task, self.calibration, self.level = task, calibration, float(level)
        self._levels = _levels(calibration.rows)
        self._aim, self._widening = self.level, 1.0
        if calibration.held_out == "rows" and task.regression:
            self._widening = allowance(calibration.sites)
        elif calibration.held_out == "rows":
            # A set has no width, so it aims at what a widened interval holds of normal errors.
            reach = stats.halfnorm.ppf(level) * allowance(calibration.sites)
            self._aim = float(stats.halfnorm.cdf(reach))

    def _limit(self, spread: Spread) -> float:
        """The largest error to hold. Beyond the stored levels, numbers get an exponential tail."""
        if self._aim > self._levels[-1] and not self.task.regression:
            return math.inf
        depths, depth = -np.log1p(-self._levels), -math.log1p(-self._aim)
        quantiles = spread["quantiles"]
        # Errors are in units of their mean, which is that tail's scale.
        beyond = max(0, depth - depths[-1]) if quantiles[-1] else 0
        return float(np.interp(depth, depths, quantiles) + beyond) * self._widening

    def _regions(self, predictions: Tensor) -> dict[str, tuple[Task, Array]]:
        """By target's suffix, its task, and each row's bounds or a mask of its classes."""
        found, singles = {}, self.task.singles(predictions).items()
        for (suffix, (single, own)), spread in zip(singles, self.calibration.spreads, strict=True):
            if isinstance(single, Classification):
                region = _odds_against(own) <= self._limit(spread)
                region[np.arange(len(own)), single.decide(own).numpy()] = True
            else:
                half = np.interp(own.numpy(), spread["centres"], spread["scales"])
                region = own.numpy()[:, None] + np.outer(half * self._limit(spread), [-1, 1])
            found[suffix] = single, region
        return found

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        """`lower` and `upper`, or `prediction_set`, for each target. NaN gets neither."""
        found: dict[str, Any] = {}
        made = predictions.reshape(len(predictions), -1).isfinite().all(1).tolist()
        for suffix, (single, region) in self._regions(predictions).items():
            if single.regression:
                found[f"lower{suffix}"], found[f"upper{suffix}"] = region.T
            else:
                labels = np.array(single.classes, dtype=object)
                sets = zip(region, made, strict=True)
                found[f"prediction_set{suffix}"] = [
                    labels[mask].tolist() if usable else None for mask, usable in sets
                ]
        return found

    def check(self, predictions: Tensor, y: Tensor) -> tuple[Array, Array]:
        """For each row, the share of its targets that are held, and their regions' mean size."""
        held, sizes, targets = [], [], y.reshape(len(y), -1).T.numpy()
        for (single, region), truth in zip(
            self._regions(predictions).values(), targets, strict=True
        ):
            if single.regression:
                held.append((region[:, 0] <= truth) & (truth <= region[:, 1]))
                sizes.append(region[:, 1] - region[:, 0])
            else:
                held.append(region[np.arange(len(y)), truth] & (truth >= 0))
                sizes.append(region.sum(1))
        return np.mean(held, 0), np.mean(sizes, 0)

    def notes(self) -> list[str]:
        """What the user should know of where this coverage comes from."""
        stored, kind = self.calibration, "intervals" if self.task.regression else "sets"
        said = f"The {100 * self.level:g}% {kind} come from "
        if stored.held_out == "sites":
            said += (
                f"{stored.sites:,} training sites, each held out in turn. They hold on average "
                "over sites that differ as those do, not at each one."
            )
        else:
            said += (
                "validation rows, since this model held out no site. They allow for errors "
                f"{allowance(stored.sites):.2f} times as large, which is a guess: at a site "
                "like the training rows they hold more, and at a very different one less."
            )
        if self._aim <= self._levels[-1]:
            return [said]
        so = "their ends are extrapolated" if self.task.regression else "they hold every class"
        worth = f"worth about {stored.rows:,.0f} independent rows"
        return [said, f"The held-out errors are {worth}, too few for this level, so {so}."]
