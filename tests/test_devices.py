"""On a simulated accelerator, everything gives the CPU's results to the last bit.

A scenario takes the name of an accelerator, and returns what must not depend on it. With
`TCRI_EVERY_DEVICE_CASE=1`, every method meets every kind of target, with and without float64.
"""

import contextlib
import os
from concurrent.futures import ProcessPoolExecutor

import lightning
import numpy as np
import pandas as pd
import pytest
import simulated
import torch
from helpers import METHODS, fit, forking, marked_sites, method, patients, sites, trainer
from lightning.pytorch import Callback
from tcri_lightning.datamodules import FromDatasets, ImageFolders, MultiEnvDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tcri_lightning
from tcri_lightning import Rows, SaveRun, TCRILoss
from tcri_lightning.api.trainers import quiet_lightning
from tcri_lightning.backbones.ensemble import Ensemble
from tcri_lightning.runs.exporting import Deployed

EVERY_CASE = bool(os.environ.get("TCRI_EVERY_DEVICE_CASE"))
TARGETS = {
    "pH": lambda y, x: 7.4 + 0.06 * y.double(),
    "classes": lambda y, x: torch.bucketize(y, torch.tensor([-0.5, 0.5])),
    "numbers": lambda y, x: torch.stack([1e6 + y.double(), x[:, 2]], 1),
    "labels": lambda y, x: torch.stack([y > 0, x[:, 2] > 0.8], 1).long(),
    "number": lambda y, x: y,
    "rare": lambda y, x: (y > 1.2).long(),
}


def plain(value):
    """Tensors and tables as lists, which compare exactly."""
    if isinstance(value, pd.DataFrame):
        return value.astype(object).where(value.notna(), None).to_dict("list")
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def _compare(scenario, arguments, folder, float64):
    quiet_lightning()
    simulated.state.float64, simulated.state.operations, found = float64, set(), []
    for accelerator in ("cpu", "auto"):
        assert not simulated.state.operations, "The device was used, though the CPU was chosen."
        own = folder / f"{accelerator}-{float64}"
        own.mkdir()
        with contextlib.chdir(own):
            lightning.seed_everything(0, verbose=False)
            found.append(plain(scenario(accelerator, *arguments)))
    assert simulated.state.operations, "The device was not used."
    np.testing.assert_equal(*found)


@pytest.fixture(scope="module")
def machine():
    """A process that has the device."""
    with ProcessPoolExecutor(1, forking(), simulated.install) as pool:
        yield pool


@pytest.fixture
def same(machine, tmp_path):
    def compare(scenario, *arguments):
        for float64 in (False, True) if EVERY_CASE else (False,):
            machine.submit(_compare, scenario, arguments, tmp_path, float64).result()

    return compare


def device_of(accelerator):
    return trainer(accelerator=accelerator).strategy.root_device


def targeted(kind):
    envs = sites(sizes=(60, 90, 37)).envs.items()
    made = {name: (x, TARGETS[kind]((y - 50) / 10, x)) for name, (x, y) in envs}
    return FromDatasets(made, test_envs=["site.3"], batch_size=16)


def learned(model):
    return model.state_dict(), model.scores, model.outcome


def refusals():
    simulated.state.float64, here = False, torch.ones(2)
    there = here.to(simulated.NAME)
    for refused in (lambda: there + here, lambda: here[there > 0], there.numpy, there.double):
        with pytest.raises((RuntimeError, TypeError)):
            refused()
    return (there * here.sum())[here > 0].tolist()


def test_the_device_refuses_what_real_ones_do(machine):
    assert machine.submit(refusals).result() == [2, 2]


def training(accelerator, key, kind, options):
    steps = 5 if key.startswith("TCRI") else 3
    return learned(fit(method(key, **options), targeted(kind), steps, accelerator=accelerator))


def _cases():
    """The first kinds of target take turns, unless every case is wanted."""
    for at, key in enumerate(METHODS):
        for kind in TARGETS if EVERY_CASE else [list(TARGETS)[at % 4]]:
            yield pytest.param(key, kind, {}, id=f"{key}-{kind}")
    for kind in TARGETS if EVERY_CASE else ["classes"]:
        yield pytest.param("TCRI-joint", kind, {"invariance_weight": 3.0}, id=f"gap-{kind}")
    yield pytest.param("ERM", "rare", {"class_weight": "balanced", "average": True}, id="weights")
    yield pytest.param("IRM", "pH", {"loss": nn.HuberLoss(), "probe": True}, id="loss")


@pytest.mark.parametrize(("key", "kind", "options"), list(_cases()))
def test_methods(same, key, kind, options):
    same(training, key, kind, options)


def marks(accelerator):
    model = method("TCRI", backbone="cnn", backbone_args={"width": 8})
    return learned(fit(model, marked_sites(rows=150), 3, accelerator=accelerator))


class Stop(Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 4:
            raise InterruptedError


def resuming(accelerator, key="GroupDRO", kind="pH"):
    def attempt(*callbacks, start=None):
        model, saving = method(key, average=True), SaveRun("run", every=0)
        options = {"accelerator": accelerator, "val_check_interval": 3}
        trainer(6, callbacks=[saving, *callbacks], **options).fit(
            model, targeted(kind), ckpt_path=start
        )
        return model

    with pytest.raises(InterruptedError):
        attempt(Stop())
    return learned(attempt(start="run/last.ckpt"))


def own_loaders(accelerator):
    """NumPy's float64, as it comes."""
    envs = targeted("pH").envs.items()
    loaders = {name: DataLoader(TensorDataset(x.double(), y), 32) for name, (x, y) in envs}
    model, made = method("ERM"), trainer(3, accelerator=accelerator)
    made.fit(model, loaders)
    made.test(model, loaders["site.3"], verbose=False)
    return learned(model), made.predict(model, loaders["site.3"])


class Doubles(MultiEnvDataModule):
    def load(self):
        return {name: Rows(x.double(), y) for name, (x, y) in targeted("pH").envs.items()}


def own_source(accelerator):
    return learned(fit(method("ERM"), Doubles(test_envs=["site.3"]), 3, accelerator=accelerator))


def own_backbone(accelerator):
    """It is on the device already."""
    found = []
    for backbone in (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), Ensemble([3], 1)):
        model = tcri_lightning.TCRI(backbone=backbone.to(device_of(accelerator)))
        found.append(learned(fit(model, targeted("number"), 2, accelerator=accelerator)))
    return found


def own_loop(accelerator):
    device, criterion = device_of(accelerator), TCRILoss(warmup=3)
    a, b = (torch.randn(60, 3).to(device).requires_grad_() for _ in range(2))
    y, env = (torch.randint(3, [60]).to(device) for _ in range(2))
    losses = torch.stack([criterion.to(device)(a, b, y, env) for _ in range(5)])
    return losses, torch.autograd.grad(losses.sum(), [a, b])


@pytest.mark.parametrize(
    "scenario", [marks, resuming, own_loaders, own_source, own_backbone, own_loop]
)
def test_training(same, scenario):
    same(scenario)


def using(run, rows, accelerator):
    """What each call makes of new rows, with the model on the device."""
    model = run.model.to(device_of(accelerator))
    adapted = tcri_lightning.adapt(model, rows)
    return [
        adapted.adaptation,
        run.scores,
        adapted.predict(rows),
        Deployed(adapted.model).state_dict(),
        run.predict(rows, coverage=0.8),
        vars(tcri_lightning.check(model, rows)),
        tcri_lightning.explain(model, rows).html,
        run.predict(rows, trainer=trainer(accelerator=accelerator)),
    ]


def table(accelerator):
    """Its dates and its target need float64."""
    frame = patients(180)
    frame["ph"] = 7.3 + frame.age / 1000 + frame.pop("ill").eq("no") / 20
    options = {"test_envs": ["west"], "max_steps": 4, "accelerator": accelerator}
    run = tcri_lightning.fit(frame, "ph", "site", run="run", **options)
    rows = frame[frame.site == "west"]
    found = using(run, rows.assign(ph=rows.ph + 0.1), accelerator)
    assert "labels" in found[0].used
    return found


def test_a_table(same):
    same(table)


def frozen(accelerator, photos, name, weights):
    options = {"frozen_backbone": name, "frozen_weights": str(weights), "cache": "cache"}
    data = ImageFolders(photos, image_size=32, test_envs=["b"], **options)
    if accelerator == "auto":
        data.describe()
        assert simulated.state.operations, "Without a Trainer, the accelerator extracts."
    run = tcri_lightning.fit(data, max_steps=3, accelerator=accelerator)
    return using(run, photos / "b" / "red" / "0.png", accelerator)


def test_frozen_features(same, photos, tiny_timm):
    same(frozen, photos, *tiny_timm)
