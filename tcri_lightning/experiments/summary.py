"""A finished search as plain data: `summary.json`."""

from typing import Any, Literal, NamedTuple

from tcri_lightning.core.spec import FORMAT
from tcri_lightning.experiments import findings, uncertainty
from tcri_lightning.experiments.search import Search
from tcri_lightning.experiments.trials import Metric, Samples, Trial
from tcri_lightning.experiments.uncertainty import Estimate

Seeds = dict[int, list[Trial]]
"""For each seed, its trial in every fold."""


class _Measured(NamedTuple):
    """A row of the report: by seed and metric, the samples of all folds' environments."""

    seeds: dict[int, dict[str, Samples]]

    def runs(self, metric: str) -> dict[int, dict[str, Any]]:
        """The seeds on whose rows the metric is defined."""
        found = {seed: each.get(metric) for seed, each in self.seeds.items()}
        return {seed: samples.rows for seed, samples in found.items() if samples and samples.rows}

    def unseen(self, metric: str) -> dict[str, float]:
        each = [samples[metric].unseen for samples in self.seeds.values() if metric in samples]
        return {env: error for errors in each for env, error in errors.items()}


def _measured(seeds: Seeds, split: str, metrics: list[str]) -> _Measured:
    found: dict[int, dict[str, Samples]] = {seed: {} for seed in seeds}
    for seed, trials in seeds.items():
        for trial in trials:
            for metric, samples in trial.samples(split, metrics).items():
                joined = found[seed].setdefault(metric, Samples({}, {}))
                joined.rows.update(samples.rows)
                joined.unseen.update(samples.unseen)
    return _Measured(found)


def _whole_seeds(folds: list[list[Trial]]) -> Seeds:
    """The seeds that succeeded in every fold."""
    each = enumerate(zip(*folds, strict=False))
    return {seed: list(trials) for seed, trials in each if all(t.succeeded for t in trials)}


def _overall(row: _Measured, metric: Metric) -> dict[str, Estimate]:
    runs, unseen = list(row.runs(metric.name).values()), row.unseen(metric.name)
    return {
        "mean": uncertainty.mean(runs, unseen),
        "worst": uncertainty.worst(runs, metric.higher, unseen),
    }


def _scores(row: _Measured, metric: Metric) -> dict[str, Any]:
    runs, unseen = list(row.runs(metric.name).values()), row.unseen(metric.name)
    envs = dict.fromkeys(env for run in runs for env in run)
    each = {env: uncertainty.in_env(runs, env, unseen) for env in envs}
    return {"seeds": len(runs), "envs": each, **_overall(row, metric)}


def _gain(
    own: _Measured, other: _Measured, metric: Metric, kind: Literal["mean", "worst"]
) -> tuple[Estimate, int] | None:
    """How much better one row is than another, and the seeds that they share."""
    a, b = own.runs(metric.name), other.runs(metric.name)
    if not (seeds := sorted(a.keys() & b.keys())):
        return None
    pair = [a[seed] for seed in seeds], [b[seed] for seed in seeds]
    return uncertainty.gain(*pair, kind, metric.higher, other.unseen(metric.name)), len(seeds)


def _against_erm(own: _Measured, erm: _Measured, metric: Metric, rivals: int) -> dict[str, Any]:
    gains = {"mean": _gain(own, erm, metric, "mean"), "worst": _gain(own, erm, metric, "worst")}
    found = {kind: gain for kind, gain in gains.items() if gain}
    beats = [k for k, (g, seeds) in found.items() if uncertainty.beyond_noise(g, 2 * rivals, seeds)]
    return {"gain_over_erm": {k: g for k, (g, _) in found.items()}, "beats_erm": beats}


def _against_pick(own: _Measured, pick: _Measured, metric: Metric, rivals: int) -> dict[str, Any]:
    if not (found := _gain(own, pick, metric, "mean")):
        return {}
    gain, seeds = found
    apart = uncertainty.beyond_noise(gain | {"value": abs(gain["value"])}, rivals, seeds)
    stands = "ahead" if gain["value"] > 0 else "behind"
    return {"gain_over_pick": gain, "stands": stands if apart else "level"}


def _described(trial: Trial, reason: str | None = None) -> dict[str, Any]:
    described = {"method": trial.method, "settings": trial.settings, "trial": trial.name}
    return described | ({"reason": reason} if reason else {})


def _pooled(seeds: Seeds) -> bool:
    verdicts = [trial.verdict for trials in seeds.values() for trial in trials]
    return all(verdict and verdict["predictor"] == "pooled" for verdict in verdicts)


def _reported_metric(search: Search, split: str) -> Metric:
    """The user's metric, or the one for lopsided classes if any fold has them, if it is defined."""
    firsts = [(fold, next(iter(fold.winners.values()))) for fold in search.folds]
    suited = {search.wanted or trial.main_metric for _, trial in firsts}
    metric = [metric for name, metric in search.metrics.items() if name in suited][-1]
    defined = any(trial.errors(split, metric) for fold, trial in firsts if fold.reported)
    return metric if defined else search.metrics[search.steady]


def summarize(search: Search, shown: list[Metric]) -> dict[str, Any]:
    """Each method's and reference's scores over seeds, each rule's pick, winners and failures.

    Args:
        search: It has run.
        shown: The metrics to give beside the main one.
    """
    reported = [fold for fold in search.folds if fold.reported]
    split, rule = "test" if reported[0].test else "val", search.rule_names[0]
    best, reason = search.folds[-1].picks[rule]
    metric = _reported_metric(search, split)
    shown = list(dict.fromkeys([metric, *shown]))

    def rows(each: dict[str, Seeds]) -> dict[str, _Measured]:
        found = {k: _measured(seeds, split, [m.name for m in shown]) for k, seeds in each.items()}
        return {name: row for name, row in found.items() if row.runs(metric.name)}

    def scored(row: _Measured) -> dict[str, Any]:
        defined = [m for m in shown if row.runs(m.name)]
        return _scores(row, metric) | {"metrics": {m.name: _overall(row, m) for m in defined}}

    reruns = {n: _whole_seeds([f.reruns.get(n, []) for f in reported]) for n in search.methods}
    plain = {n: _whole_seeds([f.references[n] for f in reported]) for n in reported[0].references}
    ours, theirs = rows(reruns), rows(plain)
    methods, references = ({name: scored(row) for name, row in e.items()} for e in (ours, theirs))
    for name in ours.keys() - {"ERM"} if "ERM" in ours and split == "test" else ():
        methods[name] |= _against_erm(ours[name], ours["ERM"], metric, len(ours) - 1)
    for name in theirs if best.method in ours else ():
        references[name] |= _against_pick(theirs[name], ours[best.method], metric, len(theirs))
    conclusion = findings.conclusion(methods, split)
    if search.seeds == 1 and split == "test":
        conclusion += " With one seed, the noise of training is not counted."
    picked = rows({r: {0: [fold.picks[r][0] for fold in reported]} for r in search.rule_names})
    pooled = {name for name in ours if _pooled(reruns[name])}
    measured = [t for fold in reported for each in fold.references.values() for t in each]
    return {
        "format": FORMAT,
        "metric": metric.name,
        "metrics": [each.name for each in shown],
        "split": split,
        "envs": [env for f in reported for env in f.picks[rule][0].scores(split, metric.name)],
        "rule": rule,
        "oracle": rule == "oracle",
        "trials": search.trials,
        "seeds": search.seeds,
        "best": _described(best, reason) | {"metric": search.folds[-1].metric},
        "conclusion": conclusion,
        "standing": findings.standing(best.method, references, metric.name),
        "identical": findings.identical_rows(methods | references, metric.name, pooled),
        "verdict": _verdict(best, search.folds[-1].winners),
        "methods": methods,
        "references": references,
        "rules": {
            name: {
                "oracle": name == "oracle",
                "picks": [_described(*fold.picks[name]) for fold in reported],
                **_scores(row, metric),
            }
            for name, row in picked.items()
        },
        "folds": [
            {"test_envs": f.test, "winners": {k: _described(t) for k, t in f.winners.items()}}
            for f in search.folds
        ],
        "failed": [
            _described(trial) | {"error": (trial.failure or {}).get("error", "It did not end.")}
            for trial in [*search.ran.values(), *measured]
            if not trial.succeeded
        ],
    }


def _verdict(best: Trial, winners: dict[str, Trial]) -> list[str]:
    """The pick's own verdict, or its gap and what another method's verdict says of the data."""
    if best.verdict:
        return list(best.verdict["summary"])
    said = [findings.invariance(best.record.get("gap"))]
    for name, winner in winners.items():
        if winner.verdict:
            said.append(f"Of {name}'s best trial: {' '.join(winner.verdict['summary'])}")
    return said
