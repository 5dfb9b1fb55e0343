"""Finding marks on images whose agreement with the class differs between sites."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.core.spec import FEATURES, Appearance
from tcri_lightning.progress import slow_progress
from tcri_lightning.shift.mixtures import (
    Mixture,
    Ridge,
    class_means,
    effects,
    information,
    nearest_class,
    refine,
)

MAX_SHORTCUTS = 3
MAX_CLASSES = 100
STARTS = 2
"""How many of a view's blocks each start a search, besides the whole view."""
ROUNDS = 15
MAX_CONTRASTS = 16
MIN_EXPLAINED = 0.8
"""If all of a site's images are a little harder, more of them fall beyond any cut, and that looks
like a mark that agrees less. But a cut through one bell curve explains at most 2 / pi of its shift.
"""
FAINT = 0.1
"""Nor does such a cut make the values likelier. A mark gains at least so many nats an image."""
MAX_STYLE = 0.1
"""Sites have styles of their own if a view explains more than this share of who is from where."""
CLEAR = 1.0
"""Among styles, any cue goes with the class more in one than in another. A mark must then be
unmistakable, and gain so much."""


class Shortcut(NamedTuple):
    """A mark with a variant in each image.

    Attributes:
        view: Where it shows.
        mixture: Each image's variant.
        shift: How far the sites differ in how its variants go with the classes. Noise reaches 1.
        styled: Whether the sites have styles of their own.
    """

    view: str
    mixture: Mixture
    shift: float
    styled: bool


def find_shortcuts(seen: Appearance, classes: int) -> list[Shortcut]:
    """The marks that shift, the clearest first. Each is taken out before the next is sought."""
    search, found = _Search(seen, classes), list[Shortcut]()
    while len(found) < MAX_SHORTCUTS:
        tried = slow_progress("Searching for marks", iterable=search.candidates(), unit="guess")
        shifting = [each for each in tried if search.is_mark(each)]
        if not shifting:
            break
        found.append(max(shifting, key=lambda each: each.mixture.gain))
        search.take_out(found[-1].mixture.beliefs)
    return found


def describe(shortcut: Shortcut, seen: Appearance, names: list[str]) -> dict[str, Any]:
    """Where a mark shows, and how often each site's images have their class's usual variant."""
    beliefs = shortcut.mixture.beliefs
    agrees = beliefs.gather(1, class_means(beliefs, seen.y).argmax(1, keepdim=True))[:, 0]
    shares = sites.by_site(agrees, seen.env) / seen.env.bincount()
    agreement = dict(zip(names, shares.tolist(), strict=True))
    return {
        "view": shortcut.view,
        "shift": shortcut.shift,
        "styled": shortcut.styled,
        "agreement": agreement,
    }


class _Search:
    """Variants are fitted without knowing the sites, so the test of their shift stays valid."""

    def __init__(self, seen: Appearance, classes: int) -> None:
        self.seen, self.classes = seen, classes
        self.views = {
            name: (each - each.mean(0)) / each.std(0).clamp_min(1e-3 * float(each.std()) + 1e-12)
            for name, each in seen.views.items()
        }
        self.tests = sum(each.shape[1] + 1 for each in seen.views.values())
        self.cell = seen.y
        """Rows with the same number have the same class, and the same variants of marks found."""
        self.styled = any(self.tells_site(each.flatten(1)) for each in self.views.values())
        if self.styled:
            # In features, each class in each style is an unmistakable cluster.
            self.views.pop(FEATURES, None)

    def take_out(self, beliefs: Tensor) -> None:
        self.cell = (self.cell * self.classes + beliefs.argmax(1)).unique(return_inverse=True)[1]
        for values in self.views.values():
            added = effects(values.flatten(1), beliefs, self.seen.y)
            values -= ((beliefs - beliefs.mean(0)) @ added).view(values.shape)

    def telling(self, beliefs: Tensor, values: Tensor | None = None) -> Tensor:
        """How much each row's variant, or its values for the variants, speak for its own class."""
        values = beliefs if values is None else values
        return (values * (class_means(beliefs, self.seen.y) - beliefs.mean(0))).sum(1)

    def shifts(self, telling: Tensor) -> Tensor:
        """For each column, its difference between sites beyond the classes and the marks found."""
        left = (telling - class_means(telling, self.cell)).double()
        # What rounding leaves of a mark that was found is no new one.
        left = left.where(left.var(0) > 1e-3 * telling.var(0), 0)
        return sites.differences(left, self.seen.env, self.seen.cluster, self.tests)

    def is_mark(self, found: Shortcut) -> bool:
        """Whether some variants shift, and are more than a site's style or its harder images."""
        if found.shift <= 1 or found.mixture.gain < (CLEAR if self.styled else FAINT):
            return False
        if self.explained(found.mixture) < MIN_EXPLAINED:
            return False
        if not self.styled:
            return True
        y, env, beliefs = self.seen.y, self.seen.env, found.mixture.beliefs
        # Sites with other prevalences have other variants too.
        of_site = information(beliefs, env) - information(torch.eye(self.classes)[y], env)
        of_class = information(beliefs, env * self.classes + y) - information(beliefs, env)
        return of_site <= MAX_STYLE * of_class

    def tells_site(self, values: Tensor) -> bool:
        """Whether a view tells the sites apart within classes."""
        y, env = self.seen.y, self.seen.env
        # A sample of contrasts does for many sites.
        site = torch.eye(MAX_CONTRASTS)[env % MAX_CONTRASTS]
        site = site - class_means(site, y)
        missed = site - Ridge(values - class_means(values, y))(site)
        return bool(missed.square().sum() < (1 - MAX_STYLE) * site.square().sum())

    def explained(self, mixture: Mixture) -> float:
        """The share of the sites' difference in a mark's strength that its variants account for."""
        y, env, beliefs = self.seen.y, self.seen.env, mixture.beliefs
        strength = self.telling(beliefs, mixture.evidence - mixture.evidence.mean(1, keepdim=True))
        # Doubtful beliefs rise smoothly with the strength, and would explain any change in it.
        variants = torch.eye(self.classes)[beliefs.argmax(1)]
        strength, departures = (
            v - class_means(v, self.cell) for v in (strength[:, None], variants)
        )
        # Each variant of a class has a strength of its own.
        left = strength.clone()
        for rows in sites.site_rows(y):
            left[rows] -= departures[rows] @ effects(strength[rows], departures[rows], y[rows] * 0)
        unexplained, whole = (float(class_means(v, env).square().sum()) for v in (left, strength))
        return 1 - unexplained / max(whole, 1e-12)

    def candidates(self) -> Iterator[Shortcut]:
        y = self.seen.y
        for name, blocks in self.views.items():
            values = blocks.flatten(1)
            within = Ridge(values - class_means(values, y))
            for beliefs in self.starts(blocks):
                yield self.follow(name, within, beliefs)

    def starts(self, blocks: Tensor) -> list[Tensor]:
        """The class that a view would guess, and those that its most shifting blocks would."""
        y, indicators = self.seen.y, torch.eye(self.classes)[self.seen.y]
        scores = Ridge(blocks.flatten(1))(indicators - indicators.mean(0))
        found = [nearest_class(scores[:, 1:], y, self.classes)]
        if blocks.shape[1] > 1:
            # Two marks can pass for one in the whole view, but seldom in each block.
            guesses = (nearest_class(block, y, self.classes) for block in blocks.unbind(1))
            shifts = self.shifts(torch.stack([self.telling(each) for each in guesses], 1))
            ranked = shifts.argsort(descending=True, stable=True)[:STARTS]
            found += [nearest_class(blocks[:, at], y, self.classes) for at in ranked]
        return found

    def follow(self, view: str, within: Ridge, beliefs: Tensor) -> Shortcut:
        """Refine some variants for as long as they come to shift more."""
        kept, most = None, 0.0
        for number in range(ROUNDS):
            mixture = refine(within, beliefs, self.seen.y)
            moved, beliefs = float((mixture.beliefs - beliefs).abs().sum(1).mean()), mixture.beliefs
            shift = float(self.shifts(self.telling(beliefs)[:, None]))
            most = max(most, shift)
            if kept is None or shift >= 0.9 * most:
                kept = mixture, shift
            if moved < 1e-3 or (number >= 2 and most < 0.5):
                break
        assert kept is not None
        return Shortcut(view, *kept, self.styled)
