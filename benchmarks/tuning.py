"""Optuna's TPE against the random search of `compare`, at the same number of trials.

It needs optuna. Each task and method gets a table of real trials, drawn from the method's space and
trained once. Both searches are then replayed on it: a proposal gets the nearest trial that the
search has not had yet. Both start from the defaults, and the `invariance` rule picks. TPE minimises
what that rule compares, with the rule's tests as constraints, and learns from the fifth trial on.

TPE wins at a budget if its picks rank better by the rule, and their worst held-out error is lower
in most tables and by 1% in the geometric mean. It beats random search if it wins at two budgets.
The held-out sites are every third training site, so the tasks' own test sites are never read.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tcri_lightning.datamodules import CausalChain, MultiEnvDataModule, Table

from benchmarks import harness
from tcri_lightning import algorithms
from tcri_lightning.api.methods import find_methods
from tcri_lightning.core.tasks import task_of
from tcri_lightning.experiments import rules
from tcri_lightning.experiments.spaces import Space, draw
from tcri_lightning.experiments.trials import Metric, Trial, candidates
from tcri_lightning.runs.folder import RunFolder
from tcri_lightning.runs.records import write_record

TABLES = ("air_sensors", "stroke")
METHODS = ("IRM", "VREx")
BUDGETS = (10, 20, 40)
STEPS, ROWS, STARTUP = 200, 120, 5


class Tabulated(NamedTuple):
    """A method's trials on a task. The first is its defaults."""

    space: Space
    points: NDArray[Any]
    blind: list[rules.Candidate]
    held_out: list[float]


def sources(tasks: Path, seed: int) -> dict[str, MultiEnvDataModule]:
    """The chain, and real tables without their test sites."""
    found: dict[str, MultiEnvDataModule] = {"chain": CausalChain(test_count=5, seed=seed)}
    described = harness.read_tasks(tasks)
    for name in TABLES:
        task = described[name]
        frame = pd.read_csv(task["path"])
        sites = frame[task["env"]].astype(str)
        known = sorted(set(sites) - set(task["test_envs"]))
        own = {"path": frame[sites.isin(known)], "test_envs": known[2::3], "seed": seed}
        found[name] = Table(**task | own)
    return found


def point(space: Space, settings: dict[str, Any]) -> list[float]:
    """Settings in the unit cube, where random draws are uniform."""
    found = []
    for name, choices in space.items():
        [(kind, values)] = choices.items()
        if kind == "choice":
            found.append(float(values.index(settings[name])))
        else:
            each = np.array([*values, settings[name]])
            low, high, value = np.log(each) if kind == "log" else each
            found.append((value - low) / (high - low))
    return found


def tabulate(data: MultiEnvDataModule, method: str, root: Path, seed: int) -> Tabulated:
    """Train the trials that `root` does not hold yet."""
    fixed = {"backbone": "linear" if isinstance(data, CausalChain) else "mlp"}
    whole, trials = find_methods(data.spec, [method], fixed, {})[method].space, []
    for number in range(ROWS):
        settings = draw(whole, seed, number)
        trials.append(Trial(root, method, settings, {}, settings | {"seed": seed}))
        if not trials[-1].succeeded:
            model = partial(getattr(algorithms, method), **settings)
            length = {"max_steps": STEPS, "val_check_interval": STEPS // 4}
            run = harness.run(model, lambda: data, seed, **length)
            write_record(run.model, data, RunFolder(trials[-1].path))
    space = {name: choices for name, choices in whole.items() if name not in fixed}
    name = trials[0].main_metric
    metric = Metric(name, bool(task_of(data.spec).higher_is_better()[name]))
    # No proposal is near the defaults, which both searches have had.
    points = [[np.inf] * len(space), *(point(space, trial.settings) for trial in trials[1:])]
    held_out = [max(trial.errors("test", metric).values()) for trial in trials]
    return Tabulated(space, np.array(points), candidates(trials, metric, {}), held_out)


def nearest(table: Tabulated, settings: dict[str, Any], had: list[int]) -> int:
    """The trial that stands in for a proposal."""
    distances = np.square(table.points - point(table.space, settings)).sum(1)
    distances[had] = np.inf
    return int(distances.argmin())


def random_search(table: Tabulated, seed: int) -> list[int]:
    """The trials of `compare`, in order."""
    had = [0]
    for number in range(1, max(BUDGETS)):
        had.append(nearest(table, draw(table.space, seed, number), had))
    return had


def tpe_search(table: Tabulated, seed: int) -> list[int]:
    """The trials that TPE asks for, in order. It sees nothing held out."""
    optuna = import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP, multivariate=True)
    study, had = optuna.create_study(sampler=sampler), [0]
    while len(had) < max(BUDGETS):
        asked = study.ask()
        for name, choices in table.space.items():
            [(kind, values)] = choices.items()
            if kind == "choice":
                asked.suggest_categorical(name, values)
            else:
                asked.suggest_float(name, *values, log=kind == "log")
        had.append(nearest(table, asked.params, had))
        seen = [table.blind[at] for at in had]
        floor = rules.MIN_SHARE * max(each.information for each in seen)
        asked.set_constraint("informative", 2.0 * (seen[-1].information < floor))
        # Optuna ranks trials that break a constraint by the breach alone.
        order = seen[-1].worst / (seen[-1].worst + seen[0].worst)
        asked.set_constraint("invariant", 0.0 if seen[-1].invariant else order)
        study.tell(asked, seen[-1].worst)
    return had


def replay(
    table: Tabulated, search: Callable[[Tabulated, int], list[int]], seeds: range
) -> NDArray[Any]:
    """By budget, the picks' mean rank by the rule, and log validation and held-out errors."""
    left = list(table.blind)
    ranks: dict[str, float] = {}
    while left:
        ranks[rules.invariance(left).name] = len(ranks) / ROWS
        left = [each for each in left if each.name not in ranks]
    figures = {
        each.name: [ranks[each.name], np.log(each.worst), np.log(error)]
        for each, error in zip(table.blind, table.held_out, strict=True)
    }
    orders = [[table.blind[at] for at in search(table, seed)] for seed in seeds]
    picks = [[figures[rules.invariance(order[:n]).name] for n in BUDGETS] for order in orders]
    return np.asarray(np.mean(picks, 0))


def main() -> None:
    """Print each table's held-out error of TPE over random search's, then the verdict."""
    parser = harness.parser(__doc__)
    harness.add_tasks(parser)
    parser.add_argument("cache", type=Path, help="A folder that keeps the trials.")
    options = parser.parse_args()
    first, found = options.first_seed, []
    seeds = range(first, first + (options.seeds or 30))
    for name, data in sources(options.tasks, first).items():
        for method in METHODS:
            table = tabulate(data, method, options.cache / name, first)
            found.append([replay(table, search, seeds) for search in (random_search, tpe_search)])
            ratios = np.exp(found[-1][1] - found[-1][0])[:, 2]
            print(name, method, ratios.round(3), flush=True)
    plain, tpe, wins = *np.swapaxes(found, 0, 1), 0
    for at, budget in enumerate(BUDGETS):
        ranks, change = (plain[:, at, 0].mean(), tpe[:, at, 0].mean()), tpe[:, at] - plain[:, at]
        (val, held), lower = np.exp(change[:, 1:].mean(0)), int((change[:, 2] < 0).sum())
        wins += bool(ranks[1] < ranks[0] and held <= 0.99 and 2 * lower > len(found))
        print(
            f"{budget} trials: rank {ranks[0]:.3f} random, {ranks[1]:.3f} TPE; TPE's error over "
            f"random's {val:.3f} validation, {held:.3f} held out, lower in {lower} of {len(found)}"
        )
    print("TPE beats random search." if wins >= 2 else "TPE does not beat random search.")


if __name__ == "__main__":
    main()
