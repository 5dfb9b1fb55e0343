"""Placing flat inputs among the training rows, so that intervals and sets can allow for novelty."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tcri_lightning.algorithms.predictor import Predictor
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.spec import Spec, code_inputs, sample_rows
from tcri_lightning.models.network import Front
from tcri_lightning.shift.novelty import Novelty, fit_novelty
from tcri_lightning.training.gathering import EnvRows

MAX_ROWS = 4_000


class Placer(Predictor):
    """Collects each validation and test row's novelty beside its outputs.

    Attributes:
        novelty: The distance from the training rows, in the inputs that the predictor reads. Only
            standardised flat inputs have one.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.novelty: Novelty | None = None
        self._placed = EnvRows()
        self._without: list[tuple[Tensor, Novelty]] = []
        """For each member that leaves out sites, a mask of those and the distance from the rest."""

    def val_places(self) -> list[int]:
        """The place of each validation environment among the training ones, or -1."""
        return [self.places.get(name, -1) for name in self.data.env_names("val")]

    def holds_out_sites(self) -> bool:
        """Whether every validation environment is new to some member."""
        return self.members is not None and self.members.hold_out(self.val_places())

    @torch.no_grad()
    def _standardized(self, x: Tensor) -> Tensor:
        standardized: Tensor = self.network.front(x.to(self.network.temperature))
        return standardized.cpu()

    def build(
        self, spec: Spec, sample: EnvBatch | None = None, saved: Mapping[str, Any] | None = None
    ) -> None:
        super().build(spec, sample, saved)
        self.novelty, self._without = None, []

    def on_train_start(self) -> None:
        if not isinstance(self.network.front, Front):
            return
        x, _, site = self.data.train_sample(min(MAX_ROWS, sample_rows(self.spec)))
        unseen = torch.zeros(0, len(self.places), dtype=torch.bool)
        if self.members and self.holds_out_sites():
            unseen = self.members.unseen[self.members.unseen.any(1)].cpu()
        chosen = torch.cat([unseen.new_ones(1, len(self.places)), ~unseen])
        found = fit_novelty(self._standardized(x), site, chosen, code_inputs(self.spec))
        self.novelty, self._without = found[0], list(zip(unseen, found[1:], strict=True))

    def place(self, rows: EnvBatch) -> None:
        """Collect a batch's novelty."""
        if self.novelty is None:
            return
        x = self._standardized(rows.x)
        found = self.novelty.of(x)
        if self._without and self.trainer.state.fn == "fit":
            site = torch.tensor(self.val_places())[rows.env.cpu()]
            for unseen, others in self._without:
                # Fewer sites overstate how new a site is to the whole model, and all understate it.
                new = unseen[site]
                found[new] = (found[new] * others.of(x[new])).sqrt()
        self._placed.update(found.to(rows.env.device), rows.y, rows.env)

    def placed(self) -> Tensor | None:
        """The novelty of the rows that `take_rows` is about to give."""
        return self._placed.compute()[0].float() if self.novelty else None

    def take_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        self._placed.reset()
        return super().take_rows()

    def describe_state(self) -> dict[str, Any]:
        return super().describe_state() | {"novelty": self.novelty and self.novelty._asdict()}

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        super().restore_state(saved)
        self.novelty = Novelty(**saved["novelty"]) if saved.get("novelty") else None
