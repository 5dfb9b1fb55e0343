"""The probes' formulas, against least squares on each site's own rows."""

import numpy as np
import pytest
import torch

from tcri_lightning.shift.evenness import uneven_errors, uneven_odds
from tcri_lightning.shift.mechanisms import mechanisms
from tcri_lightning.shift.probes import Probes, Sample
from tcri_lightning.shift.unmixing import decorrelate

ROWS, WIDTH = 4000, 3
SLOPES = np.array([1.0, -0.5, 0.7])
ALL = torch.ones(WIDTH, dtype=torch.bool)


def draw(slopes, offsets=(0, 0, 0), noise=(1, 1, 1)):
    """Each site's correlated inputs, and its target."""
    rng, mix = np.random.default_rng(100), np.eye(WIDTH) + 0.3
    inputs = [rng.normal(size=(ROWS, WIDTH)) @ mix for _ in slopes]
    return [
        (x, x @ slope + offset + size * rng.normal(size=ROWS))
        for x, slope, offset, size in zip(inputs, slopes, offsets, noise, strict=True)
    ]


def probes(sites):
    x, y = (torch.tensor(np.concatenate(each)) for each in zip(*sites, strict=True))
    owner, env = torch.eye(WIDTH, dtype=torch.bool), torch.arange(len(y)) // ROWS
    return Probes(Sample(x, owner, WIDTH, y[:, None], env, None, classes=False))


def centred(sites, kept=ALL):
    return [((x - x.mean(0))[:, kept.numpy()], y - y.mean()) for x, y in sites]


def squares(x, y):
    return np.square(y - x @ np.linalg.lstsq(x, y, rcond=None)[0]).sum()


def shared(sites):
    """One fit to all sites, each weighted by the inverse of its own error."""
    weights = np.ones(len(sites))
    for _ in range(2):
        gram = sum(w * x.T @ x for w, (x, _) in zip(weights, sites, strict=True))
        moments = sum(w * x.T @ y for w, (x, y) in zip(weights, sites, strict=True))
        slopes = np.linalg.solve(gram, moments)
        weights = np.array([1 / np.square(y - x @ slopes).mean() for x, y in sites])
    return slopes


def variance(sites):
    return sum(np.square(y - y.mean()).sum() for _, y in sites)


@pytest.mark.parametrize("kept", [[True] * 3, [True, False, True], [False, True, False]])
def test_loss_and_shape_are_those_of_least_squares(kept):
    kept = torch.tensor(kept)
    raw = draw([SLOPES, SLOPES + 0.3, SLOPES - [0.4, 0.2, 0]], (0, 2, -1), (1, 0.5, 2))
    price, sites = probes(raw).test(kept, "shape")[0], centred(raw, kept)
    errors = np.array([np.square(y - x @ shared(sites)).sum() for x, y in sites]) / variance(raw)
    own = sum(squares(x, y) for x, y in sites) / variance(raw)
    assert price.loss == pytest.approx(errors.sum(), rel=0.005)
    assert price.spread == pytest.approx(3 * errors.std(), rel=0.01)
    assert price.shift == pytest.approx(errors.sum() - own, rel=0.05)
    assert price.alarm > 1


def test_level_is_what_sites_gain_by_their_own_intercepts():
    raw = draw([SLOPES] * 3, offsets=(0, 0.5, -0.3))
    errors = [y - x @ shared(centred(raw)) for x, y in raw]
    gain = np.concatenate(errors).var() - np.mean([each.var() for each in errors])
    level, shape = (probes(raw).test(ALL, aspect)[0] for aspect in ("level", "shape"))
    assert level.shift == pytest.approx(gain * 3 * ROWS / variance(raw), rel=0.01)
    assert level.alarm > 1 > shape.alarm


def test_balance_is_what_sites_gain_beyond_scaling_the_shared_fit():
    raw = draw([0.6 * SLOPES, SLOPES + np.array([0, 0.3, -0.3]), 1.4 * SLOPES])
    sites = centred(raw)
    gain = sum(squares(x @ shared(sites)[:, None], y) - squares(x, y) for x, y in sites)
    balance, shape = (probes(raw).test(ALL, aspect)[0] for aspect in ("balance", "shape"))
    assert balance.shift == pytest.approx(gain / variance(raw), rel=0.05)
    assert balance.alarm > 1 and shape.shift > 3 * balance.shift


def test_weights_that_only_scale_are_balanced():
    found = probes(draw([0.6 * SLOPES, SLOPES, 1.4 * SLOPES]))
    assert found.test(ALL, "shape")[0].alarm > 1 > found.test(ALL, "balance")[0].alarm


@pytest.mark.parametrize("aspect", ["shape", "balance", "level"])
def test_a_batch_of_subsets_is_priced_as_each_is_from_its_rows(aspect):
    found = probes(draw([SLOPES, SLOPES + 0.1, SLOPES - 0.1], offsets=(0, 0.1, 0)))
    masks = ~torch.eye(WIDTH, dtype=torch.bool)
    batch = found.price(masks, aspect, inflation=1.0)
    for at, mask in enumerate(masks):
        alone = [float(value) for value in found.test(mask, aspect)[0]]
        assert [float(value[at]) for value in batch] == pytest.approx(alone, rel=0.15)


def test_a_response_is_the_variance_that_sites_own_slopes_explain():
    env = torch.arange(2 * ROWS) // ROWS
    y, first, second, third = torch.randn(4, 2 * ROWS, dtype=torch.float64)
    x = torch.stack([(2 * env - 1) * y + first, y + (1 + env) * second, third], 1)
    found = mechanisms(x, y[:, None], torch.stack([y**0, y], 1), env, None)
    assert found.response.tolist() == pytest.approx([0.5, 0, 0], abs=0.03)
    assert found.responds.tolist() == [True, False, False]
    assert (found.alarm > 1).tolist() == found.related.tolist() == [True, True, False]


def test_evenness_sees_noise_and_ignores_prevalence():
    env = torch.arange(2 * ROWS)[:, None] // ROWS
    fit, errors = torch.randn(2, 2 * ROWS, 1, dtype=torch.float64)

    def odds(logits):
        return uneven_odds(fit, logits.sigmoid().bernoulli(), env[:, 0], None)

    assert odds(2 * fit + 2 * env) < 11 < 50 < odds((2 + env) * fit)
    even, uneven = (uneven_errors(e, env[:, 0], None) for e in (errors, (1 + env / 4) * errors))
    assert even < 11 < 50 < uneven


def test_decorrelating_groups_undoes_a_mix():
    groups = torch.arange(3 * ROWS) // ROWS
    sources = torch.randn(3 * ROWS, 3, dtype=torch.float64) * (1 + 2 * torch.eye(3))[groups]
    mix = torch.eye(3).double() + 0.3 * torch.ones(3, 3).triu(1) - 0.2 * torch.ones(3, 3).tril(-1)
    undone = mix @ decorrelate(sources @ mix, groups).T
    assert (undone / undone.diagonal() - torch.eye(3)).abs().max() < 0.03
