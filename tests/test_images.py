"""Image folders, manifests and cached features."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import timm
import torch
from helpers import fit, read_json
from PIL import Image

from tcri_lightning import ERM, TCRI, ImageFolders, export, predict
from tcri_lightning.backbones import find_backbone
from tcri_lightning.data.images import extracting, frozen, pixels
from tcri_lightning.errors import UserError


def test_one_class_map_and_no_hidden_or_empty_folders(photos):
    shutil.copytree(photos / "a", photos / ".backup")
    shutil.copytree(photos / "a" / "red", photos / "a" / ".ipynb_checkpoints")
    for empty in ("d", "a/amber"):
        (photos / empty).mkdir()
    for junk in ("a/red/._0.png", "a/red/Thumbs.db", "notes.txt"):
        (photos / junk).write_text("junk")
    data = ImageFolders(photos, test_envs=["c"], batch_size=8)
    assert (data.spec["classes"], data.spec["train_envs"]) == (["blue", "red"], ["a", "b"])
    assert data.rows("test")["c"].y.tolist() == [1] * 10
    model = fit(ERM(), data, 20)
    found = predict(model, photos / "b")
    assert found.prediction.tolist() == ["blue"] * 10 + ["red"] * 10
    assert found.path[0] == str(photos / "b" / "blue" / "0.png")


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (4, 4), 51), "a.png", [0.2] * 3),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 255)), "a.png", [1, 0, 0]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", [1, 1, 1]),
        (Image.new("RGB", (4, 4), (0, 0, 255)).convert("P"), "a.gif", [0, 0, 1]),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "a.jpg", [0, 1, 1]),
        (Image.fromarray(np.full((4, 4), 13107, np.uint16)), "a.png", [0.2] * 3),
        (Image.fromarray(np.full((4, 4), 13107, np.uint16)), "a.tif", [0.2] * 3),
    ],
)
def test_colour_modes(image, name, expected, tmp_path):
    image.save(name)
    assert pixels.read_image(tmp_path / name).mean((1, 2)) == pytest.approx(expected, abs=0.01)


def test_exif_rotation(tmp_path):
    upright, exif = Image.linear_gradient("L").resize((8, 16)), Image.Exif()
    exif[0x0112] = 6
    upright.save("upright.png")
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    assert torch.equal(*(pixels.read_image(tmp_path / f"{n}.png") for n in ("upright", "turned")))


@pytest.mark.parametrize("damage", ["cut", "text", "huge"])
def test_a_bad_image_is_refused_by_its_path_before_training(photos, damage):
    path = photos / "b" / "red" / "3.png"
    if damage == "huge":
        Image.new("1", (9000, 9000)).save(path)
    else:
        path.write_bytes(path.read_bytes()[:200] if damage == "cut" else b"text")
    with pytest.raises(UserError, match=r"b/red/3\.png"):
        ImageFolders(photos).describe()


def test_only_training_is_augmented_and_by_the_seed(photos):
    def first(split, augment):
        data = ImageFolders(photos, augment=augment, batch_size=8)
        batch = next(iter(getattr(data, f"{split}_dataloader")()))
        return batch["a"].x if split == "train" else batch.x

    every = ["crop", "flip", "colour"]
    assert torch.equal(first("val", every), first("val", []))
    assert torch.equal(first("train", every), first("train", every))
    assert not torch.equal(first("train", every), first("train", []))


def test_a_manifest_gives_regression(photos):
    paths = sorted(path.relative_to(photos) for path in photos.rglob("*.png"))
    rows = [(str(p), p.parts[0], 10.0 * (p.parts[1] == "red") + int(p.stem) / 100) for p in paths]
    manifest = pd.DataFrame(rows, columns=["path", "env", "target"]).sample(frac=1, random_state=0)
    manifest.to_csv(photos / "list.csv", index=False)
    model = fit(ERM(), ImageFolders(photos / "list.csv", batch_size=8, image_size=8), 60)
    found = predict(model, photos / "list.csv")
    assert found.path.tolist() == manifest.path.tolist()
    assert np.abs(found.prediction - manifest.target.to_numpy()).max() < 2
    (photos / paths[0]).unlink()
    with pytest.raises(UserError, match=r"list\.csv, row .*0\.png' is not a file"):
        ImageFolders(photos / "list.csv").describe()


def test_the_cache_is_reused_resumed_and_keyed(photos, tiny_timm, tmp_path, monkeypatch):
    monkeypatch.setattr(extracting, "SHARD", 20)
    reads, read_image = [], pixels.read_image
    monkeypatch.setattr(pixels, "read_image", lambda path: reads.append(path) or read_image(path))

    def extracted(size=32):
        reads.clear()
        frozen.pretrained_weights.cache_clear()
        options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1])}
        ImageFolders(photos, image_size=size, cache="cache", **options).describe()
        return len(reads)

    assert [extracted(), extracted()] == [50, 0]
    smallest = min(tmp_path.rglob("*.npz"), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:100])
    assert extracted() == 10
    os.utime(photos / "a" / "red" / "0.png", (1, 1))
    assert [extracted(), extracted(40)] == [1, 50]
    torch.save(timm.create_model("test_resnet").state_dict(), tiny_timm[1])
    assert extracted() == 50


@pytest.mark.parametrize("freeze", [False, True])
def test_a_restored_run_needs_no_pretrained_weights(freeze, photos, tiny_timm, tcri):
    name, weights = tiny_timm
    data = ["--data", "ImageFolders", "--data.path", photos, "--data.test_envs", "[b]"]
    if freeze:
        data += ["--data.frozen_backbone", name, "--data.frozen_weights", weights, "--data.cache=c"]
    else:
        data += ["--model.backbone", name, "--model.backbone_args.weights", weights]
    options = ["--data.image_size", 32, "--data.batch_size", 8, "--trainer.max_steps", 10]
    tcri("fit", "--model", "TCRI", *data, *options, "--run", "run")
    weights.unlink()
    shutil.rmtree("c", ignore_errors=True)
    frozen.pretrained_weights.cache_clear()
    tcri("test", "--run", "run")
    tcri("predict", "--run", "run", "--input", photos / "b", "--output", "out.csv")
    found = pd.read_csv("out.csv")
    nll = -np.log([*found.p_blue[:10], *found.p_red[10:]]).mean()
    assert nll == pytest.approx(read_json("run/results.json")["test"]["nll"]["mean"], rel=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
def test_batchnorm_is_frozen_on_request(freeze, tiny_timm):
    options = {"weights": str(tiny_timm[1]), "freeze_batchnorm": freeze}
    network = find_backbone(tiny_timm[0], options).build([3, 32, 32], 2)
    network(torch.rand(4, 3, 32, 32))
    assert (network.model.bn1.num_batches_tracked == 0) == freeze


def test_a_failed_download_says_where_to_put_the_weights(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match=r"model\.safetensors.*--data\.frozen_weights"):
        find_backbone("timm/resnet18.a1_in1k", {}).build([3, 32, 32], 2)


@pytest.mark.parametrize(
    ("name", "hub"), [("resnet18", "resnet18.a1_in1k"), ("crossvit_tiny_240",) * 2]
)
def test_the_weights_address_is_the_models_own(name, hub, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(UserError, match=f"huggingface.co/timm/{hub}") as error:
        find_backbone(f"timm/{name}", {}).build([3, 224, 224], 2)
    assert ("240 pixels, not 224" in str(error.value)) == ("240" in name)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_timm_model_gets_its_own_size_interpolation_and_crop(freeze, photos, tiny_timm):
    name, weights = tiny_timm[0], str(tiny_timm[1])
    options = {"frozen_backbone": name, "frozen_weights": weights} if freeze else {}
    model = ERM() if freeze else ERM(backbone=name, backbone_args={"weights": weights})
    data = ImageFolders(photos, cache="cache", batch_size=4, test_envs=["c"], **options)
    data.describe()
    inputs = fit(model, data, 1).spec["inputs"]
    picture = Image.radial_gradient("L").resize((300, 200)).convert("RGB")
    picture.save("wide.png")
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name[5:]).to_dict())
    theirs = timm.data.create_transform(**config, normalize=False)(picture) / 255
    read = pixels.ImageInputs([Path("wide.png")], inputs["size"], framing=inputs["framing"])
    assert (read.read(torch.tensor([0]), None)[0] - theirs).abs().max() < 0.01
    assert theirs.shape == (3, 160, 160) and len(predict(model, "wide.png")) == 1
    stretched = ImageFolders(photos, image_size=32, stretch=True, cache="cache", **options)
    assert fit(model, stretched, 1).spec["inputs"]["framing"] is None


def test_a_shared_trunk_runs_once_a_step(photos):
    trunk, calls = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten()), []
    trunk.register_forward_hook(lambda module, *_: calls.append(module.training))
    model = TCRI(backbone=trunk, share_trunk=True)
    fit(model, ImageFolders(photos, batch_size=8, image_size=8), 5)
    assert sum(calls) == 5


@pytest.mark.parametrize(
    "layout",
    ["{env}/{split}/{label}", "{split}/{env}/{label}", "all/{env}/images/{split}/{label}"],
)
def test_levels_that_say_nothing_are_passed_over(layout, photos, tmp_path):
    for image in sorted(photos.rglob("*.png")):
        env, label = image.parts[-3:-1]
        split = "test" if env == "c" else ["train", "Val"][int(image.stem) > 7]
        folder = tmp_path / "nested" / layout.format(env=env, label=label, split=split)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder)
    data = ImageFolders("nested", test_envs=["c"])
    assert (data.spec["classes"], data.spec["train_envs"]) == (["blue", "red"], ["a", "b"])
    assert data.train_rows == 32


def test_train_and_test_can_still_be_environments_or_classes(photos):
    for env in "ab":
        (photos / env / "red").rename(photos / env / "train")
    shutil.rmtree(photos / "c")
    (photos / "a").rename(photos / "test")
    spec = ImageFolders(photos).spec
    assert (spec["classes"], spec["train_envs"]) == (["blue", "train"], ["b", "test"])


def test_a_manifest_with_an_image_root(photos, tcri):
    paths = [path.relative_to(photos) for path in photos.rglob("*.png")]
    pd.DataFrame([(p, *p.parts[:2]) for p in paths], columns=["path", "env", "target"]).to_csv(
        "m.csv"
    )
    words = ["fit", "--model=ERM", "--data=ImageFolders", "--data.path=m.csv", "--run=run"]
    assert "image_root" in tcri(*words, status=2)
    tcri(*words, "--data.image_root=photos", "--data.batch_size=8", "--trainer.max_steps=1")
    tcri("predict", "--run=run", "--input=m.csv", "--output=out.csv")
    assert pd.read_csv("out.csv").path.tolist() == list(map(str, paths))


@pytest.mark.parametrize("freeze", [False, True])
def test_all_damaged_images_are_listed_and_can_be_left_out(freeze, photos, tiny_timm):
    for name in ("a/red/0.png", "b/blue/7.png", "c/red/2.png"):
        (photos / name).write_text("text")
    frozen_options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1])}
    options = frozen_options | {"cache": "cache", "image_size": 32} if freeze else {}
    with pytest.raises(UserError, match=r"(?s)skip_damaged.*0\.png.*7\.png.*2\.png"):
        ImageFolders(photos, **options).describe()
    data = ImageFolders(photos, skip_damaged=True, **options)
    assert "Left out 3 damaged" in " ".join(data.describe()) and len(data.paths) == 47


TIFFS = {
    "alpha": (4, "uint8", -1, {"photometric": "rgb"}),
    "samples": (8, "uint16", -1, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planes": (5, "int16", 0, {"photometric": "minisblack", "planarconfig": "separate"}),
    "pages": (3, "uint8", 0, {"photometric": "minisblack", "compression": "lzw"}),
    "floats": (1, "float32", 0, {}),
}


def tiles(kind):
    """The class lies in the last band alone."""
    bands, dtype, axis, options = TIFFS[kind]
    rng = np.random.default_rng(0)
    for site, label, number in itertools.product("abc", ["bare", "crop"], range(8)):
        values = rng.integers(20, 100, (bands, 8, 10))
        values[-1] += 100 * (label == "crop")
        path = Path("tiles", site, label, f"{number}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, np.moveaxis(values, 0, axis).astype(dtype), **options)
    return bands


@pytest.mark.parametrize("kind", TIFFS)
def test_every_band_reaches_the_network(kind):
    bands = tiles(kind)
    model = fit(ERM(), ImageFolders("tiles", test_envs=["c"], batch_size=8), 40)
    assert model.spec["input_shape"] == [bands, 10, 10]
    assert predict(model, "tiles/c").prediction.tolist() == ["bare"] * 8 + ["crop"] * 8
    tifffile.imwrite("other.tif", np.zeros((2, 8, 8), "uint8"), photometric="minisblack")
    with pytest.raises(UserError, match=r"other\.tif has 2 band"):
        predict(model, "other.tif")


def test_bands_pass_through_a_frozen_backbone_and_an_export(tiny_timm):
    tiles("samples")
    options = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1])}
    model = fit(ERM(), ImageFolders("tiles", image_size=32, cache="cache", **options), 5)
    export(model, "model.onnx")
    described = read_json("model.json")
    assert described["input"]["shape"] == ["rows", 8, 32, 32] and len(described["bands"]) == 8
    assert len(predict(model, "tiles/c")) == 16
