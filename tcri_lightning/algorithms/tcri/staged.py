"""The specific branch trains first and takes the easiest signal. Then it is frozen."""

from typing import Any

from torch import Tensor, nn

from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.tcri.heads import Votes, VoteTable
from tcri_lightning.algorithms.tcri.schedule import Schedule
from tcri_lightning.models.network import Network, apply_in_batches

STAGE_STEPS = 50


class Staged(Schedule):
    """For one class a row, the frozen branch speaks through its votes."""

    name = "staged"

    def defaults(self, steps: int) -> dict[str, Any]:
        return {"stage_steps": min(STAGE_STEPS, steps // 10)}

    def arrange(self, twin: Network) -> Network | None:
        model = self.model
        if model.task.classes:
            model.votes = VoteTable(len(model.spec["train_envs"]), model.task.outputs)
        return twin

    def before_step(self, step: int) -> None:
        model = self.model
        if model.votes is not None and step == model.settings.stage_steps:
            x, y, env = model.data.train_sample(model.sample_size(2**27))
            model.votes.fit(apply_in_batches(model.specific, x).argmax(1), y, env)

    def idle(self, step: int) -> str | None:
        return "general" if step < self.model.settings.stage_steps else "specific"

    def retired(self, step: int) -> bool:
        return self.model.votes is None and super().retired(step)

    def general_terms(self, general: Envs, specific: Envs | None) -> tuple[Tensor, Envs | None]:
        model = self.model
        if specific is None or model.votes is None or self.idle(model.global_step) == "general":
            return super().general_terms(general, specific)
        shifted = general.outputs + model.votes(specific.outputs.argmax(-1), model.step_places())
        risk = model.task.risks(shifted, general.y).mean()
        return risk, specific._replace(outputs=self.signal(specific.outputs))

    def signal(self, outputs: Tensor) -> Tensor:
        return outputs if self.model.votes is None else Votes().forward(outputs)

    def reader(self) -> nn.Module:
        specific = self.model.specific
        return specific if self.model.votes is None else nn.Sequential(specific, Votes())
