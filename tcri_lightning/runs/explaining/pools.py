"""Images among which to look, of which only the chosen ones are ever read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.core.spec import Spec, Split
from tcri_lightning.data.inputs import NewData
from tcri_lightning.data.inputs.images import ImageFileInputs
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.rows import Rows
from tcri_lightning.data.site_labels import Labels
from tcri_lightning.models.network import apply_in_batches

Read = Callable[[Tensor], Tensor]


class Pool(NamedTuple):
    """Images by their number.

    Attributes:
        size: How many there are.
        y: Their targets as batches carry them, if they have labels.
        pictures: Reads their pixels.
        inputs: Reads what the networks take of them.
        origin: Gives one's environment, if that is known, and how the user finds it.
    """

    size: int
    y: Tensor | None
    pictures: Read
    inputs: Read
    origin: Callable[[int], tuple[str, str]]


def reads_pixels(spec: Spec) -> bool:
    """Whether a model takes images, itself or through a frozen backbone."""
    return len(spec["input_shape"]) == 3 or bool(spec["inputs"].get("frozen_backbone"))


def frozen_part(model: Algorithm) -> nn.Module:
    """What turns pixels into the networks' inputs."""
    if not model.spec["inputs"].get("frozen_backbone"):
        return nn.Identity()
    return ImageFileInputs(model.spec).module(model.frozen).to(model.device)


def split_pool(data: MultiEnvDataModule, split: Split) -> Pool | None:
    """A split's rows, an environment at a time, if the source has pictures of them."""
    names, envs = data.env_names(split), list(data.rows(split).values())
    if not envs or data.pictures(envs[0].subset(torch.tensor([0]))) is None:
        return None
    env = torch.repeat_interleave(torch.tensor(list(map(len, envs))))
    within = torch.cat([torch.arange(len(rows)) for rows in envs])

    def reader(read: Callable[[Rows], Tensor | None]) -> Read:
        def gather(numbers: Tensor) -> Tensor:
            homes = env[numbers]
            parts = [read(envs[at].subset(within[numbers[homes == at]])) for at in homes.unique()]
            joined = torch.cat([part for part in parts if part is not None])
            return joined[homes.argsort(stable=True).argsort()]

        return gather

    def origin(number: int) -> tuple[str, str]:
        at = int(env[number])
        return names[at], data.where(names[at], int(envs[at].positions[within[number]]))

    inputs = reader(lambda rows: rows.inputs(torch.arange(len(rows))))
    y = torch.cat([rows.y for rows in envs])
    return Pool(len(y), y, reader(data.pictures), inputs, origin)


def new_pool(new: NewData, labels: Labels | None, frozen: nn.Module) -> Pool:
    """New files or arrays. If some have labels, the others are left out."""
    x = new.images or torch.cat(list(new.batches))
    paths = list(new.carried.get("path", []))
    numbers = torch.arange(len(x) if isinstance(x, Tensor) else len(paths))
    y = None
    if labels and len(labels.rows):
        numbers, y = labels.rows, labels.y
    rows = Rows(x, numbers, numbers)

    def inputs(chosen: Tensor) -> Tensor:
        pixels = rows.inputs(chosen)
        return pixels if isinstance(frozen, nn.Identity) else apply_in_batches(frozen, pixels)

    def origin(number: int) -> tuple[str, str]:
        row = int(numbers[number])
        return "", str(paths[row]) if paths else f"index {row}"

    return Pool(len(rows), y, rows.inputs, inputs, origin)
