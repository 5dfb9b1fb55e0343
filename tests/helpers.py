"""Small data and quiet Trainers, shared by the tests."""

import json
import multiprocessing
import sys
from pathlib import Path

import early  # noqa: F401
import lightning
import numpy as np
import pandas as pd
import torch
from tcri_lightning.datamodules import FromDatasets

from tcri_lightning import algorithms
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.data.images.marks import PAINTERS

ROOT = Path(__file__).parent.parent
SMALL = {"backbone": "mlp", "backbone_args": {"width": 8}}
NAMES = ["ERM", "IRM", "TCRI", "VREx", "GroupDRO", "CORAL", "MMD", "DANN", "Mixup", "IBIRM"]
NAMES += ["EQRM", "Fishr", "Fish", "MLDG", "ANDMask", "IGA", "SD", "CDANN", "RDM", "Anchor", "DFR"]
METHODS = {name: (name, {}) for name in NAMES} | {
    "ERM-ensemble": ("ERM", {"backbone": "ensemble"}),
    "TCRI-ensemble": ("TCRI", {"backbone": "ensemble"}),
    "Fishr-ensemble": ("Fishr", {"backbone": "ensemble"}),
    "TCRI-joint": ("TCRI", {"schedule": "joint"}),
    "TCRI-staged": ("TCRI", {"schedule": "staged", "stage_steps": 4}),
    "TCRI-2021": ("TCRI", {"recipe": "paper2021"}),
    "TCRI-2024": ("TCRI", {"recipe": "paper2024", "share_trunk": True}),
}


def method(key, **options):
    name, own = METHODS[key]
    return getattr(algorithms, name)(**SMALL | own | options)


def gentle(key, weight=1.0):
    """Options under which a method learns in a few steps what its default weight would suppress."""
    name = METHODS[key][0]
    if name == "ANDMask":
        return {"agreement": 0.3}
    if name == "Fishr":
        return {"penalty_weight": 100 * weight}
    strong = ("IRM", "IBIRM", "TCRI", "VREx", "IGA", "RDM", "DANN", "CDANN")
    own = {"bottleneck_weight": 0.1} if name == "IBIRM" else {}
    return own | ({"penalty_weight": weight} if name in strong else {})


def sites(classes=0, sizes=(301, 450, 37), **options):
    """A cause, an effect whose noise differs by site, and noise. The last site is held out."""
    generator, envs = torch.Generator().manual_seed(0), {}
    for at, size in enumerate([*sizes, 53]):
        cause, error, noise, other = torch.randn(4, size, generator=generator)
        y = cause + 0.5 * error
        x = torch.stack([cause, y + 0.2 * 3**at * noise, other], 1)
        cuts = torch.linspace(-1.5, 1.5, classes + 1)[1:-1]
        envs[f"site.{at}"] = x, torch.bucketize(y, cuts) if classes else 10 * y + 50
    return FromDatasets(envs, **{"test_envs": [f"site.{len(sizes)}"], "batch_size": 32} | options)


def marked_sites(classes=2, marks=("tint",), agreements=(0.95, 0.8, 0.65), rows=400, **options):
    """Noisy pictures whose class is the row of a faint bar. Site `test` has no mark that agrees."""
    generator, envs = torch.Generator().manual_seed(options.pop("draw", 0)), {}
    for name, agreement in [*enumerate(agreements), ("test", 0)]:
        y = torch.randint(classes, [rows], generator=generator)
        x = 0.3 + 0.1 * torch.randn(rows, 1, 8, 8, generator=generator).repeat(1, 3, 1, 1)
        x[torch.arange(rows), :, 2 + y, 2:7] += 0.14
        for mark in marks:
            other = (y + torch.randint(1, classes, [rows], generator=generator)) % classes
            agrees = torch.rand(rows, generator=generator) < agreement
            x = PAINTERS[mark](x, y.where(agrees, other), classes)
        envs[str(name)] = x + 0.01 * torch.randn(x.shape, generator=generator), y
    return FromDatasets(envs, **{"test_envs": ["test"], "batch_size": 32} | options)


def trainer(steps=20, **options):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {"accelerator": "cpu", "num_sanity_val_steps": 0, **dict.fromkeys(off, False)}
    return lightning.Trainer(max_steps=steps, **defaults | options)


def fit(model, data, steps=20, **options):
    """Train, test if anything is held out, and return the model."""
    made = trainer(steps, **options)
    made.fit(model, data)
    if data.rows("test"):
        made.test(model, data, verbose=False)
    return model


def outputs_of(values, y, env):
    return Outputs(values, y, env, task_like(values, y))


def linear_weights(model):
    size = model.spec["input_shape"][0]
    with torch.no_grad():
        return model(torch.eye(size)) - model(torch.zeros(1, size))


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def patients(rows=240, seed=0):
    """A table with every kind of column, and gaps."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": np.resize(["north", "São Paulo", "west"], rows),
            "record": [f"R{number:05}" for number in rng.permutation(rows)],
            "age": rng.integers(20, 90, rows),
            "dose": rng.normal(1500, 400, rows).round(2),
            "ward": rng.choice(["a", "b b", "ç"], rows),
            "smoker": rng.choice([True, False], rows),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
        }
    )
    risk = (frame.age - 55) / 10 + 2 * (frame.ward == "a") + rng.normal(0, 0.5, rows)
    frame.loc[5::11, "dose"] = np.nan
    frame.loc[7::13, "ward"] = None
    return frame.assign(ill=np.where(risk > 0.7, "yes", "no"))


def table_options(path, target="ill", held="[west]"):
    names = {"path": path, "target": target, "env": "site", "test_envs": held}
    return ["--data", "Table", *(f"--data.{key}={value}" for key, value in names.items())]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def _command(words, prepare):
    from tcri_lightning.cli import main

    if prepare:
        prepare()
    sys.exit(main(words))


def forking():
    """Makes processes that are forked from one that has paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tcri_lightning.cli.compare"])
    return context


def start(*words, prepare=None):
    """`tcri` in a process of its own."""
    process = forking().Process(target=_command, args=(list(map(str, words)), prepare))
    process.start()
    return process
