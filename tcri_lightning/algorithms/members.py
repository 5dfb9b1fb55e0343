"""Training an ensemble's members apart, so that some of them can judge the others' sites."""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tcri_lightning.algorithms.lines import fit_lines
from tcri_lightning.backbones.ensemble import Correction, Ensemble
from tcri_lightning.core.batches import EnvBatch, FoldBatch
from tcri_lightning.core.calibration import site_weights
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.sites import by_site
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional.precision import widen
from tcri_lightning.models.network import Network
from tcri_lightning.seeds import derive

PRIOR_SHARE = 0.05
"""Of the usual weight decay. The blend does most of the regularising."""
LINE_GAIN = 0.09
"""Decay then pulls a line as 30 imaginary rows would, and steps hardly shake it."""
BLENDS, VIEWS = 11, 4
SITE_WEIGHT = 0.75
"""How much held-out sites count beside held-out rows, of which there is more evidence."""


class Passed(NamedTuple):
    """One forward pass: the ensemble's features and outputs, and (members, rows, outputs) twice."""

    features: Tensor
    outputs: Tensor
    lines: Tensor
    corrections: Tensor


def _ensemble(network: Network) -> Ensemble:
    return cast(Ensemble, network.backbone)


def forward(network: Network, x: Tensor) -> Passed:
    """Run an ensemble, and keep its members' outputs."""
    ensemble, head = _ensemble(network), cast(Correction, network.head)
    hidden, lines = ensemble.each(network.front(x).to(ensemble.blend.dtype))
    features = ensemble.pool(hidden, lines)
    return Passed(features, head(features), lines, head.each(hidden))


def _mean(values: Tensor, chosen: Tensor) -> Tensor:
    """For each row, the mean over the members that a mask (members, rows) marks."""
    return (values * chosen[..., None]).sum(0) / chosen.sum(0)[:, None]


class Members:
    """Which sites and which fold of rows each member never trains on.

    Up to half of the members each leave out a share of the sites. If rows are cross-fitted, every
    member also leaves out one fold of them.

    Attributes:
        unseen: Whether a member leaves out a site, (members, sites).
        folds: The number of folds, or 0 if all members share one validation split.
    """

    def __init__(self, unseen: Tensor, folds: int = 0) -> None:
        self.unseen, self.count, self.folds = unseen, len(unseen), folds

    @classmethod
    def deal(cls, network: Network, rows: EnvBatch, task: Task, seed: int) -> "Members":
        """Share out the sites of these rows, but none that a member needs to see every class."""
        count, sites = _ensemble(network).members, int(rows.env.max()) + 1
        unseen, shares = torch.zeros(count, sites, dtype=torch.bool), min(sites, count // 2)
        if shares > 1:
            generator = torch.Generator().manual_seed(derive(seed, "members"))
            share = torch.randperm(sites, generator=generator) % shares
            unseen[-shares:] = share == torch.arange(shares)[:, None]
        if not task.regression:
            present = by_site(task.as_outputs(task.encode(rows.y)), rows.env)
            # Its log-odds against such a class would have no limit, and outvote all other members.
            lost = ((~unseen).double() @ present == 0) & (present.sum(0) > 0)
            unseen[lost.any(1)] = False
        return cls(unseen)

    def plain(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {"unseen": self.unseen.cpu(), "folds": self.folds}

    def _leave_out(self, fold: Tensor) -> Tensor:
        """Whether a member leaves out a row's fold, (members, *fold.shape)."""
        own = torch.arange(self.count, device=fold.device) % self.folds
        return own.view(-1, *[1] * fold.ndim) == fold

    def seen(self, site: Tensor, fold: Tensor | None) -> Tensor:
        """Whether a member trains on a row, with members first."""
        self.unseen = self.unseen.to(site.device)
        seen = ~self.unseen[:, site]
        return seen if fold is None else seen & ~self._leave_out(fold)

    def hold_out(self, sites: list[int]) -> bool:
        """Whether each of these sites is left out by some member. None leaves out -1."""
        return min(sites) >= 0 and bool(self.unseen[:, sites].any(0).all())

    def losses(self, passed: Passed, y: Tensor, task: Task) -> Tensor:
        """Each member's loss on each row: the mean of its line's and its corrected line's."""
        both = widen(torch.stack([passed.lines, passed.lines.detach() + passed.corrections]))
        return task.row_losses(both, y.expand(2, self.count, *y.shape)).mean(0)

    def held_out(self, network: Network, x: Tensor, fold: Tensor) -> Tensor:
        """The outputs of the members that never trained on these rows."""
        passed = forward(network, x)
        each = passed.lines + _ensemble(network).blend * passed.corrections
        return network.calibrated(_mean(each, self._leave_out(fold)))

    def views(self, network: Network, x: Tensor, site: Tensor, fold: Tensor | None) -> Tensor:
        """The held-out outputs, and the `VIEWS` parts from which a blend is chosen, side by side.

        Those are the mean line and correction of the members new to each row, then of those new to
        its site. A site that no member leaves out, or that is -1, gets the first pair twice.
        """
        passed = forward(network, x)
        new_site = ~self.seen(site, None) & (site >= 0)
        new_row = torch.ones_like(new_site) if fold is None else self._leave_out(fold)
        new_site = torch.where(new_site.any(0), new_site, new_row)
        parts = passed.lines, passed.corrections
        means = [_mean(part, chosen) for chosen in (new_row, new_site) for part in parts]
        return torch.cat([means[0] + _ensemble(network).blend * means[1], *means], 1)

    def start(self, network: Network, rows: FoldBatch, task: Task, decay: float) -> None:
        """Fit each member's line to its rows, and keep the corrections within those rows' range."""
        assert rows.env is not None and rows.weights is not None
        ensemble = _ensemble(network)
        x = ensemble.without_codes(network.front(rows.x).to(ensemble.blend))
        ensemble.bins.fit(x, clip=True)
        # A number can go on rising, but far inputs should not make a class ever more certain.
        ensemble.straight.fill_(task.regression)
        x = ensemble.line_inputs(x)
        weights = self.seen(rows.env, rows.fold) * rows.weights
        weights = (weights / weights.sum(1, keepdim=True).clamp_min(1e-12)).to(x)
        ridge = max(1e-6, self.count * decay / LINE_GAIN**2)
        slopes, intercepts = fit_lines(x, task.encode(rows.y, x.dtype), weights, task, ridge)
        with torch.no_grad():
            ensemble.gain.fill_(LINE_GAIN)
            ensemble.slopes.copy_(slopes / LINE_GAIN)
            ensemble.intercepts.copy_(intercepts)


def choose_blend(network: Network, views: Outputs) -> tuple[Tensor, Tensor, float]:
    """Give an ensemble the blend that does best on held-out sites and rows.

    Args:
        network: The ensemble.
        views: The parts that `Members.views` gave for the validation rows.

    Returns:
        With that blend, the outputs of the members new to each row and of those new to its site.
        Then the loss by which it was chosen.
    """
    task = views.task
    line, correction, site_line, site_correction = views.values.split(task.outputs, 1)
    usual = views.subset(views.of(line + correction).usual())
    parts = usual.values.float().unflatten(1, (2, 2, -1)).movedim(0, 2)
    targets, blends = task.as_outputs(usual.y).float(), torch.linspace(0, 1, BLENDS)

    def errors(outputs: Tensor) -> Tensor:
        if task.regression:
            return task.row_losses(outputs, targets.view(usual.y.shape).expand(2, *usual.y.shape))
        # The log-loss of a new site would be ruled by a few confident mistakes.
        return (task.decode(outputs) - targets).square().sum(-1)

    each = torch.stack([errors(parts[:, 0] + b * parts[:, 1]).double() for b in blends])
    each, shares = each * site_weights(usual.env), each.new_tensor([1 - SITE_WEIGHT, SITE_WEIGHT])
    means = each.sum(2).clamp_min(1e-12)
    losses = means.log() @ shares
    # Of the blends within a standard error of the best, take the nearest to a line.
    best = int(losses.argmin())
    excess = shares / means[best] @ (each - each[best])
    doubt = excess.std(1, correction=0) * math.sqrt(excess.shape[1])
    best = int((excess.sum(1) <= doubt).byte().argmax())
    _ensemble(network).blend.fill_(blends[best])
    blend = blends[best].double()
    return line + blend * correction, site_line + blend * site_correction, float(losses[best].exp())
