"""Temperatures, intervals and sets, confidence intervals, and the score to expect at a new site."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, read_json, table_options
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

import tcri_lightning
from tcri_lightning import UserError, load, predict
from tcri_lightning.algorithms.calibrating import HeldOut
from tcri_lightning.core import results
from tcri_lightning.core.calibration import effective_rows, temper
from tcri_lightning.core.coverage import Coverage
from tcri_lightning.core.expectation import expect
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import kind_of, task_like, task_of
from tcri_lightning.runs import resampling
from tcri_lightning.runs.assessing import assess
from tcri_lightning.runs.exporting import Deployed


def held_out(values, y, env=None, groups=None, by_site=False, task=None):
    env = torch.arange(len(y)) % 2 if env is None else env
    rows = Outputs(values.double(), y, env, task or task_like(values, y), groups)
    return HeldOut(rows, rows.values if by_site else None, y)


def true_logits(rows, classes):
    logits = 1.5 * torch.randn(rows, classes).double()
    return logits, logits.softmax(1).multinomial(1)[:, 0]


def assessed(values, y, env, groups=None):
    names = [str(at) for at in range(int(env.max()) + 1)]
    rows = results.Tested(values.double(), y, env, names, groups)
    return assess(SimpleNamespace(task=task_like(values, y), calibration=None, tested=rows))


def clinics(sites=4, rows=150, seed=0):
    rng = np.random.default_rng(seed)
    a, b, noise, other = rng.normal(size=(4, sites * rows))
    frame = pd.DataFrame({"site": np.repeat([f"s{at}" for at in range(sites)], rows), "a": a})
    return frame.assign(b=b, y=50 + 10 * a + 5 * noise, z=b + other)


@pytest.mark.parametrize(("classes", "factor"), [(2, 3), (5, 3), (5, 0.5), (2, 1)])
def test_a_temperature_undoes_too_much_or_too_little_confidence(classes, factor):
    logits, y = true_logits(5000, classes)
    assert held_out(factor * logits, y).temperature() == pytest.approx(factor, rel=0.08)


def test_several_labels_share_a_temperature():
    logits = 2 * torch.randn(3000, 3)
    y = logits.sigmoid().bernoulli().long()
    assert held_out(2.5 * logits, y).temperature() == pytest.approx(2.5, rel=0.08)


@pytest.mark.parametrize("margin", [0.5, 2, 4])
def test_a_few_separable_rows_do_not_make_a_model_certain(margin):
    y = torch.arange(12) % 2
    logits = margin * torch.eye(2)[y]
    sure = (logits / held_out(logits, y).temperature()).softmax(1).max()
    assert sure < max(0.93, logits.softmax(1).max())


def test_cooling_an_overconfident_model_keeps_a_rare_class_rare():
    odds = -4 + 1.3 * torch.randn(20_000).double()
    y = odds.sigmoid().bernoulli().long()
    task = task_of(kind_of(y).fit(y, y, None, []))
    base = y.double().mean().logit()
    logits = torch.stack([0 * odds, base + 3 * (odds - base)], 1)
    cooled = temper(logits, held_out(logits, y, task=task).temperature(), task.centre())
    assert (task.decode(cooled)[:, 1] - odds.sigmoid()).abs().mean() < 0.003


def test_copies_within_a_group_are_not_more_evidence():
    logits, y = true_logits(100, 2)
    copy = torch.arange(100).repeat_interleave(10)
    assert effective_rows(held_out(logits[copy], y[copy], groups=copy).rows) == pytest.approx(100)
    assert effective_rows(held_out(*true_logits(1000, 2), groups=copy).rows) > 700


@pytest.mark.parametrize("level", [0.5, 0.83, 0.9, 0.99])
def test_intervals_hold_at_any_level_and_follow_the_noise(level):
    def draw():
        mean = 1 + 4 * torch.rand(20_000).double()
        return mean, mean + mean * torch.randn(len(mean))

    (mean, y), (new, truth) = draw(), draw()
    held = held_out(mean[:, None], y, by_site=True)
    found = Coverage(held.rows.task, held.summarize(1, 1), level).columns(new)
    inside = (found["lower"] <= truth.numpy()) & (truth.numpy() <= found["upper"])
    for part in (new < 3, new > 3):
        assert inside[part].mean() == pytest.approx(level, abs=0.04 * (1 - level) ** 0.5)


@pytest.mark.parametrize("level", [0.8, 0.9, 0.97])
def test_sets_hold_and_have_the_predicted_class(level):
    held, (logits, y) = held_out(*true_logits(20_000, 5), by_site=True), true_logits(20_000, 5)
    task, p = held.rows.task, logits.softmax(1)
    coverage = Coverage(task, held.summarize(1, 1), level)
    assert coverage.check(p, y)[0].mean() == pytest.approx(level, abs=0.01)
    task.balance(None, {0: 0.001, 1: 0.3, 2: 0.3, 3: 0.3, 4: 0.3})
    pairs = zip(task.columns(p)["prediction"], coverage.columns(p)["prediction_set"], strict=True)
    assert all(label in labels for label, labels in pairs)
    assert coverage.columns(p[:1] * torch.nan)["prediction_set"] == [None]
    assert not coverage.check(p, torch.full_like(y, -1))[0].any()


def test_a_small_site_counts_as_much_as_a_large_one():
    env = torch.repeat_interleave(torch.tensor([200, 10] * 100))
    y = torch.randn(len(env)).double() * (1 + 9 * (env % 2))
    held = held_out(torch.zeros(len(y), 1), y, env, by_site=True)
    inside = Coverage(held.rows.task, held.summarize(1, 2), 0.9).check(0 * y, y)[0]
    assert np.mean([inside[env % 2 == at].mean() for at in (0, 1)]) == pytest.approx(0.9, abs=0.01)


def test_few_sites_with_offsets_of_their_own_are_little_evidence():
    env, inside = torch.arange(5).repeat_interleave(50), []
    for _ in range(200):
        y = (3 * torch.randn(5)[env] + torch.randn(250)).double()
        held, new = held_out(0 * y[:, None], y, env, by_site=True), 10**0.5 * torch.randn(200)
        inside.append(Coverage(held.rows.task, held.summarize(1, 2), 0.9).check(0 * new, new)[0])
    assert 0.87 < np.mean(inside) < 0.96


def test_a_level_beyond_the_rows_is_extrapolated_and_says_so():
    numbers = held_out(torch.zeros(30, 1), torch.randn(30).double(), torch.arange(30), by_site=True)
    each = [Coverage(numbers.rows.task, numbers.summarize(1, 1), v) for v in (0.9, 0.99, 0.999)]
    ends = [coverage.columns(torch.zeros(1))["upper"][0] for coverage in each]
    assert ends[0] < numbers.y.abs().max() < ends[1] < ends[2] < np.inf
    assert ["too few" in coverage.notes(numbers.y)[-1] for coverage in each] == [False, True, True]
    classes = held_out(*true_logits(30, 3))
    coverage = Coverage(classes.rows.task, classes.summarize(1, 1), 0.99)
    assert coverage.columns(torch.eye(3)[:1])["prediction_set"] == [[0, 1, 2]]


def test_held_out_sites_show_what_held_out_rows_hide():
    """Some inputs name the site, so each training site's offset is learned, and no new site's."""
    frame, rng = clinics(200, 20), np.random.default_rng(1)
    frame["y"] += np.repeat(rng.normal(0, 12, 200), 20)
    frame[[f"u{at}" for at in range(20)]] = np.repeat(rng.normal(size=(200, 20)), 20, 0)
    options = {"model": "ERM", "test_envs": [f"s{at}" for at in range(60, 200)]}
    run = tcri_lightning.fit(frame, "y", "site", **options)
    assert run.model.calibration.held_out == "sites"
    assert 0.85 < run.uncertainty()["coverage"]["mean"] < 0.97
    assert run.expected["ranges"]["mse"]["middle"] > 1.5 * run.scores["val"]["mse"]["mean"]


def test_the_expected_range_holds_nine_new_sites_in_ten():
    env, inside = torch.arange(4).repeat_interleave(100), []
    task = task_like(torch.zeros(1, 1), torch.zeros(1))
    for _ in range(400):
        y = torch.randn(5, 100).double() * (0.4 * torch.randn(5, 1)).exp()
        own = expect(task, torch.zeros(400, 1), y[:4].flatten(), env, torch.zeros(400, 1))[
            "ranges"
        ]["mse"]
        inside.append(own["low"] <= y[4].square().mean() <= own["high"])
    assert np.mean(inside) == pytest.approx(0.9, abs=0.04)
    unsure = expect(task, torch.zeros(400, 1), y[:4].flatten(), env, None)["ranges"]["mse"]
    assert unsure["low"] == own["low"] and unsure["high"] > own["high"]
    assert expect(task, torch.zeros(200, 1), y[:2].flatten(), env[:200], None) is None


@pytest.mark.parametrize("classes", [2, 4])
def test_calibration_error_is_torchmetrics(classes):
    logits, y = true_logits(900, classes)
    p = (2 * logits).softmax(1)
    wanted = (
        binary_calibration_error(p[:, 1], y)
        if classes == 2
        else multiclass_calibration_error(p, y, classes)
    )
    found = assessed(2 * logits, y, 0 * y)["calibration_error"]["mean"]
    assert found == pytest.approx(float(wanted), abs=1e-5)


@pytest.mark.parametrize("spanning", [False, True])
def test_confidence_intervals_respect_groups(spanning):
    groups = torch.arange(60).repeat_interleave(8)
    env = torch.arange(len(groups)) % 4 if spanning else groups % 4
    inside = {True: [], False: []}
    for _ in range(60):
        right = (torch.rand(60) < 0.7).long()[groups]
        for grouped, seen in inside.items():
            found = assessed(torch.eye(2)[right], 1 + 0 * env, env, groups if grouped else None)
            low, high = found["confidence_intervals"]["accuracy"]["mean"]
            seen.append(low <= 0.7 <= high)
    assert np.mean(inside[True]) >= 0.88 and np.mean(inside[False]) < 0.7


def test_confidence_intervals_of_a_faultless_site_and_of_a_single_group():
    y, env = torch.arange(40) % 2, torch.arange(40) // 20
    groups = torch.arange(40).clamp_max(20)
    found = assessed(torch.eye(2)[y], y, env, groups)["confidence_intervals"]["accuracy"]
    assert found["envs"]["0"] == pytest.approx([0.82, 1], abs=0.01)
    assert found["envs"]["1"] is None and found["mean"] is None


@pytest.mark.parametrize("threshold", ["balanced", 0.3])
def test_every_way_to_predict_gets_the_temperature(threshold, tcri):
    frame = clinics(rows=100).assign(y=lambda rows: (rows.y > 55).astype(int))
    frame.to_csv("rows.csv", index=False)
    options = {"model": "ERM", "threshold": threshold, "max_steps": 20, "test_envs": ["s3"]}
    run = tcri_lightning.fit("rows.csv", "y", "site", run="run", **options)
    raw = tcri_lightning.fit("rows.csv", "y", "site", calibrate=False, **options)
    model, temperature = load("run"), run.model.calibration.temperature
    found, before = predict(model, frame), raw.predict(frame)
    assert abs(temperature - 1) > 0.01 and raw.model.calibration.temperature == 1
    odds, raw_odds = (torch.tensor(each.p_1).logit() for each in (found, before))
    torch.testing.assert_close(odds, raw_odds / temperature, atol=1e-4, rtol=0)
    exported = Deployed(model)(torch.tensor(frame[["a", "b", "z"]].to_numpy(np.float32)))
    assert exported[:, 1].detach().numpy() == pytest.approx(found.p_1, abs=1e-5)
    assert (found.prediction == (found.p_1 > run.threshold)).all()
    if threshold == "balanced":
        assert (found.prediction == before.prediction).mean() > 0.98
    else:
        assert run.threshold == pytest.approx(0.3)
    # Validating again goes through the members that left each row out.
    shown = tcri("validate", "--run", "run")
    assert f"{run.scores['val']['nll']['mean']:#.4g}" in shown
    assert run.scores["val"]["nll"]["mean"] != raw.scores["val"]["nll"]["mean"]


@pytest.mark.parametrize("labels", [False, True])
def test_several_targets_have_a_region_each(labels):
    frame = clinics()
    frame = frame.assign(y=1 * (frame.y > 50), z=1 * (frame.z > 0)) if labels else frame
    options = {"model": "ERM", "max_steps": 20, "test_envs": ["s3"]}
    run = tcri_lightning.fit(frame, ["y", "z"], "site", **options)
    new = frame[frame.site == "s3"]
    found, inside = run.predict(new, coverage=0.9), []
    for name in "yz":
        if labels:
            pairs = zip(new[name], found[f"prediction_set_{name}"], strict=True)
            inside.append(np.mean([label in own for label, own in pairs]))
        else:
            inside.append(new[name].between(found[f"lower_{name}"], found[f"upper_{name}"]).mean())
    assert inside == pytest.approx([0.9, 0.9], abs=0.08)
    assert run.uncertainty()["coverage"]["mean"] == pytest.approx(np.mean(inside))


def test_the_commands(tcri):
    frame = clinics().assign(y=lambda rows: np.where(rows.y > 50, "a; b", "=c"))
    frame.assign(visit=frame.index // 3).to_csv("rows.csv", index=False)
    data = [*table_options("rows.csv", "y", "[s3]"), "--data.group=visit", "--run=run"]
    said = tcri("fit", "--model=ERM", "--model.backbone=linear", "--trainer.max_steps=30", *data)
    own = read_json("run/results.json")["expected"]["ranges"]["accuracy"]
    assert f"expect accuracy from {own['low']:#.4g} to {own['high']:#.4g}" in said
    words = ["predict", "--run=run", "--input=rows.csv", "--output=out.csv"]
    assert "such as 0.9" in tcri(*words, "--coverage=90", status=2)
    assert "95% sets come from validation rows" in tcri(*words, "--coverage=0.95")
    sets = pd.read_csv("out.csv").prediction_set.map(json.loads)
    assert set(map(tuple, sets)) == {("=c",), ("a; b",), ("=c", "a; b")}
    tcri(*words[:-1], "--output=out.parquet", "--coverage=0.95")
    assert list(pd.read_parquet("out.parquet").prediction_set.map(list)) == list(sets)
    assert "whole groups" in tcri("test", "--run=run", "--coverage=0.95")
    saved = read_json("run/results.json")
    found = saved["uncertainty"]["test"]
    inside = [label in own for label, own in zip(frame.y, sets, strict=True)][-150:]
    assert found["coverage"]["mean"] == pytest.approx(np.mean(inside))
    for metric, bounds in found["confidence_intervals"].items():
        assert bounds["mean"][0] <= (saved["test"] | found)[metric]["mean"] <= bounds["mean"][1]


def test_a_run_of_format_1_says_that_it_has_no_coverage():
    shutil.copytree(ROOT / "tests" / "format1" / "finished", "old")
    with pytest.raises(UserError, match="Train a new run"):
        predict(load("old"), ROOT / "tests" / "format1" / "patients.csv", coverage=0.9)


@pytest.mark.parametrize("size", [1, 4])
def test_a_large_test_gets_its_intervals_from_a_part_of_its_rows(size, monkeypatch):
    logits, y = (each.repeat_interleave(size, 0) for each in true_logits(80_000 // size, 2))
    env, groups = torch.arange(80_000) // 10_000, torch.arange(80_000) // size
    monkeypatch.setattr(resampling, "MAX_ROWS", 8_000)
    monkeypatch.setattr(resampling, "MIN_UNITS", 200)
    kept, _ = resampling.thinned(task_like(logits, y), y, env.numpy(), 8, groups.numpy())
    assert len(kept) < 10_000 and set(np.bincount(groups[kept])) == {0, size}
    found = assessed(logits, y, env, groups if size > 1 else None)
    low, high = found["confidence_intervals"]["accuracy"]["mean"]
    accuracy = float((logits.argmax(1) == y).double().mean())
    exact = 1.96 * (accuracy * (1 - accuracy) * size / 80_000) ** 0.5
    assert (low + high) / 2 == pytest.approx(accuracy, abs=1e-4)
    assert (high - low) / 2 == pytest.approx(exact, rel=0.15)


def test_a_rare_class_keeps_its_environment_whole(monkeypatch):
    monkeypatch.setattr(resampling, "MAX_ROWS", 1_000)
    monkeypatch.setattr(resampling, "MIN_UNITS", 100)
    rows = torch.arange(20_000)
    y, env = (rows % torch.where(rows < 10_000, 2, 200) == 0).long(), rows // 10_000
    task = task_like(torch.zeros(20_000, 2), y)
    assert resampling.thinned(task, y, env.numpy(), 2, None)[1].tolist() == [0.05, 1]
