"""The search for the most informative parts whose relation to the target is the same in all sites.

It drops the others if that pays in a site that differs `guard` times as much as the training sites
do. If no shift is left beyond noise, it guards against `SURE_GUARD` times that. The dropped parts
must behave either as effects of the target, or as sensors that read both effects and causes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tcri_lightning.shift.probes import Aspect, Price
from tcri_lightning.shift.separation import ENTANGLED, SEPARATED
from tcri_lightning.shift.subsets import Subsets

SURE_GUARD = 3.0
REMAINDER = 0.3
"""Real sites never agree exactly, so kept parts may hold this share of the shift."""
UNEXPLAINED = 0.1
"""The same for shape and level together, where the dropped parts do not behave as effects."""
MIN_EXPLAINED = 0.1
"""Of the variance that all parts explain. A constant would pass every test."""
WORTH = 0.01
"""A part that shifts given the target is kept only if it lowers the loss by this share."""
BEAM, MOVED, ROUNDS, CONFIRMED = 2, 20, 12, 8


def reduce(subsets: Subsets, guard: float) -> Tensor:
    """The parts that are left once no aspect shows a shift that dropping some would end."""
    # Sites that differ in a class's prevalence or in label noise scale all weights alike.
    aspects: list[Aspect] = ["shape" if subsets.rows.task.regression else "balance", "level"]
    if subsets.mixed:
        # Some mixture would cancel any offset, or balance any weights, by chance.
        aspects = ["shape"]
    kept = subsets.everything
    for aspect in aspects:
        while (fewer := _Step(subsets, kept, aspect, guard).take()) is not None:
            kept = fewer
    return kept


@dataclass(frozen=True)
class _Step:
    """One attempt to end a shift in one aspect, by dropping some of the parts in `start`."""

    subsets: Subsets
    start: Tensor
    aspect: Aspect
    guard: float

    @property
    def before(self) -> Price:
        return self.subsets.test(self.start, self.aspect)

    @property
    def regression(self) -> bool:
        return self.subsets.rows.task.regression

    def take(self) -> Tensor | None:
        """The parts to keep, if it pays to drop the others."""
        if not self._shifts():
            return None
        for kept in self._candidates():
            after = self.subsets.test(kept, self.aspect)
            if not (self._calm(after) and self._plausible(kept[None], after)):
                continue
            if self._drops_sensors(kept) or self._drops_effects(kept):
                # Among mixtures, ties have already joined the effects that shift alike.
                return kept if self.subsets.mixed else self._without_like_effects(kept)
        return None

    def _shifts(self) -> bool:
        """Whether there is a shift, a part to blame, and another to keep."""
        subsets, start = self.subsets, self.start
        aspects: list[Aspect] = [self.aspect]
        if self.aspect != "level" and not self.regression:
            # Prevalence alone moves the shape. And if the shape holds, so do the weights' ratios.
            aspects = ["shape", "balance"]
        return (
            all(subsets.test(start, aspect).alarm > 1 for aspect in aspects)
            and bool((subsets.suspicion[start] > 1).any())
            and not subsets.ties[start][:, start].all()
        )

    def _gone(self, after: Price) -> bool:
        """Whether no shift is left beyond noise."""
        return bool(after.alarm <= 1 and (after.shift <= after.floor or self._calm(after, 2 / 3)))

    def _pays(self, kept: Tensor, feared: Tensor) -> bool:
        """Whether the error that a new site is spared exceeds what the known ones lose."""
        after = self.subsets.test(kept, self.aspect)
        if self._gone(after):
            # The dropped parts' shifts may have cancelled in the known sites, and need not again.
            exposure = self.subsets.exposure(kept, self.start & ~kept)
            feared = feared.clamp_min(self.guard**2 * exposure)
        return bool(feared > after.loss - self.before.loss)

    def _drops_effects(self, kept: Tensor) -> bool:
        """Whether it pays to drop parts that end the shift, and behave as effects of the target."""
        subsets, dropped, guard = self.subsets, self.start & ~kept, SURE_GUARD * self.guard
        before, after = self.before, subsets.test(kept, self.aspect)
        feared = guard**2 * (before.shift - after.shift - before.floor / 2)
        if self.regression:
            # An effect's noise shows in the size of the errors more than in the weights.
            feared += guard * (before.spread - after.spread * before.loss / after.loss).clamp_min(0)
        if not (self._gone(after) and self._pays(kept, feared)):
            return False
        # Where sites differ in their causes, a weak one can cancel an offset by chance.
        if self.aspect == "level" and subsets.explains_fit(kept, dropped):
            return False
        # Mixtures were chosen to look separated, so they get no slack.
        return subsets.separated(kept, dropped, 0.0 if subsets.mixed else ENTANGLED)

    def _drops_sensors(self, kept: Tensor) -> bool:
        """Whether it pays to drop parts that account for how sites differ, levels included.

        Among many subsets of ordinary columns, some have a steady shape by chance.
        """
        if self.aspect == "level" or self.subsets.mixed:
            return False
        before, after = self.before, self.subsets.test(kept, self.aspect)
        guard = self.guard * (SURE_GUARD if self._gone(after) else 1)
        if not self._pays(kept, guard**2 * (before.shift - after.shift - before.floor)):
            return False
        was, now = (self.subsets.test(side, "level") for side in (self.start, kept))
        left = (after.shift - after.floor).clamp_min(0) + (now.shift - now.floor).clamp_min(0)
        return bool(left <= UNEXPLAINED * self._share(after) * (before.shift + was.shift))

    def _share(self, after: Price) -> Tensor:
        """Of the explained variance. A fit that explains less shifts less for that reason alone."""
        share: Tensor = (1 - after.loss) / (1 - self.before.loss).clamp_min(1e-9)
        return share.clamp(0, 1)

    def _calm(self, after: Price, slack: float = 1.0) -> Tensor:
        """Whether a shift is gone, or nearly so."""
        gone = (after.alarm <= slack) & (after.shift <= slack * after.floor)
        expected = self._share(after) * (self.before.shift - self.before.floor)
        return gone | (after.shift - after.floor / 2 <= slack * REMAINDER * expected)

    def _informative(self, prices: Price) -> Tensor:
        return 1 - prices.loss >= MIN_EXPLAINED * (1 - self.subsets.loss(self.subsets.everything))

    def _oriented(self, masks: Tensor) -> Tensor:
        """Whether what is kept responds to the target more steadily than what is dropped."""
        kept, dropped = ((self.subsets.response * s).amax(1) for s in (masks, self.start & ~masks))
        return kept <= (dropped / 2).clamp_min(WORTH)

    def _plausible(self, masks: Tensor, prices: Price, slack: float = 1.0) -> Tensor:
        """Whether the kept parts may be the causes.

        An effect alone can predict classes well everywhere, and still be about to reverse. So only
        for numbers does an invariant probe speak for itself.
        """
        return self._oriented(masks) | ((prices.alarm <= slack) & self.regression)

    def _without_like_effects(self, kept: Tensor) -> Tensor:
        """Also drop the effects that shift as the dropped ones do. A few sites let two cancel."""
        subsets = self.subsets
        alike = kept & (subsets.suspicion > max(1, float(subsets.suspicion[~kept].max()) / 2))
        for part in alike.nonzero()[:MOVED, 0]:
            fewer = kept.index_fill(0, part, False)
            if (
                fewer.any()
                and not subsets.explains_fit(fewer, kept & ~fewer)
                and subsets.separated(fewer, ~fewer, SEPARATED)
                and self._informative(subsets.test(fewer, self.aspect))
            ):
                kept = fewer
        return kept

    def _cost(self, masks: Tensor, prices: Price) -> Tensor:
        """The loss to fear in a new site, with a charge for each suspect part."""
        suspects = (masks & (self.subsets.suspicion > 1)).sum(1)
        # Mixtures are dropped only if no shift is left.
        guard = self.guard * (SURE_GUARD if self.subsets.mixed else 1)
        feared = guard**2 * (prices.shift - prices.floor / 2).clamp_min(0)
        # A class's error varies with its prevalence, whatever is kept.
        if self.regression:
            feared += guard * prices.spread
        cost: Tensor = prices.loss * (1 + WORTH * suspects) + feared
        return cost.masked_fill(~self._informative(prices), torch.inf)

    def _candidates(self) -> Tensor:
        """The cheapest subsets that might pass a test on their rows.

        Many can look steady because effects cancel. So those that drop just the most suspect parts
        are tried too, whatever their rank.
        """
        masks, prices = self._explore()
        cost = self._cost(masks, prices)
        hopeful = cost.isfinite() & self._calm(prices, 1.5) & self._plausible(masks, prices, 1.5)
        masks = masks[hopeful][cost[hopeful].argsort()]
        kept = (self.subsets.suspicion * masks).amax(1)
        dropped = self.subsets.suspicion.where(self.start & ~masks, torch.inf).amin(1)
        return masks[(torch.arange(len(masks)) < CONFIRMED) | (kept < dropped)]

    def _explore(self) -> tuple[Tensor, Price]:
        """Smaller subsets and their prices: a beam search that drops and restores single suspects.

        Two effects can stand in for each other, so it also starts without the most suspect ones,
        and with each suspect alone.
        """
        start, suspicion, ties = self.start, self.subsets.suspicion, self.subsets.ties
        ranks = (suspicion * start - 1.0 * ~start).argsort(descending=True).argsort()
        # A mixture can be steady given the target, and mislead where the target's noise shifts.
        suspects = start & ((suspicion > 1) | self.subsets.mixed)
        flips = ties[suspects & (ranks < MOVED)].unique(dim=0)
        new = start & (ranks >= torch.arange(1, int(suspects.sum()) + 1)[:, None])
        new = ~(~new[:, None] & ties).any(2)
        new, masks = torch.cat([new, start ^ flips, (start & ~suspects) | flips]), flips[:0]
        seen, prices = {tuple(start.tolist()), (False,) * len(start)}, []
        for _ in range(ROUNDS):
            fresh = [key for key in dict.fromkeys(map(tuple, new.tolist())) if key not in seen]
            if not fresh:
                break
            seen.update(fresh)
            masks = torch.cat([masks, torch.tensor(fresh)])
            prices.append(self.subsets.prices(torch.tensor(fresh), self.aspect, like=start))
            found = Price(*map(torch.cat, zip(*prices, strict=True)))
            cost = self._cost(masks, found)
            quiet = cost * found.alarm.clamp_min(1)
            cost = cost.masked_fill(~self._oriented(masks), torch.inf)
            beam = torch.cat([cost.argsort()[:BEAM], quiet.argsort()[:BEAM]])
            new = (masks[beam, None] ^ flips).flatten(0, 1)
        return masks, found
