"""A finished search as plain data: `summary.json`."""

from typing import Any

from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import listing
from tcri_lightning.experiments import uncertainty
from tcri_lightning.experiments.search import Search
from tcri_lightning.experiments.trials import Trial
from tcri_lightning.experiments.uncertainty import Runs


def _rows(trials: list[Trial], split: str) -> dict[str, Any]:
    """The row scores of one seed, from its trial in each fold."""
    found = {}
    for trial in trials:
        rows = trial.rows()
        for index, env in enumerate(trial.errors(split)):
            own = rows["scores_env"] == index
            found[env] = rows["scores"][own].astype(float)
            if "scores_groups" in rows:
                found[env] = uncertainty.by_group(found[env], rows["scores_groups"][own])
    return found


def _reruns(search: Search, method: str, split: str) -> dict[int, dict[str, Any]]:
    """By seed, the reruns that succeeded in every fold."""
    folds = [fold.reruns.get(method, []) for fold in search.folds if fold.reported]
    return {
        seed: _rows(list(trials), split)
        for seed, trials in enumerate(zip(*folds, strict=False))
        if all(trial.succeeded for trial in trials)
    }


def _scores(runs: Runs, higher: bool) -> dict[str, Any]:
    return {
        "seeds": len(runs),
        "envs": {env: uncertainty.in_env(runs, env) for env in runs[0]},
        "mean": uncertainty.mean(runs),
        "worst": uncertainty.worst(runs, higher),
    }


def _described(trial: Trial, reason: str | None = None) -> dict[str, Any]:
    described = {"method": trial.method, "settings": trial.settings, "trial": trial.name}
    return described | ({"reason": reason} if reason else {})


def _conclusion(methods: dict[str, Any], split: str) -> str:
    if split == "val":
        return (
            "No environment was held out. These are validation scores, which favour spurious "
            "features and do not show how a method does in a new environment."
        )
    if "ERM" not in methods or len(methods) == 1:
        return "ERM was not compared with another method."
    better = {
        kind: [name for name, found in methods.items() if kind in found.get("beats_erm", [])]
        for kind in ("worst", "mean")
    }
    where = {"worst": "in the worst environment", "mean": "on average"}
    said = [f"{where[kind]}: {listing(names, 99)}" for kind, names in better.items() if names]
    if not said:
        return "Nothing beats ERM beyond noise, on average or in the worst environment."
    return f"Better than ERM beyond noise {'; '.join(said)}."


def summarize(search: Search) -> dict[str, Any]:
    """Each method's scores over seeds, each rule's pick, the winners and the failures."""
    reported = [fold for fold in search.folds if fold.reported]
    split, rule = "test" if reported[0].test else "val", search.rule_names[0]
    best, reason = search.folds[-1].picks[rule]
    metric, higher = best.metric
    runs = {name: found for name in search.methods if (found := _reruns(search, name, split))}
    methods = {name: _scores(list(found.values()), higher) for name, found in runs.items()}
    for name in runs.keys() - {"ERM"} if "ERM" in runs and split == "test" else ():
        if seeds := sorted(runs[name].keys() & runs["ERM"].keys()):
            own, erm = ([runs[method][seed] for seed in seeds] for method in (name, "ERM"))
            gains = {
                "mean": uncertainty.gain(own, erm, "mean", higher),
                "worst": uncertainty.gain(own, erm, "worst", higher),
            }
            count = 2 * (len(runs) - 1)
            beats = [k for k, g in gains.items() if uncertainty.beyond_noise(g, count, len(seeds))]
            methods[name] |= {"gain_over_erm": gains, "beats_erm": beats}
    conclusion = _conclusion(methods, split)
    if search.seeds == 1 and split == "test":
        conclusion += " With one seed, the noise of training is not counted."
    return {
        "format": FORMAT,
        "metric": metric,
        "split": split,
        "rule": rule,
        "oracle": rule == "oracle",
        "trials": search.trials,
        "seeds": search.seeds,
        "best": _described(best, reason),
        "conclusion": conclusion,
        "methods": methods,
        "rules": {
            name: {
                "oracle": name == "oracle",
                "picks": [_described(*fold.picks[name]) for fold in reported],
                **_scores([_rows([fold.picks[name][0] for fold in reported], split)], higher),
            }
            for name in search.rule_names
        },
        "folds": [
            {"test_envs": f.test, "winners": {k: _described(t) for k, t in f.winners.items()}}
            for f in search.folds
        ],
        "failed": [
            _described(trial) | {"error": (trial.failure or {}).get("error", "It did not end.")}
            for trial in search.ran.values()
            if not trial.succeeded
        ],
    }
