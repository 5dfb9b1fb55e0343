"""Predicting without Lightning and in parts, and the files that are written."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import METHODS, method, patients, sites, trainer

import tcri_lightning
from tcri_lightning import UserError, load, predict
from tcri_lightning.data.tables import parts
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.runs.checkpoints import read_checkpoint
from tcri_lightning.runs.outputs import write_predictions

REARRANGED = {"TCRI-2024"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicting") / "run"
    options = {"run": folder, "max_steps": 20, "test_envs": ["west"]}
    tcri_lightning.fit(patients(), "ill", "site", **options)
    return folder


@pytest.mark.parametrize(
    ("key", "options"),
    [
        *((key, {}) for key in METHODS),
        ("ERM", {"class_weight": {0: 5}, "threshold": 0.2, "standardize": False}),
        ("ERM", {"class_weight": "balanced", "threshold": "balanced"}),
    ],
)
def test_a_checkpoint_predicts_as_its_model_does(key, options, tmp_path):
    made = trainer(6)
    made.fit(method(key, **options), sites(0 if key == "Anchor" else 2))
    made.save_checkpoint("model.ckpt")
    np.save("rows.npy", torch.randn(40, 3).numpy())
    alone = Fitted.restore(read_checkpoint(tmp_path / "model.ckpt"))
    assert (alone is None) == (key in REARRANGED)
    found, wanted = (
        predict(m, "rows.npy", coverage=0.8) for m in ("model.ckpt", load("model.ckpt"))
    )
    pd.testing.assert_frame_equal(found, wanted, check_exact=True)
    assert found.attrs == wanted.attrs


def test_the_command_imports_no_lightning(run, csv):
    code = "import sys; from tcri_lightning.cli import main; main(); print(*sys.modules)"
    words = ["predict", "--run", run, "--input", csv, "--output", "out.csv", "--coverage", "0.9"]
    words += ["--id", "record", "--data.missing", '[-9999, "."]']
    said = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "Wrote 240 predictions" in said.stdout, said.stderr
    slow = {"lightning", "torchmetrics", "sklearn", "matplotlib", "torch._dynamo", "scipy.stats"}
    assert not slow & set(said.stdout.split())


def test_a_trainer_writes_the_same_file(run, csv, tcri, tmp_path):
    words = ["predict", "--run", run, "--input", csv, "--id", "record", "--coverage", "0.9"]
    tcri(*words, "--output", "a.csv")
    tcri(*words, "--output", "b.csv", "--trainer.accelerator", "cpu")
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()


@pytest.fixture
def large(monkeypatch):
    """A table of several parts. Only a late one has a far value, and a row without any input."""
    monkeypatch.setattr(parts, "WHOLE_CELLS", 100)
    monkeypatch.setattr(parts, "PART_CELLS", 2000)
    frame = patients(900, seed=1).astype({"age": float, "smoker": "boolean"})
    frame.loc[700, "age"] = 135
    frame.loc[800, ["age", "dose", "ward", "smoker", "seen"]] = None
    frame.to_parquet("large.parquet", row_group_size=700)
    return frame


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_parts_give_what_the_whole_does(run, large, tcri, output):
    words = ["--input", "large.parquet", "--output", output, "--id", "record"]
    said = tcri("predict", "--run", run, *words)
    assert "Wrote 899 predictions, and 1 row(s) without one" in said
    assert "Rows 679 to 900: 1 row(s) lie far outside" in said
    assert "large.parquet, row 701" in said
    wanted = predict(run, large, ["record"])
    assert wanted.far_inputs[700] == "age"
    found = pd.read_csv(output) if output == "out.csv" else pd.read_parquet(output)
    pd.testing.assert_frame_equal(found.fillna({"far_inputs": ""}), wanted, atol=1e-6)
    pd.testing.assert_frame_equal(predict(run, "large.parquet", ["record"]), wanted, atol=1e-6)


def test_a_fault_in_a_late_part_leaves_the_earlier_output(run, large, tcri, tmp_path):
    words = ["predict", "--run", run, "--input", "large.parquet", "--output", "out.csv"]
    tcri(*words)
    before = (tmp_path / "out.csv").read_bytes()
    large.loc[850, "dose"] = np.inf
    large.to_parquet("large.parquet")
    assert "row 851, column 'dose'" in tcri(*words, status=2)
    assert (tmp_path / "out.csv").read_bytes() == before


def test_a_damaged_large_table_is_named(run, large, tmp_path):
    path = tmp_path / "large.parquet"
    path.write_bytes(path.read_bytes()[:4] + bytes(3000) + path.read_bytes()[3004:])
    with pytest.raises(UserError, match=r"Cannot read .*large\.parquet"):
        predict(run, path)


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_written_text_reads_back(tmp_path, name, delimiter):
    texts = ["plain", 'a "b"', "c,d", "e\tf", "g\nh", "Größe", "-3.5", "=1+1", "@x"]
    frame = pd.DataFrame({'an "id", or so': texts, "p": np.logspace(-300, 0, 9), "flag": True})
    write_predictions([frame[:1], frame[1:]], tmp_path / name)
    wanted = frame.replace({"=1+1": "'=1+1", "@x": "'@x"})
    found = pd.read_csv(name, sep=delimiter)
    pd.testing.assert_frame_equal(found, wanted, rtol=1e-14, atol=0)


def test_a_lone_column_keeps_its_empty_rows(tmp_path):
    frame = pd.DataFrame({"prediction": [1.5, np.nan, 2.25]})
    write_predictions([frame], tmp_path / "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), frame)


def test_threads_keep_the_rows_in_order_and_are_given_back(run):
    frame = patients(5000, seed=2)
    wanted = predict(load(run), frame, trainer=trainer(), coverage=0.9)
    torch.set_num_threads(3)
    try:
        found, threads = predict(run, frame, coverage=0.9), torch.get_num_threads()
    finally:
        torch.set_num_threads(1)
    pd.testing.assert_frame_equal(found, wanted, atol=1e-6)
    assert threads == 3
