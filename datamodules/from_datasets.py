"""The user's own tensors, arrays or Datasets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from tcri_lightning.core.outliers import outside, usual_range
from tcri_lightning.core.tasks import kind_of, task_of
from tcri_lightning.data.datasets import read_rows
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import listing, require

MAX_SCREENED = 5_000


class FromDatasets(MultiEnvDataModule):
    """Environments that are already in Python.

    Args:
        envs: By name, an `(x, y)` pair of tensors or arrays, or a map-style Dataset. `x` may be a
            dict of tensors. A Dataset's samples are `(x, y)` pairs, or dicts with the target under
            y, label or target. It is read through once for its targets.
        task: By default, regression for floating-point targets and classification for others.
            Floating-point targets that are all 0 or 1 are classes. A row may have several targets.
        val_envs: Your own validation rows, in the form of `envs`. Without them, a share of each
            training environment is kept back, and its transforms apply in validation too.
        collate_fn: Turns a list of samples into a batch of the same form. By default they are
            stacked, and sequences of uneven length end in zeros.

    Examples:
        >>> sites = {name: (torch.randn(50, 3), torch.randn(50)) for name in "abc"}
        >>> FromDatasets(sites, test_envs=["c"]).spec["train_envs"]
        ['a', 'b']
    """

    def __init__(
        self,
        envs: Mapping[str, Any],
        task: Literal["regression", "classification"] | None = None,
        val_envs: Mapping[str, Any] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(task in (None, "regression", "classification"), f"There is no task {task!r}.")
        self.envs, self.task = {str(name): env for name, env in envs.items()}, task
        self.val_envs = {str(name): env for name, env in (val_envs or {}).items()}
        self.collate_fn = collate_fn
        self._regression = self._uniform = False

    def load(self) -> dict[str, Rows]:
        read = {name: read_rows(name, env, self.collate_fn) for name, env in self.envs.items()}
        training = self.training_names(list(read))
        examples = {name: rows.inputs(torch.tensor([0])) for name, rows in read.items()}
        shapes = {name: list(x.shape[1:]) for name, x in examples.items() if isinstance(x, Tensor)}
        uneven = any(getattr(rows.x, "uneven", False) for rows in read.values())
        self._uniform = bool(shapes) and not uneven
        require(
            not self._uniform or len(set(map(str, shapes.values()))) == 1,
            f"Environments have inputs of different shapes: {listing(shapes.items())}.",
        )
        widths = {name: rows.y[0].numel() for name, rows in read.items()}
        require(
            len(set(widths.values())) == 1,
            f"Environments have different numbers of targets: {listing(widths.items())}.",
        )
        if self.screened:
            read |= self._without_strays({name: read[name] for name in training})
        if self.trained:
            self._regression = task_of(self.trained).regression
        elif self.task:
            self._regression = self.task == "regression"
        else:
            y = torch.cat([read[name].y for name in training])
            self._regression = kind_of(y).regression and not ((y == 0) | (y == 1)).all()
        return {name: self._typed(name, rows) for name, rows in read.items()}

    def load_validation(self) -> dict[str, Rows]:
        read = {name: read_rows(name, env, self.collate_fn) for name, env in self.val_envs.items()}
        return {name: self._typed(name, rows) for name, rows in read.items()}

    def _typed(self, name: str, rows: Rows) -> Rows:
        if self._regression:
            return replace(rows, y=rows.y.double())
        require((rows.y == rows.y.long()).all(), f"Classes in {name!r} are not whole numbers.")
        return replace(rows, y=rows.y.long())

    def _without_strays(self, envs: dict[str, Rows]) -> dict[str, Rows]:
        """Flat inputs with each stray value replaced by its column's median."""
        parts = [rows.x for rows in envs.values() if isinstance(rows.x, Tensor)]
        if len(parts) < max(1, len(envs)) or parts[0].ndim != 2 or parts[0].dtype != torch.float32:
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
        return {name: replace(rows, x=piece) for (name, rows), piece in pieces}

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        if not self._uniform:
            return {"kind": "objects"}
        example = next(iter(train.values())).inputs(torch.tensor([0]))
        return {"kind": "array", "integers": not example.dtype.is_floating_point}
