"""Loading is safe, and damage is named."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from helpers import fit, method, sites

from tcri_lightning import SaveRun, load
from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import UserError


@pytest.fixture
def saved():
    fit(method("ERM"), sites(), 2, callbacks=[SaveRun("run")])
    return Path("run/model.ckpt")


@pytest.mark.parametrize("place", ["class", "backbone", "saved backbone", "nested", "instantiator"])
def test_loading_imports_nothing_that_the_checkpoint_names(place, saved, tcri, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(saved)
    options = checkpoint["hyper_parameters"] = checkpoint["tcri"]["arguments"]
    if place == "class":
        checkpoint["tcri"]["class"] = "planted.Thing"
    elif place == "saved backbone":
        options["backbone"], checkpoint["tcri"]["backbone"] = None, "planted.Thing"
    elif place == "instantiator":
        options["_instantiator"] = "planted.thing"
    else:
        options["backbone"] = (
            {"class_path": "planted.Thing"} if place == "nested" else "planted.Thing"
        )
    torch.save(checkpoint, saved)
    tcri("export", "--run", "run", "--output", "out.onnx", status=2)
    assert not Path("imported").exists() and "planted" not in sys.modules


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "foreign", "code", "pickle"])
def test_a_bad_file_gets_a_clear_message(damage, saved):
    whole = saved.read_bytes()
    if damage in ("foreign", "code"):
        torch.save({"state_dict": Payload() if damage == "code" else {}}, saved)
    else:
        weights = torch.load(saved)["state_dict"]["network.head.weight"].numpy().tobytes()
        flipped = whole.replace(weights, weights[::-1])
        forms = {"cut": whole[:-99], "flipped": flipped, "pickle": pickle.dumps(Payload())}
        saved.write_bytes(forms.get(damage, b""))
    with pytest.raises(UserError, match="damaged or not a tcri-lightning checkpoint"):
        load("run")
    assert not Path("executed").exists()


def test_a_newer_format_asks_for_an_upgrade(saved):
    checkpoint = torch.load(saved)
    checkpoint["tcri"]["format"] = FORMAT + 1
    torch.save(checkpoint, saved)
    with pytest.raises(UserError, match=rf"format {FORMAT + 1}.*upgrade"):
        load("run")
