"""Searching the subsets of one way to cut the inputs into parts.

The search looks for the most informative parts whose relation to the target is the same in all
sites. It drops the others if that pays in a site that differs `guard` times as much as the training
sites do. If they also behave as effects of the target, it guards against `EFFECT_GUARD` times
that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional.directions import centre_within
from tcri_lightning.shift import terms
from tcri_lightning.shift.probes import Aspect, Price, Probes, Sample
from tcri_lightning.shift.separation import ENTANGLED, SEPARATED, entangled

MAX_OUTPUTS = 12
EFFECT_GUARD = 3.0
REMAINDER = 0.3
"""Real sites never agree exactly, so kept parts may hold this share of the shift."""
UNEXPLAINED = 0.1
"""The same for shape and level together, where the dropped parts do not behave as effects."""
SENSOR = 0.2
"""Dropped parts that share this much with the kept ones, given the target, plainly read them."""
MIN_SHARE = 0.1
"""Of the explained variance. A constant would pass every test."""
AMPLE_SHARE = 0.4
"""That share, where the dropped parts do not behave as effects."""
WORTH = 0.01
"""A part that shifts given the target is kept only if it lowers the loss by this share."""
BEAM, MOVED, ROUNDS, CONFIRMED = 2, 20, 12, 8


class Evidence(NamedTuple):
    """Training rows, with standardised inputs and encoded targets.

    Attributes:
        cluster: Rows with the same number are not independent.
        columns: The column behind each input, if inputs have names.
    """

    x: Tensor
    y: Tensor
    env: Tensor
    cluster: Tensor | None
    task: Task
    columns: list[str]


def probe_targets(task: Task, y: Tensor) -> Tensor:
    """What least squares aims at: a number, or an indicator for each class."""
    targets = task.as_outputs(y)
    return targets[:, 1:] if len(task.classes) == 2 else targets


def mechanisms(x: Tensor, targets: Tensor, design: Tensor) -> Tensor:
    """Values whose means by site show a shift of each input given the target, (rows, inputs, 3).

    They stand for its level, its spread, and its response to the target.
    """
    left = F.residuals(x, design)
    centred = targets - targets.mean(0)
    response = centred @ torch.linalg.lstsq(centred, x - x.mean(0), driver="gelsd").solution
    return torch.stack([left, left.abs(), left * response], -1)


def related(x: Tensor, targets: Tensor, env: Tensor) -> Tensor:
    """Whether each input correlates with the target beyond noise, overall or site by site."""
    x, targets = centre_within(x, env), centre_within(targets, env)
    total, outputs = x.square().sum(0).clamp_min(1e-9), targets.shape[1]
    overall = len(x) * (1 - F.residuals(x, targets).square().sum(0) / total)
    apart = len(x) * responses(x, targets, env) + int(env.max()) * outputs
    return (overall > sites.limit(outputs)) | (apart > sites.limit(int(env.max()) * outputs))


def responses(x: Tensor, targets: Tensor, env: Tensor) -> Tensor:
    """The share of each input's variance that comes from sites' own slopes on the target."""
    x, targets = centre_within(x, env), centre_within(targets, env)
    shared = F.residuals(x, targets).square().sum(0)
    own = sum(F.residuals(x[env == at], targets[env == at]).square().sum(0) for at in env.unique())
    chance = int(env.max()) * targets.shape[1] / len(x)
    return ((shared - own) / x.square().sum(0).clamp_min(1e-9) - chance).clamp_min(0)


class Subsets:
    """Prices subsets of the parts that matter to the target, which are given as masks.

    Attributes:
        screened: Those parts' places among all parts.
    """

    def __init__(
        self, rows: Evidence, parts: list[Tensor], curved: bool, guard: float, mixed: bool = False
    ) -> None:
        self.rows, self.weight = rows, guard**2
        targets = probe_targets(rows.task, rows.y)
        self.screened = terms.screen(parts, targets, rows.env) or [0]
        parts = [parts[at] for at in self.screened]
        if targets.shape[1] > MAX_OUTPUTS:
            targets = terms.leading(torch.cat(parts, 1), targets, MAX_OUTPUTS)
        classes = not rows.task.regression and rows.task.outputs <= MAX_OUTPUTS
        expanded = terms.expand(parts, targets, curved)
        self.sample = sample = Sample(*expanded, targets, rows.env, rows.cluster, classes)
        self.probes, self.everything = Probes(sample), torch.ones(len(parts), dtype=torch.bool)
        design = rows.task.design(rows.y, curved=True)
        signs = mechanisms(sample.terms[:, : sample.inputs], targets, design)
        alarms = sites.differences(signs.flatten(1), rows.env, rows.cluster, tests=3)
        own = sample.owner[: sample.inputs]
        if not mixed:
            # A column that says nothing about the target in any site cannot mislead.
            alarms = (
                alarms.view(-1, 3)
                * related(sample.terms[:, : sample.inputs], targets, rows.env)[:, None]
            )
        self.suspicion = (alarms.view(-1, 3).amax(1, keepdim=True) * own).amax(0)
        """For each part, the strongest sign that it shifts given the target."""
        self.response = (
            responses(sample.terms[:, : sample.inputs], targets, rows.env)[:, None] * own
        ).amax(0)

    def usual_rows(self) -> Tensor:
        """The rows without a stray error."""
        rows = self.rows
        if not rows.task.regression or rows.task.outputs > MAX_OUTPUTS:
            return torch.ones_like(rows.env, dtype=torch.bool)
        y = self.probes.t.view(rows.y.shape)
        return Outputs(self.probes.predictions(self.everything), y, rows.env, rows.task).usual()

    def loss(self, kept: Tensor) -> float:
        """A subset's error."""
        return float(self.probes.price(kept[None], "level", 1.0).loss)

    def reduce(self, aspects: list[Aspect], effects_only: bool = False) -> Tensor:
        """The parts that are left once no aspect shows a shift that dropping some would end."""
        kept = self.everything
        for aspect in aspects:
            if aspect == "balance" and self.rows.task.regression:
                continue
            # Where sites differ in their causes, some of those can cancel an offset by chance.
            while (
                fewer := self._step(kept, aspect, effects_only or aspect == "level")
            ) is not None:
                kept = self._without_like_effects(fewer, aspect)
        return kept

    def _dependence(self, kept: Tensor) -> float:
        """The two sides' squared correlation given the target, less what chance gives."""
        rows, fits = self.rows, [self.probes.predictions(side) for side in (kept, ~kept)]
        design, total = rows.task.design(rows.y, curved=True).double(), 0.0
        for member in (rows.env == at for at in rows.env.unique()):
            shared = F.squared_partial_correlation(fits[0][member], fits[1][member], design[member])
            total += float(shared) * (int(member.sum()) - design.shape[1]) - 1
        return total / len(rows.env)

    def misfit(self, kept: Tensor) -> float:
        """How far a division is from a chain's, in chi-squared units."""
        price = self.probes.test(kept, "shape")[0]
        uneven = (price.spread / price.loss) ** 2 / 2 if self.rows.task.regression else 0
        return len(self.rows.env) * (
            float(price.shift / price.loss + uneven) + self._dependence(kept)
        )

    def is_clear(self, kept: Tensor) -> bool:
        """Whether no mixture could be safer.

        So it is if no shift is left, and the dropped parts are either pure effects, or sensors that
        plainly read the kept parts, which hardly shift themselves.
        """
        aspect: Aspect = "shape" if self.rows.task.regression else "balance"
        if self.probes.test(kept, aspect)[0].alarm > 1:
            return False
        dependence, pure = self._dependence(kept), sites.limit(len(self.probes.counts))
        calmer = self.suspicion[kept].max() < self.suspicion[~kept].max() / 2
        steadier = (10 * self.response[kept].max()).clamp_min(WORTH) < self.response[~kept].max()
        sensors = (calmer or steadier) and dependence > SENSOR
        return bool(sensors or len(self.rows.env) * dependence < pure - len(self.probes.counts))

    def _step(self, start: Tensor, aspect: Aspect, effects_only: bool) -> Tensor | None:
        before, inflation = self.probes.test(start, aspect)
        if before.alarm <= 1 or start.sum() < 2 or not (self.suspicion[start] > 1).any():
            return None
        # Sites that differ in a class's prevalence or in label noise scale all weights alike.
        scaled = aspect == "shape" and not self.rows.task.regression
        if scaled and self.probes.test(start, "balance")[0].alarm <= 1:
            return None
        subsets, prices = self._explore(start, aspect, inflation)
        hopeful = self._informative(prices) & self._calm(prices, before, slack=1.5)
        oriented = self._oriented(subsets, start)
        hopeful &= oriented | ((prices.alarm <= 1.5) & (aspect != "balance"))
        order = self._cost(subsets, prices).masked_fill(~hopeful, torch.inf).argsort()
        for at in order[: min(CONFIRMED, int(hopeful.sum()))]:
            kept, (after, _) = subsets[at], self.probes.test(subsets[at], aspect)
            if not (self._calm(after, before) and (oriented[at] or after.alarm <= 1)):
                continue
            saved, price = before.shift - after.shift, after.loss - before.loss
            pays = self.weight * (saved - before.floor) > price
            if pays and not effects_only and self._explains_sites(start, kept, before, after):
                return kept
            feared = EFFECT_GUARD**2 * self.weight * (saved - before.floor / 2)
            if self.rows.task.regression:
                # An effect's noise shows in the size of the errors more than in the weights.
                evener = before.spread - after.spread * before.loss / after.loss
                feared += EFFECT_GUARD * self.weight**0.5 * evener.clamp_min(0)
            pays = feared > price
            # Effects leave less behind than sensors do.
            gone = after.alarm <= 1 and (
                after.shift <= after.floor or self._calm(after, before, 2 / 3)
            )
            if pays and gone and self.separated(kept, start & ~kept, ENTANGLED):
                return kept
        return None

    def _explains_sites(self, start: Tensor, kept: Tensor, before: Price, after: Price) -> bool:
        """Whether the dropped parts account for how sites differ, their levels included.

        Among many subsets of ordinary columns, some have a steady shape by chance.
        """
        was, now = (self.probes.test(side, "level")[0] for side in (start, kept))
        left = (after.shift - after.floor).clamp_min(0) + (now.shift - now.floor).clamp_min(0)
        ample = 1 - after.loss >= AMPLE_SHARE * (1 - before.loss)
        return bool(ample and left <= UNEXPLAINED * (before.shift + was.shift))

    def _oriented(self, subsets: Tensor, start: Tensor) -> Tensor:
        """Whether what is kept responds to the target more steadily than what is dropped.

        An effect alone can predict classes well everywhere, and still be about to reverse.
        """
        kept, dropped = ((self.response * side).amax(1) for side in (subsets, start & ~subsets))
        return kept <= (dropped / 2).clamp_min(WORTH)

    def _without_like_effects(self, kept: Tensor, aspect: Aspect) -> Tensor:
        """Also drop the effects that shift as the dropped ones do. A few sites let two cancel."""
        alike = kept & (self.suspicion > max(1, float(self.suspicion[~kept].max()) / 2))
        for part in alike.nonzero()[:MOVED, 0]:
            fewer = kept.index_fill(0, part, False)
            if fewer.any() and self.separated(fewer, ~fewer, SEPARATED):
                after = self.probes.test(fewer, aspect)[0]
                if self._informative(after) and self._oriented(fewer[None], self.everything):
                    kept = fewer
        return kept

    def _informative(self, prices: Price) -> Tensor:
        return 1 - prices.loss >= MIN_SHARE * (1 - self.loss(self.everything))

    @staticmethod
    def _calm(after: Price, before: Price, slack: float = 1.0) -> Tensor:
        """Whether a shift is gone, or nearly so."""
        gone = (after.alarm <= slack) & (after.shift <= slack * after.floor)
        # A fit that explains less shifts less for that reason alone.
        share = ((1 - after.loss) / (1 - before.loss).clamp_min(1e-9)).clamp(0, 1)
        return gone | (after.shift <= slack * REMAINDER * share * (before.shift - before.floor))

    def _cost(self, subsets: Tensor, prices: Price) -> Tensor:
        """The loss to fear in a new site, with a charge for each suspect part."""
        suspects = (subsets & (self.suspicion > 1)).sum(1)
        shift = (prices.shift - prices.floor / 2).clamp_min(0)
        # A class's error varies with its prevalence, whatever is kept.
        spread = prices.spread if self.rows.task.regression else 0
        feared: Tensor = self.weight * shift + self.weight**0.5 * spread
        return prices.loss * (1 + WORTH * suspects) + feared

    def _explore(self, start: Tensor, aspect: Aspect, inflation: float) -> tuple[Tensor, Price]:
        """Smaller subsets and their prices: a beam search that drops and restores single suspects.

        Two effects can stand in for each other, so it also starts without the most suspect ones.
        """
        ranks = (self.suspicion * start - 1.0 * ~start).argsort(descending=True).argsort()
        suspects = start & (self.suspicion > 1)
        flips = torch.eye(len(start), dtype=torch.bool)[suspects & (ranks < MOVED)]
        new = start & (ranks >= torch.arange(1, int(suspects.sum()) + 1)[:, None])
        new, subsets = torch.cat([new, start ^ flips]), flips[:0]
        seen, prices = {tuple(start.tolist()), (False,) * len(start)}, []
        for _ in range(ROUNDS):
            fresh = [key for key in dict.fromkeys(map(tuple, new.tolist())) if key not in seen]
            if not fresh:
                break
            seen.update(fresh)
            subsets = torch.cat([subsets, torch.tensor(fresh)])
            prices.append(self.probes.price(torch.tensor(fresh), aspect, inflation))
            found = Price(*map(torch.cat, zip(*prices, strict=True)))
            cost = self._cost(subsets, found).masked_fill(~self._informative(found), torch.inf)
            quiet = cost * found.alarm.clamp_min(1)
            cost = cost.masked_fill(~self._oriented(subsets, start), torch.inf)
            beam = torch.cat([cost.argsort()[:BEAM], quiet.argsort()[:BEAM]])
            new = (subsets[beam, None] ^ flips).flatten(0, 1)
        return subsets, found

    def separated(self, kept: Tensor, dropped: Tensor, slack: float) -> bool:
        """Whether the dropped parts behave as effects: given the target, they explain no other."""
        rows, sample = self.rows, self.sample
        plain, owner = sample.terms[:, : sample.inputs], sample.owner[: sample.inputs]
        own, others = (plain[:, owner[:, side].any(1)] for side in (kept, dropped))
        design = rows.task.design(rows.y, curved=True).double()
        return not entangled(
            torch.cat([self.probes.predictions(kept), own], 1), others, design, rows.env, slack
        )
