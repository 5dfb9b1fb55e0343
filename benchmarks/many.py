"""What many sites and many classes cost in a real `fit`, with its run folder and its board.

Times are CPU seconds. A step includes loading and logging. Contenders take turns, and each cell is
the median of the rounds, or of their ratios.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lightning
import numpy as np
import pandas as pd

from benchmarks import harness
from tcri_lightning import fit

FEW, MANY, ROWS = 10, 1000, 40_000
SAME_BATCH = 4000
"""The least that 1,000 sites can share, since each gives four rows or more."""
METHODS = ["ERM", "TCRI", "IRM", "VREx", "GroupDRO", "CORAL"]


class Cost(NamedTuple):
    """The seconds of a step, of a step with its share of the validations, and of the whole fit."""

    step: float
    validated: float
    whole: float
    note: str


class Clock(lightning.Callback):
    """Times the steps, and leaves out those that follow a validation."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.steps: list[float] = []
        self.follows = False

    def on_validation_start(self, *args: Any) -> None:
        self.follows = False

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.process_time())
        if self.follows:
            self.steps.append(self.ends[-1] - self.ends[-2])
        self.follows = True


def sites_table(sites: int, seed: int) -> pd.DataFrame:
    """Uneven sites, two classes, eight causes, and two effects whose strength differs by site."""
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(0, 0.7, sites)
    site = np.repeat(
        np.arange(sites), 10 + rng.multinomial(ROWS - 10 * sites, shares / sum(shares))
    )
    causes = rng.normal(size=(ROWS, 8))
    y = causes @ rng.normal(size=8) + rng.logistic(size=ROWS) > 0
    effects = (rng.uniform(-1, 3, sites)[site] * y)[:, None] + rng.normal(size=(ROWS, 2))
    return pd.DataFrame(np.c_[causes, effects]).add_prefix("x").assign(y=y * 1, site=site)


def classes_table(classes: int, seed: int, shifts: bool = True) -> pd.DataFrame:
    """Four sites, twelve steady signs of the class, and four stronger ones that may shift."""
    rng, rows = np.random.default_rng(seed), ROWS // 4
    y, site = rng.permutation(rows) % classes, np.arange(rows) % 4
    x = rng.normal(size=(classes, 16))[y]
    x[:, 12:] *= np.array([5, 4, 3, 2])[site, None] if shifts else 3
    frame = pd.DataFrame(x + rng.normal(size=x.shape)).add_prefix("x")
    return frame.assign(y=[f"c{label}" for label in y], site=site)


def cost(frame: pd.DataFrame, **options: Any) -> Cost:
    """Fit once."""
    clock, start = Clock(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        model = fit(frame, "y", "site", run=folder, callbacks=[clock], **options).model
    whole, steps = time.process_time() - start, len(clock.ends)
    schedule = f", {model.outcome['settings']['schedule']}" if options["model"] == "TCRI" else ""
    data: Any = model.data
    note = f"{steps} x {data.step_envs} x {data.batch_size}{schedule}"
    validated = (clock.ends[-1] - clock.ends[0]) / (steps - 1)
    return Cost(statistics.mean(clock.steps), validated, whole, note)


def race(title: str, base: Callable[[], Cost], other: Callable[[], Cost], rounds: int) -> None:
    """Print a row of the other's times, and of their ratios to the base's."""
    pairs, cells = [(base(), other()) for _ in range(rounds)], []
    for field, scale in (("step", 1e3), ("validated", 1e3), ("whole", 1)):
        times = [(getattr(a, field), getattr(b, field)) for a, b in pairs]
        ratio = statistics.median(b / a for a, b in times)
        cells.append(f"{ratio:.2f} ({scale * statistics.median(b for _, b in times):.3g})")
    print(harness.row(title, *cells, " and ".join(each.note for each in pairs[0])), flush=True)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "race",
        choices=["sites", "batch", "classes"],
        help=f"{MANY:,} sites over {FEW}, at defaults or with {SAME_BATCH:,} rows in every step. "
        f"Or TCRI over ERM, with {MANY:,} classes.",
    )
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--backbones", nargs="+", default=["ensemble", "mlp"])
    parser.add_argument("--steps", type=int, help="By default as in `fit`, or 32 for batch.")
    parser.add_argument("--seed", type=int, default=0, help="The code was tuned on 100.")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    cost(sites_table(2, options.seed)[::200], model="TCRI", max_steps=20)  # To load what is lazy.
    columns = ["Step (ms)", "With validation (ms)", "Fit (s)", "Steps x sites x rows"]
    print(harness.heading("Ratio (time)", *columns))
    for backbone in options.backbones:
        timed = partial(cost, backbone=backbone, max_steps=options.steps)
        if options.race == "classes":
            for title, shifts in {"no shift": False, "a shift": True}.items():
                frame = classes_table(MANY, options.seed, shifts)
                erm, tcri = (partial(timed, frame, model=name) for name in ("ERM", "TCRI"))
                race(f"TCRI, {backbone}, {title}", erm, tcri, options.rounds)
            continue
        for method in options.methods:
            fits = []
            for sites in (FEW, MANY):
                same = {"batch_size": SAME_BATCH // sites, "max_steps": options.steps or 32}
                given = same if options.race == "batch" else {}
                fits.append(partial(timed, sites_table(sites, options.seed), model=method, **given))
            race(f"{method}, {backbone}", fits[0], fits[1], options.rounds)


if __name__ == "__main__":
    main()
