"""Learning from a new site's unlabelled rows how a shifting signal relates to the target there.

Given the target, the signal is independent of the stable inputs. So the stable prediction is a
noisy label whose errors the signal does not share, as in Eastwood et al., "Spuriosity Didn't Kill
the Classifier" (2023).
"""

from collections.abc import Sequence
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from tcri_lightning.core.calibration import fit_temperature, temper
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional import residuals, segments
from tcri_lightning.shift.adapter import INPUTS, OUTPUTS, SHIFTING, Readings, Step, Term
from tcri_lightning.shift.spans import axes, varying, whitening

MIN_ROWS = 30
ROWS_PER_WEIGHT = 5
CHANCE = 0.01
"""How often a signal that says nothing may pass for one that does."""
FALSE_ALARM = 0.001
LEAK = 0.25
"""The most of a signal that other directions of the stable inputs may explain, as a share of what
the prediction explains. As much along the prediction would make its slope wrong by half."""
MAX_EXPLAINED = 2.0
"""A correction of more than twice the right size does harm."""
PRIOR_SCALES = (0.1, 0.2, 0.35, 0.6, 1.0, 2.0, 4.0, 8.0, 16.0)


class Overlap(NamedTuple):
    """What the dropped inputs read of the kept ones beside the target, as a sensor may.

    Attributes:
        kept: Positions among the kept inputs.
        dropped: Positions among the dropped inputs.
        slopes: Shape (kept, dropped).
    """

    kept: Tensor
    dropped: Tensor
    slopes: Tensor


def find_overlap(
    kept: Tensor, dropped: Tensor, y: Tensor, env: Tensor, task: Task, codes: Sequence[int]
) -> Overlap:
    """Regress the dropped inputs on the kept ones, given the target in each training site.

    Unlabelled rows cannot tell these slopes from the target's, so training has to supply them.
    """
    places = varying(kept, codes), varying(dropped, codes)
    both = torch.cat([kept[:, places[0]], dropped[:, places[1]]], 1).double()
    free = len(y)
    for rows, _ in segments.blocks(env):
        both[rows] = residuals(both[rows], task.given(y[rows], curved=True))
        free -= int(task.design(y[rows], curved=True).any(1).sum(1).clamp_max(rows.shape[1]).sum())
    x, z = both.split([len(places[0]), len(places[1])], 1)
    basis = whitening(x)
    slopes, count = (x @ basis).T @ z / len(y), basis.shape[1]
    if not 0 < count < free:
        return Overlap(*places, torch.zeros(x.shape[1], z.shape[1]))
    explained = slopes.square().sum(0)
    left = (z.square().mean(0) - explained).clamp_min(1e-12)
    ratio = (explained / count) / (left / (free - count))
    shrunk = torch.where(ratio > scipy.stats.f.isf(CHANCE, count, free - count), 1 - 1 / ratio, 0)
    return Overlap(*places, (basis @ slopes * shrunk).float())


class Trace(NamedTuple):
    """What a trained branch still takes from the signal that it was separated from.

    Attributes:
        bias: What keeps the outputs' level once that is taken out.
        slopes: Shape (signal, outputs).
        gain: The factor of the outputs that leaves their probabilities calibrated without it.
    """

    bias: Tensor
    slopes: Tensor
    gain: float

    def removal(self) -> Step:
        """The step that takes it out of the stable outputs."""
        slopes = self.slopes.double()
        rescaled = (self.gain - 1) * torch.eye(len(self.bias)).double()
        terms = [
            Term.unclipped(reading, torch.arange(len(weight)), weight)
            for reading, weight in ((SHIFTING, -slopes), (OUTPUTS, rescaled))
        ]
        return Step("", self.bias.double(), terms)


def find_trace(general: Outputs, signal: Tensor) -> Trace:
    """Regress a branch's validation outputs on the signal, given the target in each site.

    Left in, even a faint trace would pass for the signal's relation to the target at a new site.
    """
    found = find_overlap(signal, general.values, general.y, general.env, general.task, ())
    slopes = torch.zeros(signal.shape[1], general.values.shape[1])
    slopes[found.kept[:, None], found.dropped] = found.slopes
    bias, gain = signal.mean(0).float() @ slopes, 1.0
    if general.task.classes:
        cleaned = general.values + bias - signal.float() @ slopes
        gain = 1 / fit_temperature([general.of(cleaned)])
        bias = temper(bias, 1 / gain, general.task.centre()).float()
    return Trace(bias, gain * slopes, gain)


class _Refusal(Exception):
    """Why the rows cannot teach the signal's use."""


def relearn(
    readings: Readings, task: Task, noise: float, overlap: Overlap | None, subject: str
) -> Step:
    """Fit the shifting signal's weights for one target, or say why that is not safe.

    Args:
        readings: Of the site's rows.
        task: Regression or classification.
        noise: For regression, the variance of the stable outputs' errors in a training site.
        overlap: If the signal is some of the flat inputs, what it reads of the others.
        subject: The signal, in words.
    """
    stable, raw = readings[OUTPUTS], readings[SHIFTING]
    columns = varying(raw) if overlap is None else overlap.dropped
    # A column that is empty here no longer reads anything.
    alive = raw[:, columns].var(0, correction=0) > 0
    columns = columns[alive]
    signal, kept, slopes = raw[:, columns], stable[:, :0], raw.new_zeros(0, len(columns))
    if overlap is not None:
        kept, slopes = readings[INPUTS][:, overlap.kept], overlap.slopes.double()[:, alive]
    signal = signal - kept @ slopes
    centre = signal.mean(0)
    basis = whitening(signal - centre)
    z, expected = (signal - centre) @ basis, stable if task.regression else stable.softmax(1)
    try:
        needed = max(MIN_ROWS, ROWS_PER_WEIGHT * _weights(z, stable))
        if len(z) < needed:
            raise _Refusal(f"{len(z):,} rows are too few, and it takes {needed:,}")
        if not z.shape[1]:
            raise _Refusal("it is the same in every row")
        fit = _for_number(z, stable, noise) if task.regression else _for_classes(z, stable)
        _check_leak(z @ fit.weight, expected, kept)
    except _Refusal as reason:
        return Step(f"Did not relearn the use of {subject}: {reason}.")
    weight = basis @ fit.weight
    terms = [Term.unclipped(SHIFTING, columns, weight)]
    if overlap is not None and slopes.any():
        terms.append(Term.unclipped(INPUTS, overlap.kept, -slopes @ weight))
    if fit.own is not None:
        terms.append(Term.unclipped(OUTPUTS, torch.arange(1), fit.own))
    said = f"Relearned the use of {subject} from {len(z):,} rows, without labels. {fit.effect}"
    return Step(said, fit.bias - centre @ weight, terms)


class _Fit(NamedTuple):
    """Weights of the whitened signal and of the stable output itself, and their effect in words."""

    weight: Tensor
    bias: Tensor
    effect: str
    own: Tensor | None = None


def _weights(z: Tensor, stable: Tensor) -> int:
    return z.shape[1] * max(1, stable.shape[1] - 1)


_UNRELATED = "these rows show no relation between it and the target"


def _for_number(z: Tensor, stable: Tensor, noise: float) -> _Fit:
    """The best linear estimate of the stable error: `noise * b' S^-1 r`.

    The signal's slopes `b` on the prediction are its slopes on the target, and so on the error.
    `r` is what the prediction leaves of it, with the covariance `S`.
    """
    (rows, count), centred = z.shape, stable - stable.mean()
    spread = float(centred.square().sum())
    slopes = z.T @ centred / max(spread, 1e-12)
    left = z - centred @ slopes.T
    covariance = left.T @ left / (rows - count - 3) + 1e-9 * torch.eye(count)
    direction = torch.linalg.solve(covariance, slopes)
    precision = float(slopes.T @ direction)
    evidence = precision * spread
    if evidence <= count * scipy.stats.f.isf(CHANCE, count, rows - count - 1):
        raise _Refusal(_UNRELATED)
    # Chance alone gives each slope an evidence of 1.
    shrink = 1 - count / evidence
    explained = noise * precision * shrink
    if explained > MAX_EXPLAINED:
        raise _Refusal(
            "it follows the stable prediction more closely than the target can, so it must read "
            "the stable inputs directly here"
        )
    weight = direction * noise * shrink / max(1.0, explained)
    own = -slopes.T @ weight
    effect = f"That should remove about {min(explained, 0.99):.0%} of the error's variance."
    return _Fit(weight, -stable.mean() * own[0], effect, own)


def _for_classes(z: Tensor, stable: Tensor) -> _Fit:
    """Bayes' rule, with each class's density of the signal an exponential tilt of the site's.

    That holds for normal signals and for votes alike. Unlike a mixture of normals, it gains nothing
    from clusters that the stable prediction does not foresee.
    """
    (rows, count), prior = z.shape, stable.log_softmax(1)
    design = torch.cat([z, z.new_ones(rows, 1)], 1)
    free = z.new_zeros(count + 1, stable.shape[1])
    free[-1] = prior.exp().mean(0).clamp_min(1e-6).log()
    origin, path = free.clone(), []
    for scale in PRIOR_SCALES:
        free = _most_likely(design, prior, free, origin, scale)
        path.append((float(_tilted(design @ free, prior).logsumexp(1).sum()), free))
    best, freedom = max(evidence for evidence, _ in path), _weights(z, stable)
    if 2 * best <= scipy.stats.chi2.isf(CHANCE, freedom):
        raise _Refusal(_UNRELATED)
    # The weakest use that the rows cannot tell from the likeliest.
    free = next(free for evidence, free in path if evidence >= best - freedom / 2)
    logits = design @ free
    bias = free[-1] - logits.softmax(1).mean(0).clamp_min(1e-300).log()
    changed = (_tilted(logits, prior).argmax(1) != stable.argmax(1)).double().mean()
    effect = f"That changes the likeliest class of {float(changed):.0%} of them."
    return _Fit(free[:-1], bias, effect)


def _tilted(logits: Tensor, prior: Tensor) -> Tensor:
    """By class, the log of its prior times the signal's density, over a density that is flat."""
    logs = logits.log_softmax(1)
    return prior + logs - (logs.logsumexp(0) - logs.new_tensor(len(logs)).log())


@torch.enable_grad()
def _most_likely(
    design: Tensor, prior: Tensor, start: Tensor, origin: Tensor, scale: float
) -> Tensor:
    free = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [free], max_iter=30, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        evidence = _tilted(design @ free, prior).logsumexp(1).sum()
        loss = ((free - origin).square().sum() / scale**2 - evidence) / len(design)
        loss.backward()
        return loss

    optimizer.step(objective)
    return free.detach()


def _check_leak(used: Tensor, expected: Tensor, kept: Tensor) -> None:
    """Refuse a signal that follows the kept inputs in ways that the prediction does not explain."""
    rows, used = len(used), used - used.mean(0)
    expected = expected - expected.mean(0)
    expected = expected @ whitening(expected)
    left, others = residuals(used, expected), residuals(kept, expected)
    vectors, values = axes(others)
    others = others @ (vectors * values.rsqrt())[:, : rows // ROWS_PER_WEIGHT]
    count = others.shape[1]
    if not count:
        return
    free = rows - count - expected.shape[1] - 1
    leaked = float((others.T @ left).square().sum()) / rows
    chance = (float(left.square().sum()) - leaked) * count / free
    explained = float(used.square().sum() - left.square().sum())
    beyond_noise = leaked > chance * scipy.stats.f.isf(FALSE_ALARM, count, free)
    if beyond_noise and leaked - chance > LEAK * explained:
        raise _Refusal(
            "it depends on the stable inputs in a way that it did not in training, which would "
            "pass for its relation to the target"
        )
