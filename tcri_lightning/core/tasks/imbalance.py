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
SCALINGS = 10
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

    For true probabilities those are the base rates. A model may be too high or too low for a
    class throughout, so its odds are first scaled until each class's mean probability is that
    class's share of these rows. That mean is the threshold, and so has rows on both sides. With two
    classes, the rows' order then moves the line as far as the rarer class's size warrants.
    """
    p = logits.log_softmax(1).clamp_min(-MAX_LOG_ODDS).exp()
    counts = y[y >= 0].bincount(minlength=p.shape[1])
    wanted = torch.where(counts > 0, counts / len(y), p.mean(0))
    scale = torch.ones_like(wanted)
    for _ in range(SCALINGS):
        levels = (1 / (p @ scale)) @ p
        scale = wanted / levels
        scale /= scale.max()
    if len(levels) > 2:
        return list((levels / levels.sum()).tolist())
    cut = math.log(levels[1] / levels[0])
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
