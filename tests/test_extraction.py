"""Frozen features: who extracts them, in which precision, and what is shown meanwhile."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import trainer
from joblib import parallel_config
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close

import tcri_lightning
from tcri_lightning import progress
from tcri_lightning.backbones.pretrained import Timm, streamline
from tcri_lightning.data.images import extracting, frozen, source
from tcri_lightning.data.images.marks import Stored

CPU = torch.device("cpu")
PIXELS = torch.randint(256, [24, 3, 32, 32], generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture
def extract(tiny_timm, monkeypatch):
    monkeypatch.setattr(extracting, "SHARD", 4)
    weights = frozen.pretrained_weights(tiny_timm[0], 3, 32, str(tiny_timm[1]))

    def run(images=None, cache="cache", devices=(CPU,), half=False):
        inputs = {"frozen_backbone": tiny_timm[0], "size": 32, "half_precision": half}
        given = images or Stored(PIXELS), range(len(PIXELS)), inputs, weights, Path(cache)
        return extracting.extract(*given, lambda: list(devices)).features

    return run


def test_ranks_share_the_images_and_need_no_process_group(extract):
    both, read = threading.Barrier(2, timeout=60), []

    class Watched(Stored):
        def read(self, index, seeds):
            both.wait()
            read.extend(index.tolist())
            return super().read(index, seeds)

    with ThreadPoolExecutor(2) as ranks:
        found = list(ranks.map(extract, [Watched(PIXELS)] * 2))
    assert sorted(read) == list(range(len(PIXELS)))
    assert_close(found, [extract(cache="alone")] * 2, rtol=0, atol=0)
    assert not list(Path("cache").rglob("*.lock"))


def test_a_rank_does_the_share_of_one_that_failed(extract):
    began, done = threading.Event(), threading.Event()

    class Failing(Stored):
        def read(self, index, seeds):
            began.set()
            done.wait(60)
            raise MemoryError

    class Sound(Stored):
        def read(self, index, seeds):
            if index[-1] == len(PIXELS) - 1:
                done.set()
            return super().read(index, seeds)

    with ThreadPoolExecutor(1) as other:
        other.submit(extract, Failing(PIXELS))
        began.wait(60)
        assert torch.equal(extract(Sound(PIXELS)), extract(cache="alone"))


def test_before_the_ranks_start_each_device_gets_a_worker(extract, monkeypatch):
    devices = [torch.device("cpu", at) for at in range(2)]
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    made = trainer(devices=2, strategy=DDPStrategy(parallel_devices=devices))
    assert source.own_devices(made) == devices
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert source.own_devices(made) == devices[1:]
    used = set()
    monkeypatch.setattr(extracting, "has_bfloat16", lambda device: bool(used.add(device)))
    with parallel_config("threading"):
        assert torch.equal(extract(devices=devices, half=True), extract(cache="alone"))
    assert used == set(devices)


def test_full_precision_never_gets_rounded_features(extract, monkeypatch):
    monkeypatch.setattr(extracting, "has_bfloat16", lambda device: True)
    rounded, exact = extract(half=True), extract(cache="other")
    assert not torch.equal(rounded, exact) and torch.equal(extract(), exact)
    assert torch.equal(extract(cache="other", half=True), exact)


def test_a_cpu_without_bfloat16_keeps_to_float32(extract, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert torch.equal(extract(half=True), extract(cache="other"))


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_a_streamlined_transformer_gives_the_same_features(pool):
    network, x = Timm("test_vit", [3, 64, 64], pretrained=False).eval(), torch.rand(4, 3, 64, 64)
    network.model.global_pool = pool
    for block in network.model.blocks:
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.1)
        torch.nn.init.normal_(block.mlp.fc1.weight, std=0.3)
    expected = network(x)
    streamline(network, cpu_bfloat16=False)
    assert_close(network(x), expected)
    streamline(network, cpu_bfloat16=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert (network(x) - expected).norm() < 0.03 * expected.norm()


@pytest.fixture
def clock(monkeypatch):
    """The time as bars see it. It moves on by `tick` whenever they look."""
    state = SimpleNamespace(now=0.0, tick=0.0)

    def now():
        state.now += state.tick
        return state.now

    monkeypatch.setattr("tqdm.std.time", now)
    return state


def test_a_log_gets_a_few_plain_lines_and_none_of_quick_work(clock, capsys):
    list(progress.progress("Quick", iterable=range(100)))
    assert not capsys.readouterr().err
    for _ in progress.progress("Slow", iterable=range(600)):
        clock.now += 1
    said = capsys.readouterr().err
    lines = said.split("\n")[:-1]
    assert " 2/600 " in lines[0] and " 600/600 " in lines[-1] and len(lines) < 20
    assert all(line.startswith("Slow: ") and line.isprintable() for line in lines)
    assert "|" not in said


def test_only_the_first_rank_shows_progress(clock, capsys, monkeypatch):
    clock.tick = 5
    monkeypatch.setenv("LOCAL_RANK", "1")
    list(progress.progress("Slow", iterable=range(9)))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("freeze", [False, True])
def test_every_pass_over_images_shows_progress(freeze, photos, tiny_timm, clock, capsys):
    clock.tick = 100
    own = {"frozen_backbone": tiny_timm[0], "frozen_weights": str(tiny_timm[1]), "cache": "cache"}
    options = {"test_envs": ["c"], "image_size": 16, "max_steps": 2, **(own if freeze else {})}
    run = tcri_lightning.fit(photos, source="ImageFolders", verbose=True, **options)
    tcri_lightning.check(run, photos / "c")
    tcri_lightning.adapt(run, photos / "c")
    titles = {line.split(":")[0] for line in capsys.readouterr().err.splitlines()}
    passes = {"Extracting features"} if freeze else {"Checking images", "Looking at the images"}
    passes |= {"Reading a sample", "Checking", "Reading the site"}
    assert titles >= {"Listing images", "Searching for marks", "Validating", "Testing", *passes}


def test_work_without_steps_counts_its_seconds(capsys, monkeypatch):
    with progress.working("Quick"):
        pass
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0)
    said, deadline = "", time.monotonic() + 30
    with progress.working("Slow"):
        while not said and time.monotonic() < deadline:
            said = capsys.readouterr().err
    assert said.startswith("Slow: 0 s")
