"""The DataModule that every source extends."""

import math
import re
import signal
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tcri_lightning.data.loading import Counter, Pages, Steps
from tcri_lightning.data.rows import Rows
from tcri_lightning.data.splits import MIN_ROWS, split_environments, too_small
from tcri_lightning.data.targets import (
    encode_targets,
    find_classes,
    find_limits,
    find_moments,
    unknown_labels,
)
from tcri_lightning.errors import UserError, listing, require, unknown
from tcri_lightning.functional.outliers import isolated, outside
from tcri_lightning.seeds import derive, run_seed
from tcri_lightning.types import Batch, EnvBatch, Label, Spec, Split

MAX_ENVS = 1_000
VALIDATIONS = 30


@dataclass
class _Prepared:
    spec: Spec
    splits: dict[Split, dict[str, Rows]]


class MultiEnvDataModule(LightningDataModule):
    """Environments of rows, split for training, validation and testing.

    A source implements `load`. Each training step gets `dict[environment name, Batch]`, with one
    full batch per training environment. Classes, target statistics and preprocessing come from
    training environments alone.

    Args:
        test_envs: Environments to hold out. They never reach `fit`.
        batch_size: Rows per environment in each step, summed over all devices. By default 256,
            or 32 for inputs of more than 10,000 values, such as photographs.
        val_fraction: The share of each training environment kept for validation.
        num_workers: Processes that load batches. Results do not depend on it.
        seed: Seeds splits, row order and simulated data. By default, the run's seed.
        skip_small_envs: Leave out training environments of fewer than four rows, or of one group.
        keep_far: Use values that lie far from all others. By default such an input counts as
            missing, and a row with such a target is left out.
    """

    def __init__(
        self,
        test_envs: list[str | int | float | bool] | None = None,
        batch_size: int | None = None,
        val_fraction: float = 0.2,
        num_workers: int = 0,
        seed: int | None = None,
        skip_small_envs: bool | None = None,
        keep_far: bool | None = None,
    ) -> None:
        super().__init__()
        require(batch_size is None or batch_size >= 4, "batch_size must be at least 4.")
        require(0 < val_fraction < 1, f"val_fraction must be between 0 and 1, not {val_fraction}.")
        require(num_workers >= 0, "num_workers cannot be negative.")
        require(not isinstance(test_envs, str), f"test_envs is a list: write [{test_envs!r}].")
        self.test_envs = test_envs
        self._batch_size = batch_size
        self.val_fraction = val_fraction
        self.num_workers = num_workers
        self.seed = run_seed() if seed is None else seed
        self.skip_small_envs, self.keep_far = skip_small_envs, keep_far
        self.labels: list[Label] | None = None
        """Set by `load` if its integer targets stand for these labels."""
        self.notes: list[str] = []
        """What reading the data inferred or left out, to show the user."""
        self.objections: list[str] = []
        """Why scores on the held-out environments would mislead. They do not stop training."""
        self.trained: Spec | None = None
        """A trained model's spec, whose classes and preprocessing are then used as they are."""
        self.frozen: dict[str, Tensor] = {}
        """The weights of a network that turns files into inputs. Checkpoints keep them."""

    def load(self) -> dict[str, Rows]:
        """Read or make every environment."""
        raise NotImplementedError

    def default_test_envs(self, names: list[str]) -> list[str]:
        """The environments held out when the user names none."""
        return []

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        """Fit preprocessing on the training rows and return it as plain data."""
        return {"kind": "array"}

    def encode_inputs(self, rows: Rows, inputs: dict[str, Any]) -> Rows:
        """Apply what `fit_inputs` returned."""
        return rows

    def input_columns(self, inputs: dict[str, Any]) -> list[str]:
        """For flat inputs, the name of the column behind each."""
        return []

    def where(self, env: str, position: int) -> str:
        """How a user finds the row at a position."""
        return f"{env}, index {position}"

    @property
    def screened(self) -> bool:
        """Whether stray values are kept from training and scoring."""
        return (self.trained is None or self.trained["screened"]) and not self.keep_far

    def held_out(self, names: list[str]) -> list[str]:
        """The test environments among `names`, once both have been checked."""
        require(names, "The data hold no environments.")
        require(
            len(names) <= MAX_ENVS,
            f"The data hold {len(names):,} environments, and the limit is {MAX_ENVS:,}. "
            "An environment is a site or a period, not a measurement or an identifier.",
        )
        if self.test_envs is None:
            return self.default_test_envs(names)
        held = {_environment(wanted, names) for wanted in self.test_envs}
        return [name for name in names if name in held]

    def training_names(self, names: list[str]) -> list[str]:
        """The training environments among `names`."""
        held = self.held_out(names)
        if self.trained is not None:
            return [name for name in self.trained["train_envs"] if name in names]
        require(len(held) < len(names), "Every environment is in test_envs. Leave one to train on.")
        return [name for name in names if name not in held]

    def use_spec(self, spec: Spec, frozen: dict[str, Tensor]) -> None:
        """Serve data to an already trained model, with its classes and preprocessing."""
        if "_prepared" not in vars(self) or self.spec != spec:
            vars(self).pop("_prepared", None)
            self.trained, self.frozen = spec, frozen

    @cached_property
    def _prepared(self) -> _Prepared:
        self.notes.clear()
        self.objections.clear()
        envs = self.load()
        for name, rows in envs.items():
            require(len(rows), f"Environment {name!r} is empty. Remove it or give it rows.")
            require(rows.y.isfinite().all(), f"A target in environment {name!r} is not finite.")
        fitting = {name: envs[name] for name in self.training_names(list(envs))}
        test = {name: envs[name] for name in self.held_out(list(envs))}
        if seen := [name for name in test if name in fitting]:
            raise UserError(
                f"The model was trained on {listing(seen)}, so it cannot be tested there."
            )
        fitting = self._without_small(fitting)
        train, val = split_environments(fitting, self.val_fraction, self.seed)
        parts: dict[Split, dict[str, Rows]] = {"train": train, "val": val, "test": test}
        limits = self._drop_far_targets(parts)
        spec = self.trained or self._describe(train, fitting, limits)
        self._note_unknown_labels(test, spec)
        for part in parts.values():
            for name, rows in part.items():
                rows = encode_targets(rows, spec, self.labels)
                part[name] = self.encode_inputs(rows, spec["inputs"])
        if self.trained is None:
            spec["digest"] = self._digest(train, val)
        return _Prepared(spec, parts)

    def _without_small(self, envs: dict[str, Rows]) -> dict[str, Rows]:
        if small := too_small(envs):
            sizes = listing(small.values(), MAX_ENVS)
            require(
                self.skip_small_envs and len(small) < len(envs),
                f"A training environment needs {MIN_ROWS} rows and two groups, but {sizes}. Merge "
                "them with others, or set skip_small_envs to leave them out.",
            )
            self.notes.append(f"Left out {len(small):,} small environment(s): {sizes}.")
        return {name: rows for name, rows in envs.items() if name not in small}

    def _drop_far_targets(self, parts: dict[Split, dict[str, Rows]]) -> list[float]:
        """Leave out the rows whose target is a stray, and return the limits that tell."""
        if self.trained:
            limits = self.trained["target_limits"]
        else:
            regression = next(iter(parts["train"].values())).y.is_floating_point()
            limits = find_limits(parts["train"]) if regression else []
        if not (limits and self.screened):
            return []
        places = []
        for split, envs in parts.items():
            for name, rows in envs.items():
                far = (isolated if split == "test" else outside)(rows.y, limits)
                for y, position in zip(rows.y[far], rows.positions[far].tolist(), strict=True):
                    places.append(f"{y:g} ({self.where(name, position)})")
                if far.any():
                    envs[name] = rows.subset((~far).nonzero()[:, 0])
                    require(
                        len(envs[name]),
                        f"The target {places[-1]} lies far from all others, and {name!r} has too "
                        "few rows to spare it. Correct it, or set keep_far.",
                    )
        if places:
            self.notes.append(
                f"Dropped {len(places):,} row(s) whose target lies far from all others: "
                f"{listing(places, 5, 500)}. To use them, set keep_far."
            )
        return limits

    def _note_unknown_labels(self, test: dict[str, Rows], spec: Spec) -> None:
        for name, rows in test.items():
            if strange := unknown_labels(rows, spec, self.labels):
                self.notes.append(
                    f"{len(strange):,} of {len(rows):,} rows of {name} have a class that training "
                    f"never saw, and count as errors: {listing(dict.fromkeys(strange), 5)}."
                )

    def check_test(self) -> None:
        """Refuse held-out environments that cannot be scored."""
        require(self.rows("test"), "No environment is held out. Name some in test_envs.")
        require(not self.objections, "\n".join(self.objections))

    def _describe(
        self, train: dict[str, Rows], fitting: dict[str, Rows], limits: list[float]
    ) -> Spec:
        first = next(iter(train.values()))
        regression = first.y.is_floating_point()
        mean, scale = find_moments(train) if regression else (0.0, 1.0)
        inputs = self.fit_inputs(train)
        example = self.encode_inputs(first, inputs).inputs(torch.tensor([0]))
        return Spec(
            task="regression" if regression else "classification",
            input_shape=list(example.shape[1:]),
            classes=[] if regression else find_classes(fitting, self.labels),
            target_mean=mean,
            target_scale=scale,
            screened=self.screened,
            target_limits=limits,
            train_envs=list(train),
            columns=self.input_columns(inputs),
            inputs=inputs,
            digest="",
        )

    def _digest(self, *splits: dict[str, Rows]) -> str:
        parts = [f"{name} {self.digest(rows)}" for envs in splits for name, rows in envs.items()]
        return f"{derive(*parts):016x}"

    def fingerprint(self) -> str:
        """A checksum of all rows, the held-out ones included."""
        return self._digest(*self._prepared.splits.values())

    def digest(self, rows: Rows) -> int:
        """A checksum by which a run knows that its training rows have not changed."""
        return rows.digest()

    def same_training_rows(self) -> bool:
        """Whether the training rows are those that `spec` describes."""
        return self._digest(self.rows("train"), self.rows("val")) == self.spec["digest"]

    @property
    def spec(self) -> Spec:
        """The sizes, classes and preprocessing of the data. The first use reads the data."""
        return self._prepared.spec

    def rows(self, split: Split) -> dict[str, Rows]:
        """A split's rows by environment."""
        return self._prepared.splits[split]

    def env_names(self, split: Split) -> list[str]:
        """A split's environments, in the order that `EnvBatch.env` indexes."""
        return list(self.rows(split))

    @property
    def batch_size(self) -> int:
        """Rows per environment in each step."""
        return self._batch_size or (32 if math.prod(self.spec["input_shape"]) > 10_000 else 256)

    @property
    def train_rows(self) -> int:
        """The number of training rows in all environments."""
        return sum(map(len, self.rows("train").values()))

    def train_sample(self, rows: int) -> EnvBatch:
        """About this many training rows at most, shared equally, and the same on every call."""
        envs = self.rows("train")
        generator = torch.Generator().manual_seed(derive(self.seed, "sample"))
        share = max(rows // len(envs), 8)
        drawn = {
            name: env.subset(torch.randperm(len(env), generator=generator)[:share])
            for name, env in envs.items()
        }
        return Pages(drawn, share * len(envs))[0]

    @property
    def steps(self) -> int:
        """The optimizer steps of the attached Trainer's run.

        All of them make one Lightning epoch. `max_epochs` counts passes over the largest
        environment.
        """
        trainer = self.trainer
        assert trainer is not None
        self.check_trainer(trainer)
        largest = max(map(len, self.rows("train").values()))
        per_pass = math.ceil(largest / (self.batch_size * trainer.accumulate_grad_batches))
        limits = [trainer.max_steps, (trainer.max_epochs or -1) * per_pass]
        steps, every = min(limit for limit in limits if limit > 0), trainer.val_check_interval
        require(
            isinstance(every, float)
            or (every and every <= steps * trainer.accumulate_grad_batches),
            f"val_check_interval is a share of the run or a number of batches, up to its {steps}.",
        )
        return steps

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuse Trainer settings that do not apply to a run of one long epoch."""
        # The Trainer sets these attributes from outside its class.
        limit, flags = trainer.limit_train_batches, vars(trainer)
        require(
            flags["fast_dev_run"]
            or (limit == 1 and isinstance(limit, float) and not flags["overfit_batches"]),
            "A run is one long epoch, so limit_train_batches and overfit_batches do not apply. "
            "Set max_steps.",
        )
        require(
            trainer.check_val_every_n_epoch in (1, None)
            and not (trainer.min_epochs or flags["reload_dataloaders_every_n_epochs"]),
            "A run is one long epoch, so options that count epochs do not apply, other than "
            "max_epochs. Set val_check_interval or min_steps.",
        )
        require(
            max(trainer.max_steps, trainer.max_epochs or -1) > 0,
            "Set a positive max_steps or max_epochs on the Trainer.",
        )
        require(
            self.batch_size % trainer.world_size == 0,
            f"{trainer.world_size} devices cannot share a batch_size of {self.batch_size} equally.",
        )

    def describe(self) -> list[str]:
        """What was read and inferred, in a few lines."""
        spec, lines = self.spec, []
        for title, envs in (("Training", self.rows("train")), ("Held-out", self.rows("test"))):
            sizes = [f"{name} ({len(rows):,})" for name, rows in envs.items()]
            lines += [f"{title} environments (rows): {listing(sizes, 8)}."] * bool(sizes)
        classes = f" of {listing(spec['classes'])}" if spec["classes"] else ""
        return [f"Task: {spec['task']}{classes}.", *self.notes, *lines]

    def train_dataloader(self) -> DataLoader[dict[str, Batch]]:
        rank, ranks = self._placement()
        steps = Steps(self.rows("train"), self.batch_size, self.seed, rank, ranks)
        if (trainer := self.trainer) is None:
            largest = max(map(len, self.rows("train").values()))
            return self._loader(steps, Counter(math.ceil(largest / self.batch_size)))
        each = trainer.accumulate_grad_batches
        if trainer.val_check_interval == 1.0 and isinstance(trainer.val_check_interval, float):
            # Lightning's default is once an epoch, which would leave one checkpoint to choose from.
            trainer.val_check_interval = each * min(self.steps, max(10, self.steps // VALIDATIONS))
        return self._loader(steps, Counter(self.steps * each, lambda: trainer.global_step * each))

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

    def pages(self, split: Split) -> DataLoader[EnvBatch]:
        """A split's rows in order, in batches that mix environments."""
        size = min(8192, max(32, 2**20 // math.prod(self.spec["input_shape"])))
        pages = Pages(self.rows(split), size, *self._placement())
        return self._loader(pages, Counter(len(pages)))

    def _placement(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(self, dataset: Dataset[Any], sampler: Counter) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            worker_init_fn=_ignore_ctrl_c,
            generator=torch.Generator().manual_seed(self.seed),
        )


def _environment(wanted: object, names: list[str]) -> str:
    """The environment that the user means, though YAML reads NO as false and 01 as 1."""
    if str(wanted) in names:
        return str(wanted)
    plain = [name for name in names if re.fullmatch(r"[A-Za-z]+|[-+]?\d[\d_]*\.?\d*", name)]
    meant = [name for name in plain if repr(yaml.safe_load(name)) == repr(wanted)]
    if len(meant) != 1:
        raise unknown("environment", str(wanted), names, "the data")
    return meant[0]


def _unchanged(item: Any) -> Any:
    return item


def _ignore_ctrl_c(worker: int) -> None:
    """Keep a worker alive until the main process has finished its step and saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
