"""Least-squares probes that price any subset of columns from each site's sums alone.

A probe is shared by all sites. If the columns' relation to the target is the same everywhere, no
site's errors correlate with any of them.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.core.sites import by_site
from tcri_lightning.functional.directions import centre_within

Aspect = Literal["balance", "shape", "level"]
"""What must be the same in all sites.

For shape, the probe's weights, with an intercept for each site. For balance, only their ratios,
since a class's prevalence and label noise scale them all. For level, the intercept.
"""
RIDGE = 1e-6


class Sample(NamedTuple):
    """Training rows as the probes read them.

    Attributes:
        terms: What a probe may combine, (rows, terms). The plain inputs come first.
        owner: Which parts each term is made of, (terms, parts).
        inputs: The number of plain inputs. The other terms are bends and products of them.
        targets: Shape (rows, outputs).
        env: Each row's site.
        cluster: Rows with the same number are not independent.
        classes: Whether the targets are indicators.
        blended: Whether each is a mixture of so many classes that their prevalences even out.
    """

    terms: Tensor
    owner: Tensor
    inputs: int
    targets: Tensor
    env: Tensor
    cluster: Tensor | None
    classes: bool
    blended: bool = False


class Price(NamedTuple):
    """For each subset of parts, in units of the target's variance within sites.

    Attributes:
        loss: The shared probe's mean squared error.
        shift: What sites would gain by probes of their own, less what chance gives.
        floor: What chance adds to `shift` once in a thousand samples.
        alarm: The strongest sign of a shift along one input, over the level that chance reaches.
        spread: The standard deviation of the error over sites.
    """

    loss: Tensor
    shift: Tensor
    floor: Tensor
    alarm: Tensor
    spread: Tensor


class _Fit(NamedTuple):
    """For a batch of subsets. `scores` are sums of terms times errors, by site."""

    mask: Tensor
    weights: Tensor
    inverse: Tensor
    scores: Tensor
    variances: Tensor


class _Signs(NamedTuple):
    """Sums of errors along directions, (subsets, sites, directions, outputs), and their sizes.

    `gain` is what sites' own probes would save, and `chance` how much of it is expected anyway.
    """

    sums: Tensor
    sizes: Tensor
    noise: Tensor
    gain: Tensor
    chance: Tensor
    freedom: Tensor
    directions: Tensor | None = None


class Probes:
    """Prices subsets of a sample's parts, which are given as masks."""

    def __init__(self, sample: Sample) -> None:
        self.sample, env, width = sample, sample.env, sample.terms.shape[1]
        both = torch.cat([sample.terms, sample.targets], 1)
        self.counts = env.bincount().double()
        self.means = by_site(both - both.mean(0), env) / self.counts[:, None]
        both = centre_within(both, env)
        self.x, self.t = both[:, :width], both[:, width:]
        self.unit = float(self.t.square().sum()) or 1.0
        each = both[env.argsort(stable=True)].split(env.bincount().tolist())
        sums = torch.stack([site.T @ site for site in each])
        self.grams, self.moments = sums[:, :width, :width].contiguous(), sums[:, :width, width:]
        self.squares = sums[:, width:, width:].diagonal(dim1=1, dim2=2)

    def price(self, kept: Tensor, aspect: Aspect, inflation: float) -> Price:
        """Price many subsets, as if rows were independent but had `inflation` times the noise."""
        prices = []
        for batch in kept.split(max(1, 2**22 // self.grams.numel())):
            fit = self._fit(batch)
            signs = self._signs(fit, aspect)
            prices.append(self._price(fit, signs, signs.noise * inflation, inflation))
        return Price(*map(torch.cat, zip(*prices, strict=True)))

    def test(self, kept: Tensor, aspect: Aspect) -> tuple[Price, float]:
        """Price one subset from its rows, and say how much noisier they are than even ones."""
        fit = self._fit(kept[None])
        signs = self._signs(fit, aspect)
        noise = self._measured_noise(fit, signs, aspect)
        used = signs.noise.sum(1) > 0
        ratios = noise.sum(1)[used] / signs.noise.sum(1)[used]
        inflation = max(1.0, float(ratios.mean())) if len(ratios) else 1.0
        return Price(*(each[0] for each in self._price(fit, signs, noise, inflation))), inflation

    def predictions(self, kept: Tensor) -> Tensor:
        """One subset's fit, less each site's mean."""
        return self.x @ self._fit(kept[None]).weights[0]

    def _inverse(self, grams: Tensor, mask: Tensor) -> Tensor:
        pair = mask[:, :, None] * mask[:, None]
        ridge = RIDGE * len(self.x) * torch.eye(mask.shape[1])
        return torch.cholesky_inverse(torch.linalg.cholesky(grams * pair + ridge)) * pair

    def _fit(self, kept: Tensor) -> _Fit:
        mask = ((~kept).double() @ self.sample.owner.double().T == 0).double()
        precision = torch.ones(len(kept), len(self.counts)).double()
        # The second pass lets quiet sites count for more, as their scores are the sharper ones.
        for _ in range(2):
            inverse = self._inverse(torch.einsum("be,eij->bij", precision, self.grams), mask)
            weights = inverse @ torch.einsum("be,eik->bik", precision, self.moments)
            scores = self.moments - torch.einsum("eij,bjk->beik", self.grams, weights)
            errors = self.squares - torch.einsum("bik,beik->bek", weights, self.moments + scores)
            # Each site borrows ten rows of the others' noise, and the fit has used up some rows.
            free = len(self.x) - len(self.counts) - mask.sum(1)[:, None, None]
            pooled = errors.sum(1, keepdim=True).clamp_min(0) / free.clamp_min(1)
            spent = (len(self.x) - len(self.counts)) / free.clamp_min(1)
            variances = (spent * errors.clamp_min(0) + 10 * pooled) / (
                self.counts[:, None] + 9
            ) + 1e-12
            precision = (pooled.sum(2) + 1e-12) / variances.sum(2)
        return _Fit(mask, weights, inverse, scores * mask[:, None, :, None], variances)

    def _temperatures(self, fit: _Fit) -> tuple[Tensor, Tensor]:
        """By how much more each site would scale the fit, and the terms' sums with the fit."""
        along = (self.moments - fit.scores) * fit.mask[:, None, :, None]
        extra, size = (torch.einsum("bik,beik->bek", fit.weights, v) for v in (fit.scores, along))
        if self.sample.blended:
            # Such a mixture can follow a single input, whose shift a scale of its own would hide.
            extra, size = extra.sum(2, keepdim=True), size.sum(2, keepdim=True)
        return extra / size.clamp_min(1e-12), along

    def _signs(self, fit: _Fit, aspect: Aspect) -> _Signs:
        counts, (subsets, width, outputs) = self.counts, fit.weights.shape
        if aspect == "level":
            means = self.means[:, :width]
            sums = (counts[:, None] * (self.means[:, width:] - means @ fit.weights))[:, :, None]
            sizes = counts.expand(subsets, -1)[..., None, None]
            # The weights' own error moves the level of sites whose inputs lie apart.
            noise = counts + counts**2 * ((means @ fit.inverse) * means).sum(2)
            noise = noise[..., None, None] * fit.variances[:, :, None]
            gain, chance = ((v / sizes).sum((1, 2, 3)) for v in (sums.square(), noise))
            return _Signs(sums, sizes, noise, gain, chance, torch.full([subsets], outputs))
        scores, count = fit.scores, self.sample.inputs
        if aspect == "balance":
            extra, along = self._temperatures(fit)
            scores = scores - extra[:, :, None] * along
        # Along each input, along what is new in each input, and along the fit.
        directions = fit.weights.new_zeros(subsets, width, 2 * count)
        directions[:, :count, :count] = torch.diag_embed(fit.mask[:, :count])
        new = self._inverse(self.grams[:, :count, :count].sum(0), fit.mask[:, :count])
        directions[:, :count, count:] = new
        if aspect == "shape":
            directions = torch.cat([directions, fit.weights], 2)
        sums = torch.einsum("bid,beik->bedk", directions, scores)
        sizes = (torch.einsum("eij,bjd->beid", self.grams, directions) * directions[:, None]).sum(2)
        spread = len(self.x) / counts
        gain = (sums[:, :, :count] * sums[:, :, count : 2 * count]).sum((2, 3)) @ spread
        traces = torch.einsum("eij,bij->be", self.grams[:, :count, :count], new)
        chance = (traces * fit.variances.sum(2)) @ spread
        noise, freedom = sizes[..., None] * fit.variances[:, :, None], fit.mask[:, :count].sum(1)
        return _Signs(sums, sizes[..., None], noise, gain, chance, freedom * outputs, directions)

    def _price(self, fit: _Fit, signs: _Signs, noise: Tensor, inflation: float) -> Price:
        others = len(self.counts) - 1
        statistic = sites.heterogeneity(signs.sums, signs.sizes, noise, dim=1).amax((1, 2))
        tests = (signs.noise.sum(1) > 0).sum((1, 2))
        chance = inflation * signs.chance * others / (others + 1) / self.unit
        freedom = (signs.freedom * others).clamp_min(1)
        errors = fit.variances.sum(2) * len(self.x) / self.unit
        loss = errors @ self.counts / len(self.x)
        return Price(
            loss=loss,
            shift=(signs.gain / self.unit - chance).clamp_min(0),
            floor=chance * (sites.limit(freedom) / freedom - 1),
            alarm=statistic / sites.limit(others, tests),
            spread=((errors - loss[:, None]).square() @ self.counts / len(self.x)).sqrt(),
        )

    def _measured_noise(self, fit: _Fit, signs: _Signs, aspect: Aspect) -> Tensor:
        """The variance of one subset's sums, from the rows."""
        env, cluster = self.sample.env, self.sample.cluster
        fitted = self.x @ fit.weights[0]
        errors = self.t - fitted
        if aspect == "balance":
            errors = errors - self._temperatures(fit)[0][0][env] * fitted
        if signs.directions is None:
            values = torch.ones_like(errors[:, :1])
            errors = errors + (signs.sums / signs.sizes)[0, :, 0][env]
        else:
            values = self.x @ signs.directions[0]
        each = [sites.clustered_squares(values * own[:, None], env, cluster) for own in errors.T]
        noise = torch.stack(each, -1)
        if aspect == "level":
            noise = noise * signs.noise[0] / (signs.sizes[0] * fit.variances[0, :, None])
        if self.sample.classes:
            # A site without a rare class has only small errors, though large ones were possible.
            shares = (fitted + self.sample.targets.mean(0)).clamp(0, 1)
            each = [by_site(values.square() * v[:, None], env) for v in (shares * (1 - shares)).T]
            usual = signs.sizes[0] * fit.variances[0].mean(0)
            noise = torch.maximum(noise, torch.minimum(torch.stack(each, -1), usual))
        return noise[None]
