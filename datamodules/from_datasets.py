"""The user's own tensors, arrays or Datasets."""

from collections.abc import Mapping, Sized
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.rows import DatasetInputs, LazyInputs, Rows
from tcri_lightning.errors import UserError, listing, require
from tcri_lightning.functional.outliers import outside, usual_range

MAX_SCREENED = 5_000


class FromDatasets(MultiEnvDataModule):
    """Environments that are already in Python.

    Args:
        envs: By name, an `(x, y)` pair of tensors or arrays, or a map-style Dataset of `(x, y)`
            items. A Dataset is read through once for its targets, and its transforms apply in
            validation too.
        task: By default, regression for floating-point targets and classification for others.
            Floating-point targets that are all 0 or 1 are classes.

    Examples:
        >>> sites = {name: (torch.randn(50, 3), torch.randn(50)) for name in "abc"}
        >>> FromDatasets(sites, test_envs=["c"]).spec["train_envs"]
        ['a', 'b']
    """

    def __init__(
        self,
        envs: Mapping[str, Any],
        task: Literal["regression", "classification"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(task in (None, "regression", "classification"), f"There is no task {task!r}.")
        self.envs, self.task = {str(name): env for name, env in envs.items()}, task

    def load(self) -> dict[str, Rows]:
        read = {name: _read(name, source) for name, source in self.envs.items()}
        shapes = {
            name: list(rows.inputs(torch.tensor([0])).shape[1:]) for name, rows in read.items()
        }
        require(
            len(set(map(str, shapes.values()))) <= 1,
            f"Environments have inputs of different shapes: {listing(shapes.items())}.",
        )
        training = self.training_names(list(read))
        if self.screened:
            read |= self._without_strays({name: read[name] for name in training})
        y = torch.cat([read[name].y for name in training] or [torch.empty(0)])
        classes = not y.is_floating_point() or ((y == 0) | (y == 1)).all()
        task = self.trained["task"] if self.trained else self.task
        if task == "regression" or (task is None and not classes):
            return {name: Rows(rows.x, rows.y.double()) for name, rows in read.items()}
        for name, rows in read.items():
            require((rows.y == rows.y.long()).all(), f"Classes in {name!r} are not whole numbers.")
        return {name: Rows(rows.x, rows.y.long()) for name, rows in read.items()}

    def _without_strays(self, envs: dict[str, Rows]) -> dict[str, Rows]:
        """Flat inputs with each stray value replaced by its column's median."""
        parts = [rows.x for rows in envs.values() if isinstance(rows.x, Tensor)]
        if len(parts) < max(1, len(envs)) or parts[0].ndim != 2 or not parts[0].is_floating_point():
            return {}
        x, changed = torch.cat(parts), []
        for at, column in enumerate(x.T if x.shape[1] <= MAX_SCREENED else ()):
            if (far := outside(column, usual_range(column))).any():
                changed.append(at)
                column[far] = column.median()
        if not changed:
            return {}
        self.notes.append(f"Values far from all others became the median in: {listing(changed)}.")
        pieces = zip(envs.items(), x.split(list(map(len, parts))), strict=True)
        return {name: Rows(piece, rows.y) for (name, rows), piece in pieces}

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        example = next(iter(train.values())).inputs(torch.tensor([0]))
        return {"kind": "array", "integers": not example.is_floating_point()}


def _read(name: str, source: Any) -> Rows:
    x: Tensor | LazyInputs
    source = source.tensors if isinstance(source, TensorDataset) else source
    if isinstance(source, Dataset) and isinstance(source, Sized):
        require(len(source), f"Environment {name!r} is empty. Remove it or give it rows.")
        x = DatasetInputs(source)
        y = torch.stack([_tensor(source[row][1]) for row in range(len(source))])
    elif isinstance(source, tuple | list) and len(source) == 2:
        x, y = map(_tensor, source)
        require(len(y), f"Environment {name!r} is empty. Remove it or give it rows.")
        require(len(x) == len(y), f"Environment {name!r} has {len(x)} inputs and {len(y)} targets.")
        require(x.isfinite().all(), f"Inputs of {name!r} hold NaN or infinity. Table fills gaps.")
        x = x.float() if x.is_floating_point() else x
        x = x[:, None] if x.ndim == 1 else x
    else:
        raise UserError(f"Environment {name!r} is neither an (x, y) pair nor a sized Dataset.")
    require(
        y[0].numel() == 1, f"Environment {name!r} must have one target a row, not {y[0].numel()}."
    )
    return Rows(x, y.flatten())


def _tensor(values: Any) -> Tensor:
    try:
        return (
            values.detach().cpu()
            if isinstance(values, Tensor)
            else torch.tensor(np.asarray(values))
        )
    except TypeError as error:
        raise UserError(
            "FromDatasets takes numbers. For text, give a DataFrame to Table."
        ) from error
