"""The images that each network scores highest and lowest within a class.

Images of one class differ only in what is beside the point. So if a network's two ends differ in
one visible thing, the network reads that thing.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcri_lightning.core.tasks import Task
from tcri_lightning.core.tasks.imbalance import spelling
from tcri_lightning.errors import require, unknown
from tcri_lightning.functional import residuals, target_design
from tcri_lightning.models.network import apply_in_batches
from tcri_lightning.runs.explaining.pools import Pool

MAX_GROUPS = 10
SHOWN = 6
"""Images at each end."""
INPUT_VALUES, LEAST_ROWS, MOST_ROWS = 2**24, 200, 2_000
BATCH = 32


class Group(NamedTuple):
    """Rows that are alike in their target, and the output that speaks for it."""

    title: str
    output: int
    members: Tensor


class Shown(NamedTuple):
    """An image's number in its pool, and a network's prediction for it, in words."""

    number: int
    score: str


class Gallery(NamedTuple):
    """One network's two ends of one group, each from its most extreme image on."""

    title: str
    output: int
    highest: list[Shown]
    lowest: list[Shown]


def target_names(task: Task) -> list[str]:
    """What each output stands for."""
    return list(map(str, task.classes or getattr(task, "parts", ["target"])))


def wanted_outputs(task: Task, names: Sequence[Any]) -> list[int]:
    """The outputs of some classes or targets."""
    known = target_names(task)
    require(task.outputs > 1 or not names, "This model predicts one number, and has no classes.")
    require(len(names) <= MAX_GROUPS, f"A page shows at most {MAX_GROUPS} classes.")
    places = {spelling(name): at for at, name in enumerate(known)}
    places |= {name: at for at, name in enumerate(known)}
    found = [places.get(str(name), places.get(spelling(name))) for name in names]
    if None in found:
        raise unknown("class or target", str(names[found.index(None)]), known)
    return [at for at in dict.fromkeys(found) if at is not None]


def evidence(task: Task, outputs: Tensor, at: int) -> Tensor:
    """What outputs say for one class or target: its log-odds, or the standardised number."""
    if not task.classes:
        return outputs[..., at]
    others = torch.cat([outputs[..., :at], outputs[..., at + 1 :]], -1)
    return outputs[..., at] - others.logsumexp(-1)


def find_groups(task: Task, y: Tensor, wanted: Sequence[int] = ()) -> list[Group]:
    """The wanted or else the largest classes, each of several targets, or a number's thirds."""
    names = target_names(task)
    if task.regression and task.outputs == 1:
        thirds = [part for part in y.argsort(stable=True).tensor_split(3) if len(part)]
        return [Group(f"{y[part[0]]:.4g} to {y[part[-1]]:.4g}", 0, part) for part in thirds]
    members = [
        (y == at if task.classes else y[:, at].isfinite() if task.regression else y[:, at] > 0)
        for at in range(task.outputs)
    ]
    largest = sorted(range(task.outputs), key=lambda at: -int(members[at].sum()))[:MAX_GROUPS]
    chosen = [at for at in wanted or sorted(largest) if members[at].any()]
    return [Group(names[at], at, members[at].nonzero()[:, 0]) for at in chosen]


def _predicted(task: Task, outputs: Tensor) -> Tensor:
    """A network's own targets, which stand in for missing labels."""
    predictions = task.decode(outputs)
    if task.regression:
        return predictions
    each: Any = task.singles(predictions).values()
    return torch.stack([part.decide(own) for part, own in each], 1).squeeze(1)


def find_galleries(
    task: Task,
    networks: Mapping[str, nn.Module],
    pool: Pool,
    input_size: int,
    wanted: Sequence[int] = (),
    watch: Callable[[Any], Iterable[Tensor]] = iter,
) -> tuple[dict[str, list[Gallery]], int]:
    """Each network's galleries, and the number of images that were scored for them.

    Args:
        task: The model's.
        networks: By name, with the predictor first.
        pool: The images.
        input_size: The values of an input. The more there are, the fewer images are scored.
        wanted: The classes or targets to show. By default the largest.
        watch: Wraps the batches, to show progress.
    """
    budget = min(MOST_ROWS, max(LEAST_ROWS, INPUT_VALUES // input_size))
    generator = torch.Generator().manual_seed(0)

    def some(numbers: Tensor, count: int) -> Tensor:
        return numbers[torch.randperm(len(numbers), generator=generator)[:count]]

    groups = [] if pool.y is None else find_groups(task, pool.y, wanted)
    drawn = [some(group.members, math.ceil(budget / len(groups))) for group in groups]
    numbers = torch.cat(drawn or [some(torch.arange(pool.size), budget)]).unique()
    parts = [
        torch.stack([apply_in_batches(network, x) for network in networks.values()])
        for x in map(pool.inputs, watch(numbers.split(BATCH)))
    ]
    outputs = dict(zip(networks, torch.cat(parts, 1), strict=True))
    y = None if pool.y is None else pool.y[numbers]
    if y is None:
        groups = find_groups(task, _predicted(task, next(iter(outputs.values()))), wanted)
    else:
        groups = [
            g._replace(members=torch.isin(numbers, g.members).nonzero()[:, 0]) for g in groups
        ]
    found = {
        name: [_gallery(task, group, own, y, numbers) for group in groups]
        for name, own in outputs.items()
    }
    return found, len(numbers)


def _gallery(
    task: Task, group: Group, outputs: Tensor, y: Tensor | None, numbers: Tensor
) -> Gallery:
    rows, at = group.members, group.output
    scores = evidence(task, outputs[rows], at)
    predictions = task.decode(outputs[rows]).reshape(len(rows), -1)[:, at].tolist()
    words = [f"{value:.4g}" if task.regression else f"{value:.0%}" for value in predictions]
    if task.regression and y is not None:
        # What a network makes of the target itself would fill the ends with its extremes.
        truth = y[rows].reshape(len(rows), -1)[:, at].double()
        scores = residuals(scores[:, None], target_design(truth - truth.mean()))[:, 0]
        words = [f"{word} for {value:.4g}" for word, value in zip(words, truth, strict=True)]
    order = scores.argsort(descending=True, stable=True).tolist()
    shown = [Shown(int(numbers[rows[place]]), words[place]) for place in order]
    half = math.ceil(len(shown) / 2)
    return Gallery(group.title, at, shown[:half][:SHOWN], shown[half:][::-1][:SHOWN])


def shown_numbers(galleries: Mapping[str, list[Gallery]]) -> list[int]:
    """Every image in some galleries, once."""
    each = [gallery for own in galleries.values() for gallery in own]
    return sorted({shown.number for g in each for shown in (*g.highest, *g.lowest)})
