"""How each column differs between sites: in its values, its gaps and its relation to the target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.functional.directions import centre_within
from tcri_lightning.shift.search import Finding, members
from tcri_lightning.shift.subsets import Evidence, Subsets

NOTICEABLE = 0.05
"""A difference counts if it is beyond noise, and sites' means vary by this many deviations."""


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
    each_site = sites.site_rows(rows.env)

    def differ(values: Tensor, env: Tensor, cluster: Tensor | None) -> bool:
        env = env.unique(return_inverse=True)[1]
        if not len(env) or not env.max():
            return False
        means = sites.by_site(values, env) / env.bincount()[:, None]
        visible = means.std(0) > NOTICEABLE * values.std(0)
        tests = 3 * len(columns) * values.shape[1]
        return bool((visible & (sites.differences(values, env, cluster, tests) > 1)).any())

    described = {}
    for name, own in columns.items():
        raw = cells[name].double() if name in cells else x[:, own[0]]
        known = ~raw.isnan()
        inputs = x[:, own if name in categories else own[:1]]
        present = inputs[known] - inputs[known].mean(0)
        cluster = None if rows.cluster is None else rows.cluster[known]
        centred = centre_within(inputs, rows.env)
        links = (centred.T @ targets) / (centred.norm(dim=0)[:, None] * targets.norm(dim=0) + 1e-12)
        best, output = divmod(int(links.abs().argmax()), links.shape[1])
        signs = (centred[:, :, None] * errors[:, None]).flatten(1)
        filled = [site[known[site]] for site in each_site]
        usual = raw[known].mode().values if name in categories else None
        described[name] = ColumnShift(
            distribution=differ(torch.cat([present, present.abs()], 1), rows.env[known], cluster),
            missingness=differ((~known).double()[:, None], rows.env, rows.cluster),
            relation=bool(found and name in found.dropped) or differ(signs, rows.env, rows.cluster),
            quartiles=[] if usual is not None else [_quartiles(raw[site]) for site in filled],
            commonest=[]
            if usual is None
            else [_number((raw[s] == usual).double().mean()) for s in filled],
            missing=[
                1 - len(some) / len(site) for some, site in zip(filled, each_site, strict=True)
            ],
            correlation=[_correlation(inputs[s, best], targets[s, output]) for s in filled],
        )
    return described


def _number(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def _quartiles(values: Tensor) -> list[float] | None:
    return (
        values.quantile(torch.tensor([0.25, 0.5, 0.75]).double()).tolist() if len(values) else None
    )


def _correlation(a: Tensor, b: Tensor) -> float | None:
    return _number(torch.corrcoef(torch.stack([a, b]))[0, 1]) if len(a) > 2 else None
