"""Batches, pages and samples of rows that have been split."""

import math
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tcri_lightning.core.batches import EnvBatch, FoldBatch, Parts
from tcri_lightning.core.sites import by_site
from tcri_lightning.core.spec import Appearance, Attributes, Serving, Spec, Split
from tcri_lightning.data import epochs
from tcri_lightning.data.appearance import appearance
from tcri_lightning.data.balancing import repeated
from tcri_lightning.data.loading import Counter, Pages, Steps
from tcri_lightning.data.rows import Extracted, Rows
from tcri_lightning.data.splits import split_environments, too_small
from tcri_lightning.data.transfer import to_device
from tcri_lightning.errors import require
from tcri_lightning.progress import slow_progress
from tcri_lightning.seeds import derive

SMALL_BATCH = 32
FORMAT_1_BATCH = 256


class ServesRows(LightningDataModule):
    """The half of `MultiEnvDataModule` that a Trainer and a model draw from."""

    seed: int
    num_workers: int
    objections: list[str]
    attribute_names: list[str]
    _batch_size: int | None
    _serving = Serving()
    _divided: tuple[dict[str, Rows], float, tuple[dict[str, Rows], ...]] | None = None
    """The training rows and the share that were last divided, and their parts."""
    extracted: Extracted | None = None
    """Set by a source whose inputs are a frozen network's features of images."""

    @property
    def spec(self) -> Spec:
        """The sizes, classes and preprocessing of the data."""
        raise NotImplementedError

    def rows(self, split: Split) -> dict[str, Rows]:
        """A split's rows by environment."""
        raise NotImplementedError

    def grouped(self, split: Split) -> dict[str, Rows]:
        """`rows`, with what balances them if training is balanced over an attribute."""
        raise NotImplementedError

    def folded(self, most: int) -> dict[str, Rows]:
        """All rows of the training environments in at most so many folds, if they are few."""
        raise NotImplementedError

    def serve(self, serving: Serving) -> None:
        """Serve rows as a model wants them."""
        self._serving = serving

    def distinct(self, split: Split) -> dict[str, Rows]:
        """The rows behind a split's loader. Cross-fitted ones both train and validate."""
        if split == "train" and self._serving.reserve:
            return self._reserving()[0]
        return (split != "test" and self.folded(self._serving.folds)) or self.grouped(split)

    def served(self, split: Split) -> dict[str, Rows]:
        """`distinct` as a loader has them: balanced over an attribute, by weights or by copies."""
        envs = self.distinct(split)
        if split == "train" and (given := self._serving.by_row):
            pieces = {k: each.split(list(map(len, envs.values()))) for k, each in given.items()}
            return {
                name: rows.with_values({key: each[at] for key, each in pieces.items()})
                for at, (name, rows) in enumerate(envs.items())
            }
        if all(rows.balance is None for rows in envs.values()):
            return envs
        if split == "val":
            return repeated(envs)
        return {name: self._for_steps(rows) for name, rows in envs.items()}

    def _for_steps(self, rows: Rows) -> Rows:
        assert rows.balance is not None
        if not self._serving.offsets or rows.offsets is None:
            rows = replace(rows.weighted(rows.balance.double()), offsets=None)
        return rows if self._serving.beliefs else replace(rows, beliefs=None)

    def _reserving(self) -> tuple[dict[str, Rows], ...]:
        """The rows for steps, and the reserved ones. What cannot be divided is among both."""
        train, share = self.grouped("train"), self._serving.reserve
        if not (self._divided and self._divided[0] is train and self._divided[1] == share):
            large = {name: train[name] for name in train.keys() - too_small(train).keys() if share}
            parts = split_environments(large, share, derive(self.seed, "reserve"))
            self._divided = train, share, tuple(train | part for part in parts)
        return self._divided[2]

    def reserved_pages(self, rows: int) -> Iterator[FoldBatch]:
        """`sample_pages` of the reserved rows, with any weights that balance an attribute."""
        drawn = self._drawn(rows, self._reserving()[1])
        pages, balance = Pages(drawn, self._page_size()), _joined(drawn, "balance")
        for at in _counted(pages):
            x, y, env = pages[at]
            weights = None if balance is None else balance.split(pages.size)[at]
            yield FoldBatch(x, y, None, env, weights)

    @property
    def folds(self) -> int:
        """The number of folds in which rows are cross-fitted, or 0."""
        each = [rows.folds for rows in self.distinct("train").values() if rows.folds is not None]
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
        return _joined(self._drawn(rows), "groups")

    def groups(self, split: Split) -> Tensor | None:
        """The group of each of a split's rows, ordered as the devices' `pages` are gathered."""
        return self.gathered(_joined(self.served(split), "groups"))

    def attributes(self, split: Split) -> Attributes | None:
        """The known attributes of a split's rows, ordered as `groups`."""
        codes = self.gathered(_joined(self.served(split), "attributes"))
        return None if codes is None else Attributes(codes, self.attribute_names)

    def gathered(self, values: Tensor | None) -> Tensor | None:
        """Values for each of a split's rows, reordered as the devices' `pages` are gathered."""
        if values is None:
            return None
        page = torch.arange(len(values)) // self._page_size()
        return values[(page % self._placement()[1]).argsort(stable=True)]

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
        envs = self.rows(split)
        # A head that is fitted to these rows must not start from the shortcut.
        if split == "train" and _joined(self.grouped(split), "balance") is not None:
            envs = repeated(self.grouped(split))
        pages = Pages(self._drawn(rows, envs), self._page_size())
        return (EnvBatch(*pages[at]) for at in _counted(pages))

    def fold_sample(self, rows: int) -> FoldBatch:
        """A sample like `train_sample`, of the rows that training steps draw from."""
        drawn = self._drawn(rows, self.served("train"))
        x, y, env = Pages(drawn, 1).read(0, sum(map(len, drawn.values())))
        own = _joined(drawn, "balance")
        own = torch.ones(len(y)) if own is None else own
        weights = own / by_site(own, env)[env]
        return FoldBatch(x, y, _joined(drawn, "folds"), env, weights, _joined(drawn, "beliefs"))

    def pictures(self, rows: Rows) -> Tensor | None:
        """These rows as images (rows, bands, height, width), or None if they are not images.

        They are not augmented, and are what the networks or else the frozen backbone take.
        """
        images: Tensor | None = None
        if len(self.spec["input_shape"]) == 3:
            images = rows.inputs(torch.arange(len(rows)))
        elif self.extracted:
            images = self.extracted.images.read(rows.positions, None)
        return images

    def appearance(self) -> Appearance | None:
        """How the training and then the validation images look, if the inputs are images."""
        if len(self.spec["input_shape"]) != 3 and not self.extracted:
            return None
        splits = [self.rows("train"), self.rows("val")]
        return appearance(splits, self.extracted, self._page_size())

    def _pass_batches(self) -> int:
        sizes = list(map(len, self.distinct("train").values()))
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
        return to_device(batch, device)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.pages("val")

    def test_dataloader(self) -> DataLoader[Any]:
        self.check_test()
        return self.pages("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """The held-out rows, an environment at a time. Without any, the validation rows."""
        return self._pages(self.rows("test") or self.distinct("val"))

    def pages(self, split: Split) -> DataLoader[Any]:
        """A split's rows in order, in batches that mix environments."""
        return self._pages(self.served(split))

    def _pages(self, envs: dict[str, Rows]) -> DataLoader[Any]:
        pages = Pages(envs, self._page_size(), *self._placement())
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


def _joined(envs: dict[str, Rows], field: str) -> Tensor | None:
    """A field of all rows, if every environment has it."""
    each = [getattr(rows, field) for rows in envs.values()]
    return torch.cat(each) if each and all(values is not None for values in each) else None


def _counted(pages: Pages) -> Iterator[int]:
    yield from slow_progress("Reading a sample", iterable=range(len(pages)), unit="batch")


def _unchanged(item: Any) -> Any:
    return item


def _ignore_ctrl_c(worker: int) -> None:
    """Keep a worker alive until the main process has finished its step and saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
