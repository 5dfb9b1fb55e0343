"""The `looks` of all the images that a model may learn from."""

import torch
from torch import Tensor

from tcri_lightning.core.batches import join
from tcri_lightning.core.spec import FEATURES, Appearance
from tcri_lightning.data.rows import Extracted, Rows
from tcri_lightning.functional.looks import looks
from tcri_lightning.progress import slow_progress


def appearance(splits: list[dict[str, Rows]], extracted: Extracted | None, page: int) -> Appearance:
    """How some splits' images look, end to end. Sites are numbered as they first appear.

    Args:
        splits: Rows by environment.
        extracted: What a frozen network's pass has stored. Without it, the images are read.
        page: How many images to read at once.
    """
    named = [pair for envs in splits for pair in envs.items()]
    parts, sites = [rows for _, rows in named], list(dict(named))
    if extracted:
        at = torch.cat([rows.positions for rows in parts])
        views = {name: each[at] for name, each in extracted.looks.items()}
        views[FEATURES] = extracted.features[at][:, None]
    else:
        views = _read(parts, page)
    env = torch.cat([torch.full([len(rows)], sites.index(name)) for name, rows in named])
    groups = [rows.groups for rows in parts if rows.groups is not None]
    cluster = torch.cat(groups) if len(groups) == len(parts) else None
    return Appearance(views, torch.cat([rows.y for rows in parts]), env, cluster)


def _read(parts: list[Rows], page: int) -> dict[str, Tensor]:
    pages = [(rows, at) for rows in parts for at in torch.arange(len(rows)).split(page)]
    # A user's Dataset may augment at random, and every rank and attempt must find the same.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        shown = slow_progress("Looking at the images", iterable=pages)
        views: dict[str, Tensor] = join([looks(rows.inputs(at)) for rows, at in shown])
    return views
