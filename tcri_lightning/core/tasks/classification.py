"""One class a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_auroc

from tcri_lightning.core.spec import Label, TargetSpec
from tcri_lightning.core.tasks import imbalance
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold, by_place, spelling
from tcri_lightning.errors import require

MAX_CLASSES = 2_000


class Classification(Task):
    """A network has one logit per class, also when there are two.

    Batches carry a class's index. A label that training never saw is -1: always an error, and with
    no finite likelihood.

    The class whose probability is the largest multiple of its threshold is predicted.

    Attributes:
        counts: Each class's rows in the training environments, if they were counted.
        weights: Each class's weight in the loss, with a mean of 1 over those rows.
    """

    name = "classification"
    regression = False
    metrics: ClassVar = {"accuracy": True, "auroc": True, "nll": False}

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.outputs = len(self.classes)
        self.counts = spec.get("counts", [])
        self.lopsided = imbalance.is_lopsided(self.counts)
        self.weights: Tensor | None = None
        self._thresholds: list[float] | None = None
        self._fitted = False

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 1 and not y.is_floating_point()

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        codes, sizes = seen.unique(return_counts=True)
        counts = dict(zip(_labels(codes, labels), sizes.tolist(), strict=True))
        classes = sorted(counts)
        require(
            len(classes) > 1,
            f"Every training row has the {''.join(names) or 'class'} {classes[0]!r}, so there is "
            "nothing to learn.",
        )
        require(
            len(classes) <= MAX_CLASSES,
            f"The target has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "If it is a quantity, set the task to regression.",
        )
        spec = cls.blank(0)
        spec["classes"], spec["counts"] = classes, [counts[label] for label in classes]
        return spec

    @classmethod
    def blank(cls, outputs: int) -> TargetSpec:
        classes: list[Label] = list(range(outputs))
        return TargetSpec(task=cls.name, classes=classes, target_mean=0.0, target_scale=1.0)

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        place = {spelling(label): index for index, label in enumerate(self.classes)}
        codes, which = y.long().unique(return_inverse=True)
        found = [place.get(spelling(label), -1) for label in _labels(codes, labels)]
        return torch.tensor(found, device=y.device)[which]

    def shares(self) -> Tensor:
        """Each class's share of the training environments' rows."""
        counts = torch.tensor(self.counts or [1] * self.outputs, dtype=torch.float64).clamp_min(0.5)
        return counts / counts.sum()

    def balance(self, class_weight: ClassWeight, threshold: Threshold) -> None:
        require(
            class_weight is None or self.loss is None,
            "class_weight weighs our own loss. Leave it out, and weigh the classes in your loss.",
        )
        shares = self.shares()
        if isinstance(class_weight, Mapping):
            given = by_place(class_weight, self.classes, "class")
            weights = shares.new_tensor([given.get(at, 1.0) for at in range(self.outputs)])
            self.weights = weights / (weights @ shares)
        elif class_weight:
            self.weights = 1 / (shares * self.outputs)
        if threshold is None and not isinstance(class_weight, Mapping):
            threshold = "balanced" if class_weight or self.lopsided else "likeliest"
        self._fitted = threshold == "balanced"
        if threshold is None:
            assert self.weights is not None
            self._thresholds = (1 / self.weights / (1 / self.weights).sum()).tolist()
        elif isinstance(threshold, str):
            self._thresholds = shares.tolist() if self._fitted else None
        else:
            self._thresholds = self._given_thresholds(threshold)

    def _given_thresholds(self, threshold: float | Mapping[Any, float]) -> list[float]:
        given = (
            by_place(threshold, self.classes, "class")
            if isinstance(threshold, Mapping)
            else {1: threshold}
        )
        if self.outputs == 2 and len(given) == 1:
            given |= {1 - at: 1 - value for at, value in given.items()}
        require(
            len(given) == self.outputs,
            f"The target has {self.outputs} classes, so threshold needs a value for each, as in "
            f"{{{self.classes[0]}: 0.2, ...}}. Or set it to balanced or likeliest.",
        )
        total = math.fsum(given.values())
        return [given[at] / total for at in range(self.outputs)]

    @property
    def thresholds(self) -> list[float] | None:
        return self._thresholds

    def fit_thresholds(self, outputs: Tensor, y: Tensor) -> None:
        if self._fitted:
            self._thresholds = imbalance.balanced_thresholds(outputs.cpu().double(), y.cpu())

    def restore_thresholds(self, saved: list[Any] | None) -> None:
        if self._fitted and saved:
            self._thresholds = list(saved)

    def decide(self, predictions: Tensor) -> Tensor:
        """Each row's class, from its probabilities."""
        if self._thresholds is None:
            return predictions.argmax(1)
        if self.outputs == 2:
            return (predictions[:, 1] > self._thresholds[1]).long()
        return (predictions / predictions.new_tensor(self._thresholds)).argmax(1)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.weights is None:
            return super().losses(outputs, y)
        # Weights multiply the odds that minimise the loss. Adding that factor here leaves it out
        # of the outputs, which so remain the logits of true probabilities.
        weights = self.weights.to(outputs)
        return weights[y] * super().losses(outputs + weights.log(), y)

    def own_gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.weights is None:
            return super().own_gradients(outputs, y)
        weights = self.weights.to(outputs)
        return weights[y][..., None] * super().own_gradients(outputs + weights.log(), y)

    def unknown_labels(self, y: Tensor, labels: Any) -> list[Label]:
        return _labels(y[self.prepare(y, labels) < 0], labels)

    def known(self, y: Tensor) -> Tensor:
        return y >= 0

    def decode(self, outputs: Tensor) -> Tensor:
        return torch.softmax(outputs, -1)

    def measure(self, outputs: Tensor, y: Tensor) -> dict[str, float]:
        p, known = self.decode(outputs), bool((y >= 0).all())
        classes = [1] if self.outputs == 2 and known else range(self.outputs)
        areas = [
            float(binary_auroc(p[:, c], (y == c).long(), validate_args=False))
            for c in classes
            if 0 < (y == c).sum() < len(y)
        ]
        return {
            "accuracy": float(self.row_scores(outputs, y).double().mean()),
            "auroc": sum(areas) / len(areas) if areas else math.nan,
            "nll": float(nn.functional.cross_entropy(outputs, y)) if known else math.nan,
        }

    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.decide(self.decode(outputs)) == y

    def for_metric(self, predictions: Tensor, metric: nn.Module) -> Tensor:
        binary = self.outputs == 2 and not getattr(metric, "num_classes", None)
        return predictions[:, 1] if binary else predictions

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        shares = zip(self.classes, predictions.T.numpy(), strict=True)
        labels = [self.classes[index] for index in self.decide(predictions).tolist()]
        return {"prediction": labels} | {f"p_{label}": p for label, p in shares}


def _labels(codes: Tensor, labels: Sequence[Label] | None) -> list[Label]:
    return [code if labels is None else labels[code] for code in codes.tolist()]
