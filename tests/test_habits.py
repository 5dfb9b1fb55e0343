"""What Lightning users do, with a plain Trainer or a plain LightningCLI."""

import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
import yaml
from helpers import METHODS, fit, linear_weights, method, read_json, same_weights, sites, trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from test_algorithms import Interrupt
from torch import nn
from torch.testing import assert_close

from tcri_lightning import ERM, IRM, TCRI, CausalChain, FromDatasets, SaveRun, UserError, load

QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false"]
CHAIN = ["--data=CausalChain", "--data.rows=500", "--data.test_count=2", "--trainer.max_steps=30"]


@pytest.mark.parametrize("limit", [{"steps": 3000}, {"steps": -1, "max_epochs": 300}])
def test_early_stopping_fires(limit):
    stop = EarlyStopping("val/auroc/worst", mode="max", patience=2)
    made, model = trainer(**limit, callbacks=[stop]), method("ERM", lr=0.05)
    made.fit(model, sites(2))
    assert stop.stopped_epoch and model.selection.steps == made.global_step < 1500
    assert model.scores["val"]["auroc"]["worst"] > 0.8


class Stepped(ERM):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


@pytest.mark.parametrize(
    ("limit", "epochs"), [({"steps": 40}, 4), ({"steps": -1, "max_epochs": 3}, 3)]
)
def test_an_epoch_scheduler_steps_and_resumes(limit, epochs):
    def attempt(run, stop=None):
        made = trainer(**limit, callbacks=[SaveRun(run, every=0), Interrupt(stop)])
        model, last = Stepped(backbone="linear"), Path(run, "last.ckpt")
        made.fit(model, sites(), ckpt_path=last if last.exists() else None)
        assert made.optimizers[0].param_groups[0]["lr"] == 0.1 * 0.5**epochs
        assert made.current_epoch == epochs
        return model

    for stop in (10, 12, 15, 24):
        with pytest.raises(InterruptedError):
            attempt("broken", stop)
    assert same_weights(attempt("broken"), attempt("whole"))


class EpochWeights(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_start(self, trainer, model):
        self.seen.append(model.network.backbone[1].weight.detach().clone())


@pytest.mark.parametrize("limit", [{"steps": 60}, {"steps": -1, "max_epochs": 6}])
def test_weight_averaging_gives_the_model(limit):
    spy, data = EpochWeights(), sites()
    average = StochasticWeightAveraging(0.05, swa_epoch_start=3, annealing_epochs=1, device=None)
    model = fit(ERM(backbone="linear"), data, **limit, callbacks=[average, spy])
    assert_close(model.network.backbone[1].weight, torch.stack(spy.seen[2:]).mean(0))
    kept = model.scores["val"]["mse"]["envs"]
    trainer().validate(model, data, verbose=False)
    assert model.scores["val"]["mse"]["envs"] == pytest.approx(kept)


@pytest.mark.parametrize("callback", [lambda: StochasticWeightAveraging(0.01), EMAWeightAveraging])
def test_averaging_tcri_with_batchnorm(callback):
    network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU())
    model = fit(TCRI(backbone=network), sites(2), -1, max_epochs=5, callbacks=[callback()])
    assert model.verdict is not None and model.scores["val"]["nll"]["mean"] < 1


@pytest.mark.parametrize("key", ["ERM", "IRM", "TCRI", "TCRI-joint", "TCRI-staged", "TCRI-2024"])
def test_a_checkpoint_holds_what_fit_would_ship_at_its_step(key):
    class StopAt(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.should_stop = trainer.global_step >= 40

    x, data, name = torch.randn(9, 3), sites(), "{step}-{val/mse/mean:.6f}"
    every = ModelCheckpoint(".", name, save_top_k=-1, auto_insert_metric_name=False)
    best = ModelCheckpoint("best", monitor="val/mse/worst")
    made, model = (
        trainer(60, callbacks=[every, best], enable_checkpointing=True),
        method(key, lr=0.1),
    )
    made.fit(model, data)
    assert same_weights(model, fit(method(key, lr=0.1), sites(), 60))
    stopped = fit(method(key, lr=0.1), sites(), 60, callbacks=[StopAt()])
    for step, shipped in ((40, stopped), (60, model)):
        [path] = Path().glob(f"{step}-*.ckpt")
        again = type(model).load_from_checkpoint(path).eval()
        assert torch.equal(again(x), shipped.eval()(x)) and again.selection == shipped.selection
        assert float(path.stem[3:]) == pytest.approx(shipped.scores["val"]["mse"]["mean"], abs=1e-4)
    made = trainer(60, callbacks=[best], enable_checkpointing=True)
    [found] = made.validate(model, data, ckpt_path="best", verbose=False)
    assert found["val/mse/worst"] == pytest.approx(float(best.best_model_score), rel=1e-5)


def plain_cli(*words, **classes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["main"])
        return LightningCLI(**classes, save_config_callback=None, args=list(words))


@pytest.mark.parametrize("classes", [{}, {"model_class": TCRI, "datamodule_class": CausalChain}])
def test_a_plain_cli_tests_a_checkpoint_and_takes_an_optimizer(classes):
    model = {"backbone": "linear", "penalty_weight": 2.0, "loss": "torch.nn.HuberLoss"}
    data = {"rows": 2000, "test_count": 2}
    if not classes:
        model = {"class_path": "tcri_lightning.TCRI", "init_args": model}
        data = {"class_path": "tcri_lightning.CausalChain", "init_args": data}
    Path("c.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "seed_everything": 0}))
    own = ["--optimizer=AdamW", "--optimizer.lr=0.05", "--lr_scheduler=StepLR"]
    own += ["--lr_scheduler.step_size=10", "--trainer.max_steps=200"]
    cli = plain_cli("fit", "--config=c.yaml", *QUIET, *own, **classes)
    [optimizer] = cli.trainer.optimizers
    assert type(optimizer) is torch.optim.AdamW
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.1**2)
    assert linear_weights(cli.model) == pytest.approx([1, 0], abs=0.1)
    path = cli.trainer.checkpoint_callback.best_model_path
    tested = plain_cli("test", "--config=c.yaml", *QUIET, f"--ckpt_path={path}", **classes)
    assert same_weights(tested.model, cli.model) and same_weights(load(path), cli.model)
    assert tested.model.scores["test"]["mse"]["worst"] < 4


def test_tcri_fit_takes_an_optimizer_a_scheduler_a_loss_and_metrics(tcri):
    words = ["fit", "--model=IRM", *CHAIN, "--run=run", "--model.loss=torch.nn.L1Loss"]
    words += ["--model.metrics=torchmetrics.PearsonCorrCoef"]
    own = ["--optimizer=SGD", "--optimizer.lr=0.001", "--lr_scheduler=ExponentialLR"]
    tcri(*words, *own, "--lr_scheduler.gamma=0.5")
    [group] = torch.load("run/last.ckpt")["optimizer_states"][0]["param_groups"]
    assert group["lr"] == 0.001 / 8 and "momentum" in group
    assert read_json("run/results.json")["val"]["pearson_corr_coef"]["mean"] != 0
    assert "optimizer" in tcri(*words, status=2)
    assert "not on the model" in tcri(*words, *own[:2], "--model.lr=0.1", status=2)
    tcri("test", "--run=run")
    assert "pearson_corr_coef" in tcri("test", "--run=run", "--config=run/config.yaml")


def test_help_for_a_method_is_short():
    command = [sys.executable, "-m", "tcri_lightning", "fit", "--model.help", "TCRI"]
    text = subprocess.check_output(command, text=True)
    assert "penalty_weight" in text and "Conv2d" not in text and len(text.splitlines()) < 130


@pytest.mark.parametrize("key", METHODS)
@pytest.mark.parametrize("classes", [0, 3])
def test_the_usual_loss_given_as_an_argument_changes_nothing(key, classes):
    loss = nn.CrossEntropyLoss() if classes else nn.MSELoss(reduction="none")
    a, b = (
        fit(method(key, loss=own), sites(classes), 6, precision="64-true") for own in (None, loss)
    )
    assert_close(a.state_dict(), b.state_dict())


def pinball(outputs, y):
    return torch.maximum(0.9 * (y - outputs), 0.1 * (outputs - y)).mean()


@pytest.mark.parametrize("key", ["ERM", "IRM", "Fishr", "TCRI", "Mixup"])
def test_a_quantile_loss_is_learned(key):
    x = torch.randn(4000, 2)
    y = x[:, 0] + torch.randn(4000)
    data = FromDatasets({"a": (x[::2], y[::2]), "b": (x[1::2], y[1::2])})
    weight = {"penalty_weight": 1.0} if key in ("IRM", "Fishr") else {}
    model = fit(method(key, loss=pinball, lr=0.03, **weight), data, 200, callbacks=[SaveRun("run")])
    assert (y < load("run")(x)).float().mean() == pytest.approx(0.9, abs=0.04)
    with pytest.raises(UserError, match="give the loss again"):
        fit(load("run"), data)
    assert model.hparams.loss == "custom" and fit(load("run", loss=pinball), data).selection


def test_own_metrics_are_scored_by_environment():
    metrics = [
        torchmetrics.F1Score("binary"),
        torchmetrics.classification.MulticlassAccuracy(2, average="micro"),
    ]
    model = fit(
        method("ERM", metrics=metrics, loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2]))), sites(2)
    )
    scores = model.scores["val"]
    assert scores["multiclass_accuracy"]["envs"] == pytest.approx(scores["accuracy"]["envs"])
    assert scores["binary_f1_score"]["worst"] == min(scores["binary_f1_score"]["envs"].values())
    own = fit(method("ERM", metrics={"l1": torchmetrics.MeanAbsoluteError()}), sites()).scores[
        "test"
    ]
    assert own["l1"]["worst"] == pytest.approx(own["mae"]["worst"])


@pytest.mark.parametrize("key", ["TCRI", "TCRI-joint", "TCRI-staged", "TCRI-2024"])
@pytest.mark.parametrize("calls_super", [False, True])
def test_an_objective_of_ones_own_on_tcri_reaches_the_model(key, calls_super):
    class Shy(TCRI):
        def objective(self, envs):
            own = super().objective(envs) if calls_super else envs.risks.mean()
            return own + 100 * envs.outputs.square().mean()

    options = METHODS[key][1] | {"backbone_args": {"width": 8}, "lr": 0.03}
    x = torch.randn(200, 3)
    shy, usual = (fit(kind(**options), sites(2), 80).network(x).std() for kind in (Shy, TCRI))
    assert shy < 0.2 * usual


@pytest.mark.parametrize("kind", [ERM, TCRI])
def test_fitting_again_on_other_data(kind):
    def data(width, scale, names):
        x = torch.randn(len(names), 400, width)
        return FromDatasets({n: (x[i], scale * (x[i, :, 0] + 5)) for i, n in enumerate(names)})

    model = fit(kind(backbone_args={"width": 8}, lr=0.03), data(3, 1, "ab"), 100)
    for width, steps in ((3, 5), (4, 100)):
        fit(model, data(width, 1000, "cde"), steps)
        assert model.spec["train_envs"] == list("cde") and model.scores["val"]["r2"]["worst"] > 0.9
    assert fit(model, sites(3), 10)(torch.randn(2, 3)).shape == (2, 3)


def test_a_checkpoint_does_not_resume_on_other_rows():
    fit(method("ERM"), sites(), callbacks=[SaveRun("run")])
    with pytest.raises(UserError, match="trained on other rows"):
        trainer(40).fit(method("ERM"), sites(seed=5), ckpt_path="run/last.ckpt")


def test_options_that_count_epochs_and_batches_apply():
    class Validations(lightning.Callback):
        steps = ()

        def on_validation_end(self, trainer, model):
            self.steps += (trainer.global_step,)

    spy, options = Validations(), {"check_val_every_n_epoch": 2, "limit_train_batches": 4}
    model = fit(IRM(lr=0.01), sites(), -1, max_epochs=5, callbacks=[spy], **options)
    assert spy.steps == (8, 16) and model.selection.steps == 20
