"""Batches, pages and samples of rows that have been split."""

import math
import signal
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tcri_lightning.core.batches import Batch, EnvBatch, Parts
from tcri_lightning.core.spec import Spec, Split
from tcri_lightning.data import epochs
from tcri_lightning.data.loading import Counter, Pages, Steps
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import require
from tcri_lightning.seeds import derive

SMALL_BATCH = 32


class ServesRows(LightningDataModule):
    """The half of `MultiEnvDataModule` that a Trainer and a model draw from."""

    seed: int
    num_workers: int
    objections: list[str]
    _batch_size: int | None

    @property
    def spec(self) -> Spec:
        """The sizes, classes and preprocessing of the data."""
        raise NotImplementedError

    def rows(self, split: Split) -> dict[str, Rows]:
        """A split's rows by environment."""
        raise NotImplementedError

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
        return self._batch_size or (256 if shape and math.prod(shape) <= 10_000 else SMALL_BATCH)

    @property
    def train_rows(self) -> int:
        """The number of training rows in all environments."""
        return sum(map(len, self.rows("train").values()))

    def _drawn(self, rows: int) -> dict[str, Rows]:
        envs = self.rows("train")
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
        groups = _groups(self.rows(split))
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
            return Pages(drawn, sum(map(len, drawn.values())))[0]
        pages = Pages(drawn, self.batch_size)
        x, y, env = zip(*(pages[at] for at in range(len(pages))), strict=True)
        parts = Parts(part for page in x for part in (page if isinstance(page, Parts) else [page]))
        return EnvBatch(parts, torch.cat(y), torch.cat(env))

    def _pass_batches(self) -> int:
        return math.ceil(max(map(len, self.rows("train").values())) / self.batch_size)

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

    def train_dataloader(self) -> DataLoader[dict[str, Batch]]:
        rank, ranks = self._placement()
        steps = Steps(self.rows("train"), self.batch_size, self.seed, rank, ranks)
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

    def val_dataloader(self) -> DataLoader[EnvBatch]:
        return self.pages("val")

    def test_dataloader(self) -> DataLoader[EnvBatch]:
        self.check_test()
        return self.pages("test")

    def predict_dataloader(self) -> DataLoader[EnvBatch]:
        """The held-out rows, an environment at a time. Without any, the validation rows."""
        return self.pages("test" if self.rows("test") else "val")

    def pages(self, split: Split) -> DataLoader[EnvBatch]:
        """A split's rows in order, in batches that mix environments."""
        pages = Pages(self.rows(split), self._page_size(), *self._placement())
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
