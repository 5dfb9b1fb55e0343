"""A pretrained backbone's features of image files, computed once and kept on disk."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tcri_lightning.backbones import find_backbone
from tcri_lightning.data.images.folders import stamp
from tcri_lightning.data.images.pixels import ImageInputs
from tcri_lightning.data.rows import checksum
from tcri_lightning.errors import require
from tcri_lightning.files import replacing
from tcri_lightning.progress import progress
from tcri_lightning.seeds import derive

SHARD = 128
BATCH = 16
TRANSFORM = "stretch, bilinear, antialiased"
"""Part of the cache's key. Change it whenever `ImageInputs` would give other pixels."""


def _build(name: str, shape: list[int], args: dict[str, Any], download: bool) -> nn.Module:
    # The name may come from a stored file, and any other kind would be imported.
    require(name.startswith("timm/"), "frozen_backbone is timm/<name>.")
    return find_backbone(name, args).build(shape, 0, download)


def image_shape(inputs: dict[str, Any]) -> list[int]:
    """The shape of one image under the preprocessing that `ImageFolders` fitted."""
    return [len(inputs.get("bands") or "RGB"), inputs["size"], inputs["size"]]


@functools.lru_cache(maxsize=1)
def pretrained_weights(name: str, bands: int, size: int, file: str | None) -> dict[str, Tensor]:
    """A timm model's weights, from the hub or a file."""
    return _build(name, [bands, size, size], {"weights": file}, download=True).state_dict()


def frozen_network(inputs: dict[str, Any], weights: dict[str, Tensor]) -> nn.Module:
    """The backbone with these weights, ready for inference. Nothing is downloaded."""
    network = _build(inputs["frozen_backbone"], image_shape(inputs), {}, download=False)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


def cached_features(
    envs: Sequence[Sequence[Path]], inputs: dict[str, Any], weights: dict[str, Tensor], cache: Path
) -> Tensor:
    """The features of all environments' images, end to end.

    Each shard of files is written whole or not at all, so an interrupted pass goes on where it
    stopped. Its name depends on the files' paths, sizes and times, the weights and the transform.
    """
    name, size, bands = inputs["frozen_backbone"], inputs["size"], inputs.get("bands")
    transform = f"{TRANSFORM}, {bands}" if bands else TRANSFORM
    folder = cache / f"{derive(name, size, transform, *map(checksum, weights.values())):016x}"
    shards = [paths[at : at + SHARD] for paths in envs for at in range(0, len(paths), SHARD)]
    files = [folder / f"{derive(*(str(stamp(p)) for p in shard)):016x}.npy" for shard in shards]
    parts = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError, EOFError):
            parts[file] = torch.from_numpy(np.load(file))
    if missing := [pair for pair in zip(files, shards, strict=True) if pair[0] not in parts]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = frozen_network(inputs, weights).to(device)
        for file, shard in progress("Extracting features", iterable=missing, unit="shard"):
            images = ImageInputs(shard, size, bands)
            batches = (images.read(rows, None) for rows in torch.arange(len(shard)).split(BATCH))
            parts[file] = torch.cat([network(batch.to(device)).cpu() for batch in batches])
            with replacing(file) as partial, partial.open("wb") as stream:
                np.save(stream, parts[file].numpy())
    return torch.cat([parts[file] for file in files])
