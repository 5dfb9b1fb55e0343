"""Two gloo ranks on loopback against one process. Run as a script, this file is those ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import METHODS, fit, marked_sites, method, read_json, sites, table_options, trainer
from lightning.pytorch import Callback
from test_groups import scans, table
from torch.testing import assert_close


class FirstGradient(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step == 6:
            self.found = [p.grad.clone() for p in model.network.parameters() if p.grad is not None]


def train_all(**options):
    found = {}
    cases = [(key, classes) for key in METHODS for classes in (0, 3)]
    cases += [("ERM", "attribute"), ("GroupDRO", "attribute"), ("GroupDRO", "discovered")]
    special = {
        "marked": marked_sites,
        "attribute": lambda: table(scans(known=200), attribute="scanner", batch_size=32),
        "discovered": lambda: table(discover="xrm", batch_size=32),
    }
    for key, classes in [*cases, ("TCRI", "marked")]:
        spy, data = FirstGradient(), special[classes]() if classes in special else sites(classes)
        model = method(key, **{"average": True, "probe": True} if classes == "marked" else {})
        fit(model, data, 12, precision="64-true", callbacks=[spy], **options)
        scores = {(s, m): v["envs"] for s in model.scores for m, v in model.scores[s].items()}
        if classes == "attribute":
            # Copies of a validation row tie or not by their last bit, which this score feels.
            del scores["val", "average_precision"]
        found[f"{key} {classes}"] = [spy.found, model.state_dict(), scores]
    return found


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([*launcher, *map(str, words)], check=True, timeout=600)


def test_every_method_gives_one_processs_gradients_weights_and_scores():
    torchrun(__file__)
    alone = train_all()
    for rank in (0, 1):
        assert_close(torch.load(f"rank{rank}.pt"), alone, rtol=1e-6, atol=1e-8)


def test_the_command_line_launches_ranks_and_they_stop_and_resume_together(tcri, csv):
    Path("stopper.py").write_text(
        "import os, signal, lightning\n"
        "class Stop(lightning.Callback):\n"
        "    def on_before_backward(self, trainer, *args):\n"
        "        if trainer.global_step == 7 and trainer.global_rank == 1:\n"
        "            os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    words = ["fit", "--model", "IRM", *table_options(csv), "--trainer.max_steps=20"]
    words += ["--trainer.accelerator=cpu", "--trainer.callbacks+=stopper.Stop"]
    two = ["-m", "tcri_lightning", *words, "--trainer.devices=2", "--run=two"]
    assert subprocess.run([sys.executable, *two], timeout=600).returncode == 143
    assert torch.load("two/last.ckpt")["global_step"] == 8
    torchrun("-m", "--", *two[1:])
    tcri(*words, "--run=one")
    one, two = (read_json(f"{run}/results.json")["val"] for run in ("one", "two"))
    assert two["accuracy"] == one["accuracy"]
    assert sum(b"bars/val" in path.read_bytes() for path in Path("two").glob("events.*")) == 1
    assert two["nll"]["envs"] == pytest.approx(one["nll"]["envs"], rel=1e-3)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_a_spawned_run_hands_back_its_model(strategy):
    subprocess.run([sys.executable, __file__, strategy], check=True, timeout=600)
    alone = train_one()
    assert_close(torch.load("spawned.pt"), alone, rtol=1e-5, atol=1e-7)


def train_one(**options):
    model = method("TCRI")
    trainer(12, precision="64-true", **options).fit(model, sites())
    assert model.verdict.summary
    errors = (
        model.calibration.spreads[0]["quantiles"],
        model.fitted().novelty_of(torch.ones(1, *model.spec["input_shape"])),
    )
    scores = model.scores["val"]["mse"]["envs"]
    return model.double().state_dict(), scores, model.selection.step, errors


if __name__ == "__main__" and sys.argv[1:]:
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.save(train_one(devices=2, strategy=sys.argv[1]), "spawned.pt")
elif __name__ == "__main__":
    from tcri_lightning.api.trainers import quiet_lightning

    quiet_lightning()
    torch.save(train_all(devices=2, strategy="ddp"), f"rank{os.environ['RANK']}.pt")
