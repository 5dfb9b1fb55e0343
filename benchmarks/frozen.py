"""Frozen DINOv2 features against a plain timm loop in float32: time, and accuracy.

Both read the same images, 128 at a time by turns. A default ERM is then trained on each one's
features, with each domain held out. On one core an image takes a quarter of a second in all, so the
default takes two minutes, and an accuracy worth reading needs --images 3000 or more.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from tcri_lightning.datamodules import FromDatasets
from torch import Tensor

from benchmarks import harness
from tcri_lightning import ERM
from tcri_lightning.data.images import extracting, folders, framing, frozen, pixels

NAME, SIZE, PLAIN_BATCH = "vit_small_patch14_dinov2.lvd142m", 224, 32
Reader = Callable[[list[Path]], Tensor]


def plain() -> Reader:
    """The loop that timm's documentation leads to."""
    model = timm.create_model(NAME, pretrained=True, num_classes=0, img_size=SIZE).eval()
    data: Any = timm.data
    config = data.resolve_model_data_config(model) | {"input_size": (3, SIZE, SIZE)}
    transform = data.create_transform(**config)

    @torch.inference_mode()
    def batch(paths: list[Path]) -> Tensor:
        features: Tensor = model(
            torch.stack([transform(Image.open(p).convert("RGB")) for p in paths])
        )
        return features

    return lambda paths: torch.cat(
        [batch(paths[at : at + PLAIN_BATCH]) for at in range(0, len(paths), PLAIN_BATCH)]
    )


def ours(cache: Path) -> Reader:
    """Extraction as `ImageFolders` does it for a large set. Each turn builds the network anew."""
    name = f"timm/{NAME}"
    weights, own = frozen.pretrained_weights(name, 3, SIZE, None), framing.own_framing(name)[1]
    inputs = {"frozen_backbone": name, "size": SIZE, "framing": own, "half_precision": True}

    def read(paths: list[Path]) -> Tensor:
        images, stamps = pixels.ImageInputs(paths, SIZE, framing=own), map(folders.stamp, paths)
        cpu = [torch.device("cpu")]
        return extracting.extract(images, list(stamps), inputs, weights, cache, cpu.copy).features

    return read


def hits(features: dict[str, Tensor], y: Tensor, env: Tensor, seed: int) -> dict[str, Tensor]:
    """Whether each image is classed right when its domain is held out, by way of getting features.

    `mixed` trains on ours and predicts from float32, as `predict` and an exported model do.
    """
    found = {name: torch.zeros(len(y)) for name in ("plain", "ours", "mixed")}
    for held in env.unique().tolist():
        for name, x in features.items():
            envs = {str(at): (x[env == at], y[env == at]) for at in env.unique().tolist()}
            data = partial(Features, envs, test_envs=[str(held)])
            model, rows = harness.run(ERM, data, seed, accelerator="cpu").model.eval(), env == held
            for way, read in {
                name: x,
                **({"mixed": features["plain"]} if name == "ours" else {}),
            }.items():
                found[way][rows] = (model(read[rows]).argmax(1) == y[rows]).float()
    return found


class Features(FromDatasets):
    """Rows that get the defaults of a frozen backbone's."""

    def fit_inputs(self, train: object) -> dict[str, object]:
        return {"kind": "array", "frozen_backbone": f"timm/{NAME}"}


def main() -> None:
    """Print the time of each, how far their features differ, and the accuracies."""
    parser = harness.parser(__doc__)
    parser.add_argument("path", type=Path, help="PACS, or any folder of domain/class/image.")
    parser.add_argument("--images", type=int, default=384)
    parser.add_argument("--keep", type=Path, help="A file for both sets of features.")
    options = parser.parse_args()
    listed = folders.scan(options.path)
    order = np.random.default_rng(0).permutation(len(listed))[: options.images]
    paths, *named = zip(*(listed[at] for at in order), strict=True)
    env, y = (torch.from_numpy(np.unique(each, return_inverse=True)[1]) for each in named)
    with tempfile.TemporaryDirectory() as cache:
        readers = {"plain": plain(), "ours": ours(Path(cache))}
        seconds = dict.fromkeys(readers, 0.0)
        parts: dict[str, list[Tensor]] = {name: [] for name in readers}
        for at in range(0, len(paths), extracting.SHARD):
            for name, read in readers.items():
                start = time.process_time()
                parts[name].append(read(list(paths[at : at + extracting.SHARD])))
                seconds[name] += time.process_time() - start
    features = {name: torch.cat(each) for name, each in parts.items()}
    if options.keep:
        torch.save((features, y, env), options.keep)
    for name, taken in seconds.items():
        print(f"{name}: {1000 * taken / len(paths):.0f} ms of CPU an image")
    error = (features["ours"] - features["plain"]).norm(dim=1) / features["plain"].norm(dim=1)
    print(f"{seconds['plain'] / seconds['ours']:.2f} times faster.")
    print(f"The features differ by {error.mean():.1%}.", flush=True)
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 1))
    each = [hits(features, y, env, seed) for seed in seeds]
    right = {way: 100 * torch.stack([found[way] for found in each]).mean(0) for way in each[0]}
    # Every domain counts equally.
    weights = 1 / (env.bincount()[env] * len(env.unique()))
    for way, values in right.items():
        change = weights * (values - right["plain"])
        spread = change.std() * len(y) ** 0.5
        print(f"{way}: accuracy {weights @ values:.2f}%, {change.sum():+.2f} ± {spread:.2f} points")


if __name__ == "__main__":
    main()
