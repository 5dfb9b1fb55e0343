"""The private names of Lightning and torch that `training/internals.py` relies on."""

import re

import pandas as pd
import pytest
import torch
from helpers import ROOT, method, sites, trainer
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from tcri_lightning import ERM
from tcri_lightning.training import internals


def test_no_other_module_uses_a_private_name_of_theirs():
    private = re.compile(r"trainer\._|\._trainer|fit_loop|import _[a-z]|\.[a-z_]+\._[A-Z]")
    files = [*ROOT.glob("tcri_lightning/**/*.py"), *ROOT.glob("datamodules/*.py")]
    assert [path.name for path in files if private.search(path.read_text())] == ["internals.py"]


def test_will_log_agrees_with_the_logger():
    steps = []

    class Spy(Callback):
        def on_before_backward(self, trainer, *args):
            steps.extend([trainer.global_step] if internals.will_log(trainer) else [])

    trainer(30, callbacks=[Spy()], log_every_n_steps=7).fit(method("ERM"), sites())
    assert steps == [6, 13, 20, 27]


def test_a_validation_is_logged_as_log_dict_would():
    class Copying(ERM):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.log("copy", self.scores["val"]["mse"]["worst"])

    made = trainer(9, val_check_interval=4, logger=CSVLogger("logs"))
    made.fit(Copying(backbone="linear"), sites())
    rows = pd.read_csv(f"{made.logger.log_dir}/metrics.csv").set_index(["epoch", "step"])
    own, copy = (rows[key].dropna() for key in ("val/mse/worst", "copy"))
    assert len(copy) == 3 and own.to_dict() == copy.to_dict()
    for metrics in (made.callback_metrics, made.logged_metrics):
        torch.testing.assert_close(metrics["val/mse/worst"], metrics["copy"])


def test_the_loader_that_validated_is_found():
    made = trainer(2)
    assert internals.validation_loader(made) is None
    made.fit(method("ERM"), sites())
    assert internals.validation_loader(made) is made.val_dataloaders is not None


def test_the_loaders_of_fit_are_found():
    given = DataLoader([1]), DataLoader([2])

    class Spy(Callback):
        def setup(self, trainer, *args, **kwargs):
            assert internals.fit_loaders(trainer) == given and internals.datamodule(trainer) is None
            raise InterruptedError

    with pytest.raises(InterruptedError):
        trainer(callbacks=[Spy()]).fit(method("ERM"), *given)


@pytest.mark.parametrize(("start", "spawned"), [("popen", False), ("spawn", True), ("fork", True)])
def test_a_spawning_launcher_is_known(start, spawned):
    made = trainer(devices=2, strategy=DDPStrategy(start_method=start))
    assert internals.returns_state_dict_only(made) == spawned


def test_adam_still_has_the_check_that_is_skipped():
    [name] = [name for name in vars(internals.UncapturedAdam) if name.startswith("_accel")]
    assert hasattr(torch.optim.Adam, name)
