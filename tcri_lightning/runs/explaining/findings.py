"""All that `tcri explain` finds out about a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.inputs import Request, inputs_of
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.site_labels import find_labels
from tcri_lightning.errors import listing, require
from tcri_lightning.progress import slow_progress
from tcri_lightning.runs.explaining import saliency
from tcri_lightning.runs.explaining.columns import column_shares, shuffled_rows
from tcri_lightning.runs.explaining.galleries import (
    Gallery,
    find_galleries,
    shown_numbers,
    target_names,
    wanted_outputs,
)
from tcri_lightning.runs.explaining.networks import shown_networks
from tcri_lightning.runs.explaining.pools import (
    Pool,
    frozen_part,
    new_pool,
    reads_pixels,
    split_pool,
)
from tcri_lightning.runs.explaining.thumbnails import thumbnails

MIN_ROWS = 10


class Picture(NamedTuple):
    """A thumbnail, its environment if that is known, and how the user finds the image."""

    image: Image.Image
    env: str
    where: str


@dataclass
class Findings:
    """What a model's networks rely on. Each entry by network has the predictor first.

    Attributes:
        rows: How many rows or images were looked at.
        notes: What reading them inferred or left out.
        reliance: By network, each column's or band's share of the change in its outputs.
        labelled: Whether images are grouped by their labels, and not by the predictions.
        galleries: By network, its highest and lowest images of each class.
        pictures: Those images, by their number.
        subjects: The images that have saliency maps.
        maps: By network, how far covering each cell lowers its score, (subjects, height, width).
    """

    rows: int
    notes: list[str]
    reliance: dict[str, dict[str, float]] = field(default_factory=dict)
    labelled: bool = True
    galleries: dict[str, list[Gallery]] = field(default_factory=dict)
    pictures: dict[int, Picture] = field(default_factory=dict)
    subjects: list[saliency.Subject] = field(default_factory=list)
    maps: dict[str, Tensor] = field(default_factory=dict)


def examine(
    model: Algorithm, source: Request | MultiEnvDataModule, classes: Sequence[Any], target: str
) -> Findings:
    """Look at new rows, or at a data source's validation rows. A manifest may have `target`."""
    require(model.built, "This model is untrained. Fit it, or load a run.")
    spec, shape = model.spec, model.spec["input_shape"]
    require(
        len(shape) in (1, 3),
        "explain takes tables, flat arrays and images of shape [bands, height, width]. This "
        f"model's inputs have {f'the shape {shape}' if shape else 'no fixed shape'}.",
    )
    require(reads_pixels(spec) or not classes, "classes chooses galleries, which need images.")
    if reads_pixels(spec):
        return _examine_images(model, source, wanted_outputs(model.task, classes), target)
    count = shuffled_rows(shape[0])
    if isinstance(source, Request):
        inputs = inputs_of(spec)
        new = inputs.read(source)
        x, notes = torch.cat(list(new.batches)), list(new.notes)
        drawn = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:count]
        x = inputs.module(model.frozen)(x[drawn])
    else:
        notes = _adopt(source, model)
        x = torch.cat([page.x for page in source.sample_pages("val", count)])
    require(
        len(x) >= MIN_ROWS,
        f"Reliance is found by shuffling rows, which takes {MIN_ROWS} or more, and not {len(x)}. "
        "Give a larger --input.",
    )
    columns = spec["columns"] or [f"input {at}" for at in range(shape[0])]
    networks = shown_networks(model).items()
    return Findings(len(x), notes, {name: column_shares(own, x, columns) for name, own in networks})


def _adopt(data: MultiEnvDataModule, model: Algorithm) -> list[str]:
    """Have a source serve rows as the model takes them, and return any note on those."""
    data.use_spec(model.spec, model.frozen)
    if data.same_training_rows():
        return []
    return ["These are not the rows that the run was validated on, so it may have trained on some."]


def _examine_images(
    model: Algorithm, source: Request | MultiEnvDataModule, wanted: list[int], target: str
) -> Findings:
    saliency.captum()
    spec, task, frozen = model.spec, model.task, frozen_part(model)
    pool: Pool | None
    if isinstance(source, Request):
        new = inputs_of(spec).read(source)
        labels = find_labels(spec, source, [target], needed=False)
        pool, notes = new_pool(new, labels, frozen), [*new.notes, *(labels.notes if labels else [])]
        if labels and pool.size < labels.total:
            notes.append(f"Left out {labels.total - pool.size:,} image(s) without a label.")
        size = inputs_of(spec).example()[0].numel()
    else:
        notes = _adopt(source, model)
        pool, size = split_pool(source, "val"), math.prod(spec["input_shape"])
    require(pool, "This data source has no pictures of its validation rows. Give --input.")
    assert pool is not None
    networks, names = shown_networks(model), target_names(task)
    galleries, rows = find_galleries(
        task, networks, pool, size, wanted, lambda each: slow_progress("Scoring", iterable=each)
    )
    shown = {gallery.output for gallery in next(iter(galleries.values()))}
    absent = listing(names[at] for at in wanted or range(task.outputs) if at not in shown)
    require(shown, f"None of these images is of {absent}, so there is nothing to show.")
    if absent:
        notes.append(f"Not shown: {absent}.{'' if wanted else ' --classes chooses others.'}")
    small = thumbnails(pool, shown_numbers(galleries))
    pictures = {number: Picture(image, *pool.origin(number)) for number, image in small.items()}
    found = Findings(rows, notes, {}, pool.y is not None, galleries, pictures)
    _add_saliency(found, model, networks, frozen, pool)
    return found


def _add_saliency(
    found: Findings, model: Algorithm, networks: dict[str, nn.Module], frozen: nn.Module, pool: Pool
) -> None:
    found.subjects = saliency.subjects(found.galleries)
    images = pool.pictures(torch.tensor([subject.number for subject in found.subjects]))
    coverer = saliency.Coverer(model.task, networks, frozen, images)
    names, maps, bands = coverer.band_names(), [], []
    for at, subject in enumerate(slow_progress("Covering", iterable=found.subjects)):
        maps.append(coverer.patches(at, subject.output))
        if names:
            bands.append(coverer.bands(at, subject.output))
    found.maps = dict(zip(networks, torch.stack(maps, 1), strict=True))
    if names:
        changes = torch.stack(bands).square().sum(0)
        shares = changes / changes.sum(1, keepdim=True).clamp_min(1e-30)
        for network, own in zip(networks, shares.tolist(), strict=True):
            found.reliance[network] = dict(zip(names, own, strict=True))
