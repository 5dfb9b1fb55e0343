"""Several yes-or-no labels a row."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tcri_lightning import functional as F
from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.base import Task
from tcri_lightning.core.tasks.cells import Array
from tcri_lightning.core.tasks.classification import Classification
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold, by_place
from tcri_lightning.core.tasks.several import Several
from tcri_lightning.errors import listing, require

MAX_PATTERN_LABELS = 4


class MultiLabel(Several):
    """Each output is the log-odds of its target's second class.

    Weights and thresholds are given by target, and are those of its second class.
    """

    parts: dict[str, Classification]
    name = "multi-label classification"
    regression = False
    metrics: ClassVar = Classification.metrics
    single = Classification
    steady_metric = Classification.steady_metric
    _weights: Tensor | None = None

    @staticmethod
    def accepts(y: Tensor) -> bool:
        return y.ndim == 2 and not y.is_floating_point()

    @classmethod
    def fit(cls, train: Tensor, seen: Tensor, labels: Any, names: Sequence[str]) -> TargetSpec:
        if labels is None:
            # A rare label may never be set in training, and is still one of the outputs.
            seen = torch.cat([seen, torch.arange(2)[:, None].expand(2, seen.shape[1])])
        spec = super().fit(train, seen, labels, names)
        many = [name for name, part in spec["targets"].items() if len(part["classes"]) > 2]
        require(
            not many,
            f"Several targets must all be numbers or all have two classes, and {listing(many)} "
            "has more. If they are quantities, set task to regression.",
        )
        for part in spec["targets"].values() if labels is None else ():
            part["counts"] = [count - 1 for count in part["counts"]]
        return spec

    def balance(self, class_weight: ClassWeight, threshold: Threshold) -> None:
        def each(option: Any) -> list[Any]:
            if not isinstance(option, Mapping):
                return [option] * self.outputs
            given = by_place(option, list(self.parts), "target")
            return [given.get(at) for at in range(self.outputs)]

        options = zip(self.parts.values(), each(class_weight), each(threshold), strict=True)
        for part, weight, own in options:
            part.loss = self.loss
            part.balance({part.classes[1]: weight} if isinstance(weight, float) else weight, own)
        if class_weight:
            even = torch.ones(2, dtype=torch.float64)
            weights = [even if p.weights is None else p.weights for p in self.parts.values()]
            self._weights = torch.stack(weights, 1)

    @property
    def thresholds(self) -> list[Any] | None:
        each = [part.thresholds for part in self.parts.values()]
        return each if any(each) else None

    def describe_threshold(self) -> dict[str, float]:
        return {name: (part.thresholds or [0.5, 0.5])[1] for name, part in self.parts.items()}

    def fit_thresholds(self, outputs: Tensor, y: Tensor) -> None:
        for part, own, own_y in self._each(outputs, y):
            part.fit_thresholds(own, own_y)

    def restore_thresholds(self, saved: list[Any] | None) -> None:
        for part, own in zip(self.parts.values(), saved or [], strict=False):
            part.restore_thresholds(own)

    def view(self, outputs: Tensor, at: int) -> Tensor:
        logit = super().view(outputs, at)
        return torch.cat([torch.zeros_like(logit), logit], 1)

    def prepare(self, y: Tensor, labels: Any) -> Tensor:
        prepared = super().prepare(y, labels)
        for at, (name, part) in enumerate(self.parts.items() if prepared.min() < 0 else ()):
            strange = dict.fromkeys(part.unknown_labels(y[:, at], labels and labels[at]))
            known = listing(part.classes)
            require(not strange, f"The target {name} has {listing(strange)}, and not only {known}.")
        return prepared

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def centre(self) -> Tensor:
        return torch.cat([part.centre().diff() for part in self.parts.values()])

    def singles(self, predictions: Tensor) -> dict[str, tuple[Task, Tensor]]:
        each = super().singles(predictions).items()
        return {suffix: (part, torch.stack([1 - p, p], 1)) for suffix, (part, p) in each}

    def reported(self, at: int) -> dict[str, str]:
        part = list(self.parts.values())[at]
        return {"auroc": "auroc", "recall": f"recall_{part.classes[part.positive]}"}

    @property
    def main_metric(self) -> str:
        return "auroc" if any(part.lopsided for part in self.parts.values()) else "accuracy"

    def unseen_errors(self, y: Tensor, env: Array, envs: int) -> dict[str, Array]:
        each = [p.unseen_errors(y[:, at], env, envs) for at, p in enumerate(self.parts.values())]
        return self._combined(each)

    def constant(self) -> Tensor | None:
        return torch.cat([part.shares().log().diff() for part in self.parts.values()])

    def count_classes(self, y: Tensor) -> dict[str, Any]:
        parts = enumerate(self.parts.items())
        return {name: part.count_classes(y[:, at]) for at, (name, part) in parts}

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for (name, part), p in zip(self.parts.items(), predictions.T, strict=True):
            decided = part.decide(torch.stack([1 - p, p], 1)).tolist()
            found[f"prediction_{name}"] = [part.classes[index] for index in decided]
            found[f"p_{name}_{part.classes[1]}"] = p.numpy()
        return found

    def _weighed(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """The log-odds and the weights that the loss takes, as for one class a row."""
        if self._weights is None:
            return outputs, 1.0
        first, second = self._weights.to(outputs)
        return outputs + (second / first).log(), torch.where(y > 0, second, first)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        outputs, weights = self._weighed(outputs, y)
        each = binary_cross_entropy_with_logits(*self.for_loss(outputs, y), reduction="none")
        return (weights * each).mean(-1)

    def own_gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        outputs, weights = self._weighed(outputs, y)
        return weights * (outputs.sigmoid() - y) / self.outputs

    def for_loss(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, y.to(outputs.dtype)

    def design(self, y: Tensor, curved: bool = False) -> Tensor:
        if curved and self.outputs <= MAX_PATTERN_LABELS:
            pattern = (y << torch.arange(self.outputs, device=y.device)).sum(-1)
            return F.target_design(pattern, 2**self.outputs)
        return torch.cat([torch.ones_like(y[..., :1]), y], -1).float()

    def as_outputs(self, y: Tensor) -> Tensor:
        return y.double()
