"""One class a row."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_auroc

from tcri_lightning.core.spec import Label, TargetSpec
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.errors import require

MAX_CLASSES = 2_000


class Classification(Task):
    """A network has one logit per class, also when there are two.

    Batches carry a class's index. A label that training never saw is -1: always an error, and with
    no finite likelihood.
    """

    name = "classification"
    regression = False
    metrics: ClassVar = {"accuracy": True, "auroc": True, "nll": False}

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.outputs = len(self.classes)

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 1 and not y.is_floating_point()

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        classes = sorted(_labels(seen.unique(), labels))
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
        return cls.blank(0) | {"classes": classes}

    @classmethod
    def blank(cls, outputs: int) -> TargetSpec:
        classes: list[Label] = list(range(outputs))
        return TargetSpec(task=cls.name, classes=classes, target_mean=0.0, target_scale=1.0)

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        place = {_spelling(label): index for index, label in enumerate(self.classes)}
        codes, which = y.long().unique(return_inverse=True)
        found = [place.get(_spelling(label), -1) for label in _labels(codes, labels)]
        return torch.tensor(found, device=y.device)[which]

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
        return outputs.argmax(1) == y

    def for_metric(self, predictions: Tensor, metric: nn.Module) -> Tensor:
        binary = self.outputs == 2 and not getattr(metric, "num_classes", None)
        return predictions[:, 1] if binary else predictions

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        shares = zip(self.classes, predictions.T.numpy(), strict=True)
        labels = [self.classes[index] for index in predictions.argmax(1).tolist()]
        return {"prediction": labels} | {f"p_{label}": p for label, p in shares}


def _labels(codes: Tensor, labels: Sequence[Label] | None) -> list[Label]:
    return [code if labels is None else labels[code] for code in codes.tolist()]


def _spelling(label: Label) -> str:
    return " ".join(str(label).lower().split())
