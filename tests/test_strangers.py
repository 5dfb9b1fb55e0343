"""Opening someone else's run imports nothing that its files name."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import table_options

from tcri_lightning.cli import main

THEIRS = {"class_path": "theirs.Thing"}
CODE = """import pathlib, tcri_lightning
pathlib.Path(__file__).with_name("ran").touch()
class Thing(tcri_lightning.Table): pass
"""
CHANGES = {
    "data": lambda c: c["data"].update(THEIRS),
    "data as a name": lambda c: c.update(data="theirs.Thing"),
    "data in another file": lambda c: c.update(data="more.yaml"),
    "a data option": lambda c: c["data"]["init_args"].update(path=THEIRS),
    "a data option as text": lambda c: c["data"]["init_args"].update(drop=str(THEIRS)),
    "a dotted data option": lambda c: c["data"]["init_args"].update(
        {"path.class_path": "theirs.T"}
    ),
    "datasets": lambda c: c.update(
        data={"class_path": "FromDatasets", "init_args": {"envs": str({"a": THEIRS})}}
    ),
    "model": lambda c: c["model"].update(THEIRS),
    "backbone": lambda c: c["model"]["init_args"].update(backbone="theirs.Thing"),
    "backbone as a class": lambda c: c["model"]["init_args"].update(backbone=THEIRS),
    "dotted callbacks": lambda c: c.update({"trainer.callbacks": [THEIRS]}),
    "another configuration": lambda c: c.update(config=["more.yaml"]),
}


@pytest.fixture
def theirs(tcri, csv, tmp_path, monkeypatch):
    """A run as the working folder, with a module in it that could be imported."""
    tcri("fit", "--model=ERM", *table_options(csv), "--trainer.max_steps=1", "--run=run")
    monkeypatch.chdir("run")
    monkeypatch.syspath_prepend(tmp_path / "run")
    Path("theirs.py").write_text(CODE)
    Path("more.yaml").write_text(yaml.safe_dump({"data": THEIRS} | THEIRS))
    yield csv
    sys.modules.pop("theirs", None)


def change(how):
    config = yaml.safe_load(Path("config.yaml").read_text())
    CHANGES[how](config)
    Path("config.yaml").write_text(yaml.safe_dump(config))


def use_every_way(csv):
    commands = [["predict", f"--input={csv}", "--output=out.csv"], ["test"], ["validate"]]
    commands.append(["export", "--output=wrong.ending"])
    return [
        main([*words, run]) for words in commands for run in ("--run=.", "--ckpt_path=last.ckpt")
    ]


@pytest.mark.parametrize("how", CHANGES)
def test_a_configuration_imports_nothing(how, theirs):
    change(how)
    assert set(use_every_way(theirs)) <= {0, 2}
    assert not Path("ran").exists()
    assert Path("out.csv").exists() or how == "a data option as text"


@pytest.mark.parametrize("place", ["class", "backbone", "frozen"])
def test_a_checkpoint_imports_nothing(place, theirs):
    checkpoint = torch.load("last.ckpt")
    saved = checkpoint["tcri"]
    if place == "frozen":
        saved["frozen"] = {"weight": torch.zeros(1)}
        saved["spec"]["inputs"] |= {"kind": "images", "frozen_backbone": "theirs.Thing", "size": 8}
    else:
        saved[place] = "theirs.Thing"
    torch.save(checkpoint, "last.ckpt")
    assert main(["export", "--ckpt_path=last.ckpt", "--output=model.onnx"]) == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize("vouch", [["--data", "theirs.Thing"], ["--config", "config.yaml"]])
def test_the_user_can_vouch_for_a_class(vouch, theirs, tcri):
    change("data")
    assert " ".join(vouch) in tcri("test", "--run=.", status=2)
    assert "Saved in" in tcri("test", "--run=.", *vouch)
    assert Path("ran").exists()


def test_the_run_folder_stays_off_the_import_path(theirs):
    code = "import sys, pathlib, tcri_lightning.cli as c; assert not c.main(sys.argv[1:]); "
    code += "assert str(pathlib.Path.cwd()) not in sys.path"
    shutil.copy(theirs, "New.CSV")
    words = ["test", "--run", ".", "--data.path", "New.CSV"]
    assert subprocess.run([sys.executable, "-P", "-c", code, *words]).returncode == 0
