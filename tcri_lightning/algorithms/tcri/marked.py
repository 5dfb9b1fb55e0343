"""Marks on the images are found before training, and the general branch cannot profit by them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.lines import fit_lines
from tcri_lightning.algorithms.tcri.schedule import Schedule
from tcri_lightning.core.batches import join
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.spec import FEATURES
from tcri_lightning.shift.content import adds_to_marks, fades_with_marks, holds_up
from tcri_lightning.shift.mixtures import effects
from tcri_lightning.shift.shortcuts import MAX_CLASSES, describe, find_shortcuts

DOUBT = 2.5
"""The standard errors that it takes to doubt a mark, unless it was found among features."""


@dataclass
class Marks:
    """What the search found in the training and then the validation images. No checkpoint has it.

    Attributes:
        offsets: What each image's marks say of each class, as logits.
        beliefs: The probabilities of each image's variants, mark after mark.
        votes: For each variant, its mark's share of a vote for the class that has it most often.
        usual_votes: The log of the shares of each class's images' votes.
        effects: What each variant adds to a frozen network's features, if those are the inputs.
    """

    offsets: Tensor
    beliefs: Tensor
    votes: Tensor
    usual_votes: Tensor
    effects: Tensor | None


class Marked(Schedule):
    """The specific branch learns the marks, and the general one what they leave open.

    If marks and content are independent given the class, `P(y | both)` is proportional to
    `P(y | content) P(marks | y)`. With the second factor added to its logits in training, the
    general branch gains nothing by reading the marks, and loses by opposing them.
    """

    name = "marked"

    def search(self) -> tuple[Marks | None, list[dict[str, Any]]]:
        """The marks that shift, and each as plain data, if inputs are images of one class each."""
        model, task = self.model, self.model.task
        # Rows that are balanced over an attribute have had their shortcut named.
        wanted = 0 < len(task.classes) <= MAX_CLASSES and "attributes" not in model.spec
        seen = model.data.appearance() if wanted else None
        if seen is None or not task.known(seen.y).all():
            return None, []
        if not (found := find_shortcuts(seen, task.outputs)):
            return None, []
        evidence = torch.cat([each.mixture.evidence.exp() for each in found], 1)
        beliefs = torch.cat([each.mixture.beliefs for each in found], 1)
        # Every site has the same share of a step.
        weights = 1 / (seen.env.bincount()[seen.env] * len(seen.env.unique()))
        slopes, intercepts = fit_lines(evidence, seen.y, weights[None], task, 0.1 / len(seen.y))
        prior = torch.full([task.outputs], 1e-6).index_add(0, seen.y, weights).log()
        counts = torch.zeros(task.outputs, beliefs.shape[1]).index_add(0, seen.y, beliefs)
        shares = counts / counts.sum(1, keepdim=True).clamp_min(1)
        votes = torch.eye(task.outputs)[shares.argmax(0)] / len(found)
        added = None
        if FEATURES in seen.views:
            added = effects(seen.views[FEATURES][:, 0], beliefs, seen.y)
            # An average image stays as it is.
            added -= weights @ beliefs @ added / len(found)
        sites = [*dict.fromkeys(model.data.env_names("train") + model.data.env_names("val"))]
        marks = Marks(
            torch.addmm(intercepts - prior, evidence, slopes).log_softmax(1),
            beliefs,
            votes,
            (counts @ votes + 1 / task.outputs).log().log_softmax(1),
            added,
        )
        return marks, [describe(each, seen, sites) for each in found]

    @property
    def marks(self) -> Marks:
        """The search's, which a model that was loaded repeats."""
        model = self.model
        if model.marks is None:
            model.marks = self.search()[0]
        assert model.marks is not None
        return model.marks

    def defaults(self, steps: int) -> dict[str, Any]:
        return {"stage_steps": steps // 5, "penalty_weight": 0.0}

    def by_row(self) -> dict[str, Tensor]:
        rows = self.model.data.train_rows
        return {"offsets": self.marks.offsets[:rows], "beliefs": self.marks.beliefs[:rows]}

    def _of_step(self, field: str) -> Tensor:
        values: Tensor = getattr(self.model.batch, field)
        return values.to(self.model.dtype)

    def _on_device(self, field: str) -> Tensor:
        """A field of the marks, which moves once."""
        values: Tensor = getattr(self.marks, field).to(self.model.device, self.model.dtype)
        setattr(self.marks, field, values)
        return values

    def general_terms(self, general: Envs, specific: Envs | None) -> tuple[Tensor, Envs | None]:
        model = self.model
        offsets = model.gather(self._of_step("offsets"))
        risk = model.task.risks(general.outputs + offsets, general.y).mean()
        if self.marks.effects is None:
            return risk, specific
        # Offsets leave little to learn from rows whose marks agree. With the marks' effect taken
        # out of the features, all rows count.
        assert model.batch is not None
        added = self._of_step("beliefs") @ self._on_device("effects")
        x = join(model.batch.inputs).to(added) - added.flatten(0, 1)
        outputs = model.network(x).unflatten(0, added.shape[:2])
        return (risk + model.task.risks(model.gather(outputs), general.y).mean()) / 2, specific

    def specific_risk(self, specific: Envs) -> Tensor:
        # The mirror of the general branch's offsets: reading the content would not help it.
        votes, usual = self._on_device("votes"), self._on_device("usual_votes")
        voted = self.model.gather(self._of_step("beliefs")) @ votes
        return -(voted * (specific.outputs + usual[specific.y]).log_softmax(-1)).sum(-1).mean()

    def judged(self, name: str, rows: Outputs) -> Outputs | None:
        if name != "general":
            return None
        offsets = self.model.data.gathered(self.marks.offsets[self.model.data.train_rows :])
        assert offsets is not None
        # A trial run validates on a few batches only.
        if len(offsets) != len(rows.y):
            return None
        return rows.of(rows.values + offsets.to(rows.values))

    def choose(self, rows: dict[str, Outputs], orient: bool) -> str:
        general = rows["general"]
        if (both := self.judged("general", general)) is None:
            return "general"
        offsets = both.values - general.values
        sound = adds_to_marks(general, offsets) and holds_up(
            general, offsets, rows["pooled"].values
        )
        # Styles make some sites harder anyway, and among them only unmistakable marks were taken.
        if sound and not any(each["styled"] for each in self.model.shortcuts):
            in_features = any(each["view"] == FEATURES for each in self.model.shortcuts)
            sound = not fades_with_marks(general, offsets, 0 if in_features else DOUBT)
        return "general" if sound else "pooled"
