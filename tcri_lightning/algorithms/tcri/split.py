"""Flat inputs are divided between the branches before training."""

import copy
from typing import Any

import torch
from torch import nn

from tcri_lightning.algorithms.network import Front, Network
from tcri_lightning.algorithms.tcri.schedule import Schedule
from tcri_lightning.algorithms.tcri.verdict import figures
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.shift.search import find_division


class Split(Schedule):
    """Each branch reads its own side. The rival is a linear general branch."""

    name = "split"
    rival_name = "linear"

    def divide(self, sample: EnvBatch) -> dict[str, Any] | None:
        """Give each branch its side of the inputs, if a division is found, and describe it."""
        model, curved = self.model, not self.model.family.linear
        front, other = model.network.front, model.specific.front
        if not isinstance(front, Front) or not isinstance(other, Front) or front.mix is None:
            return None
        rows = EnvBatch(front.standardize(sample.x), model.task.encode(sample.y), sample.env)
        division = find_division(rows, model.task, model.spec["columns"], curved)
        if division is None:
            return None
        front.read_only(division.general, sample.x, whiten=division.mixed or not curved)
        other.read_only(division.specific, sample.x, whiten=division.mixed or not curved)
        return {
            "of": "directions" if division.mixed else "columns",
            "general": division.general.shape[1],
            "specific": division.specific.shape[1],
            "shift": figures(division.evidence.both),
        }

    def defaults(self, steps: int) -> dict[str, Any]:
        return {"warmup": 0.0}

    def arrange(self, twin: Network) -> Network | None:
        model, general = self.model, self.model.network
        if model.family.linear or not model.settings.choose:
            return None
        twin = copy.deepcopy(general)
        if model.family.straightened(twin.backbone):
            return twin
        if model.family.dense:
            return None
        # The user's network gets a linear path beside it, and its rival has only that.
        width = model.feature_width + model.spec["input_shape"][0]
        general.head, general.curve = nn.Linear(width, model.task.outputs), torch.ones(())
        twin.head, twin.curve = copy.deepcopy(general.head), torch.zeros(())
        twin.backbone.requires_grad_(False)
        return twin

    def choose(self, rows: dict[str, Outputs], orient: bool) -> str:
        # A straight line extrapolates best, so a curve must win by two standard errors.
        line, curve = (r.task.loss_sample(r.values, r.y) for r in (rows["linear"], rows["general"]))
        gains = line - curve
        return "general" if gains.mean() > 2 * gains.std() / len(gains) ** 0.5 else "linear"
