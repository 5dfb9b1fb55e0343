"""A random search over methods: its folds, its trials and its picks."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tcri_lightning.errors import UserError
from tcri_lightning.experiments import rules
from tcri_lightning.experiments.spaces import Space, draw
from tcri_lightning.experiments.trials import Metric, Trial, candidates


class Method(NamedTuple):
    """A class to compare, and its space, in which the user's own options are fixed values."""

    class_path: str
    space: Space


@dataclass
class Fold:
    """One division into training and test environments, with a search of its own.

    Attributes:
        train: The training environments.
        test: The held-out environments.
        reported: Whether its winners are run again over seeds, for the report.
        trials: Its search.
        metric: What its rules compared.
        picks: Each rule's pick across methods, with the reason.
        winners: Each method's best trial by the first rule.
        reruns: Each method's winner over new seeds.
        references: Each reference over the same seeds.
    """

    train: list[str]
    test: list[str]
    reported: bool = True
    trials: list[Trial] = field(default_factory=list)
    metric: str = ""
    picks: dict[str, tuple[Trial, str]] = field(default_factory=dict)
    winners: dict[str, Trial] = field(default_factory=dict)
    reruns: dict[str, list[Trial]] = field(default_factory=dict)
    references: dict[str, list[Trial]] = field(default_factory=dict)


@dataclass
class Search:
    """Gives every method the same number of trials, then runs each one's winner on new seeds.

    All draws are made in advance, so no fold learns anything from another.

    Attributes:
        root: The folder of all trials.
        base: The seed, the data and the Trainer, as `tcri fit` takes them.
        methods: By name.
        folds: The last one's pick is the search's.
        trials: The trials per method and fold.
        seeds: The reruns of each winner.
        metrics: All that the rules could compare, by name.
        steady: The one for a fold whose validation rows leave another undefined.
        wanted: The user's. Without one, each fold takes what suits its own training rows.
        rule_names: The first one picks. The others are shown beside it.
        vary: Data options that depend on a run's seed.
        ran: Every trial so far.
    """

    root: Path
    base: dict[str, Any]
    methods: dict[str, Method]
    folds: list[Fold]
    trials: int
    seeds: int
    metrics: dict[str, Metric]
    steady: str
    wanted: str | None = None
    rule_names: Sequence[str] = ("invariance", "mean", "worst")
    vary: Callable[[int], dict[str, Any]] = lambda seed: {}
    ran: dict[str, Trial] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """The seed of the draws and of every trial. Reruns take the following ones."""
        return int(self.base["seed_everything"])

    @property
    def rerun_seeds(self) -> range:
        """The seeds of each winner's reruns."""
        return range(self.seed + 1, self.seed + 1 + self.seeds)

    def trial(self, method: str, settings: dict[str, Any], test: list[str], seed: int) -> Trial:
        """The trial with these options."""
        model = {"class_path": self.methods[method].class_path, "init_args": settings}
        config = copy.deepcopy(self.base)
        config.update(seed_everything=seed, model=model)
        data = config["data"].setdefault("init_args", {})
        data |= self.vary(seed)
        # Otherwise the data's own test environments stand, whose names can depend on `vary`.
        if len(self.folds) > 1 or test != self.folds[0].test:
            data["test_envs"] = test
        return Trial(self.root, method, settings, config, {**model, "test": test, "seed": seed})

    def _drawn(self, fold: Fold) -> list[Trial]:
        made = [
            self.trial(name, draw(method.space, self.seed, number), fold.test, self.seed)
            for number in range(self.trials)
            for name, method in self.methods.items()
        ]
        return list({trial.name: trial for trial in made}.values())

    def _inner(self, fold: Fold, trial: Trial) -> dict[str, Trial]:
        """The same trial without each training environment, if a rule needs that."""
        names = fold.train if "leave_one_out" in self.rule_names else []
        return {
            n: self.trial(trial.method, trial.settings, [*fold.test, n], self.seed) for n in names
        }

    def first_stage(self) -> list[Trial]:
        """Every fold's search."""
        stage = []
        for fold in self.folds:
            fold.trials = self._drawn(fold)
            stage += fold.trials + [
                t for own in fold.trials for t in self._inner(fold, own).values()
            ]
        return list({trial.name: trial for trial in stage}.values())

    def count(self) -> int:
        """The number of runs in both stages."""
        reported = sum(fold.reported for fold in self.folds)
        return len(self.first_stage()) + reported * len(self.methods) * self.seeds

    def run(self, execute: Callable[[list[Trial]], None]) -> None:
        """Search, pick and rerun. `execute` brings trials to their end."""
        first = self.first_stage()
        execute(first)
        seeds = self.rerun_seeds
        for fold in self.folds:
            self._pick(fold)
            for name, winner in fold.winners.items() if fold.reported else ():
                fold.reruns[name] = [self.trial(name, winner.settings, fold.test, s) for s in seeds]
        second = [trial for fold in self.folds for runs in fold.reruns.values() for trial in runs]
        execute(second)
        self.ran = {trial.name: trial for trial in first + second}

    def _pick(self, fold: Fold) -> None:
        trials = {trial.name: trial for trial in fold.trials if trial.succeeded}
        if not trials:
            failure = fold.trials[0].failure or {"error": "it was interrupted."}
            raise UserError(f"Every trial failed. The first: {failure['error']}")
        first = next(iter(trials.values()))
        meant = self.metrics[self.wanted or first.main_metric]
        metric = meant if first.errors("val", meant) else self.metrics[self.steady]
        fold.metric, left_out = metric.name, {}
        for name, trial in trials.items():
            inner = self._inner(fold, trial)
            if inner and all(run.succeeded for run in inner.values()):
                each = [run.errors("test", metric).get(env) for env, run in inner.items()]
                if scored := [error for error in each if error is not None]:
                    left_out[name] = sum(scored) / len(scored)
        blind = candidates(list(trials.values()), metric, left_out)

        def choose(rule: str, among: list[rules.Candidate]) -> tuple[Trial, str]:
            if rule == "oracle" and fold.test:
                seen = meant if first.errors("test", meant) else self.metrics[self.steady]
                errors = {name: max(t.errors("test", seen).values()) for name, t in trials.items()}
                name, reason = rules.oracle(among, errors)
            else:
                # With nothing held out, an oracle has nothing to look at.
                name, reason = rules.BLIND.get(rule, rules.invariance)(among)
                if metric != meant:
                    reason += f" ({meant.name} is undefined on the validation rows)"
            return trials[name], reason

        fold.picks = {rule: choose(rule, blind) for rule in self.rule_names}
        picked = fold.picks[self.rule_names[0]][0]
        for method in self.methods:
            if own := [c for c in blind if trials[c.name].method == method]:
                winner = picked if picked.method == method else choose(self.rule_names[0], own)[0]
                fold.winners[method] = winner
