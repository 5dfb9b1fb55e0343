"""Group distributionally robust optimisation (Sagawa, Koh, Hashimoto and Liang, 2020)."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcri_lightning.algorithms import members
from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.backbones.base import DEFAULT_STEPS
from tcri_lightning.core.batches import FoldBatch
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.spec import Serving
from tcri_lightning.errors import require
from tcri_lightning.functional import segments
from tcri_lightning.training.selection import Snapshot

ROUNDS = 8
TINY = 1e-12


class _Groups(NamedTuple):
    """The groups that each row may be in, (rows, choices), and its share in each."""

    places: Tensor
    shares: Tensor
    groups: int

    def sums(self, values: Tensor) -> Tensor:
        """By group, from a value for each row."""
        parts = self.shares.to(values) * values.reshape(-1, 1)
        return segments.sums(parts.flatten(), self.places.flatten(), self.groups)

    def spread(self, values: Tensor) -> Tensor:
        """By row, from a value for each group."""
        return (self.shares * values[self.places]).sum(1)


class GroupDRO(Algorithm):
    """Minimises `sum_g q_g R_g`, where each step multiplies `q_g` by `exp(step_size * R_g)`.

    The groups are the values of the data's attribute if they are balanced over one, and otherwise
    the environments. See https://arxiv.org/abs/1911.08731.

    Args:
        step_size: How fast weight moves to the worst group.
        by_class: Whether each class of those is a group of its own. By default it is, for an
            attribute and for discovered environments.

    Examples:
        >>> fit(frame, "disease", attribute="scanner", model=GroupDRO(step_size=0.03))
    """

    whole_batch = fits_only = True
    log_weights: Tensor

    def __init__(
        self, step_size: float = 0.01, by_class: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require(step_size >= 0, "step_size cannot be negative.")
        self.step_size, self.by_class = step_size, by_class
        self._rows: tuple[Tensor, Tensor] | None = None

    def check_setup(self) -> None:
        super().check_setup()
        spec = self.data.spec
        require(
            self.by_class or len(spec.get("attributes", spec["train_envs"])) > 1,
            "GroupDRO needs at least 2 training environments, or an attribute. Name a column for "
            "either, hold out fewer, set discover to xrm, or use ERM.",
        )
        require(spec["classes"] or not self.by_class, "by_class needs one class a row.")

    @property
    def _classes(self) -> int:
        """The groups in each attribute or environment."""
        usual = "attributes" in self.spec or "discovered" in self.spec
        divided = usual if self.by_class is None else self.by_class
        return max(1, len(self.task.classes)) if divided else 1

    def build_extras(self) -> None:
        count = len(self.spec.get("attributes", self.spec["train_envs"]))
        self.register_buffer("log_weights", torch.zeros(count * self._classes))

    def serving(self) -> Serving:
        return super().serving()._replace(beliefs=True)

    def member_risks(self, losses: Tensor, counts: Tensor) -> Tensor:
        self._rows = losses, counts
        return super().member_risks(losses, counts)

    def _membership(self, place: Tensor, beliefs: Tensor | None, y: Tensor) -> _Groups:
        shares, kinds = torch.ones_like(place[:, None]), place[:, None]
        if beliefs is not None:
            shares, kinds = beliefs, torch.arange(beliefs.shape[1], device=place.device)
        label = y if self._classes > 1 else torch.zeros_like(place)
        return _Groups(kinds * self._classes + label[:, None], shares, len(self.log_weights))

    def _ascend(self, risks: Tensor, present: Tensor, step_size: float) -> Tensor:
        """Move weight to the worst of the groups that are present, and return their weights."""
        # Against the step's mean, so that a group loses nothing by waiting for its turn.
        excess = present * (risks - present @ risks / present.sum()).detach()
        self.log_weights.copy_((self.log_weights + step_size * excess).log_softmax(0))
        return (self.log_weights + present.log()).softmax(0)

    def objective(self, envs: Envs) -> Tensor:
        places, beliefs = self.step_places(), self.step_values("beliefs")
        if beliefs is None and self._classes == 1:
            # A user's loss need not be a mean over rows.
            each = envs.risks, torch.ones_like(envs.risks)
            risks, present = (segments.sums(v, places, len(self.log_weights)) for v in each)
        else:
            beliefs = None if beliefs is None else beliefs.flatten(0, 1)
            place = places.repeat_interleave(envs.y.shape[1])
            groups = self._membership(place, beliefs, envs.y.flatten(0, 1))
            losses, counts = self._rows or (self.task.row_losses(envs.outputs, envs.y), None)
            sizes = groups.sums(torch.ones_like(losses) if counts is None else counts.to(losses))
            risks, present = groups.sums(losses) / sizes.clamp_min(TINY), sizes.clamp_max(1)
        weights, self._rows = self._ascend(risks, present, self.step_size), None
        self.record("largest_weight", weights.max())
        return weights @ risks

    @torch.no_grad()
    def start_lines(self, apart: members.Members, rows: FoldBatch) -> None:
        """Such a run is short and hardly moves its lines, so they play the whole game first."""
        assert rows.env is not None and rows.weights is not None
        y = self.task.encode(rows.y, rows.weights.dtype)
        groups = self._membership(rows.env, rows.beliefs, y)
        sizes = groups.sums(rows.weights).clamp_min(TINY)
        present = groups.sums(torch.ones_like(rows.weights)).clamp_max(1)
        weights = present / present.sum()
        for left in reversed(range(ROUNDS if self.step_size else 1)):
            weighed = replace(rows, weights=rows.weights * groups.spread(weights / sizes))
            super().start_lines(apart, weighed)
            if left:
                losses = self.task.row_losses(self.network(rows.x), y).to(sizes)
                risks = groups.sums(losses * rows.weights) / sizes
                # A longer stride would overshoot, and swing from group to group.
                longest = 1 / max(TINY, float(weights @ risks))
                stride = min(self.step_size * DEFAULT_STEPS / ROUNDS, longest)
                weights = self._ascend(risks, present, stride)

    def rank(self, name: str, rows: Outputs, *args: Any, **kwargs: Any) -> Snapshot:
        # The mean loss would favour early steps, at which the weights have not moved yet.
        if self.step_size:
            usual = rows.subset(rows.usual())
            kwargs["by"] = usual.subset(usual.env == usual.env.unique()[usual.risks().argmax()])
        return super().rank(name, rows, *args, **kwargs)
