"""Finding, before training, which columns or directions of a table are effects of the target.

Gradient descent satisfies a separation penalty too easily: the specific branch takes one effect,
or a part of one, and leaves the rest to the general branch. For flat inputs the two facts of the
chain can be tested directly instead. This module lists ways to divide the inputs in two, fits a
quick ridge regression to each side, and keeps the division whose sides are separated and whose
general side is invariant.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from tcri_lightning import functional as F
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.functional.directions import centre_within
from tcri_lightning.shift.evidence import Evidence, balance_shifts, weigh
from tcri_lightning.shift.separation import SEPARATED, entangled, measure_separation

MAX_CLASSES = 10
RANDOM_FEATURES = 64
MAX_SUSPECTS = 16
# Costs in chi-squared units. Of two equally invariant divisions, these prefer the one that keeps
# fewer shifting inputs, and plain columns, which carry no estimation error, to mixtures.
COST_OF_SHIFTING_INPUT = 3.0
COST_OF_MIXING = 8.0


class Division(NamedTuple):
    """Directions of the standardised inputs for each branch, each (inputs, count)."""

    general: Tensor
    specific: Tensor
    mixed: bool
    evidence: Evidence


class _Basis(NamedTuple):
    parts: list[Tensor]
    mixed: bool

    def span(self, chosen: frozenset[int]) -> Tensor:
        return torch.cat([self.parts[part] for part in sorted(chosen)], 1)


def find_division(rows: EnvBatch, task: Task, columns: list[str], curved: bool) -> Division | None:
    """The best division of the inputs, or None if no division is safer than reading them all.

    Args:
        rows: Training rows, with standardised inputs and encoded targets.
        task: What the targets are.
        columns: The column behind each input. Inputs of one column stay together.
        curved: Whether the network to be trained is nonlinear.
    """
    if task.outputs > MAX_CLASSES or rows.x.shape[1] < 2:
        return None
    search = _Search(rows, task, curved)
    usual = search.batch(search.pooled).usual()
    if not usual.all():
        search = _Search(EnvBatch(*(part[usual] for part in rows)), task, curved)
    found = [option for basis in search.bases(columns) for option in search.divisions(basis)]
    found.sort(key=lambda option: option[0])
    return next((division for _, division in found if search.confirms(division)), None)


class _Search:
    def __init__(self, rows: EnvBatch, task: Task, curved: bool) -> None:
        self.x, self.env, self.curved = rows.x.double(), rows.env, curved
        self.y, self.task = rows.y, task
        self.envs = int(self.env.max()) + 1
        self.design = task.design(self.y, curved=True).double()
        self.targets = task.as_outputs(self.y)
        self.pooled = self.fit(self.x)
        self.with_offsets = self.fit(self.x, offsets=True)

    def bases(self, columns: list[str]) -> Iterator[_Basis]:
        """The user's columns, then the directions that unmix shifts in noise and in response."""
        axes = torch.eye(self.x.shape[1]).double()
        names = columns or [str(index) for index in range(len(axes))]
        members = [torch.tensor([name == own for name in names]) for own in dict.fromkeys(names)]
        yield _Basis([axes[:, member] for member in members], mixed=False)
        for directions in (F.noise_shift_directions, F.mean_shift_directions):
            yield _Basis(list(directions(self.x, self.design, self.env).split(1, 1)), mixed=True)

    def fit(self, x: Tensor, offsets: bool = False) -> Tensor:
        """Leave-one-out predictions of a ridge regression, on random ReLU features if curved.

        With `offsets`, each environment has its own intercept.
        """
        x = (x - x.mean(0)) / x.std(0).clamp_min(0.1)
        intercepts = one_hot(self.env).to(x) if offsets else torch.ones_like(x[:, :1])
        parts = [intercepts, x]
        if self.curved:
            generator = torch.Generator().manual_seed(0)
            count = min(RANDOM_FEATURES, len(x) // 20)
            weights = torch.randn(x.shape[1], count, generator=generator).double()
            knots = torch.linspace(-2, 2, count).double()
            parts.append((x @ normalize(weights, dim=0) - knots).relu())
        design = torch.cat(parts, 1)
        ridge = torch.ones(design.shape[1]).double()
        ridge[: intercepts.shape[1] + x.shape[1]] = 1e-3
        solved = design @ torch.linalg.inv(design.T @ design + ridge.diag())
        leverage: Tensor = (solved * design).sum(1, keepdim=True).clamp_max(0.9)
        errors: Tensor = self.targets - design @ (solved.T @ self.targets)
        return self.targets - errors / (1 - leverage)

    def batch(self, outputs: Tensor) -> Outputs:
        return Outputs(outputs, self.y, self.env, self.task)

    def shift(self, part: Tensor, basis: _Basis) -> float:
        """How far a part's distribution given the target shifts, in multiples of sampling noise."""
        values = self.x @ part
        given = self.task.design(self.y)[:, 1:].double()
        if basis.mixed:
            values, given = centre_within(values, self.env), centre_within(given, self.env)
        gaps = [F.invariance_gap(given[:, None], v, self.env, self.envs) for v in values.T]
        # The directions were picked for shifting, which by chance alone adds about this much.
        luck = 2 * len(basis.parts) / len(self.x) if basis.mixed else 0
        return max(float(gap.value / (gap.noise + luck)) for gap in gaps)

    def confirms(self, division: Division) -> bool:
        """Whether a mixture answers a shift that is more than a site's prevalence and label noise.

        In regression the gap in the conditional mean has ruled those out already.
        """
        if self.task.regression or not division.mixed:
            return True
        general, rest = (self.fit(self.x @ side) for side in (division.general, division.specific))
        return balance_shifts(self.batch(general), rest, self.x.shape[1])

    def divisions(self, basis: _Basis) -> Iterator[tuple[float, Division]]:
        """The acceptable divisions in one basis, each with its cost."""
        shifts = [self.shift(part, basis) for part in basis.parts]
        everything = frozenset(range(len(shifts)))
        suspects = sorted((p for p in everything if shifts[p] > 1), key=lambda p: -shifts[p])
        tried: dict[frozenset[int], tuple[Tensor, Evidence]] = {}

        def drop(parts: frozenset[int]) -> float:
            if not parts or parts == everything:
                return torch.inf
            if parts not in tried:
                outputs = self.fit(self.x @ basis.span(everything - parts))
                tried[parts] = outputs, weigh(self.batch(outputs), self.pooled)
            return float(tried[parts][1].branch.value)

        leading = suspects[:MAX_SUSPECTS]
        for order in (leading, sorted(leading, key=lambda part: drop(frozenset([part])))):
            for count in range(1, len(order) + 1):
                drop(frozenset(order[:count]))
        drop(frozenset(suspects))
        for part in suspects[-MAX_SUSPECTS:]:
            drop(frozenset(suspects) - {part})

        for dropped, (outputs, evidence) in tried.items():
            if not evidence.favours_branch:
                continue
            # Where sites differ in their causes and in the target's level, some mixture of causes
            # cancels that offset by chance. So a mixture must answer a shift that is no offset.
            if basis.mixed and not weigh(self.batch(outputs), self.with_offsets).favours_branch:
                continue
            general, specific = basis.span(everything - dropped), basis.span(dropped)
            rest = self.fit(self.x @ specific)
            shared, noise = measure_separation(self.batch(outputs), rest)
            if shared > noise + SEPARATED or entangled(self.batch(outputs), self.x @ specific):
                continue
            gap = self.batch(outputs).gap()
            cost = len(self.x) * (2 * float(gap.value) + shared)
            cost += COST_OF_SHIFTING_INPUT * (len(suspects) - len(dropped))
            cost += COST_OF_MIXING * basis.mixed
            yield cost, Division(general, specific, basis.mixed, evidence)
