"""The data sets of the WILDS benchmark."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.data import wilds_package
from tcri_lightning.data.images.files import ImageFiles
from tcri_lightning.data.module import MAX_ENVS
from tcri_lightning.data.rows import Rows, checksum
from tcri_lightning.errors import listing, require, unknown

MAX_SPLIT_ENVS = MAX_ENVS // 2
"""Training and test environments share the limit."""
_FOR_IMAGES = ("image_size", "stretch", "augment", "frozen_backbone", "skip_damaged")


class WILDS(ImageFiles):
    """A data set of the `wilds` package, with its official splits and an environment per domain.

    Environments are named like `hospital 0`, and those of the test split like `test hospital 2`.
    The test split never trains or validates, whatever `test_envs` says. Image files take the
    options of `ImageFolders`. Text reaches your own backbone as a list of strings.

    Args:
        path: The folder that holds the data set's own, such as camelyon17_v1.0.
        dataset: Its name in the package.
        domain: The metadata field of the domains. By default the benchmark's.
        validation: The splits that validate. With none, a share of the training rows does.
        dataset_args: Further arguments of `wilds.get_dataset`, such as fold and split_scheme.
        min_rows: A split's domains of fewer rows form one environment together.
        envs_per_step: The most environments in a step. By default 16, whatever `batch_size` is.
        attribute: A metadata field that the model should not rely on, as in `Table`.
    """

    def __init__(
        self,
        path: str | Path,
        dataset: str,
        domain: str | None = None,
        validation: tuple[Literal["val", "id_val"], ...] = ("val",),
        dataset_args: dict[str, Any] | None = None,
        min_rows: int = 32,
        envs_per_step: int | None = None,
        attribute: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.dataset, self.dataset_args = dataset, dataset_args or {}
        self.traits = wilds_package.traits_of(dataset, self.dataset_args)
        given = [name for name in _FOR_IMAGES if kwargs.get(name)]
        require(
            self.traits.images or not given,
            f"The inputs of {dataset} are no image files, so {listing(given)} does not apply.",
        )
        require(
            set(validation) <= {"val", "id_val"},
            f"validation is a list of val and id_val, not {validation!r}.",
        )
        require(envs_per_step is None or envs_per_step >= 2, "envs_per_step must be at least 2.")
        self.domain, self.validation = domain or self.traits.domain, validation
        self.min_rows, self.envs_per_step = min_rows, envs_per_step
        self.attribute = attribute
        self._tested: list[str] = []
        self._val: dict[str, Rows] = {}
        self._order = torch.arange(0)

    @property
    def step_envs(self) -> int:
        # Hundreds of domains would not fit in a step.
        return min(len(self.rows("train")), self.envs_per_step or self._serving.envs)

    def default_test_envs(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._tested]

    def load(self) -> dict[str, Rows]:
        source = wilds_package.open_dataset(self.dataset, self.path, self.dataset_args)
        folder = self.traits.images
        files = wilds_package.image_files(source, folder) if folder else []
        splits = self._splits(source, files)
        domains, names = self._field(source, self.domain)
        train = self._environments("train", splits["train"], domains, names)
        test = self._environments("test", splits["test"], domains, names)
        self._tested = list(test)
        held = self.held_out([*train, *test])
        test = {name: rows for name, rows in test.items() if name in held}
        fitted = [train[name] for name in self.training_names([*train, *test])]
        unseen = torch.cat([splits["test"], splits["train"]])
        unseen = unseen[~torch.isin(domains[unseen], domains[torch.cat(fitted)])]
        validating = self._validating(splits, torch.isin(domains, domains[unseen]))
        val = self._environments("val", validating, domains, names)
        parts = [*train.values(), *test.values(), *val.values()]
        everything = self._rows(source, files, torch.cat(parts))
        places = torch.arange(len(everything)).split(list(map(len, parts)))
        envs = iter(map(everything.subset, places))
        loaded = {name: next(envs) for name in [*train, *test]}
        self._val = {name: next(envs) for name in val}
        return loaded

    def load_validation(self) -> dict[str, Rows]:
        return self._val

    def _splits(self, source: Any, files: list[Path]) -> dict[str, Tensor]:
        """The rows of each split in use."""
        splits, codes = {}, np.asarray(source.split_array)
        for name in dict.fromkeys(["train", "test", *self.validation]):
            require(name in source.split_dict, f"{self.dataset} has no split {name}.")
            splits[name] = np.flatnonzero(codes == source.split_dict[name])
        if self.skip_damaged:
            used = [files[row] for rows in splits.values() for row in rows]
            if damaged := self._skipped(used):
                whole = np.array([file not in damaged for file in files])
                splits = {name: rows[whole[rows]] for name, rows in splits.items()}
        require(len(splits["train"]), f"The training split of {self.dataset} is empty.")
        return {name: torch.from_numpy(rows) for name, rows in splits.items()}

    def _field(self, source: Any, field: str) -> tuple[Tensor, list[str]]:
        """Each row's place among a metadata field's values, and their names."""
        fields = [name for name in source.metadata_fields if name != "y"]
        if field not in fields:
            raise unknown("field", field, fields, self.dataset)
        column = source.metadata_array[:, source.metadata_fields.index(field)].long()
        codes, places = column.unique(return_inverse=True)
        known = dict(enumerate(wilds_package.meanings(source, field) or []))
        return places, [f"{field} {known.get(code, code)}" for code in codes.tolist()]

    def _validating(self, splits: dict[str, Tensor], held_out: Tensor) -> Tensor:
        """The validation rows, but for those that the mask puts in a held-out domain."""
        rows = torch.cat([splits["train"][:0], *map(splits.__getitem__, self.validation)]).unique()
        kept: Tensor = rows[~held_out[rows]]
        if len(kept) < len(rows):
            rest = "" if len(kept) else " A share of the training rows validates instead."
            count = len(rows) - len(kept)
            self.notes.append(f"Left out {count:,} validation rows of held-out domains.{rest}")
        return kept

    def _environments(
        self, split: str, rows: Tensor, domains: Tensor, names: list[str]
    ) -> dict[str, Tensor]:
        """A split's rows by domain. Domains that are tiny or too many are pooled, each whole."""
        codes, sizes = domains[rows].unique(return_counts=True)
        members = rows[domains[rows].argsort(stable=True)].split(sizes.tolist())
        prefix = "test " if split == "test" else ""
        envs = {prefix + names[c]: own for c, own in zip(codes.tolist(), members, strict=False)}
        # Pools of two splits hold different domains, and so must differ in name.
        pool = f"{split} {self.domain} pool"
        small = [name for name, own in envs.items() if len(own) < self.min_rows]
        if len(small) > 1:
            envs[pool] = torch.cat([envs.pop(name) for name in small])
            self.notes.append(f"{pool} holds {len(small):,} domains of under {self.min_rows} rows.")
        if len(envs) <= MAX_SPLIT_ENVS:
            return envs
        self.notes.append(
            f"The {len(codes):,} domains of {split} are dealt into {MAX_SPLIT_ENVS} pools."
        )
        each = list(envs.values())
        return {f"{pool} {at}": torch.cat(each[at::MAX_SPLIT_ENVS]) for at in range(MAX_SPLIT_ENVS)}

    def _rows(self, source: Any, files: list[Path], order: Tensor) -> Rows:
        """The package's rows with these numbers."""
        y = source.y_array[order].reshape(len(order), -1).squeeze(1)
        classes = source.n_classes or source.y_size > 1
        y = y.long() if classes else y.double()
        self.labels = wilds_package.meanings(source, "y") if classes else None
        self.target_names = list(getattr(source, "CATEGORIES", []))
        self._order, attributes = order, None
        if self.attribute:
            attributes, self.attribute_names = self._field(source, self.attribute)
            attributes = attributes[order]
        self.use_paths([files[row] for row in order.tolist()] if files else [])
        x = torch.empty(len(y), 0) if files else wilds_package.PackageInputs(source, order)
        return Rows(x, y, attributes=attributes)

    def where(self, env: str, position: int) -> str:
        return f"row {int(self._order[position])} of {self.dataset}"

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        if self.traits.images:
            return super().fit_inputs(train)
        example = next(iter(train.values())).inputs(torch.tensor([0]))
        return {"kind": "array" if isinstance(example, Tensor) else "objects"}

    def encode_inputs(self, rows: Rows, inputs: dict[str, Any]) -> Rows:
        return super().encode_inputs(rows, inputs) if self.traits.images else rows

    def digest(self, rows: Rows) -> int:
        if self.traits.images:
            return super().digest(rows)
        return checksum(rows.y, checksum(self._order[rows.positions]))
