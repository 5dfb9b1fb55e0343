"""Training and testing without a run folder, and running many such jobs."""

import argparse
import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import lightning
from joblib import Parallel, delayed
from tcri_lightning.datamodules import MultiEnvDataModule

from tcri_lightning import algorithms
from tcri_lightning.algorithms import IRM, Algorithm
from tcri_lightning.api.trainers import fitting_trainer

T = TypeVar("T")
_BASES = {"Algorithm", "Envs", "GradientAlgorithm", "Passes", "PenalizedAlgorithm"}
METHODS = ["ERM", *sorted(set(algorithms.__all__) - _BASES - {"ERM"}, key=str.lower)]
TUNED_IRM = partial(IRM, penalty_weight=1e4, estimator="squared")
"""The best of eight settings by test error on the chain, seeds 100 to 102."""


class Run(NamedTuple):
    """A model that has been trained and tested."""

    model: Algorithm
    seconds: float

    def test(self, metric: str, kind: str = "worst") -> Any:
        """The mean or worst of a test metric, or with `envs` each environment's."""
        return dict(self.model.scores["test"][metric])[kind]


def run(
    model: Callable[[], Algorithm],
    data: Callable[[], MultiEnvDataModule],
    seed: int,
    **options: Any,
) -> Run:
    """Seed, build, fit and test, with the command line's defaults."""
    lightning.seed_everything(seed, verbose=False)
    start, built, source = time.perf_counter(), model(), data()
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = fitting_trainer(dict.fromkeys(off, False) | options, built, source)
    trainer.fit(built, source)
    trainer.test(built, source, verbose=False)
    return Run(built, time.perf_counter() - start)


def parser(description: str | None) -> argparse.ArgumentParser:
    """A command line with the options that seeded benchmarks share."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--seeds", type=int, help="How many. By default, as many as the docs report.")
    made.add_argument("--first-seed", type=int, default=0, help="Defaults were tuned from 100 up.")
    made.add_argument("--workers", type=int, default=2)
    return made


def real_tables(
    description: str | None, **flags: str
) -> tuple[argparse.Namespace, dict[str, dict[str, Any]]]:
    """The command line of a benchmark on real tables, and `Table`'s options for each of them."""
    made = parser(description)
    for name, text in flags.items():
        made.add_argument(f"--{name}", action="store_true", help=text)
    add_tasks(made)
    made.add_argument("names", nargs="*", help="By default all but the Causal Chambers.")
    options = made.parse_args()
    tasks = read_tasks(options.tasks)
    names = options.names or [name for name in tasks if not name.startswith("chamber")]
    return options, {name: tasks[name] for name in names}


def add_tasks(made: argparse.ArgumentParser, name: str = "tasks") -> None:
    """Let a command line name the file that `read_tasks` takes."""
    made.add_argument(name, type=Path, help="A JSON file of Table's options, by task.")


def race_on_table(
    description: str | None, other: str, rounds: int
) -> tuple[dict[str, Any], Path, int]:
    """From the command line: one task, the checkout that `other` names, and how many turns."""
    made = argparse.ArgumentParser(description=description)
    add_tasks(made)
    made.add_argument("name")
    made.add_argument(other, dest="other", type=Path, required=True, help="The other checkout.")
    made.add_argument("--rounds", type=int, default=rounds)
    options = made.parse_args()
    task = read_tasks(options.tasks.resolve())[options.name]
    return task, options.other.resolve(), options.rounds


def read_tasks(path: Path) -> dict[str, dict[str, Any]]:
    """`Table`'s options by task, from a JSON file whose paths are relative to it."""
    tasks = json.loads(path.read_text(encoding="utf-8"))
    return {name: task | {"path": path.parent / task["path"]} for name, task in tasks.items()}


def row(*cells: str) -> str:
    """A line of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def heading(*cells: str) -> str:
    """The first two lines of a Markdown table."""
    return f"{row(*cells)}\n{'|---' * len(cells)}|"


def figure(error: float, bold: bool) -> str:
    """An error with about three digits."""
    text = f"{error:.3f}" if error < 1 else f"{error:.3g}" if error < 100 else f"{error:,.0f}"
    return f"**{text}**" if bold else text


def each(job: Callable[..., T], arguments: Iterable[tuple[Any, ...]], workers: int) -> list[T]:
    """A job's result for each tuple of arguments."""
    return list(Parallel(workers)(delayed(job)(*given) for given in arguments))
