"""Class weights, thresholds, and what scores are read against."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import NAMES, fit, method, read_json, same_weights, sites, table_options
from sklearn import metrics
from sklearn.base import clone

import tcri_lightning
from tcri_lightning import ERM, DGClassifier, load, predict
from tcri_lightning.core.tasks import kind_of, task_of
from tcri_lightning.core.tasks.imbalance import balanced_thresholds, is_lopsided
from tcri_lightning.errors import UserError

QUICK = {"model": "ERM", "backbone": "linear", "lr": 0.2, "max_steps": 150, "test_envs": ["west"]}


def rare(rows=3000, seed=0):
    """`ill` is yes in about 5% of rows, and its probability is nearly always below a half."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["dose", "age"])
    frame["site"] = np.resize(["north", "south", "west"], rows)
    ill = rng.random(rows) < 1 / (1 + np.exp(3.5 - 1.1 * frame.dose))
    return frame.assign(ill=np.where(ill, "yes", "no"))


def task_for(y, class_weight=None, threshold=None):
    task = task_of(kind_of(y).fit(y, y, None, []))
    task.balance(class_weight, threshold)
    return task


def test_defaults_find_a_rare_class_and_every_output_agrees(tcri):
    frame = rare()
    frame.to_csv("rare.csv", index=False)
    options = [*table_options("rare.csv"), "--model.backbone=linear", "--trainer.max_steps=150"]
    said = tcri("fit", "--model=ERM", *options, "--model.lr=0.2", "--run=run")
    tested, results = tcri("test", "--run=run"), read_json("run/results.json")
    west = frame[frame.site == "west"]
    found, test, constant = predict(load("run"), west), results["test"], results["constant"]["test"]
    assert (found.prediction == "yes").equals(found.p_yes > results["threshold"])
    assert found.p_yes.mean() == pytest.approx(0.05, abs=0.02)
    balanced = metrics.balanced_accuracy_score(west.ill, found.prediction)
    assert test["balanced_accuracy"]["mean"] == pytest.approx(balanced) and balanced > 0.65
    assert constant["accuracy"]["mean"] == pytest.approx((west.ill == "no").mean())
    assert constant["recall_yes"]["mean"] == 0 and constant["auroc"]["mean"] == 0.5
    assert results["class_counts"]["test"] == west.ill.value_counts().to_dict()
    assert (
        f"yes: {(west.ill == 'yes').sum()} (" in tested and "Class counts of the training" in said
    )
    assert all("\nconstant " in text and "Threshold: yes" in text for text in (said, tested))
    validated = tcri("validate", "--run=run")
    assert f"{results['val']['balanced_accuracy']['mean']:#.4g}" in validated

    tcri("test", "--run=run", "--model.threshold=0.99")
    later = read_json("run/results.json")
    assert later["test"] == test
    assert later["other_tests"]["--model.threshold 0.99"]["recall_yes"]["mean"] == 0


def test_test_labels_do_not_move_the_threshold():
    frame = rare(900)
    flipped = frame.assign(ill=frame.ill.mask(frame.site == "west", frame.ill[::-1].to_numpy()))
    a, b = (tcri_lightning.fit(each, "ill", "site", **QUICK) for each in (frame, flipped))
    assert a.threshold == b.threshold < 0.2 and a.scores["test"] != b.scores["test"]


def test_regression_is_read_against_the_training_mean():
    frame = rare(600).drop(columns="ill")
    frame["dose"] += 3 * (frame.site == "west")
    run = tcri_lightning.fit(frame, "dose", "site", run="run", **QUICK)
    errors = frame.dose[frame.site == "west"] - run.model.spec["target_mean"]
    assert run.constant["test"]["mse"]["mean"] == pytest.approx((errors**2).mean(), rel=1e-4)
    assert read_json("run/results.json")["constant"] == run.constant


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"threshold": 0.3}, 0.3),
        ({"threshold": {"NO": 0.9}}, 0.1),
        ({"threshold": "likeliest"}, 0.5),
        ({"class_weight": {True: 4}}, 0.2),
        ({"class_weight": "balanced", "threshold": 0.3}, 0.3),
    ],
)
def test_the_users_choice_is_kept_and_probabilities_stay_true(options, wanted):
    frame = rare()
    tcri_lightning.fit(frame, "ill", "site", run="run", **QUICK, **options)
    assert read_json("run/results.json")["threshold"] == pytest.approx(wanted)
    found = predict(load("run"), frame)
    assert (found.prediction == "yes").equals(found.p_yes > wanted)
    assert found.p_yes.mean() == pytest.approx((frame.ill == "yes").mean(), abs=0.015)


def test_a_rare_first_class_is_the_one_to_find():
    frame = rare().replace({"yes": "event"})
    run = tcri_lightning.fit(frame, "ill", "site", **QUICK)
    west = frame[frame.site == "west"]
    wanted = metrics.average_precision_score(west.ill == "event", run.predict(west).p_event)
    assert run.scores["test"]["average_precision"]["mean"] == pytest.approx(wanted)
    assert run.scores["test"]["recall_event"]["mean"] > 0.5


def test_many_classes_and_several_labels_find_their_rare_ones():
    frame = rare()
    three = frame.assign(ill=frame.ill.mask((frame.ill == "no") & (frame.age > 0), "old"))
    run = tcri_lightning.fit(three, "ill", "site", run="three", **QUICK)
    # Of three classes, a guess recalls a third, and the likeliest class hardly any.
    assert run.scores["test"]["recall_yes"]["mean"] > 0.4
    likeliest = predict(load("three", threshold="likeliest"), three[three.ill == "yes"])
    assert (likeliest.prediction == "yes").mean() < 0.2
    assert load("three").task.describe_threshold() == run.threshold
    labels = frame.assign(old=np.where(frame.age + frame.dose > 0, "yes", "no"))
    run = tcri_lightning.fit(labels, ["ill", "old"], "site", run="labels", **QUICK)
    assert run.threshold["old"] == 0.5 and run.scores["test"]["recall_ill"]["mean"] > 0.5
    found = predict(load("labels"), labels)
    assert (found.prediction_ill == "yes").equals(found.p_ill_yes > run.threshold["ill"])


def test_only_lopsided_classes_get_a_threshold():
    assert task_for((torch.arange(300) % 4 == 0).long()).thresholds is None
    assert is_lopsided([96, 4]) and is_lopsided([400, 400, 20])
    even = np.random.default_rng(0).multinomial(10_000, [0.001] * 1000)
    assert even.max() > 4 * even.min() and not is_lopsided(even.tolist())


@pytest.mark.parametrize(
    ("positives", "shift", "lost"), [(4, 0, 0.01), (4, 4, 0.01), (400, 0, 0.005)]
)
def test_a_fitted_threshold_is_steady(positives, shift, lost):
    """Scores are N(0, 1) and N(1.5, 1) by class, and the log-odds are off by `shift`."""
    y, normal, found = (
        (torch.arange(25 * positives) < positives).long(),
        torch.distributions.Normal(0, 1),
        [],
    )
    offset = shift - 1.125 - np.log(24)
    for _ in range(100):
        odds = 1.5 * (torch.randn(len(y)).double() + 1.5 * y) + offset
        threshold = balanced_thresholds(torch.stack([0 * odds, odds], 1), y)[1]
        cut = (torch.tensor(threshold).logit() - offset) / 1.5
        found.append(float(normal.cdf(cut) + normal.cdf(1.5 - cut)) / 2)
    assert np.mean(found) > float(normal.cdf(torch.tensor(0.75))) - lost


@pytest.mark.parametrize("shape", [[], [3]])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 7.0}])
def test_gradients_agree_with_the_weighted_loss(shape, class_weight):
    y = (torch.rand(2, 50, *shape) < 0.2).long()
    task = task_for(y.flatten(0, 1), class_weight)
    outputs = torch.randn(2, 50, task.outputs, dtype=torch.float64, requires_grad=True)
    [wanted] = torch.autograd.grad(task.losses(outputs, y).sum(), outputs)
    torch.testing.assert_close(task.gradients(outputs, y), wanted)
    assert not torch.allclose(task_for(y.flatten(0, 1)).gradients(outputs, y), wanted)


def test_balanced_is_the_usual_weighted_cross_entropy_of_logits_without_their_prior():
    y = torch.tensor([0] * 40 + [1] * 8 + [2] * 2)
    outputs, counts = torch.randn(50, 3, dtype=torch.float64), y.bincount().double()
    wanted = torch.nn.functional.cross_entropy(outputs - counts.log(), y, weight=1 / counts)
    torch.testing.assert_close(task_for(y, "balanced").risks(outputs[None], y[None])[0], wanted)


@pytest.mark.parametrize("name", NAMES)
def test_every_method_trains_with_weights(name):
    plain, weighted = (
        fit(method(name, class_weight=weights), sites(3), 4) for weights in (None, {0: 9})
    )
    assert not same_weights(plain.network, weighted.network)


def test_the_estimator_takes_its_own_labels():
    frame = rare()
    x, y = frame[["dose", "age"]], frame.ill.map({"yes": 7, "no": 3})
    model = DGClassifier("ERM", "linear", 150).fit(x, y, env=frame.site)
    assert metrics.balanced_accuracy_score(y, model.predict(x)) > 0.65
    model = clone(model).set_params(class_weight={7: np.float64(9)}).fit(x, y, env=frame.site)
    assert model.threshold_ == pytest.approx(0.1)
    assert ((model.predict(x) == 7) == (model.predict_proba(x)[:, 1] > 0.1)).all()


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (2, {"threshold": 1.5}, "above 0 and below 1"),
        (2, {"class_weight": {0: 0}}, "positive weight"),
        (2, {"class_weight": "even"}, "is balanced"),
        (2, {"class_weight": {"sick": 2}}, "No class 'sick'"),
        (2, {"class_weight": "balanced", "loss": torch.nn.CrossEntropyLoss()}, "in your loss"),
        (3, {"threshold": 0.2}, "a value for each"),
        (0, {"class_weight": "balanced"}, "the task is regression"),
    ],
)
def test_bad_options_are_refused(classes, options, message):
    with pytest.raises(UserError, match=message):
        fit(ERM(**options), sites(classes), 2)
