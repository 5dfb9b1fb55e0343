"""Many sites and many classes: what is done for all at once equals what is done for each."""

from collections import Counter

import pytest
import torch
from helpers import fit, method, outputs_of, sites
from lightning.pytorch import Callback
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tcri_lightning import ERM, TCRI, FromDatasets
from tcri_lightning import functional as F
from tcri_lightning.algorithms import base
from tcri_lightning.core.batches import Batch, Stacked
from tcri_lightning.core.tasks import task_like
from tcri_lightning.data import loading
from tcri_lightning.data.rows import Rows
from tcri_lightning.shift.search import find_shift
from tcri_lightning.shift.subsets import Evidence


def uneven(count, **options):
    sizes = [10 + 3 * (at % 7) for at in range(count)]
    envs = {f"s{at}": (torch.randn(n, 2), torch.randn(n)) for at, n in enumerate(sizes)}
    return FromDatasets(envs, **options)


@pytest.mark.parametrize("at_once", [3, 7])
def test_reading_ahead_changes_no_row(at_once, monkeypatch):
    envs = {
        name: rows.with_values({"folds": torch.arange(len(rows))})
        for name, rows in uneven(7).rows("train").items()
    }

    def drawn():
        steps = loading.Steps(envs, 6, 1, 1, 2, at_once)
        each = (steps[at] for at in [*range(60), 5])
        return [{name: (p.x, p.y, p.fold) for name, p in step.items()} for step in each]

    ahead = drawn()
    monkeypatch.setattr(loading, "AHEAD_VALUES", 0)
    assert_close(ahead, drawn(), rtol=0, atol=0)


def test_steps_neither_read_nor_cut_site_by_site(monkeypatch):
    reads, inputs = Counter(), Rows.inputs

    class Count(Callback):
        def on_train_batch_start(self, trainer, *args):
            reads["before"] = reads["before"] or reads["all"]

        def on_train_batch_end(self, trainer, *args, **kwargs):
            reads["after"] = reads["all"]

    monkeypatch.setattr(Rows, "inputs", lambda *args: reads.update(["all"]) or inputs(*args))
    monkeypatch.setattr(Stacked, "part", None)
    fit(method("GroupDRO"), uneven(40, batch_size=4), 10, callbacks=[Count()])
    assert reads["after"] == reads["before"] > 0


def test_a_step_that_the_user_changes_is_trained_on_as_changed():
    step = next(iter(uneven(3, batch_size=4).train_dataloader()))
    step["s1"] = Batch(step["s1"].x, torch.zeros(4))
    del step["s0"]
    rows = Stacked.of(step)
    assert rows.names == ["s1", "s2"] and rows.y.any(1).tolist() == [False, True]


@pytest.mark.parametrize(("count", "logged"), [(32, True), (33, False)])
def test_many_sites_are_scored_but_not_logged_one_by_one(count, logged):
    model = fit(method("ERM"), uneven(count), 2, log_every_n_steps=1)
    keys = model.trainer.callback_metrics.keys()
    for start in ("val/mse/env/", "train/risk/env/"):
        assert any(key.startswith(start) for key in keys) == logged
    assert "val/mse/worst" in keys and len(model.scores["val"]["mse"]["envs"]) == count


def test_uneven_sites_each_get_their_own_risk_and_head():
    sizes = torch.tensor([60, 400, 90, 60, 1500])
    env = torch.arange(5).repeat_interleave(sizes)[torch.randperm(2110)]
    x = torch.randn(2110, 1, dtype=torch.float64)
    y = (x[:, 0] * (env - 1) / 3 + torch.randn(2110) > 0.3).long()
    rows, members = outputs_of(torch.cat([0 * x, x], 1), y, env), [env == at for at in range(5)]

    def loss(own):
        p = LogisticRegression(C=1e9).fit(x[own], y[own]).predict_proba(x[own])
        return log_loss(y[own].numpy(), p, normalize=False)

    assert_close(rows.risks(), torch.stack([cross_entropy(rows.values[m], y[m]) for m in members]))
    slow = (loss(env >= 0) - sum(map(loss, members))) / 2110
    assert rows.gap().value.item() == pytest.approx(slow, rel=1e-3)


def test_classes_stand_for_their_indicators():
    x, y = torch.randn(3, 50, 2, dtype=torch.float64), torch.randint(30, [3, 50])
    assert_close(F.residuals(x, y), F.residuals(x, F.target_design(y, 30)))


@pytest.mark.parametrize(("sharpness", "invariant"), [([3, 3, 3], True), ([3, 3, 2], False)])
def test_the_gap_of_many_classes_sees_a_site_where_predictions_hold_less(sharpness, invariant):
    env, logits = torch.arange(1500) % 3, torch.randn(1500, 300, dtype=torch.float64)
    true = logits * torch.tensor(sharpness)[env, None]
    y = torch.multinomial(true.softmax(1), 1)[:, 0]
    gap = outputs_of(3 * logits, y, env).gap()
    assert gap.within_noise == invariant
    saved = torch.special.entr(y.bincount() / 1500).sum() - cross_entropy(3 * logits, y)
    assert gap.information.item() == pytest.approx(saved.item(), abs=0.05)


def test_a_shortcut_among_many_classes_is_dropped_and_its_branch_then_rests():
    centres, envs = torch.randn(120, 8), {}
    for name, gain in {"a": 6, "b": 4, "c": 2, "test": -4}.items():
        y = torch.arange(1800) % 120
        x = centres[y] * torch.tensor([3] * 6 + [gain] * 2) + torch.randn(1800, 8)
        envs[name] = x, y
    runs = Counter()

    class Count(Callback):
        def on_train_start(self, trainer, model):
            model.specific.head.register_forward_hook(lambda own, *_: runs.update([own.training]))
            model.specific.backbone.register_forward_hook(lambda *_: runs.update(["steps"]))

    model, data = TCRI(backbone="mlp", lr=0.02), FromDatasets(envs, test_envs=["test"])
    fit(model, data, 100, callbacks=[Count()], val_check_interval=100)
    assert model.verdict.dropped == ["6", "7"] and model.scores["test"]["accuracy"]["worst"] > 0.8
    assert runs[True] == 20 and runs["steps"] < 40


@pytest.mark.parametrize("shifts", [True, False])
def test_the_search_sees_a_shortcut_that_shares_nothing_with_the_other_inputs(shifts):
    y, env = torch.arange(3000) % 150, torch.arange(3000) // 1500
    # Without a shift, the sites still differ in their classes' shares.
    y = y if shifts else torch.multinomial(torch.rand(2, 150) + 0.2, 1500, True).flatten()
    x = torch.linalg.qr(torch.randn(150, 13)).Q[y] * 150**0.5
    x[:, 12] *= 3 + 2 * env * shifts
    x += torch.randn(3000, 13)
    found = find_shift(Evidence(x / x.std(0), y, env, None, task_like(torch.eye(150), y), []))
    assert found.dropped == (("12",) if shifts else ())


@pytest.mark.parametrize("own", [False, True])
def test_the_linear_rival_trains_as_it_predicts(own):
    backbone = torch.nn.Linear(3, 5) if own else "mlp"
    model = TCRI(backbone=backbone) if own else fit(TCRI(backbone="mlp"), sites(sizes=(9, 9)), 2)
    # The second fit starts from the weights of the first.
    fit(model, sites(), 5)
    x, schedule = torch.randn(7, 3), model.schedule
    features = schedule.features("linear", x)
    assert_close(features, model.rival.features(x))
    assert_close(schedule.outputs("linear", x, features), model.rival(x))


def test_the_decay_of_frozen_features_is_searched_once(monkeypatch):
    searches, data = [], sites(2)
    data.fit_inputs = lambda train: {"kind": "array", "frozen_backbone": "any"}
    monkeypatch.setattr(base, "choose_precision", lambda *args: searches.append(1) or 100.0)
    model = fit(ERM(), data, 2)
    assert model.rates()["weight_decay"] and len(searches) == 1
