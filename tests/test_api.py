"""`fit`, `compare`, the estimators and `TCRILoss`, as a notebook uses them."""

import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import sklearn
import torch
from helpers import fit as fit_plainly
from helpers import linear_weights, patients, read_json, same_weights, table_options, trainer
from sklearn.model_selection import LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_values import chain
from torch import nn

import tcri_lightning
from tcri_lightning import (
    TCRI,
    CausalChain,
    DGClassifier,
    DGRegressor,
    TCRILoss,
    UserError,
    algorithms,
    compare,
    datamodules,
    fit,
    load,
    runs,
)
from tcri_lightning.backbones import MLP, Backbone, base

TABLE = {"target": "ill", "env": "site", "test_envs": ["west"], "max_steps": 20}


def test_every_public_name_is_exported():
    ours = {*algorithms.__all__, *datamodules.__all__, *runs.__all__}
    assert ours < set(tcri_lightning.__all__)
    assert all(getattr(tcri_lightning, name) for name in tcri_lightning.__all__)


def test_a_notebook_never_imports_the_command_line():
    code = (
        "import sys; from tcri_lightning import *; assert 'tcri_lightning.cli' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fit_gives_the_commands_model_and_writes_only_if_asked(tcri, csv):
    found = fit(patients(), **TABLE, lr=0.01)
    assert list(Path().iterdir()) == [Path(csv.name)]
    options = [*table_options(csv), "--model.lr=0.01", "--trainer.max_steps=20", "--run=cli"]
    tcri("fit", "--model=TCRI", *options)
    assert same_weights(found.model, load("cli")) and found.selection.steps == 20
    assert found.verdict.summary == read_json("cli/results.json")["verdict"]["summary"]
    assert list(found.scores["test"]["auroc"]["envs"]) == ["west"] and "Task" in found.notes[0]
    assert len(found.predict(patients())) == 240
    for _ in range(2):
        kept = fit(csv, **TABLE, lr=0.01, run="run")
        assert same_weights(kept.model, found.model) and kept.scores == found.scores
    tcri("test", "--run=run")
    with pytest.raises(UserError, match="different run"):
        fit(csv, **TABLE, run="run")
    with pytest.raises(UserError, match="Did you mean 'backbone'"):
        fit(csv, **TABLE, backbones="linear")


def test_compare_takes_a_dataframe_to_its_workers():
    options = {
        "test_envs": ["west"],
        "backbone": "linear",
        "max_steps": 300,
        "trials": 1,
        "seeds": 1,
    }
    found = compare(chain(), "y", "site", models=["ERM", "TCRI"], workers=2, **options)
    assert type(found.best.model) is TCRI and not list(Path().iterdir())
    assert found.table.loc["TCRI", "west"] < 0.5 * found.table.loc["ERM", "west"]


def test_a_regressor_in_a_pipeline_with_routed_environments():
    frame = chain(1000)
    x, y, env = frame[["cause", "effect"]], frame.y, frame.site
    with sklearn.config_context(enable_metadata_routing=True):
        steps = make_pipeline(StandardScaler(), DGRegressor(backbone="linear", max_steps=100))
        params = {"env": env, "groups": env}
        found = cross_validate(steps, x, y, cv=LeaveOneGroupOut(), params=params)
    assert found["test_score"].min() > 0.75


@pytest.mark.parametrize("labels", [{"no": "no", "yes": "NA"}, {"no": -1, "yes": 7}])
def test_a_classifier_on_a_dataframe(labels):
    frame = patients()
    x, y = frame.drop(columns=["site", "record", "ill"]), frame.ill.map(labels)
    model = sklearn.clone(DGClassifier("IRM", max_steps=80, method_args={"penalty_weight": 1}))
    model = pickle.loads(pickle.dumps(model.fit(x, y, env=frame.site)))
    assert list(model.classes_) == sorted(labels.values()) and model.score(x, y) > 0.85
    assert model.predict_proba(x).sum(1) == pytest.approx(np.ones(240))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(x.drop(columns="age"))
    with pytest.raises(UserError, match="at least 2 training environments"):
        model.fit(x, y)


def test_estimators_take_several_targets():
    x = np.random.default_rng(0).normal(size=(300, 3))
    assert DGRegressor("ERM", max_steps=80).fit(x, x[:, :2]).score(x, x[:, :2]) > 0.9
    assert DGClassifier("ERM", max_steps=80).fit(x, x > 0).score(x, x > 0) > 0.85


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())


def test_a_users_own_network_finds_the_cause():
    for seed in range(3):
        lightning.seed_everything(seed, verbose=False)
        model = fit_plainly(TCRI(backbone=Net()), CausalChain(test_count=2), 600)
        assert model.scores["test"]["mse"]["worst"] < 2 and model.found_spurious_signal


def test_one_of_our_classes_is_itself_under_any_name():
    names = ("mlp", "tcri_lightning.backbones.MLP", MLP([2]))
    a, b, c = (fit_plainly(TCRI(backbone=n), CausalChain(test_count=2), 200) for n in names)
    assert same_weights(a, b)
    assert type(a.family) is type(c.family) and c.scores["test"]["mse"]["worst"] < 2


def test_a_backbone_is_one_class():
    class Two(Backbone):
        family, network, lr = "two", Net, 0.01

    try:
        model = fit_plainly(TCRI(backbone="two"), CausalChain(test_count=2), 10)
    finally:
        del base.FAMILIES["two"]
    assert type(model.network.backbone) is Net


class HandWritten(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.loss = nn.Linear(2, 1), nn.Linear(2, 1), TCRILoss()
        self.spec = {"input_shape": [2]}

    def forward(self, x):
        return self.loss.pick(self.first, self.second)(x)[:, 0]

    def training_step(self, batch):
        x, y = (torch.cat(part) for part in zip(*batch.values(), strict=True))
        env = torch.arange(len(batch)).repeat_interleave(len(y) // len(batch))
        return self.loss(self.first(x), self.second(x), y, env)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def test_tcri_loss_orients_a_hand_written_module():
    sides = set()
    for seed in range(4):
        lightning.seed_everything(seed, verbose=False)
        model = HandWritten()
        trainer(600).fit(model, CausalChain(test_count=2))
        assert linear_weights(model) == pytest.approx([1, 0], abs=0.12)
        again = HandWritten()
        again.load_state_dict(model.state_dict())
        sides.add(again.loss.general)
    assert sides == {0, 1}


@pytest.mark.parametrize(
    ("width", "y"), [(1, torch.arange(64) % 2), (3, torch.arange(64) % 3), (2, torch.rand(64, 2))]
)
def test_tcri_loss_takes_every_task_and_counts_only_training(width, y):
    loss, outputs = TCRILoss(warmup=3), torch.randn(2, 64, width, requires_grad=True)
    for _ in range(5):
        loss(*outputs, y, 5 * (torch.arange(64) // 32)).backward()
    loss.eval()(*outputs, y, torch.arange(64) // 32)
    assert loss.calls == 5 and outputs.grad.isfinite().all()


def test_the_commands_take_a_run_that_python_made(tcri, csv):
    tcri_lightning.fit(csv, "ill", "site", test_envs=["west"], max_steps=10, run="run")
    tcri("predict", "--run", "run", "--input", csv, "--output", "out.csv")
    tcri("test", "--run", "run")
    assert "other_tests" not in read_json("run/results.json")


def test_adapting_and_coverage_keep_the_guards_of_predict():
    frame = patients(600)
    run = tcri_lightning.fit(frame, "ill", "site", test_envs=["west"], max_steps=30)
    new = frame[frame.site == "west"].reset_index(drop=True)
    wrong = new.assign(dose=new.dose * 1000)
    with pytest.raises(UserError, match="'dose' looks like other units"):
        tcri_lightning.adapt(run, wrong)
    assert "other units" in " ".join(tcri_lightning.adapt(run, wrong, allow_units=True).notes)
    local, new = tcri_lightning.adapt(run, new), new.reindex([0, 1, len(new)])
    found = local.predict(new, coverage=0.9)
    assert found.prediction_set.isna().tolist() == found.prediction.isna().tolist() == [0, 0, 1]
