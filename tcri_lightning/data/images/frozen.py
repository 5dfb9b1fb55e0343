"""A pretrained backbone that is not trained on."""

import functools
from typing import Any

from torch import Tensor, nn

from tcri_lightning.backbones import find_backbone
from tcri_lightning.data.images.framing import image_shape
from tcri_lightning.errors import require

DEFAULT_CACHE = "~/.cache/tcri/features"
BATCH = 16


def _build(name: str, shape: list[int], args: dict[str, Any], download: bool) -> nn.Module:
    # The name may come from a stored file, and any other kind would be imported.
    require(name.startswith("timm/"), "frozen_backbone is timm/<name>.")
    return find_backbone(name, args).build(shape, 0, download)


@functools.lru_cache(maxsize=1)
def pretrained_weights(name: str, bands: int, size: int, file: str | None) -> dict[str, Tensor]:
    """A timm model's weights, from the hub or a file."""
    return _build(name, [bands, size, size], {"weights": file}, download=True).state_dict()


def frozen_network(inputs: dict[str, Any], weights: dict[str, Tensor]) -> nn.Module:
    """The backbone with these weights, ready for inference. Nothing is downloaded."""
    network = _build(inputs["frozen_backbone"], image_shape(inputs), {}, download=False)
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)
