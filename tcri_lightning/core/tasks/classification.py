"""One class a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tcri_lightning.core.spec import Label, TargetSpec
from tcri_lightning.core.tasks import imbalance
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.core.tasks.cells import Array, cell_means, defined_mean, ranking_scores, ratio
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold, by_place, spelling
from tcri_lightning.errors import require

MAX_CLASSES = 2_000
SATURATED = 1e-3


class Classification(Task):
    """A network has one logit per class, also when there are two.

    Batches carry a class's index. A label that training never saw is -1: always an error, and with
    no finite likelihood.

    The class whose probability is the largest multiple of its threshold is predicted.

    Attributes:
        counts: Each class's rows in the training environments, if they were counted.
        positive: Of two classes, the one to find: the second, unless the first is rare.
        weights: Each class's weight in the loss, with a mean of 1 over those rows.
    """

    name = "classification"
    regression = False
    metrics: ClassVar = {
        "accuracy": True,
        "balanced_accuracy": True,
        "auroc": True,
        "average_precision": True,
        "nll": False,
        "brier": False,
    }
    steady_metric = "brier"

    def __init__(self, spec: TargetSpec) -> None:
        super().__init__(spec)
        self.outputs = len(self.classes)
        self.counts = spec.get("counts", [])
        self.lopsided = imbalance.is_lopsided(self.counts)
        self.positive = 0 if self.lopsided and self.counts[0] < self.counts[1] else 1
        self.weights: Tensor | None = None
        self._thresholds: list[float] | None = None
        self._fitted = False

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 1 and not y.is_floating_point()

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        # torch's would take four times the targets' memory.
        codes, sizes = map(torch.from_numpy, np.unique(seen.cpu().numpy(), return_counts=True))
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

    def describe_threshold(self) -> float | dict[str, float] | None:
        if self.outputs == 2:
            return self._thresholds[1] if self._thresholds else 0.5
        if self._thresholds is None:
            return None
        return dict(zip(map(str, self.classes), self._thresholds, strict=True))

    def fit_thresholds(self, outputs: Tensor, y: Tensor) -> None:
        if self._fitted:
            self._thresholds = imbalance.balanced_thresholds(outputs.cpu().double(), y.cpu())

    def restore_thresholds(self, saved: list[Any] | None) -> None:
        if self._fitted and saved:
            self._thresholds = list(saved)

    def decide(self, predictions: Tensor) -> Tensor:
        """Each row's class, from its probabilities."""
        if self.outputs == 2:
            line = self._thresholds[1] if self._thresholds else predictions[:, 0]
            return (predictions[:, 1] > line).long()
        if self._thresholds is None:
            return predictions.max(1).indices
        return (predictions / predictions.new_tensor(self._thresholds)).max(1).indices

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

    def centre(self) -> Tensor:
        # Doubt should bring a rare class back to its base rate, and not up toward even odds.
        return self.shares().log() if self.lopsided else super().centre()

    def measure(self, outputs: Tensor, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        labels, known, rows = y.numpy(), y.numpy() >= 0, np.arange(len(y))
        # With classes first, every pass runs along the rows, however few the classes are.
        logs = outputs.T.contiguous().log_softmax(0)
        p, true = logs.exp().numpy(), logs.numpy()[labels, rows]
        hits = self.decide(torch.from_numpy(p).T).numpy() == labels
        recalls = ratio(self._table(labels, env, envs, hits), self._table(labels, env, envs))
        several = (~np.isnan(recalls)).sum(1) > 1
        scores, scored = _ordered(outputs, logs).numpy(), labels
        if self.outputs == 2 and known.all():
            scores, scored = scores[None, self.positive], np.where(labels == self.positive, 0, -1)
        areas, precisions = ranking_scores(scores, scored, env, envs)
        if len(scores) == 2:
            # Only where a third class turns up are both scored against the rest.
            precisions[np.isnan(recalls[:, -1]), 1 - self.positive] = np.nan
        squares = np.einsum("ij,ij->j", p, p) + 1 - 2 * p[labels, rows] * known
        found = {
            "accuracy": cell_means(hits, env, envs),
            "balanced_accuracy": np.where(several, defined_mean(recalls), np.nan),
            "auroc": defined_mean(areas),
            "average_precision": defined_mean(precisions),
            "nll": cell_means(np.where(known, -true, np.nan), env, envs),
            "brier": cell_means(squares.clip(0), env, envs) / (2 if self.outputs == 2 else 1),
        }
        return found | dict(zip(self._recalls(), recalls.T, strict=False))

    def _table(self, y: Array, env: Array, envs: int, values: Array | None = None) -> Array:
        """Counts or sums by environment and class. The last column is for unknown classes."""
        width = self.outputs + 1
        return np.bincount(
            env * width + np.where(y < 0, self.outputs, y), values, envs * width
        ).reshape(envs, width)

    def _recalls(self) -> list[str]:
        return [] if self.many_classes else [f"recall_{label}" for label in self.classes]

    def higher_is_better(self) -> dict[str, bool | None]:
        return super().higher_is_better() | dict.fromkeys(self._recalls(), True)

    @property
    def main_metric(self) -> str:
        if not self.lopsided:
            return "accuracy"
        # With a handful of rare rows, a ranking is far steadier than a count of hits.
        return "auroc" if self.outputs == 2 else "balanced_accuracy"

    def unseen_errors(self, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        counts = self._table(y.numpy(), env, envs)
        # By the rule of succession, a class with n hits of n is still missed once in n + 2 times.
        each = (counts > 0) / (counts + 2)
        mean = ratio(np.linalg.norm(each, axis=1), (counts > 0).sum(1))
        found = {"balanced_accuracy": mean, "auroc": mean, "average_precision": mean}
        return found | dict(zip(self._recalls(), each.T, strict=False))

    def constant(self) -> Tensor | None:
        return self.shares().log() if self.counts else None

    def count_classes(self, y: Tensor) -> dict[str, Any]:
        counts = y[y >= 0].bincount(minlength=self.outputs).tolist()
        return dict(zip(map(str, self.classes), counts, strict=True))

    def row_scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.decide(self.decode(outputs)) == y

    def for_metric(self, predictions: Tensor, metric: nn.Module) -> Tensor:
        binary = self.outputs == 2 and not getattr(metric, "num_classes", None)
        return predictions[:, 1] if binary else predictions

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        shares = zip(self.classes, predictions.T.numpy(), strict=True)
        labels = [self.classes[index] for index in self.decide(predictions).tolist()]
        return {"prediction": labels} | {f"p_{label}": p for label, p in shares}


def _ordered(logits: Tensor, logs: Tensor) -> Tensor:
    """Scores (classes, rows) in the order of the probabilities, even where those round to 1.

    They are the log-probabilities `logs`, in which the log-odds overwrite those near 0.
    """
    if len(logs) == 2:
        odds = logits[:, 1] - logits[:, 0]
        return torch.stack([-odds, odds])
    sure = (logs.amax(0) > -SATURATED).nonzero()[:, 0]
    top, place = logits[sure].max(1, keepdim=True)
    logs[place[:, 0], sure] = top[:, 0] - logits[sure].scatter_(1, place, -math.inf).logsumexp(1)
    return logs


def _labels(codes: Tensor, labels: Sequence[Label] | None) -> list[Label]:
    return [code if labels is None else labels[code] for code in codes.tolist()]
