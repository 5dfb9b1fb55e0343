"""Intervals and sets of classes that hold the truth for a given share of a new site's rows.

This is conformal prediction on errors pooled over sites. It needs only decoded predictions, any
distance of their rows from the training rows, and the quantiles that a `Calibration` stores.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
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
MIN_LABELS = 10
"""A site's labels are used from so many."""
GROWTH = 0.75
"""An interval's width follows this power of its row's novelty."""
FAMILIAR = math.sqrt(2)
"""A row of more novelty than this never gets an empty set: its doubt may be of the row itself."""


def check_level(level: object) -> None:
    """Refuse a coverage that is not a share."""
    require(
        isinstance(level, float | np.floating) and 0 < level < 1,
        f"coverage is a share above 0 and below 1, such as 0.9, and not {level!r}.",
    )


def _at_least_usual(novelty: Tensor | None, rows: int) -> Array:
    """Each row's novelty, where nearer than a usual row counts as usual."""
    return np.ones(rows) if novelty is None else np.asarray(novelty.double().clamp_min(1))


def _odds_against(probabilities: Tensor, novelty: Array) -> Array:
    """For each class, the logarithm of how many times likelier its likeliest rival is.

    It is negative for the likeliest class alone. The others' odds are divided by the novelty.
    """
    logs = np.log(probabilities.double().numpy().clip(np.finfo(float).tiny))
    second, first = np.sort(logs)[:, -2:].T[..., None]
    others = (first - logs - np.log(novelty)[:, None]).clip(0)
    return np.asarray(np.where(logs < first, others, second - first))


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


def _labels_needed(level: float) -> int:
    """The fewest rows that calibrate a level."""
    return max(MIN_LABELS, math.ceil(level / (1 - level) - 1e-9))


def spreads(
    task: Task,
    predictions: Tensor,
    y: Tensor,
    env: Tensor,
    rows: float,
    novelty: Tensor | None = None,
) -> list[Spread]:
    """Summarise each target's held-out errors, with every environment counting the same.

    Args:
        task: The task.
        predictions: Decoded outputs.
        y: Known targets, as batches carry them.
        env: Each row's environment.
        rows: How many independent rows these are worth.
        novelty: Each row's distance from the rows that trained its predictor.
    """
    found, weights, far = [], site_weights(env).numpy(), _at_least_usual(novelty, len(y))
    # A new row is one more among the held-out ones, and might be the worst.
    shares = (_levels(rows) * (rows + 1) / rows).clip(max=1)
    targets = y.reshape(len(y), -1).T.numpy()
    for (single, own), truth in zip(task.singles(predictions).values(), targets, strict=True):
        if single.regression:
            errors = np.abs(own.numpy() - truth) / far**GROWTH
            centres, scales = _scales(own.numpy(), errors, rows)
            errors = errors / np.interp(own.numpy(), centres, scales)
        else:
            errors = _odds_against(own, far)[np.arange(len(y)), truth]
            centres, scales = np.ones((2, 0))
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
        changed: Whether the model has been adapted since those errors were measured.
    """

    def __init__(
        self, task: Task, calibration: Calibration | None, level: float, changed: bool = False
    ) -> None:
        check_level(level)
        if calibration is None:
            raise UserError(
                "This model stored no held-out errors, so it has no coverage. It is from release "
                "0.1.0, or was trained without validation. Train a new run, or leave coverage out."
            )
        self.task, self.calibration, self.level = task, calibration, float(level)
        self._levels, self._changed = _levels(calibration.rows), changed
        self._aim, self._widening = self.level, 1.0
        self._allowance = allowance(calibration.sites, calibration.by_novelty)
        if calibration.held_out == "rows" and task.regression:
            self._widening = self._allowance
        elif calibration.held_out == "rows":
            # A set has no width, so it aims at what a widened interval holds of normal errors.
            reach = NormalDist().inv_cdf((1 + level) / 2) * self._allowance
            self._aim = math.erf(reach / math.sqrt(2))

    @property
    def vouched(self) -> bool:
        """Whether there were enough held-out errors for this level."""
        return bool(self._aim <= self._levels[-1])

    def _limit(self, spread: Spread) -> float:
        """The largest error to hold. Beyond the stored levels, numbers get an exponential tail."""
        if not self.vouched and not self.task.regression:
            return math.inf
        depths, depth = -np.log1p(-self._levels), -math.log1p(-self._aim)
        quantiles = spread["quantiles"]
        # Errors are in units of their mean, which is that tail's scale.
        beyond = max(0, depth - depths[-1]) if quantiles[-1] else 0
        return float(np.interp(depth, depths, quantiles) + beyond) * self._widening

    def _sets(self, task: Classification, own: Tensor, limit: float, far: Array) -> Array:
        """A mask of each row's classes, which has the predicted one unless it is empty."""
        odds = _odds_against(own, far)
        region = odds <= max(limit, 0)
        region[np.arange(len(own)), task.decide(own).numpy()] = True
        # Only held-out sites can show that the likeliest class is right more often than is asked.
        # With a threshold, the doubtful rows are the very ones of the rare class.
        if self.calibration.held_out == "sites" and task.thresholds is None and not self._changed:
            region[(odds.min(1) > limit) & (far <= FAMILIAR)] = False
        return region

    def _regions(
        self, predictions: Tensor, novelty: Tensor | None
    ) -> dict[str, tuple[Task, Array]]:
        """By target's suffix, its task, and each row's bounds or a mask of its classes."""
        found, singles = {}, self.task.singles(predictions).items()
        far = _at_least_usual(novelty if self.calibration.by_novelty else None, len(predictions))
        for (suffix, (single, own)), spread in zip(singles, self.calibration.spreads, strict=True):
            if isinstance(single, Classification):
                region = self._sets(single, own, self._limit(spread), far)
            else:
                half = np.interp(own.numpy(), spread["centres"], spread["scales"]) * far**GROWTH
                region = own.numpy()[:, None] + np.outer(half * self._limit(spread), [-1, 1])
            found[suffix] = single, region
        return found

    def columns(self, predictions: Tensor, novelty: Tensor | None = None) -> dict[str, Any]:
        """`lower` and `upper`, or `prediction_set`, for each target. NaN gets neither."""
        found: dict[str, Any] = {}
        made = predictions.reshape(len(predictions), -1).isfinite().all(1).tolist()
        for suffix, (single, region) in self._regions(predictions, novelty).items():
            if single.regression:
                found[f"lower{suffix}"], found[f"upper{suffix}"] = region.T
            else:
                labels = np.array(single.classes, dtype=object)
                sets = zip(region, made, strict=True)
                found[f"prediction_set{suffix}"] = [
                    labels[mask].tolist() if usable else None for mask, usable in sets
                ]
        return found

    def check(
        self, predictions: Tensor, y: Tensor, novelty: Tensor | None = None
    ) -> tuple[Array, Array]:
        """For each row, the share of its targets that are held, and their regions' mean size."""
        held, sizes, targets = [], [], y.reshape(len(y), -1).T.numpy()
        for (single, region), truth in zip(
            self._regions(predictions, novelty).values(), targets, strict=True
        ):
            if single.regression:
                held.append((region[:, 0] <= truth) & (truth <= region[:, 1]))
                sizes.append(region[:, 1] - region[:, 0])
            else:
                held.append(region[np.arange(len(y)), truth] & (truth >= 0))
                sizes.append(region.sum(1))
        return np.mean(held, 0), np.mean(sizes, 0)

    def notes(self, predictions: Tensor, novelty: Tensor | None = None) -> list[str]:
        """What the user should know of this coverage, and of these rows' regions."""
        stored, kind = self.calibration, "intervals" if self.task.regression else "sets"
        source = {
            "sites": f"{stored.sites:,} training sites, each held out in turn. They hold on "
            "average over sites that differ as those do, not at each one.",
            "rows": "validation rows, since this model held out no site. They allow for errors "
            f"{self._allowance:.2f} times as large, which is a guess: at a site like the training "
            "rows they hold more, and at a very different one less.",
            "labels": f"the {stored.rows:,.0f} labelled rows to which this model was adapted, each "
            "held out in turn. They hold for further rows like those, and not at other sites.",
        }
        notes = [f"The {100 * self.level:g}% {kind} come from {source[stored.held_out]}"]
        if self._changed:
            notes.append(
                "Those errors are the unadapted model's, so where adapting helped, the "
                f"{kind} hold more. Adapt with {_labels_needed(self.level):,} or more labels to "
                "calibrate them at this site."
            )
        if not self.vouched:
            so = "their ends are extrapolated" if self.task.regression else "they hold every class"
            worth = f"worth about {stored.rows:,.0f} independent rows"
            notes.append(f"The held-out errors are {worth}, too few for this level, so {so}.")
        if stored.by_novelty and novelty is not None and novelty.median() > FAMILIAR:
            notes.append(
                f"A typical row here lies {float(novelty.median()):,.1f} times as far from the "
                f"training rows' centre as those do, so its {kind[:-1]} allows for larger errors."
            )
        regions = [] if self.task.regression else self._regions(predictions, novelty).values()
        if empty := int(np.any([~region.any(1) for _, region in regions], 0).sum()):
            notes.append(
                f"{empty:,} row(s) have an empty set. The predicted class was right in more than "
                f"{100 * self.level:g}% of held-out rows, so the least certain rows are left "
                "without a class, and count as misses. A higher coverage gives them one."
            )
        return notes
