"""A training step of TCRI's networks."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.algorithms.tcri.dependence import dependence
from tcri_lightning.algorithms.tcri.heads import EnvHeads
from tcri_lightning.algorithms.tcri.recipe import Settings
from tcri_lightning.algorithms.tcri.schedule import Schedule
from tcri_lightning.models.network import Network, evaluating
from tcri_lightning.training import internals


class Branches(Algorithm):
    """The half of `TCRI` that trains the networks which the other half builds and chooses among."""

    min_envs = 2
    whole_batch = True
    settings: Settings
    share_trunk: bool
    specific: Network
    rival: Network | None
    env_heads: EnvHeads | None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._passes: dict[str, Envs] = {}
        self._training = "general"

    @property
    def schedule(self) -> Schedule:
        """How the branches train."""
        raise NotImplementedError

    def networks(self) -> dict[str, Network]:
        """The general and specific branches, and their rival if there is one."""
        if not self.schedule.branches:
            return {"pooled": self.network}
        named = {"general": self.network, "specific": self.specific}
        return named if self.rival is None else named | {self.schedule.rival_name: self.rival}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.schedule.before_step(self.global_step)
        super().on_train_batch_start(batch, batch_idx)

    def _encode(self, x: Any) -> dict[str, Callable[[], Tensor]]:
        """For each network, what computes its features. A shared trunk runs once, here."""
        if not self.share_trunk:
            return {name: partial(self.schedule.features, name, x) for name in self.networks()}
        shared = self.network.front(x)
        return {k: partial(net.backbone, shared) for k, net in self.networks().items()}

    def forward_envs(self, x: Any, y: Tensor) -> Envs:
        networks, idle = self.networks(), self.schedule.idle(self.global_step)
        if self.schedule.retired(self.global_step):
            del networks["specific"]
        if self.members is not None or not self.schedule.branches:
            self._passes = {k: self.forward_network(net, x, y) for k, net in networks.items()}
            return next(iter(self._passes.values()))
        encoders, self._passes = self._encode(x), {}
        for name, network in networks.items():
            with evaluating(network) if name == idle else nullcontext():
                features = encoders[name]()
                # Beside per-environment heads, the shared one only reads the branch for diagnosis.
                probe = name == "specific" and self.env_heads is not None
                outputs = self.schedule.outputs(name, x, features.detach() if probe else features)
            self._passes[name] = self.gather_envs(features, outputs, y)
        return self._passes["general"]

    def penalty(self, envs: Envs, specific: Envs) -> Tensor:
        """The dependence of the general branch's pass and the specific one's, given the target."""
        migrated = self.spec.get("migrated", False)
        return dependence(self.settings.measure, envs, specific, self.task, migrated)

    def objective(self, envs: Envs) -> Tensor:
        if self._training != "general":
            return envs.risks.mean()
        separation, invariance = self.settings.ramps(self.global_step, self.steps)
        loss, specific = self.schedule.general_terms(envs, self._passes.get("specific"))
        if specific is not None:
            penalty = self.penalty(envs, specific)
            weight = self.settings.penalty_weight * separation
            self.record("penalty", penalty)
            self.record("penalty_weight", weight)
            loss = loss + weight * penalty
        if self.settings.invariance_weight and invariance:
            count, rows = envs.y.shape[:2]
            env = torch.arange(count, device=self.device).repeat_interleave(rows)
            flat = envs.outputs.flatten(0, 1), envs.y.flatten(0, 1)
            gap = self.task.gap(*flat, env, count, mean_only=False).value
            self.record("gap", gap)
            loss = loss + self.settings.invariance_weight * invariance * gap.to(loss.dtype)
        return loss

    def step_loss(self, envs: Envs) -> Tensor:
        if not self.schedule.branches:
            self._training, self._passes = "pooled", {}
            return self.objective(envs)
        specific = self._passes.get("specific")
        loss = envs.risks.new_zeros(()) if specific is None else self._specific_loss(envs, specific)
        for name in reversed([name for name in self._passes if name != "specific"]):
            self._training, own = name, envs if name == "general" else self._passes[name]
            loss = loss + self.objective(own)
            if name != "general":
                self.record(f"risk/{name}", own.risks.mean())
        self._passes = {}
        trainer = internals.attached(self)
        if trainer is not None and trainer.world_size > 1:
            # DDP waits for a gradient from every parameter.
            unused = self.schedule.unused(self.global_step)
            loss = loss + 0 * sum(p.sum() for module in unused for p in module.parameters())
        return loss

    def _specific_loss(self, general: Envs, specific: Envs) -> Tensor:
        risk, probe = self.schedule.specific_risk(specific), specific.risks.new_zeros(())
        if self.env_heads is not None:
            both = self.settings.heads == "both"
            read = (
                torch.cat([general.features, specific.features], -1) if both else specific.features
            )
            risk, probe = (
                self.task.risks(self.env_heads(read, self.step_places()), general.y).mean(),
                risk - risk.detach(),
            )
        self.record("risk/specific", risk)
        return self.settings.specific_weight * risk + probe

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for module in self.schedule.unused(self.global_step):
            # Even a zero gradient would let momentum and weight decay move it.
            module.zero_grad(set_to_none=True)

    def evaluate_all(self, x: Any) -> Tensor:
        encoders = self._encode(x)
        return torch.cat([net.head(encoders[name]()) for name, net in self.networks().items()], 1)
