"""Each formula against a slow, obvious version."""

import doctest
import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from tcri_lightning import functional as F
from tcri_lightning.functional import kernels


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def targets(outputs, *shape):
    return randn(*shape) if outputs == 1 else torch.randint(outputs, shape)


def risk(outputs, y):
    return mse_loss(outputs[:, 0], y) if y.is_floating_point() else cross_entropy(outputs, y)


def rbf(x, scale=1):
    distances = torch.pdist(x)
    bandwidth = scale * distances[distances > 1e-9].median()
    return torch.exp(-(x[:, None] - x[None]).square().sum(-1) / (2 * bandwidth**2))


def slow_hsic(k, m):
    centring = torch.eye(len(k)).double() - torch.ones_like(k) / len(k)
    return torch.trace(k @ centring @ m @ centring) / len(k) ** 2


@pytest.mark.parametrize("entries", [2**20, 900])
@pytest.mark.parametrize("grouped", [False, True])
def test_hsic_and_its_gradient(entries, grouped, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_ENTRIES", entries)
    x, y = randn(50, 3).requires_grad_(), randn(50, 2).requires_grad_()
    groups = torch.tensor([7] + [0, 3] * 24 + [3]) if grouped else None
    members = [groups == g for g in (0, 3, 7)] if grouped else [slice(None)]
    slow = sum(slow_hsic(rbf(x)[m][:, m], rbf(y)[m][:, m]) for m in members) / len(members)
    fast = F.hsic(x, y, groups)
    assert_close(fast, slow)
    assert_close(torch.autograd.grad(fast, (x, y)), torch.autograd.grad(slow, (x, y)))


def authors_hsic(x, y, classes):
    members = [classes == label for label in classes.unique()]
    each = [slow_hsic(rbf(x[m]), rbf(y[m])) * m.sum() ** 2 for m in members if m.sum() > 1]
    return sum(each) / (len(members) * len(x))


@pytest.mark.parametrize("rows", [40, 304])
def test_class_hsic_has_the_authors_scale_and_a_bandwidth_per_class(rows):
    classes = torch.tensor([[7] + [0, 3, 3] * (rows // 3), [1, 2] * (rows // 2)])
    x, y = ((randn(2, rows, 3) * (1 + classes[..., None])).requires_grad_() for _ in range(2))
    slow = torch.stack([authors_hsic(*env) for env in zip(x, y, classes, strict=True)])
    fast = F.class_hsic(x, y, classes)
    assert_close(fast, slow)
    assert_close(*(torch.autograd.grad(value.sum(), (x, y)) for value in (fast, slow)))


KERNEL_PENALTIES = [F.hsic, F.mmd, lambda a, b: F.class_hsic(a, b, torch.arange(len(a)) % 3)]


@pytest.mark.parametrize("penalty", KERNEL_PENALTIES)
def test_a_kernels_gradient_does_not_reward_shrinking(penalty):
    both = (randn(40, 3) + randn(2, 40, 3) + randn(2, 1, 3)).requires_grad_()
    [gradient] = torch.autograd.grad(penalty(*both), both)
    assert abs(torch.cosine_similarity(gradient.flatten(), both.flatten(), 0)) < 1e-9


@pytest.mark.parametrize("penalty", KERNEL_PENALTIES)
@pytest.mark.parametrize("rows", [1, 2, 41])
def test_deterministic_kernels_agree_without_a_median(penalty, rows, monkeypatch):
    def measured(both):
        value = penalty(*both)
        return value, torch.autograd.grad(value, both)

    cases = [x.requires_grad_() for x in (randn(2, rows, 3), torch.ones(2, rows, 3))]
    usual = list(map(measured, cases))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    for refused_by_cuda in ("median", "nanmedian", "kthvalue"):
        monkeypatch.setattr(torch.Tensor, refused_by_cuda, None)
    assert_close(list(map(measured, cases)), usual)


def test_hsic_is_batched_and_ignores_units():
    x, y = torch.randn(3, 40, 2), torch.randn(3, 40, 5)
    each = torch.stack([F.hsic(a, b) for a, b in zip(x, y, strict=True)])
    assert_close(F.hsic(1e3 * x + 1e4, y / 1e3), each, rtol=1e-3, atol=0)


def test_a_bandwidth_from_a_sample_changes_hsic_little():
    x = randn(256, 16)
    y = x.square() + randn(256, 16)
    sampled, exact = F.hsic(x, y, sample=64), F.hsic(x, y)
    assert sampled != exact
    assert_close(sampled, exact, rtol=0.15, atol=0)


def test_hsic_of_a_constant_is_zero_with_a_finite_gradient():
    x = torch.ones(20, 2, requires_grad=True)
    value = F.hsic(x, torch.randn(20, 2))
    value.backward()
    assert abs(value.item()) < 1e-6 and x.grad.isfinite().all()


def test_random_features_approach_exact_hsic():
    x = randn(600, 2)
    y = x.square() + 0.3 * randn(600, 2)
    assert_close(F.random_feature_hsic(x, y, 4096), F.hsic(x, y), rtol=0.1, atol=0)
    assert F.random_feature_hsic(x, randn(600, 2)) < F.hsic(x, y) / 10


def test_autocast_does_not_reach_a_penalty():
    x, y = (torch.randn(64, 8) + 30).requires_grad_(), torch.randn(64, 8)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = F.hsic(x, y)
    assert torch.equal(*(torch.autograd.grad(value, x)[0] for value in (mixed, F.hsic(x, y))))


@pytest.mark.parametrize("outputs", [1, 2, 4])
@pytest.mark.parametrize("split", [False, True])
def test_irm_penalty_against_autograd(outputs, split):
    f, y = randn(30, outputs), targets(outputs, 30)

    def slope(rows):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(risk(scale * f[rows], y[rows]), scale)[0]

    halves = (slice(0, None, 2), slice(1, None, 2)) if split else (slice(None),) * 2
    assert_close(F.irm_penalty(f, y, split), slope(halves[0]) * slope(halves[1]))
    assert_close(F.losses(f, y).mean(), risk(f, y))


def test_target_score_is_the_log_odds():
    f, y = randn(9, 3), torch.randint(3, (9,))
    assert_close(F.target_score(f, y)[:, 0], f.softmax(1)[range(9), y].logit())


def test_conditional_covariance_is_the_schur_complement():
    y = randn(80)
    a, b = randn(80, 2) + y[:, None], randn(80, 3) - y[:, None]
    s = torch.cov(torch.cat([a, b, y[:, None]], 1).T, correction=0)
    slow = s[:2, 2:5] - s[:2, 5:] @ s[5:, 2:5] / s[5, 5]
    assert_close(F.conditional_covariance(a, b, F.target_design(y)), slow)


def test_partial_correlation_within_classes_is_scale_free():
    y = torch.randint(3, (90,))
    a, b = randn(90, 1) + y[:, None], randn(90, 1) + y[:, None]
    left = [v[:, 0] - torch.stack([v[y == c].mean() for c in range(3)])[y] for v in (a, b)]
    slow = torch.corrcoef(torch.stack(left))[0, 1] ** 2
    assert_close(F.squared_partial_correlation(100 * a, b, F.target_design(y, 4)), slow)


def test_gaussian_gap_against_least_squares():
    env = torch.arange(600) % 3
    x = randn(600)
    y = x * (1 + env / 4) + (1 + env) * randn(600)

    def loss(rows):
        errors = y[rows].numpy() - np.polyval(np.polyfit(x[rows], y[rows], 1), x[rows].numpy())
        return -stats.norm.logpdf(errors, scale=errors.std()).sum()

    slow = (loss(env >= 0) - sum(loss(env == e) for e in range(3))) / 600
    gap = F.invariance_gap(x[:, None], y, env, 3)
    assert gap.value.item() == pytest.approx(slow, rel=1e-5) and not gap.within_noise


def test_logistic_gap_against_scikit_learn():
    env, x = torch.arange(900) % 2, randn(900, 1)
    y = (x[:, 0] + env + randn(900) > 0).long()

    def loss(rows):
        p = LogisticRegression(C=1e9).fit(x[rows], y[rows]).predict_proba(x[rows])
        return log_loss(y[rows].numpy(), p, normalize=False)

    slow = (loss(env >= 0) - loss(env == 0) - loss(env == 1)) / 900
    gap = F.invariance_gap(torch.cat([0 * x, x], 1), y, env, 2)
    assert gap.value.item() == pytest.approx(slow, rel=1e-2)


@pytest.mark.parametrize("noise", [stats.norm, stats.t(5)])
def test_gap_seldom_cries_wolf(noise):
    env, alarms = torch.arange(600) % 3, 0
    for seed in range(200):
        x = randn(600) * (1 + env)
        y = x + torch.tensor(noise.rvs(600, random_state=seed))
        alarms += not F.invariance_gap(x[:, None], y, env, 3).within_noise
    assert alarms <= 2


@pytest.mark.parametrize("freedom", [2, 9, 300])
def test_chi_squared_limit(freedom):
    assert F.chi_squared_limit(freedom) == pytest.approx(stats.chi2.ppf(0.999, freedom), rel=0.03)


@pytest.mark.parametrize("shift", ["noise", "mean"])
def test_the_steadiest_direction_is_the_cause(shift):
    env, cause = torch.arange(20_000) % 2, randn(20_000)
    y = cause + randn(20_000)
    effect = (
        y + (1 + 2 * env) * randn(20_000) if shift == "noise" else y * (1 + env) + randn(20_000)
    )
    x = torch.stack([cause, effect], 1) @ torch.tensor([[0.6, 0.8], [-0.8, 0.6]]).double()
    directions = getattr(F, f"{shift}_shift_directions")(x, F.target_design(y), env)
    assert torch.corrcoef(torch.stack([x @ directions[:, 0], cause]))[0, 1].abs() > 0.995


@pytest.mark.parametrize("shape", [(30, 3), (3, 30)])
def test_coral_against_pairs(shape):
    features = randn(4, *shape)
    slow = [
        (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()
        for a, b in itertools.combinations(features, 2)
    ]
    assert_close(F.coral(features), torch.stack(slow).mean())


def test_mmd_against_its_three_terms():
    a, b = randn(20, 3), randn(30, 3) + 1
    k = sum(rbf(torch.cat([a, b]), scale) for scale in (0.5, 1, 2)) / 3
    assert_close(F.mmd(a, b), k[:20, :20].mean() + k[20:, 20:].mean() - 2 * k[:20, 20:].mean())


@pytest.mark.parametrize("outputs", [1, 3])
def test_gradient_variances_against_a_loop(outputs):
    head, x, y = torch.nn.Linear(4, outputs).double(), randn(12, 4), targets(outputs, 12)
    rows = [
        torch.autograd.grad(risk(head(x[[i]]), y[[i]]), (head.weight, head.bias)) for i in range(12)
    ]
    slow = torch.stack([torch.cat([w, b[:, None]], 1) for w, b in rows]).var(0, correction=0)
    assert_close(F.gradient_variances(x, head(x), y), slow)


def test_docstring_examples():
    from tcri_lightning.datamodules import from_datasets

    for module in (kernels, from_datasets):
        failed, tried = doctest.testmod(module)
        assert tried and not failed
