"""The DataModule that every source extends."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, cast

import torch
import yaml
from torch import Tensor

from tcri_lightning.core.spec import Spec, Split, TargetSpec
from tcri_lightning.core.tasks import kind_of, task_of
from tcri_lightning.data import attributes, discovering, targets
from tcri_lightning.data.rows import Rows
from tcri_lightning.data.serving import ServesRows
from tcri_lightning.data.splits import MIN_ROWS, cross_fit, split_environments, too_small
from tcri_lightning.errors import UserError, listing, require, unknown
from tcri_lightning.seeds import derive, run_seed

MAX_ENVS = 1_000
MAX_CROSS_FITTED_ROWS = 5_000


@dataclass
class _Prepared:
    spec: Spec
    splits: dict[Split, dict[str, Rows]]
    given: dict[Split, dict[str, Rows]]
    """The splits by the source's own environments, which discovery may have replaced."""
    drawn: bool
    """Whether the validation rows were drawn, and are not the source's own."""
    folded: dict[str, Rows] | None = None
    grouped: attributes.Grouped | None = None


class MultiEnvDataModule(ServesRows):
    """Environments of rows, split for training, validation and testing.

    A source implements `load`. Each training step gets `dict[environment name, Batch]`, with equal
    batches from the training environments. Classes, target statistics and preprocessing come from
    training environments alone.

    Args:
        test_envs: Environments to hold out. They never reach `fit`.
        batch_size: Rows from every environment in each step, summed over all devices. By default
            a step holds 128 to 512 rows in all, and many environments take turns. Inputs of more
            than 10,000 values, such as photographs, or of no fixed shape, come 32 an environment.
        val_fraction: The share of each training environment kept for validation. A table keeps
            about 200,000 rows at most.
        num_workers: Processes that load batches. Results do not depend on it.
        seed: Seeds splits, row order and simulated data. By default, the run's seed.
        skip_small_envs: Leave out training environments of fewer than four rows, or of one group.
        keep_far: Use values that lie far from all others. By default such an input counts as
            missing, and a row with such a target is left out.
        balance: Whether training and validation are balanced over the rows' attribute, so that it
            says nothing of the target. By default they are, if there is one and nothing is to be
            discovered. Otherwise the attribute is only scored.
        discover: xrm pools the training environments and divides their rows anew, into those that
            the easiest pattern explains and the others. Held-out environments stay as they are.
    """

    max_val_rows: int | None = None
    """More validation rows than this would cost time and memory, and change no choice."""

    def __init__(
        self,
        test_envs: list[str | int | float | bool] | None = None,
        batch_size: int | None = None,
        val_fraction: float = 0.2,
        num_workers: int = 0,
        seed: int | None = None,
        skip_small_envs: bool | None = None,
        keep_far: bool | None = None,
        balance: bool | None = None,
        discover: Literal["xrm"] | None = None,
    ) -> None:
        super().__init__()
        require(batch_size is None or batch_size >= 4, "batch_size must be at least 4.")
        require(0 < val_fraction < 1, f"val_fraction must be between 0 and 1, not {val_fraction}.")
        require(num_workers >= 0, "num_workers cannot be negative.")
        require(not isinstance(test_envs, str), f"test_envs is a list: write [{test_envs!r}].")
        require(discover in (None, "xrm"), f"discover is xrm, not {discover!r}.")
        require(not (discover and balance), "balance and discover both weigh rows. Choose one.")
        self.test_envs, self.balance, self.discover = test_envs, balance, discover
        self._batch_size = batch_size
        self.val_fraction = val_fraction
        self.num_workers = num_workers
        self.seed = run_seed() if seed is None else seed
        self.skip_small_envs, self.keep_far = skip_small_envs, keep_far
        self.labels: list[Any] | None = None
        """Set by `load` if its integer targets stand for these labels, or lists of them."""
        self.target_names: list[str] = []
        """Set by `load` to name several targets."""
        self.attribute_names: list[str] = []
        """Set by `load` if its rows have `attributes`, which stand for these names."""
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

    def load_validation(self) -> dict[str, Rows]:
        """The source's own validation rows. Without any, they are drawn from the training rows."""
        return {}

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

    def input_layout(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A spec's `numbers` and `embedded`, if not all flat inputs are quantities."""
        return {}

    def expect_backbone(self, name: str | None) -> None:
        """Hear which backbone a model will train, if it was named, to prepare inputs for it."""

    def read_again(self) -> None:
        """Forget what was read."""
        vars(self).pop("_prepared", None)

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
            found = self.trained.get("discovered")
            given = found["given"] if found else self.trained["train_envs"]
            return [name for name in given if name in names]
        require(len(held) < len(names), "Every environment is in test_envs. Leave one to train on.")
        return [name for name in names if name not in held]

    def use_spec(self, spec: Spec | None, frozen: dict[str, Tensor]) -> None:
        """Serve data with a trained model's classes and preprocessing, or with None their own."""
        served = self.spec if spec and "_prepared" in vars(self) else self.trained
        if served != spec:
            self.read_again()
            self.trained, self.frozen = spec, frozen

    @cached_property
    def _prepared(self) -> _Prepared:
        self.notes.clear()
        self.objections.clear()
        envs = attributes.checked(self.load(), self.attribute_names)
        for name, rows in envs.items():
            require(len(rows), f"Environment {name!r} is empty. Remove it or give it rows.")
            require(rows.y.isfinite().all(), f"A target in environment {name!r} is not finite.")
        fitting = {name: envs[name] for name in self.training_names(list(envs))}
        test = {name: envs[name] for name in self.held_out(list(envs))}
        if seen := [name for name in test if name in fitting]:
            raise UserError(
                f"The model was trained on {listing(seen)}, so it cannot be tested there."
            )
        train, val = fitting, attributes.checked(self.load_validation(), self.attribute_names)
        require(not val.keys() & test.keys(), "A test environment cannot give validation rows.")
        if drawn := not val:
            fitting = self._without_small(fitting)
            most = None if self.trained and self.trained.get("migrated") else self.max_val_rows
            train, val = split_environments(dict(fitting), self.val_fraction, self.seed, most)
        parts: dict[Split, dict[str, Rows]] = {"train": dict(train), "val": val, "test": test}
        # Millions of rows would otherwise be in memory twice.
        undivided = [rows.y for rows in fitting.values()]
        del envs, fitting
        train = parts["train"]
        limits = self.trained["target_limits"] if self.trained else targets.find_limits(train)
        limits = limits if self.screened else []
        self.notes += targets.drop_far(parts, limits, self.where)
        if (spec := self.trained) is None:
            target = self._fit_target(train, undivided)
            del undivided
            spec = self._describe(train, target, limits)
        task = task_of(spec)
        self.notes += targets.unknown_labels(test, task, self.labels)
        for part in parts.values():
            for name, rows in part.items():
                rows = replace(rows, y=task.prepare(rows.y, self.labels))
                part[name] = self.encode_inputs(rows, spec["inputs"])
        if self.trained is None:
            spec["digest"] = self._digest(train, val)
            self._describe_groups(spec, train, val)
        divided = dict(parts)
        # Other rows than a model's own have no discovered environments.
        if "discovered" in spec and self._digest(train, val) == spec["digest"]:
            found = discovering.divide(train, val, spec["discovered"]["rows"])
            divided["train"], divided["val"] = found
        return _Prepared(spec, divided, parts, drawn)

    def _describe_groups(self, spec: Spec, train: dict[str, Rows], val: dict[str, Rows]) -> None:
        if self.discover:
            found = discovering.discover(train, val, spec, self.seed)
            spec["discovered"] = {"given": list(train), "rows": found}
            spec["train_envs"] = list(discovering.NAMES)
        elif self.balance or (self.attribute_names and self.balance is None):
            values = attributes.values_of([*train.values(), *val.values()], self.attribute_names)
            require(
                len(values) > 1,
                "To balance, the training environments need an attribute with two values or more, "
                f"and they have {listing(values) or 'none'}. Set balance to false.",
            )
            spec["attributes"] = values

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

    def _fit_target(self, train: dict[str, Rows], seen: list[Tensor]) -> TargetSpec:
        y = torch.cat([rows.y for rows in train.values()])
        return kind_of(y).fit(y, torch.cat(seen), self.labels, self.target_names)

    def _describe(
        self, train: dict[str, Rows], target: TargetSpec, limits: list[list[float]]
    ) -> Spec:
        inputs = self.fit_inputs(train)
        example = self.encode_inputs(next(iter(train.values())), inputs).inputs(torch.tensor([0]))
        shaped = isinstance(example, Tensor) and inputs.get("kind") != "objects"
        described: dict[str, Any] = {
            "input_shape": list(example.shape[1:]) if shaped else [],
            "screened": self.screened,
            "target_limits": limits,
            "train_envs": list(train),
            "columns": self.input_columns(inputs),
            **self.input_layout(inputs),
            "inputs": inputs,
            "digest": "",
        }
        return cast(Spec, {**target, **described})

    def _digest(self, *splits: dict[str, Rows]) -> str:
        parts = [f"{name} {self.digest(rows)}" for envs in splits for name, rows in envs.items()]
        every = [rows for envs in splits for rows in envs.values()]
        if known := attributes.digest(every, self.attribute_names):
            parts.append(known)
        return f"{derive(*parts):016x}"

    def fingerprint(self) -> str:
        """A checksum of all rows, the held-out ones included."""
        return self._digest(*self._prepared.given.values())

    def digest(self, rows: Rows) -> int:
        """A checksum by which a run knows that its training rows have not changed."""
        return rows.digest()

    def same_training_rows(self) -> bool:
        """Whether the training rows are those that `spec` describes."""
        given = self._prepared.given
        return self._digest(given["train"], given["val"]) == self.spec["digest"]

    @property
    def spec(self) -> Spec:
        """The sizes, classes and preprocessing of the data. The first use reads the data."""
        return self._prepared.spec

    def rows(self, split: Split) -> dict[str, Rows]:
        """A split's rows by environment."""
        return self._prepared.splits[split]

    def grouped(self, split: Split) -> dict[str, Rows]:
        return (split != "test" and self._groups.splits.get(split)) or self.rows(split)

    @property
    def _groups(self) -> attributes.Grouped:
        """Found on first use, since testing needs no inferred attributes."""
        prepared = self._prepared
        if prepared.grouped is None:
            splits = dict(prepared.splits)
            del splits["test"]
            balanced = "attributes" in self.spec and self.same_training_rows()
            prepared.grouped = (
                attributes.find_groups(splits, self.spec, self.attribute_names, self.seed)
                if balanced
                else attributes.Grouped({}, [])
            )
        return prepared.grouped

    def folded(self, most: int) -> dict[str, Rows]:
        prepared, folds = self._prepared, round(1 / self.val_fraction)
        if not 2 <= folds <= most:
            return {}
        if prepared.folded is None:
            train, val = self.grouped("train"), self.grouped("val")
            few = sum(map(len, [*train.values(), *val.values()])) <= MAX_CROSS_FITTED_ROWS
            joins = prepared.drawn and all(train[name].x is val[name].x for name in train)
            prepared.folded = cross_fit(train, val, folds, self.seed) if few and joins else {}
        return prepared.folded

    def describe(self) -> list[str]:
        """What was read and inferred, in a few lines."""
        spec, lines = self.spec, list(self._groups.notes)
        if "discovered" in spec:
            lines.append(
                "XRM divided the training rows into easy and hard ones. If the easiest pattern is "
                "no shortcut, the hard rows are noise, and weighing them up costs accuracy."
            )
        for title, envs in (("Training", self.distinct("train")), ("Held-out", self.rows("test"))):
            sizes = [f"{name} ({len(rows):,})" for name, rows in envs.items()]
            if sizes:
                lines.append(f"{title} environments (rows): {listing(sizes, 8)}.")
        if self.folds:
            lines.append(
                f"Cross-fitting in {self.folds} folds: each row both trains and validates."
            )
        named = spec["classes"] or list(spec.get("targets", []))
        classes = f" of {listing(named)}" if named else ""
        return [f"Task: {spec['task']}{classes}.", *self.notes, *lines]


def _environment(wanted: object, names: list[str]) -> str:
    """The environment that the user means, though YAML reads NO as false and 01 as 1."""
    if str(wanted) in names:
        return str(wanted)
    plain = [name for name in names if re.fullmatch(r"[A-Za-z]+|[-+]?\d[\d_]*\.?\d*", name)]
    meant = [name for name in plain if repr(yaml.safe_load(name)) == repr(wanted)]
    if len(meant) != 1:
        raise unknown("environment", str(wanted), names, "the data")
    return meant[0]
