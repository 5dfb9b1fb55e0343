"""Batches, pages and samples of rows that have been split."""

import math
import signal
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tcri_lightning.core.batches import EnvBatch, FoldBatch, Parts
from tcri_lightning.core.spec import Serving, Spec, Split
from tcri_lightning.data import epochs
from tcri_lightning.data.loading import Counter, Pages, Steps
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import require
from tcri_lightning.seeds import derive

SMALL_BATCH = 32
FORMAT_1_BATCH = 256


class ServesRows(LightningDataModule):
    """The half of `MultiEnvDataModule` that a Trainer and a model draw from."""

    seed: int
    num_workers: int
    objections: list[str]
    _batch_size: int | None
    _serving = Serving()

    @property
    def spec(self) -> Spec:
        """The sizes, classes and preprocessing of the data."""
        raise NotImplementedError

    def rows(self, split: Split) -> dict[str, Rows]:
        """A split's rows by environment."""
        raise NotImplementedError

    def folded(self, most: int) -> dict[str, Rows]:
        """All rows of the training environments in at most so many folds, if they are few."""
        raise NotImplementedError

    def serve(self, serving: Serving) -> None:
        """Serve rows as a model wants them."""
        self._serving = serving

    def served(self, split: Split) -> dict[str, Rows]:
        """The rows that a split's loader draws from. Cross-fitted ones both train and validate."""
        return (split != "test" and self.folded(self._serving.folds)) or self.rows(split)

    @property
    def folds(self) -> int:
        """The number of folds in which rows are cross-fitted, or 0."""
        each = [rows.folds for rows in self.served("train").values() if rows.folds is not None]
        return max((int(folds.max()) + 1 for folds in each), default=0)

    def check_test(self) -> None:
        """Refuse held-out environments that cannot be scored."""
        require(self.rows("test"), "No environment is held out. Name some in test_envs.")
        require(not self.objections, "\n".join(self.objections))

    def env_names(self, split: Split) -> list[str]:
        """A split's environments, in the order that `EnvBatch.env` indexes."""
        return list(self.rows(split))

    @property
    def batch_size(self) -> int:
        """Rows per environment in each step."""
        shape = self.spec["input_shape"]
        if self._batch_size or not shape or math.prod(shape) > 10_000:
            return self._batch_size or SMALL_BATCH
        if self.spec.get("migrated"):
            return FORMAT_1_BATCH
        # A power of two, so that devices can share it.
        share: int = 2 ** round(math.log2(self._serving.rows / self.step_envs))
        return max(share, self._placement()[1])

    @property
    def step_envs(self) -> int:
        """The environments in each step: all of them, if the user has set `batch_size`."""
        count = len(self.rows("train"))
        fixed = self._batch_size or self.spec.get("migrated")
        return count if fixed else min(count, self._serving.envs)

    @property
    def train_rows(self) -> int:
        """The number of training rows in all environments."""
        return sum(map(len, self.rows("train").values()))

    def _drawn(self, rows: int, envs: dict[str, Rows] | None = None) -> dict[str, Rows]:
        envs = envs or self.rows("train")
        generator = torch.Generator().manual_seed(derive(self.seed, "sample"))
        share = max(rows // len(envs), 8)
        return {
            name: env.subset(torch.randperm(len(env), generator=generator)[:share])
            for name, env in envs.items()
        }

    def sample_groups(self, rows: int) -> Tensor | None:
        """The group of each row of `train_sample`, if rows have groups."""
        return _groups(self._drawn(rows))

    def groups(self, split: Split) -> Tensor | None:
        """The group of each of a split's rows, ordered as the devices' `pages` are gathered."""
        groups = _groups(self.served(split))
        if groups is None:
            return None
        page = torch.arange(len(groups)) // self._page_size()
        return groups[(page % self._placement()[1]).argsort(stable=True)]

    def sample_cells(self, rows: int) -> dict[str, Tensor]:
        """The rows of `train_sample` in the user's own units, with NaN for gaps, by column.

        Empty if the inputs are those values already.
        """
        return {}

    def train_sample(self, rows: int) -> EnvBatch:
        """About this many training rows at most, shared equally, and the same on every call."""
        drawn = self._drawn(rows)
        if self.spec["input_shape"]:
            return Pages(drawn, 1).read(0, sum(map(len, drawn.values())))
        pages = Pages(drawn, self.batch_size)
        x, y, env = zip(*(pages[at] for at in range(len(pages))), strict=True)
        parts = Parts(part for page in x for part in (page if isinstance(page, Parts) else [page]))
        return EnvBatch(parts, torch.cat(y), torch.cat(env))

    def raw_sample(self, rows: int) -> tuple[Tensor, Tensor]:
        """The flat inputs of `train_sample` as `predict` reads them, and their environments."""
        x, _, env = self.train_sample(rows)
        return x, env

    def sample_pages(self, split: Split, rows: int) -> Iterator[EnvBatch]:
        """A sample like `train_sample` of any split, a page at a time, and whole on every rank."""
        pages = Pages(self._drawn(rows, self.rows(split)), self._page_size())
        return (EnvBatch(*pages[at]) for at in range(len(pages)))

    def fold_sample(self, rows: int) -> FoldBatch:
        """A sample like `train_sample`, of the rows that training steps draw from."""
        pages = Pages(self._drawn(rows, self.served("train")), 1)
        x, y, env = pages.read(0, len(pages))
        return FoldBatch(x, y, pages.folds, env)

    def _pass_batches(self) -> int:
        sizes = list(map(len, self.served("train").values()))
        return math.ceil(max(sizes) / self.batch_size) * math.ceil(len(sizes) / self.step_envs)

    def plan(self, trainer: Trainer | None = None) -> epochs.Plan:
        """The length of a Trainer's run and of its epochs. By default, the attached Trainer's."""
        trainer = trainer or self.trainer
        assert trainer is not None
        require(
            not vars(trainer)["overfit_batches"],
            "overfit_batches would validate on training rows of all environments at once. Give "
            "fewer rows instead.",
        )
        require(
            self.batch_size % trainer.world_size == 0,
            f"{trainer.world_size} devices cannot share a batch_size of {self.batch_size} equally.",
        )
        return epochs.plan(trainer, self._pass_batches())

    @property
    def steps(self) -> int:
        """The optimizer steps of the attached Trainer's run."""
        return self.plan().steps

    @property
    def epoch_steps(self) -> int:
        """The optimizer steps of each of its epochs."""
        return self.plan().epoch_steps

    def train_dataloader(self) -> DataLoader[Any]:
        rows, size = self.served("train"), self.batch_size
        steps = Steps(rows, size, self.seed, *self._placement(), self.step_envs)
        if (trainer := self.trainer) is None:
            return self._loader(steps, Counter(self._pass_batches()))
        each = trainer.accumulate_grad_batches
        return self._loader(steps, Counter(self.plan().batches, lambda: trainer.global_step * each))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if device.type == "cpu":
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.pages("val")

    def test_dataloader(self) -> DataLoader[Any]:
        self.check_test()
        return self.pages("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """The held-out rows, an environment at a time. Without any, the validation rows."""
        return self.pages("test" if self.rows("test") else "val")

    def pages(self, split: Split) -> DataLoader[Any]:
        """A split's rows in order, in batches that mix environments."""
        pages = Pages(self.served(split), self._page_size(), *self._placement())
        return self._loader(pages, Counter(len(pages)))

    def _page_size(self) -> int:
        shape = self.spec["input_shape"]
        return min(8192, max(SMALL_BATCH, 2**20 // math.prod(shape))) if shape else self.batch_size

    def _placement(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(self, dataset: Dataset[Any], sampler: Counter) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            worker_init_fn=_ignore_ctrl_c,
            generator=torch.Generator().manual_seed(self.seed),
        )


def _groups(envs: dict[str, Rows]) -> Tensor | None:
    groups = [rows.groups for rows in envs.values() if rows.groups is not None]
    return torch.cat(groups) if len(groups) == len(envs) > 0 else None


def _unchanged(item: Any) -> Any:
    return item


def _ignore_ctrl_c(worker: int) -> None:
    """Keep a worker alive until the main process has finished its step and saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
