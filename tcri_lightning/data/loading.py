"""Datasets whose items are whole batches, and the sampler that walks them."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from tcri_lightning.core.batches import Batch, EnvBatch, join
from tcri_lightning.data.rows import Rows
from tcri_lightning.seeds import derive


class Steps(Dataset[dict[str, Batch]]):
    """Item `n` is training step `n`: one full batch per environment.

    Each environment is an endless stream of shuffles, so its rows are used equally often. Rows
    are a pure function of seed, environment and step, and each rank takes its slice of them.
    """

    def __init__(
        self, envs: dict[str, Rows], batch_size: int, seed: int, rank: int = 0, ranks: int = 1
    ) -> None:
        self.envs, self.batch_size, self.seed = envs, batch_size, seed
        self.share = slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
        self._blocks: dict[str, tuple[int, Tensor]] = {}

    def __getitem__(self, step: int) -> dict[str, Batch]:
        batches = {}
        for name, rows in self.envs.items():
            picked, seeds = self._rows(name, step)[self.share], None
            if not isinstance(rows.x, Tensor):
                seeds = (derive(self.seed, name, step) + torch.arange(self.batch_size))[self.share]
            batches[name] = Batch(rows.inputs(picked, seeds), rows.y.index_select(0, picked))
        return batches

    def _rows(self, name: str, step: int) -> Tensor:
        size = len(self.envs[name])
        shuffles = math.ceil(16 * self.batch_size / size)
        block, start = divmod(step * self.batch_size, shuffles * size)
        picked = self._block(name, block, shuffles)[start : start + self.batch_size]
        if missing := self.batch_size - len(picked):
            picked = torch.cat([picked, self._block(name, block + 1, shuffles)[:missing]])
        return picked

    def _block(self, name: str, block: int, shuffles: int) -> Tensor:
        """Several shuffles end to end, since a small environment needs many for one batch."""
        if name not in self._blocks or self._blocks[name][0] != block:
            rng = np.random.default_rng(derive(self.seed, "order", name, block))
            size, weights = len(self.envs[name]), self.envs[name].weights
            if weights is None:
                rows = rng.permuted(np.tile(np.arange(size), (shuffles, 1)), axis=1).ravel()
            else:
                rows = rng.choice(size, shuffles * size, p=(weights / weights.sum()).numpy())
            self._blocks[name] = block, torch.from_numpy(rows)
        return self._blocks[name][1]


class Pages(Dataset[EnvBatch]):
    """All environments end to end, in batches. Ranks get equally many, padded with `env` -1."""

    def __init__(self, envs: dict[str, Rows], size: int, rank: int = 0, ranks: int = 1) -> None:
        self.envs, self.size, self.rank, self.ranks = list(envs.values()), size, rank, ranks
        self.env_names = list(envs)
        self.ends: list[int] = np.cumsum([len(rows) for rows in self.envs]).tolist()

    def __len__(self) -> int:
        return math.ceil(self.ends[-1] / (self.size * self.ranks))

    def __getitem__(self, page: int) -> EnvBatch:
        start = (page * self.ranks + self.rank) * self.size
        if start >= self.ends[-1]:
            return self._read(0, 1)._replace(env=torch.tensor([-1]))
        return self._read(start, start + self.size)

    def _read(self, start: int, stop: int) -> EnvBatch:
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
