"""A frozen backbone's features of all of a source's images, computed once and kept on disk."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor, nn

from tcri_lightning.backbones.pretrained import streamline
from tcri_lightning.core.batches import join
from tcri_lightning.data.images.frozen import BATCH, frozen_network
from tcri_lightning.data.images.shards import Shard, Shards
from tcri_lightning.data.rows import Extracted, LazyInputs, checksum
from tcri_lightning.functional.looks import looks
from tcri_lightning.progress import progress
from tcri_lightning.seeds import derive

SHARD = 128
HALF_PRECISION_IMAGES = 1_000
"""From so many images on, the time saved is worth features that differ by a few percent."""
TRANSFORM = "antialiased, with looks"
"""Part of the cache's key. Change it whenever the same stamp would give other pixels or looks."""


def extract(
    images: LazyInputs,
    stamps: Sequence[object],
    inputs: dict[str, Any],
    weights: dict[str, Tensor],
    cache: Path,
    devices: Callable[[], list[torch.device]],
) -> Extracted:
    """Describe the images. Only those that the cache lacks are read.

    They are written a shard at a time, each whole or not at all, so an interrupted pass goes on
    where it stopped. Processes that want the same images from one cache share the work.

    Args:
        images: What reads them.
        stamps: For each image, a value whose text changes when its pixels do.
        inputs: The fitted preprocessing.
        weights: The backbone's.
        cache: The folder of all caches.
        devices: Says where to work, if there is any work. Several get a process each.
    """
    recipe = [str(inputs.get(key)) for key in ("frozen_backbone", "size", "bands", "framing")]
    folder = cache / f"{derive(TRANSFORM, *recipe, *map(checksum, weights.values())):016x}"
    shelf = Shards(folder, inputs.get("half_precision", False))
    keys = np.array([derive(str(stamp)) for stamp in stamps])
    shards = shelf.stored(keys)
    wanted, first = np.unique(keys, return_index=True)
    have = np.concatenate([keys[:0], *(shard["keys"] for shard in shards)])
    if len(missing := np.sort(first[~np.isin(wanted, have)])):
        parts = [missing[at : at + SHARD] for at in range(0, len(missing), SHARD)]
        work, places = _Work(images, inputs, weights, shelf, keys, parts), devices()
        if len(places) == 1:
            shards += work.run(places[0])
        else:
            jobs = [delayed(work.share)(place, at == 0) for at, place in enumerate(places)]
            # Idle processes would keep their devices' memory from the ranks that train.
            Parallel(len(jobs), max_nbytes=None, idle_worker_timeout=1)(jobs)
            shards = shelf.stored(keys)
    found = join([{k: torch.from_numpy(v) for k, v in shard.items()} for shard in shards])
    rows = {key: at for at, key in enumerate(found.pop("keys").tolist())}
    order = torch.tensor([rows[key] for key in keys.tolist()])
    features = found.pop("features")[order]
    return Extracted(images, features, {name: each[order] for name, each in found.items()})


@dataclass(frozen=True)
class _Work:
    """The shards that are missing. Each of the `parts` lists one's images."""

    images: LazyInputs
    inputs: dict[str, Any]
    weights: dict[str, Tensor]
    shelf: Shards
    keys: np.ndarray
    parts: list[np.ndarray]

    def share(self, device: torch.device, shown: bool) -> None:
        """`run`, without sending the shards back from a process."""
        self.run(device, shown)

    def run(self, device: torch.device, shown: bool = True) -> list[Shard]:
        """All of them, once this process has done what no other does."""
        half = self.shelf.rounded and has_bfloat16(device)
        network = functools.cache(lambda: self._network(device, half))
        total = sum(map(len, self.parts))
        bar = progress("Extracting features", total=total, unit="image", disable=not shown)

        def make(at: int) -> Shard:
            described = []
            for rows in torch.from_numpy(self.parts[at]).split(BATCH):
                batch = self.images.read(rows, None)
                with torch.autocast(device.type, torch.bfloat16, enabled=half):
                    features = network()(batch.to(device))
                described.append(looks(batch) | {"features": features.float().cpu()})
                bar.update(len(rows))
            return {name: values.numpy() for name, values in join(described).items()}

        shards, done = [], 0
        with bar:
            for shard in self.shelf.fill([self.keys[part] for part in self.parts], make):
                shards.append(shard)
                done += len(shard["keys"])
                bar.update(done - bar.n)
        return shards

    def _network(self, device: torch.device, half: bool) -> nn.Module:
        network = frozen_network(self.inputs, self.weights)
        streamline(network, cpu_bfloat16=half and device.type == "cpu")
        return network.to(device).to(memory_format=torch.channels_last)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in it. Emulation is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
