"""The files in format1/ were written by release 0.1.0, and stand for users' stored runs.

Never regenerate them.
"""

import shlex
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import ROOT, read_json, snapshot

from tcri_lightning import load, predict

STORED = ROOT / "tests" / "format1"
SOURCES = {
    **dict.fromkeys(["split", "joint", "paper2021", "group_dro", "own_network"], "chain.csv"),
    **dict.fromkeys(["staged", "paper2024", "fishr"], "patients.csv"),
    "dirty": "dirty.csv",
    "images": "photos",
    "comparison/best": "chain.csv",
}
INTERRUPTED = [path.parent.name for path in sorted(STORED.glob("*/interrupted"))]


@pytest.fixture(autouse=True)
def stored(isolated, tmp_path):
    """The stored files, with the absolute data paths that the release wrote."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    for config in tmp_path.rglob("config.yaml"):
        config.write_text(config.read_text().replace(" path: ", f" path: {tmp_path}/"))


def assert_same_scores(run, reference, split):
    found, wanted = (read_json(path / "results.json")[split] for path in (run, reference))
    for metric in wanted.keys() & {"nll", "mse"}:
        assert found[metric]["envs"] == pytest.approx(wanted[metric]["envs"], rel=1e-3)


def test_a_table_of_every_kind_of_column(tcri, tmp_path):
    found = predict(load("finished"), "patients.csv")
    pd.testing.assert_frame_equal(found, pd.read_csv("predictions.csv"), atol=1e-5)
    tcri("test", "--run", "finished")
    tcri("validate", "--run", "finished")
    tcri("fit", "--config", "interrupted/config.yaml", "--run", "interrupted")
    assert_same_scores(tmp_path / "finished", STORED / "finished", "test")
    assert_same_scores(tmp_path / "interrupted", STORED / "finished", "val")


@pytest.mark.parametrize("run", SOURCES)
def test_it_predicts_and_scores_the_same(run, tcri, tmp_path):
    wanted = pd.read_csv(f"{run}/predictions.csv")
    tcri("predict", "--run", run, "--input", SOURCES[run], "--output", "out.csv")
    found = pd.read_csv("out.csv").drop(columns="path", errors="ignore").head(30)
    pd.testing.assert_frame_equal(found, wanted, atol=1e-5)
    tcri("validate", "--run", run)
    tcri("test", "--run", run)
    assert_same_scores(tmp_path / run, STORED / run, "test")


@pytest.mark.parametrize("run", SOURCES)
def test_it_exports(run, tcri):
    tcri("export", "--run", run, "--output", "model.onnx")
    described = read_json("model.json")["input"]
    if SOURCES[run] == "chain.csv":
        inputs = pd.read_csv("chain.csv")[["cause", "effect"]].head(30).to_numpy(np.float32)
        wanted = pd.read_csv(f"{run}/predictions.csv").prediction.to_numpy()
    else:
        inputs = np.ones([3, *described["shape"][1:]], described["dtype"])
        wanted = torch.export.load("model.pt2").module()(torch.tensor(inputs)).detach().numpy()
    [found] = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": inputs})
    assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("run", INTERRUPTED)
def test_an_interrupted_run_ends_where_it_would_have(run, tcri, tmp_path):
    folder = tmp_path / run / "interrupted"
    assert "Resuming" in tcri("fit", "--config", folder / "config.yaml", "--run", folder)
    if run != "joint":
        return assert_same_scores(folder, STORED / run, "val")
    # Its 120 validation rows are too few for today's test, so another of its networks predicts.
    found, wanted = (load(path).specific.state_dict() for path in (folder, STORED / run))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)


def test_a_comparison_is_reported_again_without_training(tcri):
    before = snapshot("comparison/trials")
    command = """compare --models [ERM,TCRI] --trials 1 --seeds 1 --workers 1 --run comparison
        --model.backbone linear --data Table --data.path chain.csv --data.target y --data.env site
        --data.test_envs [west] --data.batch_size 16 --trainer.max_steps 24"""
    tcri(*shlex.split(command))
    assert snapshot("comparison/trials") == before
    found, wanted = (read_json(f"{root}/comparison/summary.json") for root in (".", STORED))
    assert found["best"]["trial"] == wanted["best"]["trial"]
