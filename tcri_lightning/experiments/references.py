"""Plain models that a comparison is read against. They are never picked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tcri_lightning.core.scores import score
from tcri_lightning.core.spec import Spec, Split
from tcri_lightning.core.tasks import Task, task_of
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.experiments import learners
from tcri_lightning.runs.records import reported_split, row_figures, save_record

CONSTANT = "constant"
LEARNERS = {"linear": learners.linear, "gradient boosting": learners.boosting}
MIN_ROWS, MAX_ROWS = 2_000, 100_000
MAX_VALUES = 2**24
"""Rows times inputs times outputs, beyond which a learner gets a sample of the rows."""
FOLDS = 5


def _readable(spec: Spec) -> list[int]:
    """The flat inputs that are quantities, and not the codes of tokens or categories."""
    if len(spec["input_shape"]) != 1 or spec["inputs"].get("integers"):
        return []
    codes: Any = spec.get("embedded", {})
    return [at for at in range(spec["input_shape"][0]) if str(at) not in codes]


def reference_names(spec: Spec) -> list[str]:
    """The references that suit these inputs."""
    return [CONSTANT, *LEARNERS] if _readable(spec) else [CONSTANT]


def _targets(data: MultiEnvDataModule, split: Split) -> tuple[Tensor, Tensor]:
    envs = data.rows(split).values()
    sizes = torch.tensor([len(rows) for rows in envs])
    return torch.cat([rows.y for rows in envs]), torch.repeat_interleave(sizes)


def _validates_on_training_rows(data: MultiEnvDataModule) -> bool:
    train, val = data.rows("train"), data.rows("val")
    return train.keys() == val.keys() and all(
        torch.equal(rows.positions, val[name].positions) and rows.digest() == val[name].digest()
        for name, rows in train.items()
    )


class _Learner:
    """One of `LEARNERS`, trained on the training rows."""

    def __init__(self, name: str, data: MultiEnvDataModule, task: Task) -> None:
        self.learn, self.data, self.task = LEARNERS[name], data, task
        self.read = _readable(data.spec)
        self.generator = torch.Generator().manual_seed(data.seed)
        self.predict = self._fit(torch.ones(data.train_rows, dtype=torch.bool))

    def _inputs(self, x: Tensor) -> Tensor:
        return x[:, self.read].double()

    def _fit(self, usable: Tensor) -> learners.Predict:
        size = MAX_VALUES // (len(self.read) * self.task.outputs)
        places = usable.nonzero()[:, 0]
        drawn = places[torch.randperm(len(places), generator=self.generator)]
        chosen = torch.zeros_like(usable)
        chosen[drawn[: min(MAX_ROWS, max(MIN_ROWS, size))]] = True
        envs = list(self.data.rows("train").values())
        members = [part.nonzero()[:, 0] for part in chosen.split([len(rows) for rows in envs])]
        pairs = [(rows, own) for rows, own in zip(envs, members, strict=True) if len(own)]
        x = torch.cat([self._inputs(rows.inputs(own)) for rows, own in pairs])
        y = self.task.encode(torch.cat([rows.y[own] for rows, own in pairs]))
        scaled = self.data.spec["inputs"]["kind"] == "table"
        return self.learn(self.task, x.numpy(), y, scaled, self.data.seed % 2**32)

    def _apply(self, predict: learners.Predict, split: Split) -> Tensor:
        return torch.cat([predict(self._inputs(page.x)) for page in self.data.pages(split)])

    def outputs(self, split: Split) -> Tensor:
        """Its outputs on a split, each from a model that never saw that row or its group."""
        outputs = self._apply(self.predict, split)
        if split == "val" and _validates_on_training_rows(self.data):
            groups = self.data.groups("val")
            units = torch.arange(len(outputs)) if groups is None else groups
            distinct, member = units.unique(return_inverse=True)
            fold = (torch.randperm(len(distinct), generator=self.generator) % FOLDS)[member]
            for left_out in (fold == at for at in fold.unique()):
                outputs[left_out] = self._apply(self._fit(~left_out), split)[left_out]
        return outputs


def write_reference(
    name: str, data: MultiEnvDataModule, deciding: Mapping[str, Any], folder: Path
) -> None:
    """Train a reference, and save its record.

    Args:
        name: One of `reference_names`.
        data: The rows that the methods had.
        deciding: The methods' `class_weight` and `threshold`, which set a learner's threshold too.
        folder: Where the record goes.
    """
    task, split = task_of(data.spec), reported_split(data)
    y, env = _targets(data, split)
    if name == CONSTANT:
        constant = task.constant()
        assert constant is not None
        outputs = constant.expand(len(y), -1)
    else:
        task.balance(deciding.get("class_weight"), deciding.get("threshold"))
        learner = _Learner(name, data, task)
        outputs = learner.outputs(split)
        if task.thresholds:
            validated = outputs if split == "val" else learner.outputs("val")
            task.fit_thresholds(validated, _targets(data, "val")[0])
    record: dict[str, Any] = {split: score(outputs, y, env, task, data.env_names(split))}
    figures = row_figures(task, data, outputs, y, env)
    if name == CONSTANT:
        # Further rows of a class would get the same answer.
        figures["unseen"] *= 0
    save_record(folder, record, figures)
