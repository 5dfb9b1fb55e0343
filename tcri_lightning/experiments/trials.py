"""One run of a search, and what its record says."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.experiments.rules import Candidate
from tcri_lightning.experiments.uncertainty import by_group
from tcri_lightning.runs.folder import RunFolder, read_record
from tcri_lightning.runs.records import RECORD, ROWS
from tcri_lightning.seeds import derive
from tcri_lightning.shift.separation import measure_separation

FAILURE = "failure.json"
SHARED_WEIGHT = 40
"""With about 20 rows of the rarer of two classes, an environment's own score counts by half."""


class Metric(NamedTuple):
    """A metric's name, and whether higher is better."""

    name: str
    higher: bool


class Samples(NamedTuple):
    """One metric in the environments where it is defined.

    Attributes:
        rows: Independent values whose mean is the score, and whose spread gives its error.
        unseen: The further standard error that they cannot show.
    """

    rows: dict[str, NDArray[Any]]
    unseen: dict[str, float]


@dataclass
class Trial:
    """A configuration for `tcri fit`, in a folder that is named after it.

    Attributes:
        root: The folder of all trials.
        method: The method's name in reports.
        settings: The options that the search chose.
        config: The whole configuration.
        key: What tells it from the search's other trials.
    """

    root: Path
    method: str
    settings: dict[str, Any]
    config: dict[str, Any]
    key: dict[str, Any]

    @property
    def name(self) -> str:
        """The folder's name."""
        checksum = derive(json.dumps(self.key, sort_keys=True)) % 16**12
        return f"{self.method.rpartition('.')[2].replace(' ', '_')}-{checksum:012x}"

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.root / self.name

    @property
    def succeeded(self) -> bool:
        """Whether it has a record."""
        return (self.path / RECORD).exists()

    @property
    def failure(self) -> dict[str, Any] | None:
        """Why it has no record: an `error`, and whether that is `final` or worth another try."""
        failed = not self.succeeded and (self.path / FAILURE).exists()
        return read_record(self.path / FAILURE) if failed else None

    @property
    def done(self) -> bool:
        """Whether running it again would change nothing."""
        return self.succeeded or bool(self.failure and self.failure["final"])

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its scores and its gap."""
        return read_record(self.path / RECORD)

    def rows(self) -> dict[str, NDArray[Any]]:
        """Its outputs on validation rows, and its scores on the rows to report."""
        with np.load(self.path / ROWS) as arrays:
            return dict(arrays)

    def outputs(self) -> Outputs:
        """Its outputs on the validation rows."""
        rows = self.rows()
        values, y, env = (torch.from_numpy(rows[key]) for key in ("x", "y", "env"))
        groups = torch.from_numpy(rows["groups"]) if "groups" in rows else None
        return Outputs(values, y, env, task_like(values, y), groups)

    @cached_property
    def verdict(self) -> dict[str, Any] | None:
        """Its method's verdict, if that gives one."""
        return read_record(RunFolder(self.path).results).get("verdict")

    @property
    def main_metric(self) -> str:
        """The metric that suits its training rows. Format 1 compared by the first."""
        return str(self.record.get("metric") or next(iter(self.record["val"])))

    def scores(self, split: str, metric: str) -> dict[str, float | None]:
        """A metric in each environment."""
        scores = self.record[split]
        # A class that only the held-out environment has gets no recall.
        absent = dict.fromkeys(next(iter(scores.values()))["envs"])
        return dict(scores[metric]["envs"]) if metric in scores else absent

    def errors(self, split: str, metric: Metric) -> dict[str, float]:
        """A metric turned so that lower is better, in the environments where it is defined."""
        scores = self.scores(split, metric.name)
        return {env: 1 - v if metric.higher else v for env, v in scores.items() if v is not None}

    def validation_errors(self, metric: Metric) -> list[float]:
        """`errors` for the rules. An environment with few rows of a class counts for little.

        Otherwise one rare row would decide which environment is the worst, and so the pick.
        """
        errors, unseen = self.errors("val", metric), self.record.get("val_unseen", {})
        if metric.name not in unseen:
            return list(errors.values())
        doubts = dict(zip(self.scores("val", metric.name), unseen[metric.name], strict=True))
        own, weights = np.array([[error, 1 / doubts[env]] for env, error in errors.items()]).T
        shared = np.average(own, weights=weights)
        return list(shared + (own - shared) * weights / (weights + SHARED_WEIGHT))

    def samples(self, split: str, metrics: list[str]) -> dict[str, Samples]:
        """Those of these metrics whose errors it can give, on the split that it reports."""
        rows = self.rows()
        # Format 1 kept the first metric alone.
        kept = rows["metrics"].tolist() if "metrics" in rows else list(self.record[split])[:1]
        order = np.argsort(rows["scores_env"], kind="stable")
        members = np.split(order, np.bincount(rows["scores_env"]).cumsum()[:-1])
        found = {}
        for metric in [metric for metric in metrics if metric in kept]:
            at = kept.index(metric)
            samples = found[metric] = Samples({}, {})
            for index, (env, value) in enumerate(self.scores(split, metric).items()):
                if value is None:
                    continue
                if at:
                    moved = rows["deviations"][at, index]
                    samples.rows[env] = value + moved[~np.isnan(moved)]
                    samples.unseen[env] = float(rows["unseen"][at, index])
                    continue
                own = rows["scores"][members[index]].astype(float)
                groups = rows.get("scores_groups")
                samples.rows[env] = own if groups is None else by_group(own, groups[members[index]])
        return found


def candidates(trials: list[Trial], metric: Metric, left_out: dict[str, float]) -> list[Candidate]:
    """What the rules may know of trials that share their validation rows.

    If a TCRI trial isolated a signal that shifts, every trial is tested for using it.
    """
    separated: dict[str, bool] = {}
    if finder := next((trial for trial in trials if "spurious" in trial.rows()), None):
        spurious = torch.from_numpy(finder.rows()["spurious"])

        def dependence(trial: Trial) -> tuple[float, float]:
            return measure_separation(trial.outputs(), spurious)

        limit = sum(dependence(finder))
        separated = {trial.name: dependence(trial)[0] <= limit for trial in trials}
    found = []
    for trial in trials:
        errors, gap = trial.validation_errors(metric), trial.record.get("gap")
        found.append(
            Candidate(
                trial.name,
                mean=sum(errors) / len(errors),
                worst=max(errors),
                invariant=bool(gap and gap["value"] <= gap["noise"]),
                information=gap["information"] if gap else 0.0,
                separated=separated.get(trial.name),
                left_out=left_out.get(trial.name),
            )
        )
    return found
