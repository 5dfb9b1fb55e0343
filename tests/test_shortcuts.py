"""Planting shortcuts in images."""

import numpy as np
import pytest
import torch
from PIL import Image

from tcri_lightning import Shortcuts
from tcri_lightning.data.images import extracting
from tcri_lightning.errors import UserError


@pytest.fixture
def noise(tmp_path):
    rng = np.random.default_rng(0)
    for label in "abc":
        (tmp_path / "noise" / label).mkdir(parents=True)
        for number in range(200):
            values = rng.integers(60, 200, (16, 16, 3), dtype=np.uint8)
            Image.fromarray(values).save(tmp_path / "noise" / label / f"{number}.png")
    return tmp_path / "noise"


def everything(data):
    return {name: (data.painted.read(r.positions, None), r.y) for name, r in data.load().items()}


READERS = {
    "tint": lambda x: x.mean((2, 3)).argmax(1),
    "tag": lambda x: x[:, :, 0, 0].argmax(1),
    "border": lambda x: x[:, :, -1, 8].argmax(1),
    "blur": lambda x: 2 - torch.bucketize(x.std((1, 2, 3)), torch.tensor([0.075, 0.13])),
}


@pytest.mark.parametrize("mark", READERS)
def test_a_mark_agrees_with_the_class_as_asked(mark, noise):
    data = Shortcuts(noise, [mark], (1.0, 0.6), (0.0,), image_size=16)
    agreed = [float((READERS[mark](x) == y).float().mean()) for x, y in everything(data).values()]
    assert agreed == [1, pytest.approx(0.6, abs=0.1), 0]
    assert data.spec["train_envs"] == ["site1", "site2"] and list(data.rows("test")) == data.tested


def test_two_marks_are_reversed_together_and_alone(noise):
    agreements = {"tint": (1.0, 1.0), "tag": (1.0, 1.0)}
    found = everything(Shortcuts(noise, ["tint", "tag"], agreements, (0.0,), image_size=16))
    for name, kept in {"agreement=0": [], "tint=0": ["tag"], "tag=0": ["tint"]}.items():
        x, y = found[name]
        for mark in agreements:
            assert ((READERS[mark](x) == y) == (mark in kept)).all()


def test_sites_share_no_image_and_keep_theirs_without_marks(noise):
    plain, tagged = (
        everything(Shortcuts(noise, marks, classes=["a", "c"], rows=200, image_size=16))
        for marks in ([], ["tag"])
    )
    for name, (x, y) in plain.items():
        assert torch.equal(x[..., 4:], tagged[name][0][..., 4:]) and set(y.tolist()) == {0, 1}
    assert len(torch.cat([x for x, _ in plain.values()]).unique(dim=0)) == 200


def test_frozen_features_are_those_of_the_painted_images(noise, tiny_timm):
    options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1]), "rows": 40}

    def features(*marks):
        data = Shortcuts(noise, marks, image_size=32, cache="cache", **options)
        return data.train_sample(8).x

    assert not torch.equal(features(), features("tint"))
    assert not torch.equal(features("tag"), features("tint"))
    assert torch.equal(features("tag"), features("tag"))


def test_half_precision_rounds_the_features_and_not_the_pixels(noise, tiny_timm, monkeypatch):
    options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1]), "rows": 40}

    def views(cache):
        return Shortcuts(noise, ["blur"], image_size=32, cache=cache, **options).appearance().views

    full = views("full")
    monkeypatch.setattr(extracting, "HALF_PRECISION_IMAGES", 40)
    monkeypatch.setattr(extracting, "has_bfloat16", lambda device: True)
    half = views("half")
    error = (half.pop("features") - full["features"]).norm() / full.pop("features").norm()
    assert 0 < error < 0.03
    torch.testing.assert_close(half, full, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marks": ["tints"]}, "tint"),
        ({"marks": "tint"}, "is a list"),
        ({"train_agreements": (95, 85)}, "between 0 and 1"),
        ({"train_agreements": {"tag": (0.9, 0.8)}}, "all the marks"),
        ({"classes": ["a", "dog"]}, "dog"),
        ({"classes": ["a"]}, "2 to 100 classes"),
    ],
)
def test_bad_options_are_refused(options, message, noise):
    with pytest.raises(UserError, match=message):
        Shortcuts(noise, **options).describe()
