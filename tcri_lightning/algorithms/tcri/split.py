"""Flat inputs are divided between the branches before training."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms.tcri.schedule import Schedule, usual_rows
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.spec import code_inputs
from tcri_lightning.models.network import Front, Network
from tcri_lightning.shift.codes import with_codes_read
from tcri_lightning.shift.relearning import Overlap, find_overlap
from tcri_lightning.shift.search import GUARD, MAX_MIXED_INPUTS, Finding, find_shift, members
from tcri_lightning.shift.subsets import Evidence


class Split(Schedule):
    """Each branch reads its own side. The rival is a linear general branch."""

    name = "split"
    rival_name = "linear"
    apart = True

    def search(self, sample: EnvBatch) -> Finding | None:
        """Look for what shifts, if the inputs are flat and standardised."""
        model, front = self.model, self.model.network.front
        if not isinstance(front, Front):
            return None
        x, y, groups = (
            front.standardize(sample.x),
            model.task.encode(sample.y),
            model.data.sample_groups(model.sample_size()),
        )
        rows = Evidence(x, y, sample.env, groups, model.task, model.spec["columns"])
        rows = with_codes_read(rows, code_inputs(model.spec))
        return find_shift(rows, not model.family.linear, model.given.get("guard", GUARD))

    def rules_out_branches(self, found: Finding) -> bool:
        """Whether training could find nothing that the search has not.

        It could among many inputs that are not a table's columns, whose mixtures were not searched.
        """
        spec = self.model.spec
        searched = bool(spec["columns"]) or spec["input_shape"][0] <= MAX_MIXED_INPUTS
        return not found.divides and (searched or not found.differ)

    def divide(self, found: Finding, x: Tensor) -> dict[str, Any]:
        """Give each branch its side of the inputs, and describe the division."""
        division = self._divide(found, x)
        for branch in (self.model.network, self.model.specific):
            self.model.family.meet(branch.backbone, branch.front(x))
        return division

    def _divide(self, found: Finding, x: Tensor) -> dict[str, Any]:
        model, shift = self.model, {"value": found.shift, "noise": found.floor}
        front, other = model.network.front, model.specific.front
        assert isinstance(front, Front) and isinstance(other, Front)
        if found.general is not None and found.specific is not None:
            front.read_only(found.general, x, whiten=True)
            other.read_only(found.specific, x, whiten=True)
            sides = {"general": found.general.shape[1], "specific": found.specific.shape[1]}
            return {"of": "directions", **sides, "shift": shift}
        columns, kept = (
            members(model.spec["columns"], x.shape[1]),
            torch.ones(x.shape[1], dtype=torch.bool),
        )
        kept[[at for name in found.dropped for at in columns[name]]] = False
        front.read_columns(kept, x, whiten=model.family.linear)
        other.read_columns(~kept, x, whiten=model.family.linear)
        sides = {"general": int(kept.sum()), "specific": int((~kept).sum())}
        return {"of": "columns", **sides, "shift": shift}

    def overlap(self, sample: EnvBatch) -> Overlap:
        """What the specific side reads of the general one, once they are divided."""
        model = self.model
        sides = model.network.front(sample.x), model.specific.front(sample.x)
        y = model.task.encode(sample.y)
        return find_overlap(*sides, y, sample.env, model.task, code_inputs(model.spec))

    def reader(self) -> nn.Module:
        # The branch has learned how to combine its inputs in the training sites, and that shifts.
        return self.model.specific.front

    def defaults(self, steps: int) -> dict[str, Any]:
        if self.model.task.many_classes and not self.model.given.get("penalty_weight"):
            # The penalty compares rows of one class, and a step has hardly any such pairs. Without
            # it the specific branch serves only the verdict, for which a short training does.
            return {"warmup": 0.0, "penalty_weight": 0.0, "stage_steps": max(1, steps // 5)}
        # Where a dropped sensor also reads the causes, the penalty would bend the general branch.
        separated = self.model.search is None or self.model.search["separated"]
        return {"warmup": 0.0, "penalty_weight": 1.0 if separated else 0.0}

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
        if model.sample is not None:
            self._start_line(general, model.sample)
        twin.head, twin.curve = copy.deepcopy(general.head), torch.zeros(())
        twin.backbone.requires_grad_(False)
        return twin

    def before_step(self, step: int) -> None:
        if step == 0 and self.model.rival is not None:
            # Weights that were carried over from other data have bent it.
            self.model.family.straightened(self.model.rival.backbone)

    def features(self, name: str, x: Any) -> Tensor:
        if name != self.rival_name:
            return super().features(name, x)
        # The rival's curved path gives zeros, so it is not run.
        rival = self.model.networks()[name]
        x = rival.front(x)
        if rival.curve is not None:
            return nn.functional.pad(x, (self.model.feature_width, 0))
        line: Tensor = rival.backbone.get_submodule("shortcut")(x)
        return line

    def outputs(self, name: str, x: Any, features: Tensor) -> Tensor:
        own = self.model.networks()[name]
        if name != self.rival_name or own.curve is not None or x.shape[1] >= features.shape[1]:
            return super().outputs(name, x, features)
        # Two linear maps are one, and the inputs are narrower than the features.
        weight = own.get_parameter("head.weight") @ own.get_parameter("backbone.shortcut.weight")
        return nn.functional.linear(own.front(x), weight, own.get_parameter("head.bias"))

    def unused(self, step: int) -> list[nn.Module]:
        rival, unused = self.model.rival, super().unused(step)
        if rival is None or rival.curve is not None:
            return unused
        return [*unused, rival.backbone.get_submodule("hidden")]

    @torch.no_grad()
    def _start_line(self, network: Network, sample: EnvBatch) -> None:
        """Start the linear path at least squares. A network's learning rate is too low for it."""
        assert isinstance(network.head, nn.Linear)
        task, x = self.model.task, network.front(sample.x).double()
        gram = x.T @ x + torch.eye(x.shape[1])
        line = torch.linalg.solve(gram, x.T @ task.as_outputs(task.encode(sample.y)))
        network.head.weight[:, -x.shape[1] :] = line.T
        network.head.bias.zero_()

    def choose(self, rows: dict[str, Outputs], orient: bool) -> str:
        # A straight line extrapolates best, so a curve must win by two standard errors.
        rows = usual_rows(rows)
        line, curve = (r.task.loss_sample(r.values, r.y) for r in (rows["linear"], rows["general"]))
        gains = line - curve
        return "general" if gains.mean() > 2 * gains.std() / len(gains) ** 0.5 else "linear"
