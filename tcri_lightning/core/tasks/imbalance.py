"""Classes of unequal size: when they count as lopsided, and where to draw the line between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.core.spec import Label
from tcri_lightning.errors import require, unknown

ClassWeight = Literal["balanced"] | dict[Any, float] | None
Threshold = Literal["balanced", "likeliest"] | float | dict[Any, float] | None

LOPSIDED = 4
"""The commonest class must be more than this many times the size of the rarest."""
PRIOR_ROWS = 20
"""With this many validation rows of the rarer class, their labels decide half of a threshold."""
MAX_LOG_ODDS = 30.0
_YAML_WORDS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


def spelling(label: object) -> str:
    """A label without the case and the spacing that do not tell classes apart."""
    return " ".join(str(label).lower().split())


def is_lopsided(counts: Sequence[int]) -> bool:
    """Whether some class is rare, by more than chance makes the smallest of many small classes."""
    if not counts:
        return False
    low, high = min(counts), max(counts)
    by_chance = math.sqrt(high) - math.sqrt(low) < math.sqrt(2 * math.log(len(counts)))
    return high > LOPSIDED * low and not by_chance


def check_options(class_weight: object, threshold: object) -> None:
    """Refuse values that no data could make right."""

    def within(given: object, limit: float) -> bool:
        values = list(given.values()) if isinstance(given, Mapping) else [given]
        return bool(values) and all(isinstance(v, int | float) and 0 < v < limit for v in values)

    require(
        class_weight in (None, "balanced")
        or (isinstance(class_weight, Mapping) and within(class_weight, math.inf)),
        "class_weight is balanced, or a positive weight by class as in {sick: 5}, and not "
        f"{class_weight!r}.",
    )
    require(
        threshold in (None, "balanced", "likeliest") or within(threshold, 1),
        "threshold is a probability above 0 and below 1, such probabilities by class, balanced or "
        f"likeliest, and not {threshold!r}.",
    )


def by_place(given: Mapping[Any, float], labels: Sequence[Label], kind: str) -> dict[int, float]:
    """A user's values by their labels' places, though YAML reads the key `yes` as true."""
    places, found = {spelling(label): at for at, label in enumerate(labels)}, {}
    for key, value in given.items():
        words = (spelling(key), *(_YAML_WORDS[key] if isinstance(key, bool) else ()))
        meant = [at for at, label in enumerate(labels) if label == key]
        meant += [places[word] for word in words if word in places]
        if not meant:
            raise unknown(kind, str(key), [str(label) for label in labels], "the data")
        found[meant[0]] = float(value)
    return found


def balanced_thresholds(logits: Tensor, y: Tensor) -> list[float]:
    """A threshold for each class, under which all classes are recalled about equally well.

    For true probabilities those are the base rates. The mean predicted probabilities stand in for
    them: they need no labels, follow a model that is too high or too low throughout, and always
    have rows on both sides. With two classes, the labels then move the line as far as their number
    warrants.
    """
    means = logits.log_softmax(1).logsumexp(0)
    if logits.shape[1] > 2:
        return [max(share, math.exp(-MAX_LOG_ODDS)) for share in means.softmax(0).tolist()]
    cut = float(means[1] - means[0])
    if rarer := int(min((y == 0).sum(), (y == 1).sum())):
        best = _best_cut(logits[:, 1] - logits[:, 0], y == 1, rarer)
        cut += (best - cut) * rarer / (rarer + PRIOR_ROWS)
    second = 1 / (1 + math.exp(-min(max(cut, -MAX_LOG_ODDS), MAX_LOG_ODDS)))
    return [1 - second, second]


def _best_cut(log_odds: Tensor, positive: Tensor, rarer: int) -> float:
    """The middle one of the cuts whose balanced accuracy is within noise of the best."""
    values, place = np.unique(log_odds.numpy(), return_inverse=True)
    if len(values) == 1:
        return float(values[0])
    steps = torch.where(positive, -1 / positive.sum(), 1 / (~positive).sum())
    gains = np.bincount(place, steps.numpy()).cumsum()[:-1]
    cuts = (values[:-1] + values[1:]) / 2
    return float(np.median(cuts[gains >= gains.max() - 0.1 / math.sqrt(rarer)]))
