"""What tasks with several targets a row share. A network has one output for each."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.base import Task, task_of
from tcri_lightning.core.tasks.cells import Array, defined_mean
from tcri_lightning.functional import Gap

MAX_REPORTED = 10


class Several(Task):
    """Scores and tests each target as a task of its own, and combines the results.

    Attributes:
        parts: Each target's task, by the target's name.
    """

    parts: Mapping[str, Task]
    single: ClassVar[type[Task]]

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.parts = {name: task_of(part) for name, part in spec["targets"].items()}
        self.outputs = len(self.parts)

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        parts = {
            name: cls.single.fit(train[:, at], seen[:, at], labels and labels[at], [name])
            for at, name in enumerate(names or map(str, range(train.shape[1])))
        }
        return cls.blank(0) | {"targets": parts}

    @classmethod
    def blank(cls, outputs: int) -> TargetSpec:
        parts = {str(at): cls.single.blank(2) for at in range(outputs)}
        return cls.single.blank(0) | {"task": cls.name, "targets": parts}

    def view(self, outputs: Tensor, at: int) -> Tensor:
        """One target's outputs (rows, 1, ...) as its own task has them."""
        return outputs[:, at : at + 1]

    def _each(self, outputs: Tensor, y: Tensor) -> Iterator[tuple[Task, Tensor, Tensor]]:
        for at, part in enumerate(self.parts.values()):
            yield part, self.view(outputs, at), y[:, at]

    def singles(self, predictions: Tensor) -> dict[str, tuple[Task, Tensor]]:
        each = zip(self.parts.items(), predictions.T, strict=True)
        return {f"_{name}": (part, own) for (name, part), own in each}

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        parts = enumerate(self.parts.values())
        return torch.stack([p.prepare(y[:, at], labels and labels[at]) for at, p in parts], 1)

    def measure(self, outputs: Tensor, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        each = [part.measure(own, own_y, env, envs) for part, own, own_y in self._each(outputs, y)]
        return self._combined(each)

    def _combined(self, each: list[dict[str, Array]]) -> dict[str, Array]:
        """The targets' mean of each metric, and those that are given for each target."""
        shared = [metric for metric in self.metrics if metric in each[0]]
        found = {m: defined_mean(np.stack([values[m] for values in each], -1)) for m in shared}
        return found | {name: each[at][m] for name, (at, m) in self._own_metrics().items()}

    @abstractmethod
    def reported(self, at: int) -> dict[str, str]:
        """The metrics of one target that are also given alone, by the start of their name here."""

    def _own_metrics(self) -> dict[str, tuple[int, str]]:
        few = self.parts if self.outputs <= MAX_REPORTED else {}
        return {
            f"{start}_{name}": (at, metric)
            for at, name in enumerate(few)
            for start, metric in self.reported(at).items()
        }

    def higher_is_better(self) -> dict[str, bool | None]:
        each = [part.higher_is_better() for part in self.parts.values()]
        own = {name: each[at][metric] for name, (at, metric) in self._own_metrics().items()}
        return super().higher_is_better() | own

    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        each = [part.row_scores(own, own_y) for part, own, own_y in self._each(outputs, y)]
        return torch.stack(each).double().mean(0)

    def target_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs

    def gap(self, scores: Tensor, y: Tensor, env: Tensor, envs: int, mean_only: bool) -> Gap:
        each = [p.gap(own, own_y, env, envs, mean_only) for p, own, own_y in self._each(scores, y)]
        return Gap(*(torch.stack(figures).mean() for figures in zip(*each, strict=True)))
