"""Table 1 of the TCRI paper."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from tcri_lightning.api import searching
from tcri_lightning.api.methods import find_methods
from tcri_lightning.api.training import Say
from tcri_lightning.core.spec import FORMAT, Split
from tcri_lightning.datamodules import CausalChain
from tcri_lightning.errors import require
from tcri_lightning.experiments import table1
from tcri_lightning.experiments.search import Fold, Search
from tcri_lightning.experiments.trials import Metric, Trial
from tcri_lightning.runs import load
from tcri_lightning.seeds import derive

VARIANTS = ("random_envs", "noise", "as_printed", "steps")
MSE = Metric("mse", higher=False)


@dataclass(kw_only=True)
class Reproduction(searching.Budget):
    """The options of `tcri reproduce`, whose help describes them."""

    steps: int
    random_envs: bool = False
    noise: Literal["table", "literal"] = "table"
    as_printed: bool = False
    seed_everything: int = 0


def _training_envs(drawn: bool, seed: int) -> dict[str, Any]:
    rng = random.Random(derive(seed, "training environments"))
    return {"train_e": [rng.uniform(1, 3), rng.uniform(1, 3)]} if drawn else {}


def _learned(trial: Trial) -> table1.Outcome:
    require(trial.succeeded, f"The run {trial.path} failed: {(trial.failure or {}).get('error')}")
    with torch.no_grad():
        at = load(trial.path)(torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]]))
    train, test = (list(trial.errors(split, MSE).values()) for split in ("val", "test"))
    return table1.Outcome(train, test, (at[1:] - at[0]).tolist())


def _causal(trial: Trial) -> table1.Outcome:
    """The causal predictor on a trial's own rows."""
    data = CausalChain(**trial.config["data"]["init_args"], seed=trial.config["seed_everything"])

    def errors(split: Split) -> list[float]:
        return [
            float((rows.inputs(torch.arange(len(rows))) @ weights - rows.y).square().mean())
            for rows in data.rows(split).values()
        ]

    weights = data.causal_weights()
    return table1.Outcome(errors("val"), errors("test"), weights.tolist())


def reproduce(options: Reproduction, folder: Path, say: Say) -> dict[str, Any]:
    """Tune each method without test data, run it on new seeds, and report the ratios."""
    require(options.steps >= 10, "--steps must be at least 10.")
    base = {
        "seed_everything": options.seed_everything,
        "data": {
            "class_path": "CausalChain",
            "init_args": {"noise": options.noise, "batch_size": 512},
        },
        "trainer": {"max_steps": options.steps, "accelerator": "cpu"},
    }
    data = CausalChain(noise=options.noise)
    shared: dict[str, Any] = {"recipe": "paper2021"} if options.as_printed else {}
    shared["backbone"] = "linear"
    # At lower rates, IRM's penalty starts before the fit is done, and pulls the weights to zero.
    shared["lr"] = {"log": [0.01, 0.05]}
    spaces = {"TCRI": {"warmup": 0.0}} if options.as_printed else {}
    methods = find_methods(data.spec, ["ERM", "IRM", "TCRI"], shared, spaces)
    fold = Fold([], data.env_names("test"))
    vary = partial(_training_envs, options.random_envs)
    search = Search(
        folder / "trials",
        base,
        methods,
        [fold],
        options.trials,
        options.seeds,
        {"mse": MSE},
        "mse",
        vary=vary,
    )
    variant = {name: getattr(options, name) for name in VARIANTS}
    with searching.claimed(folder, variant | {"seed_everything": options.seed_everything}):
        searching.run_search(search, options, say)
        require(fold.reruns.keys() == methods.keys(), f"A method failed. See {search.root}.")
        outcomes = {name: list(map(_learned, trials)) for name, trials in fold.reruns.items()}
        outcomes["causal"] = list(map(_causal, fold.reruns["ERM"]))
        summary = {
            "format": FORMAT,
            "options": variant,
            "seeds": options.seeds,
            "trials": options.trials,
            "settings": {name: winner.settings for name, winner in fold.winners.items()},
            **table1.summarize(outcomes),
            "test_e": [data.e[name] for name in fold.test],
        }
        table1.write_report(summary, folder)
    return summary
