import os
import struct
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")

import early  # noqa: F401
import lightning
import numpy as np
import pytest
import torch
from helpers import ROOT, patients


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lightning.seed_everything(0, verbose=False)


@pytest.fixture
def shared():
    """Public data that is not part of the repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture
def tcri(capsys):
    """Runs the command in this process, checks its status, and returns what it printed."""
    from tcri_lightning.cli import main

    def run(*words, status=0):
        found = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture
def csv(tmp_path):
    path = tmp_path / "patients.csv"
    patients().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def fake_mnist(tmp_path_factory):
    """Noise in MNIST's file format."""
    root, rng = tmp_path_factory.mktemp("mnist"), np.random.default_rng(0)
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for name, rows in (("train", 600), ("t10k", 100)):
        images = rng.integers(256, size=(rows, 28, 28), dtype=np.uint8).tobytes()
        digits = rng.integers(10, size=rows, dtype=np.uint8).tobytes()
        header = struct.pack(">4I", 2051, rows, 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + images)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, rows) + digits)
    return root


@pytest.fixture
def photos(tmp_path):
    """Three sites of reddish and bluish noise. Site c has no blue images."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for site, label in [(s, c) for s in "abc" for c in ("blue", "red") if (s, c) != ("c", "blue")]:
        folder = tmp_path / "photos" / site / label
        folder.mkdir(parents=True)
        for number in range(10):
            pixels = rng.integers(100, size=(24, 32, 3), dtype=np.uint8)
            pixels[..., 0 if label == "red" else 2] += 150
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def tiny_timm(tmp_path):
    """The name of a very small timm model, and a file of random weights for it."""
    import timm

    path = tmp_path / "weights.pth"
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    return "timm/test_resnet.r160_in1k", path
