"""What tasks with several targets a row share. A network has one output for each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.base import Task, task_of
from tcri_lightning.functional import Gap

MAX_REPORTED = 10


class Several(Task):
    """Scores and tests each target as a task of its own, and combines the results.

    Attributes:
        parts: Each target's task, by the target's name.
    """

    parts: Mapping[str, Task]
    single: ClassVar[type[Task]]
    reported: ClassVar[str]
    """The metric that is also given for each target, if there are few."""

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

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        parts = enumerate(self.parts.values())
        return torch.stack([p.prepare(y[:, at], labels and labels[at]) for at, p in parts], 1)

    def measure(self, outputs: Tensor, y: Tensor) -> dict[str, float]:
        each = [part.measure(own, own_y) for part, own, own_y in self._each(outputs, y)]
        found = {}
        for metric in self.metrics:
            defined = [values[metric] for values in each if math.isfinite(values[metric])]
            found[metric] = sum(defined) / len(defined) if defined else math.nan
        own = zip(self._own_metrics(), each, strict=False)
        return found | {name: values[self.reported] for name, values in own}

    def _own_metrics(self) -> list[str]:
        few = self.outputs <= MAX_REPORTED
        return [f"{self.reported}_{name}" for name in self.parts] if few else []

    def higher_is_better(self) -> dict[str, bool | None]:
        own = dict.fromkeys(self._own_metrics(), self.metrics[self.reported])
        return super().higher_is_better() | own

    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        each = [part.row_scores(own, own_y) for part, own, own_y in self._each(outputs, y)]
        return torch.stack(each).double().mean(0)

    def target_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs

    def gap(self, scores: Tensor, y: Tensor, env: Tensor, envs: int, mean_only: bool) -> Gap:
        each = [p.gap(own, own_y, env, envs, mean_only) for p, own, own_y in self._each(scores, y)]
        return Gap(*(torch.stack(figures).mean() for figures in zip(*each, strict=True)))
