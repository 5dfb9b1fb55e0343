"""One way to cut the inputs into parts, and what can be said of any subset of them."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning import functional as F
from tcri_lightning.core import sites
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional.directions import left_by_site
from tcri_lightning.shift import terms
from tcri_lightning.shift.evenness import uneven_errors, uneven_odds
from tcri_lightning.shift.mechanisms import Mechanisms, mechanisms
from tcri_lightning.shift.probes import Aspect, Price, Probes, Sample
from tcri_lightning.shift.separation import entangled

MAX_OUTPUTS = 12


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


class Subsets:
    """Judges subsets of the parts that matter to the target, which are given as masks.

    Args:
        rows: The rows that the parts are made of.
        parts: Each part's inputs, (rows, count).
        curved: Whether probes may bend.
        ties: If the parts are mixtures of columns, a matrix of which go or stay together.

    Attributes:
        screened: The places of the parts that matter, among all parts.
        mixed: Whether the parts are mixtures.
        ties: The ties among the parts that matter. Each is tied to itself.
    """

    def __init__(
        self, rows: Evidence, parts: list[Tensor], curved: bool, ties: Tensor | None = None
    ) -> None:
        self.rows, self.mixed = rows, ties is not None
        targets = probe_targets(rows.task, rows.y)
        ties = torch.eye(len(parts), dtype=torch.bool) if ties is None else ties
        self.screened = terms.screen(parts, targets, rows.env) or [0]
        parts = [parts[at] for at in self.screened]
        self.ties = ties[self.screened][:, self.screened]
        if targets.shape[1] > MAX_OUTPUTS:
            targets = terms.leading(torch.cat(parts, 1), targets, MAX_OUTPUTS)
        classes = not rows.task.regression and rows.task.outputs <= MAX_OUTPUTS
        expanded = terms.expand(parts, targets, curved)
        sample = Sample(*expanded, targets, rows.env, rows.cluster, classes, rows.task.many_classes)
        self.probes, self.everything = Probes(sample), torch.ones(len(parts), dtype=torch.bool)
        self._inputs, self._owner = sample.terms[:, : sample.inputs], sample.owner[: sample.inputs]
        self._tested: dict[tuple[Aspect, tuple[bool, ...]], tuple[Price, float]] = {}

    @cached_property
    def _design(self) -> Tensor:
        return self.rows.task.given(self.rows.y, curved=True)

    @cached_property
    def _mechanisms(self) -> Mechanisms:
        rows, targets = self.rows, self.probes.sample.targets
        return mechanisms(self._inputs, targets, self._design, rows.env, rows.cluster)

    @cached_property
    def suspicion(self) -> Tensor:
        """For each part, the strongest sign that it shifts given the target. Noise reaches 1."""
        alarm, _, _, related = self._mechanisms
        # A column that says nothing about the target in any site cannot mislead.
        return ((alarm * (related | self.mixed))[:, None] * self._owner).amax(0)

    @cached_property
    def response(self) -> Tensor:
        """For each part, the share of variance that comes from sites' own slopes on the target."""
        return (self._mechanisms.response[:, None] * self._owner).amax(0)

    def test(self, kept: Tensor, aspect: Aspect) -> Price:
        """A subset's price, with the noise that its rows show."""
        return self._test(kept, aspect)[0]

    def prices(self, subsets: Tensor, aspect: Aspect, like: Tensor) -> Price:
        """Many subsets' prices, if their rows are as noisy as those of the subset `like`."""
        return self.probes.price(subsets, aspect, self._test(like, aspect)[1])

    def _test(self, kept: Tensor, aspect: Aspect) -> tuple[Price, float]:
        key = aspect, tuple(kept.tolist())
        if key not in self._tested:
            self._tested[key] = self.probes.test(kept, aspect)
        return self._tested[key]

    def loss(self, kept: Tensor) -> float:
        """A subset's error."""
        return float(self.test(kept, "shape").loss)

    def usual_rows(self) -> Tensor:
        """The rows without a stray error."""
        rows = self.rows
        if not rows.task.regression or rows.task.outputs > MAX_OUTPUTS:
            return torch.ones_like(rows.env, dtype=torch.bool)
        y = self.probes.t.view(rows.y.shape)
        return Outputs(self.probes.predictions(self.everything), y, rows.env, rows.task).usual()

    def exposure(self, kept: Tensor, dropped: Tensor) -> float:
        """The error that the dropped parts' shifting responses would cause, if none cancelled."""
        used = self._owner[:, kept | dropped].any(1)
        x = self.probes.x[:, : len(used)] * used
        weights = torch.linalg.lstsq(x.T @ x, x.T @ self.probes.t, driver="gelsd").solution
        each = weights.square().sum(1) * x.square().sum(0) * self._mechanisms.response
        return float(each[self._owner[:, dropped].any(1)].sum()) / self.probes.unit

    def _side(self, parts: Tensor) -> Tensor:
        return self._inputs[:, self._owner[:, parts].any(1)]

    def separated(self, kept: Tensor, dropped: Tensor, slack: float) -> bool:
        """Whether the dropped parts behave as effects: given the target, they explain no other."""
        own = torch.cat([self.probes.predictions(kept), self._side(kept)], 1)
        return not self._entangled(own, dropped, slack)

    def explains_fit(self, kept: Tensor, dropped: Tensor) -> bool:
        """Whether given the target the dropped parts say anything about the kept ones' fit."""
        return self._entangled(self.probes.predictions(kept), dropped, slack=0.0)

    def _entangled(self, values: Tensor, dropped: Tensor, slack: float) -> bool:
        rows = self.rows
        return entangled(values, self._side(dropped), rows.y, rows.env, rows.task, slack)

    def misfit(self, kept: Tensor) -> float:
        """How far a subset is from predicting alike and as surely in all sites, as a chi-square."""
        rows, fits = self.rows, self.probes.predictions(kept)
        price = self.test(kept, "shape" if rows.task.regression else "balance")
        if self.probes.sample.classes:
            uneven = uneven_odds(fits, self.probes.sample.targets, rows.env, rows.cluster)
        else:
            uneven = uneven_errors(self.probes.t - fits, rows.env, rows.cluster)
        shift = len(rows.env) * float(price.shift / price.loss)
        return shift + max(0.0, uneven - int(rows.env.max()))

    def leak(self, kept: Tensor) -> float:
        """The sign that the kept parts hold some of an effect whose noise shifts, as a chi-square.

        The other parts may read the kept ones, as a sensor does. But given the target, their slopes
        on them are then the same in all sites. This is by how much more than chance they differ.
        """
        env = self.rows.env
        own, others = (left_by_site(self._side(s), self._design, env) for s in (kept, ~kept))
        own, others = _whiten(own), _whiten(F.residuals(others, own))
        sizes, readings = sites.by_site(own.square(), env), 0.0
        for other in others.T:
            products = own * other[:, None]
            noise = sites.clustered_squares(products, env, self.rows.cluster)
            statistics = sites.heterogeneity(sites.by_site(products, env), sizes, noise)
            readings += float((statistics - env.max()).sum())
        return max(0.0, readings)


def _whiten(x: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    varying = values > 1e-8
    white: Tensor = x @ (vectors[:, varying] * values[varying].rsqrt())
    return white
