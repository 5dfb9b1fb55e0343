"""One run of a search, and what its record says."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import task_like
from tcri_lightning.experiments.rules import Candidate
from tcri_lightning.runs.folder import read_record
from tcri_lightning.runs.records import RECORD, ROWS
from tcri_lightning.seeds import derive
from tcri_lightning.shift.separation import measure_separation

FAILURE = "failure.json"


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
        return f"{self.method.rpartition('.')[2]}-{checksum:012x}"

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
    def metric(self) -> tuple[str, bool]:
        """The metric that comparisons use, and whether higher is better."""
        return next(iter(self.outputs().task.metrics.items()))

    def errors(self, split: str) -> dict[str, float]:
        """Each environment's MSE or error rate."""
        name, higher = self.metric
        scores = self.record[split][name]["envs"]
        return {env: 1 - value if higher else value for env, value in scores.items()}


def candidates(trials: list[Trial], left_out: dict[str, float]) -> list[Candidate]:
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
        errors, gap = list(trial.errors("val").values()), trial.record.get("gap")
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
