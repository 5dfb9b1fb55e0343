"""Datasets whose items are whole batches, and the sampler that walks them."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from tcri_lightning.core.batches import EnvBatch, FoldBatch, Stacked, Step, join
from tcri_lightning.data.rows import Rows
from tcri_lightning.seeds import derive

BLOCK_BATCHES = 16
"""The least that an environment shuffles at a time, and the most that is read ahead."""
AHEAD_VALUES = 2**22
_FIELDS = ("y", "folds", "beliefs", "offsets")


class Steps(Dataset[Step]):
    """Item `n` is training step `n`: one full batch from each of `at_once` environments.

    Each environment is an endless stream of shuffles, so its rows are used equally often. Rows
    are a pure function of seed, environment and step, and each rank takes its slice of them.
    Environments that do not all fit in a step take turns, in a new order each round.

    Small inputs that are the same at every reading are read some rounds ahead, so that a step
    costs one look-up however many environments it has.
    """

    def __init__(
        self,
        envs: dict[str, Rows],
        batch_size: int,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        at_once: int | None = None,
    ) -> None:
        self.envs, self.batch_size, self.seed = envs, batch_size, seed
        self.share = slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
        self.names, self.at_once = list(envs), at_once or len(envs)
        self._round = -1, np.arange(0)
        self._blocks: dict[str, tuple[int, NDArray[Any]]] = {}
        self._ahead, self._held = self._rounds_ahead(), (-1, list[Tensor | None]())

    def _rounds_ahead(self) -> int:
        if not all(isinstance(rows.x, Tensor) or rows.x.fixed for rows in self.envs.values()):
            return 0
        x, fields = self._read(self.names[0], np.zeros(1, np.int64), None)
        width: int = sum(each.numel() for each in (x, *fields) if each is not None)
        return min(BLOCK_BATCHES, AHEAD_VALUES // (len(self.names) * self.batch_size * width))

    def __getitem__(self, step: int) -> Step:
        number, turn = divmod(step, math.ceil(len(self.envs) / self.at_once))
        due = self._due(number, turn)
        names = [self.names[at] for at in due.tolist()]
        if not self._ahead:
            read = [self._read(n, self._rows(n, number, 1), self._seeds(n, step)) for n in names]
            inputs, fields = zip(*read, strict=True)
            return Step(Stacked(names, list(inputs), *_stacked(fields)))
        span, at = divmod(number, self._ahead)
        if self._held[0] != span:
            self._held = span, self._read_ahead(span * self._ahead)
        places = torch.from_numpy(due * self._ahead + at)
        taken: list[Any] = [v if v is None else v.index_select(0, places) for v in self._held[1]]
        return Step(Stacked(names, *taken))

    def _read_ahead(self, first: int) -> list[Tensor | None]:
        """The inputs and fields of some rounds, each of shape (environments * rounds, rows)."""
        read = (self._read(name, self._rows(name, first, self._ahead), None) for name in self.names)
        return [
            v if v is None else v.unflatten(1, (self._ahead, -1)).flatten(0, 1)
            for v in _stacked([x, *fields] for x, fields in read)
        ]

    def _read(self, name: str, places: NDArray[Any], seeds: Tensor | None) -> tuple[Any, list[Any]]:
        rows, picked = self.envs[name], torch.from_numpy(places)
        fields = (getattr(rows, field) for field in _FIELDS)
        own = [values if values is None else values.index_select(0, picked) for values in fields]
        return rows.inputs(picked, seeds), own

    def _seeds(self, name: str, step: int) -> Tensor:
        return (derive(self.seed, name, step) + torch.arange(self.batch_size))[self.share]

    def _due(self, number: int, turn: int) -> NDArray[Any]:
        """The environments of a round's turn. The last turn is filled up from the first."""
        if self.at_once == len(self.names):
            return np.arange(self.at_once)
        if self._round[0] != number:
            rng = np.random.default_rng(derive(self.seed, "environments", number))
            self._round = number, rng.permutation(len(self.names))
        due = self._round[1].take(turn * self.at_once + np.arange(self.at_once), mode="wrap")
        return np.sort(due)

    def _rows(self, name: str, first: int, rounds: int) -> NDArray[Any]:
        """This rank's rows of an environment in some rounds, end to end."""
        size, count = len(self.envs[name]), rounds * self.batch_size
        shuffles = math.ceil(BLOCK_BATCHES * self.batch_size / size)
        block, start = divmod(first * self.batch_size, shuffles * size)
        picked = self._block(name, block, shuffles)[start : start + count]
        if missing := count - len(picked):
            picked = np.concatenate([picked, self._block(name, block + 1, shuffles)[:missing]])
        return picked.reshape(rounds, -1)[:, self.share].ravel()

    def _block(self, name: str, block: int, shuffles: int) -> NDArray[Any]:
        """Several shuffles end to end, since a small environment needs many for one batch."""
        if name not in self._blocks or self._blocks[name][0] != block:
            rng = np.random.default_rng(derive(self.seed, "order", name, block))
            size, weights = len(self.envs[name]), self.envs[name].weights
            if weights is None:
                rows = rng.permuted(np.tile(np.arange(size), (shuffles, 1)), axis=1).ravel()
            else:
                rows = rng.choice(size, shuffles * size, p=(weights / weights.sum()).numpy())
            self._blocks[name] = block, rows
        return self._blocks[name][1]


def _stacked(envs: Iterable[list[Any]]) -> list[Any]:
    """Each of the environments' fields as one tensor, or None."""
    return [None if each[0] is None else torch.stack(each) for each in zip(*envs, strict=True)]


class Pages(Dataset[EnvBatch | FoldBatch]):
    """All environments end to end, in batches. Ranks get equally many, padded with `env` -1."""

    def __init__(self, envs: dict[str, Rows], size: int, rank: int = 0, ranks: int = 1) -> None:
        self.envs, self.size, self.rank, self.ranks = list(envs.values()), size, rank, ranks
        self.env_names = list(envs)
        folds = [rows.folds for rows in self.envs if rows.folds is not None]
        self.folds = torch.cat(folds) if folds else None
        self.ends: list[int] = np.cumsum([len(rows) for rows in self.envs]).tolist()

    def __len__(self) -> int:
        return math.ceil(self.ends[-1] / (self.size * self.ranks))

    def __getitem__(self, page: int) -> EnvBatch | FoldBatch:
        start = (page * self.ranks + self.rank) * self.size
        padding = start >= self.ends[-1]
        start, stop = (0, 1) if padding else (start, start + self.size)
        x, y, env = self.read(start, stop)
        env = torch.tensor([-1]) if padding else env
        if self.folds is None:
            return EnvBatch(x, y, env)
        return FoldBatch(x, y, self.folds[start:stop], env)

    def read(self, start: int, stop: int) -> EnvBatch:
        """The rows between two places."""
        parts = []
        for index, (rows, end) in enumerate(zip(self.envs, self.ends, strict=True)):
            first = end - len(rows)
            if first < stop and start < end:
                picked = torch.arange(max(start, first), min(stop, end)) - first
                parts.append((rows.inputs(picked), rows.y[picked], torch.full_like(picked, index)))
        x, y, env = zip(*parts, strict=True)
        return EnvBatch(join(x), torch.cat(y), torch.cat(env))


class Counter(DistributedSampler[int]):
    """Counts `length` numbers from wherever `start()` says when iteration begins.

    The datasets above shard themselves. Being a DistributedSampler stops any Trainer from
    replacing this with one that would shard them again.
    """

    def __init__(self, length: int, start: Callable[[], int] = int) -> None:
        self.length, self.start = length, start

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        start = self.start()
        return iter(range(start, start + self.length))
