"""How each column differs between sites: in its values, its gaps and its relation to the target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.functional.directions import centre_within
from tcri_lightning.progress import working
from tcri_lightning.shift.search import Finding, members
from tcri_lightning.shift.subsets import Evidence, Subsets

NOTICEABLE = 0.05
"""A difference counts if it is beyond noise, and sites' means vary by this many deviations."""
BLOCK_VALUES = 2**18


@dataclass(frozen=True)
class ColumnShift:
    """One column. The lists have a value for each site, or None where there is none.

    Attributes:
        distribution: Whether its values differ between sites.
        missingness: Whether its share of gaps does.
        relation: Whether what it says about the target does, beside the stable columns.
        quartiles: Its lower quartile, median and upper quartile. Empty for a category.
        commonest: For a category, the share of its commonest value overall.
        missing: Its share of gaps.
        correlation: With the target, or with the class that it says most about.
    """

    distribution: bool
    missingness: bool
    relation: bool
    quartiles: list[list[float] | None]
    commonest: list[float | None]
    missing: list[float]
    correlation: list[float | None]


@working("Comparing the columns")
def describe_columns(
    rows: Evidence, found: Finding | None, cells: dict[str, Tensor], categories: set[str]
) -> dict[str, ColumnShift]:
    """Test and describe every column.

    Args:
        rows: Training rows.
        found: What the search made of them, if there are several sites.
        cells: Those rows in the user's units with NaN for gaps, where the inputs are not that.
        categories: The columns whose cells are codes.
    """
    columns, x = members(rows.columns, rows.x.shape[1]), rows.x.double()
    stable = [own for name, own in columns.items() if not found or name not in found.dropped]
    search = Subsets(rows, [x[:, own] for own in stable], curved=True)
    targets = search.probes.t
    errors = targets - search.probes.predictions(search.everything)
    described = {}
    for names in _blocks(columns, categories, BLOCK_VALUES // errors.numel()):
        inputs = [columns[name][: None if name in categories else 1] for name in names]
        owner = torch.tensor([at for at, own in enumerate(inputs) for _ in own])
        raw = [cells[name].double() if name in cells else x[:, columns[name][0]] for name in names]
        own = x[:, [at for each in inputs for at in each]]
        block = _Block(rows, torch.stack(raw, 1), own, owner, 3 * len(columns))
        tested = zip(block.distribution(), block.missingness(), block.relation(errors), strict=True)
        figures = zip(block.quartiles(), block.missing(), block.correlations(targets), strict=True)
        for at, (name, differs, shown) in enumerate(zip(names, tested, figures, strict=True)):
            described[name] = ColumnShift(
                distribution=differs[0],
                missingness=differs[1],
                relation=differs[2] or bool(found and name in found.dropped),
                quartiles=[] if name in categories else shown[0],
                commonest=block.commonest(at) if name in categories else [],
                missing=shown[1],
                correlation=shown[2],
            )
    return described


def _blocks(columns: dict[str, list[int]], categories: set[str], most: int) -> Iterator[list[str]]:
    """Runs of columns that have about so many inputs."""
    names, size = [], 0
    for name, own in columns.items():
        names.append(name)
        size += len(own) if name in categories else 1
        if size >= most:
            yield names
            names, size = [], 0
    if names:
        yield names


class _Block:
    """Some columns, judged together. Each method gives a list by column.

    Args:
        rows: The rows' sites and clusters.
        raw: The columns' cells, with NaN for gaps.
        inputs: A number's first input, or all of a category's.
        owner: Each input's column.
        tests: How many tests of one value the whole table gets.
    """

    def __init__(
        self, rows: Evidence, raw: Tensor, inputs: Tensor, owner: Tensor, tests: int
    ) -> None:
        self.env, self.cluster = rows.env.unique(return_inverse=True)[1], rows.cluster
        self.raw, self.known, self.inputs, self.owner = raw, ~raw.isnan(), inputs, owner
        self.centred, self.tests = centre_within(inputs, self.env), tests
        self.counts = sites.by_site(self.known, self.env).double()

    def _differ(self, values: Tensor, owner: Tensor, known: Tensor | None = None) -> list[bool]:
        """Whether the mean of any of a column's values differs by site, over its `known` rows."""
        known = torch.ones_like(values) if known is None else known.double()
        means = sites.by_site(values * known, self.env) / sites.by_site(known, self.env)
        visible = _deviation(means) > NOTICEABLE * _deviation(values.where(known > 0, math.nan))
        tests = self.tests * owner.bincount()[owner]
        beyond = sites.differences(values, self.env, self.cluster, tests, known) > 1
        return (owner.bincount((visible & beyond).double()) > 0).tolist()

    def distribution(self) -> list[bool]:
        known = self.known[:, self.owner]
        present = self.inputs - self.inputs.where(known, math.nan).nanmean(0).nan_to_num(0)
        both = torch.cat([present, present.abs()], 1)
        return self._differ(both, self.owner.repeat(2), known.repeat(1, 2))

    def missingness(self) -> list[bool]:
        return self._differ((~self.known).double(), torch.arange(self.raw.shape[1]))

    def relation(self, errors: Tensor) -> list[bool]:
        signs = (self.centred[:, :, None] * errors[:, None]).flatten(1)
        return self._differ(signs, self.owner.repeat_interleave(errors.shape[1]))

    def missing(self) -> list[list[float]]:
        return torch.sub(1, self.counts / self.env.bincount()[:, None]).T.tolist()

    def quartiles(self) -> list[list[list[float] | None]]:
        shares = self.raw.new_tensor([0.25, 0.5, 0.75])
        each = [self.raw[site].nanquantile(shares, 0).T for site in sites.site_rows(self.env)]
        found = torch.stack(each, 1).tolist()
        return [[None if math.isnan(site[0]) else site for site in own] for own in found]

    def commonest(self, at: int) -> list[float | None]:
        """By site, the share of one column's commonest value."""
        cells = self.raw[:, at]
        usual = cells[self.known[:, at]].mode().values if self.known[:, at].any() else math.nan
        return _numbers(sites.by_site(cells == usual, self.env) / self.counts[:, at])

    def correlations(self, targets: Tensor) -> list[list[float | None]]:
        """By site, that of the input and the target which go together most within sites."""
        norms = self.centred.norm(dim=0)[:, None] * targets.norm(dim=0)
        strength, output = (self.centred.T @ targets / (norms + 1e-12)).abs().max(1)
        parts = torch.arange(len(strength)).split(self.owner.bincount().tolist())
        best = [int(own[strength[own].argmax()]) for own in parts]
        a, b = (
            (side - (sites.by_site(side * self.known, self.env) / self.counts)[self.env]).where(
                self.known, 0
            )
            for side in (self.inputs[:, best], targets[:, output[best]])
        )
        ab, aa, bb = (sites.by_site(each, self.env) for each in (a * b, a * a, b * b))
        # Rounding leaves a constant a trace of spread.
        varies = (self.counts > 2) & (aa > 1e-20 * self.counts) & (bb > 1e-20 * self.counts)
        return list(map(_numbers, (ab / (aa * bb).sqrt()).clamp(-1, 1).where(varies, math.nan).T))


def _deviation(values: Tensor) -> Tensor:
    """Each column's standard deviation, without its NaN."""
    squares = (values - values.nanmean(0)).square().nansum(0)
    return (squares / ((~values.isnan()).sum(0) - 1)).sqrt()


def _numbers(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
