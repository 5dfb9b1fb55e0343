"""Tables from random causal graphs, each with the columns that are safe to use.

Causes form a random directed graph, and some shift between sites. They set the target, which sets
the effects. Every family bends that in one way, and test sites shift further than training sites.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[np.float64]
TEST_ROWS = 1500


class Family(NamedTuple):
    """What shifts in the effects, and what else is true of the table."""

    shift: str = "any"
    classes: int = 0
    offsets: bool = False
    curved: bool = False
    heavy: bool = False
    category: bool = False
    sites: int = 4
    rows: int = 1000
    strong: bool = False
    irrelevant: int = 0
    stable: int = 0
    sensors: bool = False


FAMILIES = {
    "noise": Family("noise"),
    "slope": Family("slope"),
    "mean": Family("mean"),
    "curved": Family(curved=True),
    "heavy_tails": Family(heavy=True),
    "category": Family("slope", category=True),
    "small_sites": Family(sites=30, rows=80),
    "five_classes": Family("slope", classes=5),
    "offsets_noise": Family("noise", offsets=True),
    "offsets_slope": Family("slope", offsets=True),
    "separable": Family("slope", classes=2, strong=True),
    "separable_offsets": Family("slope", classes=2, strong=True, offsets=True),
    "wide": Family(irrelevant=200),
    "wide_classes": Family("slope", classes=2, irrelevant=200),
    "stable_effects": Family(stable=2),
    "sensors": Family("slope", sensors=True),
}


class Graph(NamedTuple):
    """A table with the target `y` and the environment `env`, whose test ones start with test."""

    frame: pd.DataFrame
    safe: list[str]
    unsafe: list[str]


def _levels(rng: np.random.Generator, shift: str, sites: int) -> dict[str, Array]:
    """An effect's slope, noise and mean in the training sites, then in three test sites."""
    levels = {"slope": np.ones(sites + 3), "noise": np.full(sites + 3, 0.7)}
    levels["mean"] = np.zeros(sites + 3)
    spread = rng.permutation(np.linspace(0, 1, sites))
    train, test = {
        "noise": (0.3 * 5**spread, [3, 5, 8]),
        "slope": (0.5 + 1.3 * spread, [0, -0.7, -1.5]),
        "mean": (2 * spread - 1, [-4, 3, 5]),
    }[shift]
    return levels | {shift: np.concatenate([train, test])}


def draw(name: str, seed: int) -> Graph:
    """One table of a family."""
    family, rng = FAMILIES[name], np.random.default_rng([seed, list(FAMILIES).index(name)])
    causes, effects = int(rng.integers(3, 7)), int(rng.integers(1, 4))
    edges = np.triu(rng.uniform(-0.7, 0.7, (causes, causes)) * (rng.random((causes,) * 2) < 0.5), 1)
    mix = np.linalg.inv(np.eye(causes) - edges)
    weights = rng.uniform(0.4, 1, causes) * rng.choice([-1, 1], causes)
    weights *= rng.uniform(1, 2) / np.linalg.norm(mix @ weights)
    moved = rng.random(causes) < 0.5
    kinds = [family.shift] * effects
    if family.shift == "any":
        kinds = [str(rng.choice(["noise", "slope", "mean"]))] * effects
    levels = [_levels(rng, kind, family.sites) for kind in kinds]
    gains = rng.uniform(0.7, 1.3, effects + family.stable) * rng.choice(
        [-1, 1], effects + family.stable
    )
    reads = rng.normal(0, 0.7, (causes, effects)) * family.sensors
    parts = []
    for site in range(family.sites + 3):
        rows = family.rows if site < family.sites else TEST_ROWS

        def noise(*shape: int, rows: int = rows) -> Array:
            if family.heavy:
                return rng.standard_t(3, (rows, *shape)) / 3**0.5
            return rng.normal(size=(rows, *shape))

        scale, centre = (
            np.exp(rng.normal(0, 0.2, causes) * moved),
            rng.normal(0, 0.4, causes) * moved,
        )
        x = (centre + scale * noise(causes)) @ mix
        seen = (
            np.column_stack([2 * np.tanh(x[:, 0]), np.abs(x[:, 1]), x[:, 2:]])
            if family.curved
            else x
        )
        y = seen @ weights + noise() + family.offsets * rng.normal(0, 0.6)
        signal = y + np.sin(y) if family.curved else y
        if family.classes:
            y = np.digitize(y, np.linspace(-2.5, 2.5, family.classes + 1)[1:-1]).astype(float)
            signal = (y - (family.classes - 1) / 2) * (3 if family.strong else 1.3)
        columns = {f"cause{at}": values for at, values in enumerate(x.T)}
        for at, level in enumerate(levels):
            own = level["slope"][site] * signal + level["noise"][site] * noise()
            effect = gains[at] * (own + level["mean"][site]) + x @ reads[:, at]
            if family.category:
                effect = np.array(list("abcde"))[np.digitize(effect, [-2, -0.7, 0.7, 2])]
            columns[f"effect{at}"] = effect
        for at in range(family.stable):
            columns[f"stable{at}"] = gains[effects + at] * signal + 1.2 * noise()
        columns |= {f"other{at}": noise() for at in range(family.irrelevant)}
        env = f"train{site}" if site < family.sites else f"test{site}"
        parts.append(
            pd.DataFrame(columns | {"y": y.astype(int) if family.classes else y, "env": env})
        )
    frame = pd.concat(parts, ignore_index=True)
    names = rng.permutation(frame.columns[:-2]).tolist()
    unsafe = [column for column in names if column.startswith("effect")]
    return Graph(frame[[*names, "y", "env"]], [c for c in names if c not in unsafe], unsafe)
