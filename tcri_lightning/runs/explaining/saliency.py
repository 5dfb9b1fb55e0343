"""Which parts of an image move each network's score, found by covering them in turn.

Covering needs no gradient, so it suits every network. It also finds a corner tag that a pretrained
network's gradients are too noisy to show.
"""

import itertools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tcri_lightning.core.tasks import Task
from tcri_lightning.errors import import_extra
from tcri_lightning.models.network import apply_in_batches
from tcri_lightning.runs.explaining.galleries import Gallery, evidence
from tcri_lightning.runs.explaining.thumbnails import has_bands_last

IMAGES = 12
CELLS = 7
"""A side's cells. A patch covers two by two, and moves by one."""
MAX_BAND_GROUPS = 16
BATCH = 12
FOR, AGAINST = (214, 47, 39), (33, 102, 202)


class Subject(NamedTuple):
    """An image of a pool, and the class or target whose score is traced."""

    number: int
    title: str
    output: int


def captum() -> ModuleType:
    """Captum's attribution methods."""
    return import_extra("captum.attr", "images")


def subjects(galleries: Mapping[str, list[Gallery]]) -> list[Subject]:
    """The most extreme images of the specific branch, or without one of the predictor."""
    own = galleries.get("specific") or next(iter(galleries.values()))
    ends = [
        [Subject(shown.number, gallery.title, gallery.output) for shown in end]
        for gallery in own
        for end in (gallery.highest, gallery.lowest)
    ]
    in_turn = [subject for turn in itertools.zip_longest(*ends) for subject in turn if subject]
    return sorted(in_turn[:IMAGES], key=[subject for end in ends for subject in end].index)


class Coverer:
    """Covers parts of images with their mean colour, and measures how each network's score falls.

    Args:
        task: The model's.
        networks: They all see the same covered images, so a frozen backbone runs once.
        frozen: What turns pixels into their inputs.
        images: Those that are to be traced.
    """

    def __init__(
        self, task: Task, networks: Mapping[str, nn.Module], frozen: nn.Module, images: Tensor
    ) -> None:
        self.task, self.networks, self.frozen = task, networks, frozen
        self.bands_last, self.dtype = has_bands_last(images), images.dtype
        self.images = (images.movedim(-1, 1) if self.bands_last else images).float()
        self.fill = self.images.mean((0, 2, 3), keepdim=True)

    def _falls(self, at: int, output: int, shape: list[int], window: list[int]) -> Tensor:
        """Slide a window over a grid of (bands, height, width) cells. Networks come first."""
        image = self.images[at : at + 1]

        def scores(kept: Tensor) -> Tensor:
            kept = nn.functional.interpolate(kept[:, None], image.shape[1:], mode="nearest-exact")
            x = torch.where(kept[:, 0] > 0, image, self.fill).to(self.dtype)
            x = x.movedim(1, -1) if self.bands_last else x
            if not isinstance(self.frozen, nn.Identity):
                x = apply_in_batches(self.frozen, x)
            each = [apply_in_batches(network, x) for network in self.networks.values()]
            return evidence(self.task, torch.stack(each, 1), output).float()

        occlusion = captum().Occlusion(scores)
        falls: Tensor = occlusion.attribute(
            torch.ones(1, *shape), tuple(window), perturbations_per_eval=BATCH
        )
        return falls

    def patches(self, at: int, output: int) -> Tensor:
        """How much each cell of an image speaks for an output, (networks, height, width)."""
        cells = [min(CELLS, side) for side in self.images.shape[2:]]
        window = [2 if side == CELLS else 1 for side in cells]
        return self._falls(at, output, [1, *cells], [1, *window])[:, 0]

    def band_names(self) -> list[str]:
        """The bands, counted from 1, that `bands` covers together. Pictures have none."""
        count = self.images.shape[1]
        groups = min(count, MAX_BAND_GROUPS) if count > 3 else 0
        homes = [math.floor((band + 0.5) * groups / count) for band in range(count)]
        spans = [(homes.index(at) + 1, homes.index(at) + homes.count(at)) for at in range(groups)]
        return [f"band {a}" if a == b else f"bands {a} to {b}" for a, b in spans]

    def bands(self, at: int, output: int) -> Tensor:
        """The same of whole bands, (networks, bands)."""
        return self._falls(at, output, [len(self.band_names()), 1, 1], [1, 1, 1]).flatten(1)


def scaled(maps: Tensor) -> Tensor:
    """One network's maps from -1 to 1. Its weaker ones stay pale."""
    peaks = maps.abs().amax((1, 2), keepdim=True)
    return maps / peaks.maximum(peaks.median()).clamp_min(1e-9)


def usual(maps: Tensor) -> Tensor:
    """The mean size of one network's maps, from 0 at its least to 1."""
    mean = scaled(maps).abs().mean(0)
    mean = mean - mean.min()
    return mean / mean.max().clamp_min(1e-9)


def overlay(picture: Image.Image, heat: Tensor) -> Image.Image:
    """A picture in grey, under red where it speaks for the score and blue where against."""
    cells = Image.fromarray(heat.float().numpy()).resize(picture.size, Image.Resampling.BICUBIC)
    values = np.asarray(cells).clip(-1, 1)[..., None]
    grey = 135 + 0.45 * np.asarray(picture).max(-1, keepdims=True)
    mixed = grey + 0.85 * np.abs(values) * (np.where(values > 0, FOR, AGAINST) - grey)
    return Image.fromarray(mixed.astype(np.uint8))
