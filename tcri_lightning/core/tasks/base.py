"""Everything that depends on what the target is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tcri_lightning import functional as F
from tcri_lightning.core.spec import Label, TargetSpec
from tcri_lightning.core.tasks.cells import Array
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold
from tcri_lightning.errors import UserError, require

Loss = Callable[[Tensor, Tensor], Tensor]
_KINDS: dict[str, type["Task"]] = {}
LOSS_CHUNKS = 50
MANY_CLASSES = 100


class Task(ABC):
    """Converts between the user's targets and a network's outputs, and scores those.

    Targets come in three forms: as a source loads them, as batches carry them (`prepare`), and as
    a network learns them (`encode`). Methods take the last, unless they say otherwise. Leading
    dimensions are batch dimensions.

    Attributes:
        outputs: The width of a network's output.
        classes: The labels, if the target is one class.
        loss: The user's loss, in place of the task's own.
    """

    name: ClassVar[str]
    regression: ClassVar[bool]
    metrics: ClassVar[dict[str, bool]]
    """Whether higher is better, by metric."""
    steady_metric: ClassVar[str]
    """A metric that is defined on any rows, and that a constant cannot flatter."""
    outputs: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _KINDS[cls.name] = cls

    def __init__(self, spec: TargetSpec) -> None:
        self.classes = spec["classes"]
        self.loss: Loss | None = None

    @property
    def many_classes(self) -> bool:
        """Whether there are so many that a site's share of a step has few of any class twice."""
        return len(self.classes) > MANY_CLASSES

    @staticmethod
    @abstractmethod
    def accepts(y: Tensor) -> bool:
        """Whether loaded targets, with rows first, are of this kind."""

    @classmethod
    @abstractmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        """Describe loaded targets.

        Args:
            train: Those of the training rows.
            seen: Those of the training environments, validation rows included.
            labels: What integer targets index, or None if they are the labels.
            names: The targets' names, if they have any.
        """

    @classmethod
    @abstractmethod
    def blank(cls, outputs: int) -> TargetSpec:
        """The description of targets that are already encoded."""

    @abstractmethod
    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        """Loaded targets as batches carry them."""

    def balance(self, class_weight: ClassWeight, threshold: Threshold) -> None:
        """Take the user's options for classes of unequal size."""
        require(
            class_weight is None and threshold is None,
            f"class_weight and threshold apply to classes, and the task is {self.name}. Leave "
            "them out, or set task to classification.",
        )

    @property
    def thresholds(self) -> list[Any] | None:
        """What turns probabilities into classes, as plain data. None means the likeliest class."""
        return None

    def describe_threshold(self) -> float | dict[str, float] | None:
        """`thresholds` as the option `threshold` would take them."""
        return None

    def fit_thresholds(self, outputs: Tensor, y: Tensor) -> None:
        """Fit them to a network's validation outputs, unless they are fixed."""
        return None

    def restore_thresholds(self, saved: list[Any] | None) -> None:
        """Take over fitted `thresholds`, unless they are fixed."""
        return None

    def unknown_labels(self, y: Tensor, labels: Any) -> list[Label]:
        """The label of each loaded target that training never saw."""
        return []

    def known(self, y: Tensor) -> Tensor:
        """Which rows have a target that a network could predict."""
        return torch.ones(len(y), dtype=torch.bool, device=y.device)

    def encode(self, y: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """A batch's targets as a network learns them. Numbers get this type."""
        return y

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Predictions in the target's units, or probabilities."""

    def centre(self) -> Tensor:
        """The outputs that a temperature leaves as they are."""
        return torch.zeros(self.outputs, dtype=torch.float64)

    def singles(self, predictions: Tensor) -> dict[str, tuple["Task", Tensor]]:
        """Each target's own task and decoded outputs, by the suffix that its columns have."""
        return {"": (self, predictions)}

    @abstractmethod
    def measure(self, outputs: Tensor, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        """Each metric in each environment, or NaN, from targets as batches carry them."""

    @property
    def main_metric(self) -> str:
        """The metric to choose by, unless the user names one."""
        return next(iter(self.metrics))

    def unseen_errors(self, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        """By metric, the standard error in each environment that resampling its rows cannot show.

        Three rows of a class that are all predicted right do not vary, and prove little.
        """
        return {}

    def constant(self) -> Tensor | None:
        """The best outputs that ignore the inputs, if the training rows were described for it."""
        return torch.zeros(self.outputs, dtype=torch.float64)

    def count_classes(self, y: Tensor) -> dict[str, Any]:
        """The rows of each class by its label, from targets as batches carry them."""
        return {}

    def higher_is_better(self) -> dict[str, bool | None]:
        """The direction of each metric that `measure` gives."""
        return dict(self.metrics)

    def is_share(self, metric: str) -> bool:
        """Whether a metric lies from 0 to 1. Others are errors from 0 up, or 1 less such errors."""
        return not self.regression and bool(self.higher_is_better()[metric])

    @abstractmethod
    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's share of the first metric, from targets as batches carry them."""

    def for_metric(self, predictions: Tensor, metric: nn.Module) -> Tensor:
        """Decoded outputs in the form that a user's metric takes."""
        return predictions

    @abstractmethod
    def columns(self, predictions: Tensor) -> dict[str, Any]:
        """Decoded outputs as the columns of a table."""

    def export_dtype(self) -> torch.dtype:
        """The type in which `decode` keeps its digits."""
        return torch.float32

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's loss, by the task's own."""
        return F.losses(outputs, y)

    def own_gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The gradient of `losses` in the outputs."""
        return F.loss_gradients(outputs, y)

    def for_loss(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """One environment's outputs and targets in the form that a user's loss takes."""
        return outputs, y

    def risks(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each environment's mean loss, from outputs of shape (environments, rows, outputs)."""
        if self.loss is None:
            return self.losses(outputs, y).mean(1)
        if isinstance(self.loss, nn.Module):
            self.loss.to(outputs.device, outputs.dtype)
        pairs = [self.for_loss(*pair) for pair in zip(outputs, y, strict=True)]
        try:
            return torch.stack([self.loss(*pair).mean() for pair in pairs])
        except (RuntimeError, ValueError, TypeError) as error:
            shapes = [list(part.shape) for part in pairs[0]]
            raise UserError(
                f"The loss cannot take outputs of shape {shapes[0]} and targets of shape "
                f"{shapes[1]}: {error}"
            ) from error

    def row_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's loss, by the user's if there is one. That must be a `mean_of_rows`."""
        if self.loss is None:
            return self.losses(outputs, y)

        def alone(row: Tensor, target: Tensor) -> Tensor:
            return self.risks(row[None, None], target[None, None])[0]

        each: Tensor = torch.vmap(alone)(outputs.flatten(0, -2), y.flatten(0, outputs.ndim - 2))
        return each.view(outputs.shape[:-1])

    def mean_of_rows(self, y: Tensor) -> bool:
        """Whether, on these targets, the risk is the mean of losses that each row has alone."""
        outputs = torch.linspace(-2, 2, len(y) * self.outputs).double().view(len(y), -1)
        whole = self.risks(outputs[None], y[None])[0]
        try:
            return bool(self.row_losses(outputs, y).mean().isclose(whole))
        except UserError:
            return False

    def gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's gradient of its loss in its outputs, itself differentiable."""
        if self.loss is None:
            return self.own_gradients(outputs, y)
        with torch.enable_grad():
            at = outputs if outputs.requires_grad else outputs.detach().requires_grad_()
            total = self.risks(at, y).sum() * outputs.shape[1]
            return torch.autograd.grad(total, at, create_graph=True)[0]

    def loss_sample(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Losses that are independent of each other: of rows, or of chunks for a user's loss."""
        if self.loss is None:
            return self.losses(outputs, y)
        chunks = zip(outputs.chunk(LOSS_CHUNKS), y.chunk(LOSS_CHUNKS), strict=True)
        return torch.cat([self.risks(part[None], own[None]) for part, own in chunks])

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For numbers, each row's errors of one or more predictors. For classes, no columns."""
        return outputs[:, :0]

    def design(self, y: Tensor, curved: bool = False) -> Tensor:
        """The columns on which to regress out the target."""
        return F.target_design(y, self.outputs, curved)

    def given(self, y: Tensor, curved: bool = False) -> Tensor:
        """`design` as `residuals` takes it fastest: many classes get no columns."""
        return y if self.many_classes else self.design(y, curved)

    def as_outputs(self, y: Tensor) -> Tensor:
        """The outputs that least squares should aim at."""
        return self.design(y).double()

    def target_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        """What the outputs say about each row's own target, as one or a few columns."""
        return F.target_score(outputs, y)

    def gap(self, scores: Tensor, y: Tensor, env: Tensor, envs: int, mean_only: bool) -> F.Gap:
        """As `invariance_gap`."""
        return F.invariance_gap(scores, y, env, envs, mean_only)


def kind_of(y: Tensor) -> type[Task]:
    """The task of loaded targets, with rows first."""
    for kind in _KINDS.values():
        if kind.accepts(y):
            return kind
    raise UserError(f"No task has targets of shape {list(y.shape[1:])} and type {y.dtype}.")


def task_of(spec: TargetSpec) -> Task:
    """The task that a description stands for."""
    return _KINDS[spec["task"]](spec)


def task_like(outputs: Tensor, y: Tensor) -> Task:
    """The task of outputs (rows, outputs) and encoded targets, where no description is at hand."""
    return task_of(kind_of(y).blank(outputs.shape[1]))
