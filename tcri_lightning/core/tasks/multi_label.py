"""Several yes-or-no labels a row."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tcri_lightning import functional as F
from tcri_lightning.core.spec import TargetSpec
from tcri_lightning.core.tasks.classification import Classification
from tcri_lightning.core.tasks.several import Several
from tcri_lightning.errors import listing, require

MAX_PATTERN_LABELS = 4


class MultiLabel(Several):
    """Each output is the log-odds of its target's second class."""

    name = "multi-label classification"
    regression = False
    metrics: ClassVar = Classification.metrics
    single = Classification
    reported = "auroc"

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
        return spec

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

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for (name, part), p in zip(self.parts.items(), predictions.T, strict=True):
            found[f"prediction_{name}"] = [part.classes[second] for second in (p > 0.5).tolist()]
            found[f"p_{name}_{part.classes[1]}"] = p.numpy()
        return found

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(*self.for_loss(outputs, y), reduction="none").mean(
            -1
        )

    def own_gradients(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.sigmoid() - y) / self.outputs

    def for_loss(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, y.to(outputs.dtype)

    def design(self, y: Tensor, curved: bool = False) -> Tensor:
        if curved and self.outputs <= MAX_PATTERN_LABELS:
            pattern = (y << torch.arange(self.outputs, device=y.device)).sum(-1)
            return F.target_design(pattern, 2**self.outputs)
        return torch.cat([torch.ones_like(y[..., :1]), y], -1).float()

    def as_outputs(self, y: Tensor) -> Tensor:
        return y.double()
