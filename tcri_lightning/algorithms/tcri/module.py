"""The TCRI LightningModule."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.optim import Optimizer

from tcri_lightning import functional as F
from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.algorithms.network import Network, apply_in_batches, evaluating
from tcri_lightning.algorithms.selection import Candidate, judge, keep_better, without_strays
from tcri_lightning.algorithms.tcri import branches, choice
from tcri_lightning.algorithms.tcri import recipe as recipes
from tcri_lightning.algorithms.tcri.dependence import dependence, measure_separation
from tcri_lightning.algorithms.tcri.heads import EnvHeads, VoteTable
from tcri_lightning.algorithms.tcri.recipe import Heads, Measure, Recipe, Schedule, Settings
from tcri_lightning.algorithms.tcri.verdict import MAX_COLUMNS, reliance, verdict
from tcri_lightning.errors import require
from tcri_lightning.functional.outliers import usual_rows
from tcri_lightning.types import EnvBatch


class TCRI(Algorithm):
    """Learns a general and a specific branch that are independent given the target.

    The objective is `R(general) + specific_weight * R(specific) + penalty_weight * dependence`,
    each term averaged over environments. Only the general branch predicts. Settings left unset
    follow the recipe and the data; `outcome["settings"]` shows what was used.

    Args:
        recipe: robust is what works with defaults. paper2021 and paper2024 are the published
            objectives.
        schedule: split divides flat inputs between the branches before training. joint trains
            both on everything. staged trains the specific branch first and freezes it. By default
            split if a division is found, else joint for regression and staged for classes.
        measure: The dependence: squared partial correlation of the branches' scores, L1 norm of
            their features' conditional cross-covariance, or HSIC on residuals or within classes.
        heads: What scores the specific branch: one shared head, or a head per environment that
            reads the specific branch, or both branches.
        penalty_weight: The weight of the dependence.
        specific_weight: The weight of the specific branch's risk.
        invariance_weight: The weight of the general branch's invariance gap, from halfway on.
        warmup: The share of the run over which the dependence's weight rises from zero.
        stage_steps: The steps for which the staged schedule trains the specific branch.
        choose: Orient the branches by their invariance gaps, and predict with an unpenalised
            network unless the general branch is shown to be safer.
        share_trunk: Put both branches on one backbone, each with a layer of its own.
    """

    min_envs = 2
    whole_batch = True

    def __init__(
        self,
        recipe: Recipe = "robust",
        schedule: Schedule | None = None,
        measure: Measure | None = None,
        heads: Heads | None = None,
        penalty_weight: float | None = None,
        specific_weight: float | None = None,
        invariance_weight: float | None = None,
        warmup: float | None = None,
        stage_steps: int | None = None,
        choose: bool | None = None,
        share_trunk: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments = locals()
        self.given = {k: arguments[k] for k in Settings.__annotations__ if arguments[k] is not None}
        recipes.check(recipe, self.given)
        require(
            not share_trunk or recipes.fixed_schedule(recipe, self.given) in (None, "joint"),
            "A shared trunk needs schedule joint: it can be neither divided nor half frozen.",
        )
        self.recipe, self.share_trunk = recipe, share_trunk
        self._passes: dict[str, Envs] = {}

    @property
    def settings(self) -> Settings:
        """Every setting in force."""
        settings: Settings = self.outcome["settings"]
        return settings

    @property
    def found_spurious_signal(self) -> bool:
        """Whether training left a signal that shifts in the specific branch, and only there."""
        found = self.outcome.get("verdict", {})
        chosen = self.settings["choose"] and found.get("predictor") == "general"
        return bool(chosen and found["separated"] and found["environments_differ"])

    def build_extras(self) -> None:
        if self.share_trunk:
            require(self.backbone_name != "linear", "A linear backbone has no trunk to share.")
            trunk, width = self.network, self.feature_width
            self.feature_width = min(width, branches.TRUNK_LAYER)
            self.network, self.specific, rival = (
                branches.on_trunk(trunk, width, self.task.outputs) for _ in range(3)
            )
        else:
            self.specific, rival = self.new_network(), copy.deepcopy(self.network)
        if self._sample is not None:
            self._plan(self._sample)
        settings, envs = self.settings, len(self.spec["train_envs"])
        # The rival is the unpenalised network or, after a split, a linear general branch.
        self.rival: Network | None = rival if settings["choose"] else None
        if settings["schedule"] == "split" and settings["choose"]:
            self.rival = branches.straightened(self.network)
        if settings["schedule"] == "joint" and self.recipe == "robust":
            # A scale-free penalty's noise swamps a linear branch's weights, but not its gain.
            for branch in (self.network, self.specific):
                branch.head.requires_grad_(True)
        if settings["heads"] != "shared":
            width = self.feature_width * (2 if settings["heads"] == "both" else 1)
            self.env_heads = EnvHeads(envs, width, self.task.outputs)
        if settings["schedule"] == "staged" and not self.task.regression:
            self.votes = VoteTable(envs, self.task.outputs)

    def _plan(self, sample: EnvBatch) -> None:
        """Settle the schedule, and divide the inputs if it is `split`."""
        schedule = "joint" if self.share_trunk else recipes.fixed_schedule(self.recipe, self.given)
        if schedule in (None, "split"):
            rows = sample._replace(y=self.task.encode(sample.y))
            curved = self.backbone_name != "linear"
            found = branches.divide(self.network, self.specific, rows, self.spec, curved)
            require(
                found or schedule is None,
                "No division of the inputs is both separated and invariant, so schedule split "
                "cannot be used. Leave schedule unset.",
            )
            if found:
                schedule, self.outcome["division"] = "split", found
        schedule = schedule or ("joint" if self.task.regression else "staged")
        steps = self.data.steps
        require(self.given.get("stage_steps", 0) < steps, f"stage_steps must be below {steps}.")
        settings = recipes.resolve(self.recipe, self.given, schedule, self.task.regression, steps)
        self.outcome["settings"] = settings

    def networks(self) -> dict[str, Network]:
        """The general and specific branches, and their rival if there is one."""
        named = {"general": self.network, "specific": self.specific}
        if self.rival is not None:
            named["linear" if self.settings["schedule"] == "split" else "pooled"] = self.rival
        return named

    def signal(self, outputs: Tensor) -> Tensor:
        """What the general branch is separated from: the specific one's outputs, or its votes."""
        if not hasattr(self, "votes"):
            return outputs
        return one_hot(outputs.argmax(-1), self.task.outputs).to(outputs.dtype)

    def idle(self) -> str | None:
        """The branch that this step leaves alone."""
        if self.settings["schedule"] != "staged":
            return None
        return "general" if self.global_step < self.settings["stage_steps"] else "specific"

    def strength(self, step: int) -> float | None:
        settings = self.settings
        if settings["invariance_weight"]:
            return min(recipes.ramps(settings, step, self.steps))
        return recipes.ramps(settings, step, self.steps)[0] if settings["penalty_weight"] else None

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        settings, step = self.settings, self.global_step
        if hasattr(self, "votes") and step == settings["stage_steps"]:
            x, y, env = self.data.train_sample(self.sample_size(2**27))
            self.votes.fit(apply_in_batches(self.specific, x).argmax(1), y, env)
        if self._orients and settings["schedule"] == "joint" and step == self.steps // 2:
            self._orient()
        super().on_train_batch_start(batch, batch_idx)

    @property
    def _orients(self) -> bool:
        return self.settings["choose"] and self.settings["heads"] == "shared"

    def _orient(self) -> None:
        """Make the branch with the smaller gap on training rows the general one."""
        x, y, env = self.data.train_sample(self.sample_size(2**27))
        rows = EnvBatch(x, self.task.encode(y.double() if self.task.regression else y), env)
        general, specific = (
            F.invariance_gap(apply_in_batches(net, x), rows.y, env, len(self.spec["train_envs"]))
            for net in (self.network, self.specific)
        )
        # Ranks must agree, though BatchNorm or rounding could make their estimates differ.
        if self.trainer.strategy.broadcast(bool(specific.value < general.value)):
            branches.exchange(self.network, self.specific, self.trainer.optimizers[0])
            self.best = {name: kept for name, kept in self.best.items() if name == "pooled"}

    def _encode(self, x: Tensor) -> dict[str, Callable[[], Tensor]]:
        """For each network, what computes its features. A shared trunk runs once, here."""
        if not self.share_trunk:
            return {name: partial(net.features, x) for name, net in self.networks().items()}
        shared = self.network.front(x)
        return {k: partial(net.backbone, shared) for k, net in self.networks().items()}

    def forward_envs(self, x: Tensor, y: Tensor) -> Envs:
        encoders = self._encode(x)
        self._passes = {}
        for name, network in self.networks().items():
            with evaluating(network) if name == self.idle() else nullcontext():
                features = encoders[name]()
                # Beside per-environment heads, the shared one only reads the branch for diagnosis.
                probe = name == "specific" and self.settings["heads"] != "shared"
                outputs = network.head(features.detach() if probe else features)
            self._passes[name] = self.gather_envs(features, outputs, y)
        return self._passes.pop("general")

    def objective(self, envs: Envs) -> Tensor:
        settings, idle, passes = self.settings, self.idle(), self._passes
        self._passes = {}
        specific = passes.pop("specific")
        loss, specific_risk = envs.risks.mean(), specific.risks.mean()
        if settings["heads"] != "shared":
            read = [envs.features] * (settings["heads"] == "both") + [specific.features]
            loss = loss + specific_risk - specific_risk.detach()
            specific_risk = F.losses(self.env_heads(torch.cat(read, -1)), envs.y).mean()
        if idle == "specific" and hasattr(self, "votes"):
            votes = specific.outputs.argmax(-1)
            loss = F.losses(envs.outputs + self.votes(votes), envs.y).mean()
            specific = specific._replace(outputs=self.signal(specific.outputs))
        separation, invariance = recipes.ramps(settings, self.global_step, self.steps)
        penalty = dependence(settings["measure"], envs, specific)
        weight = settings["penalty_weight"] * separation
        loss = loss + settings["specific_weight"] * specific_risk + weight * penalty
        if settings["invariance_weight"] and invariance:
            count, rows = envs.y.shape
            env = torch.arange(count, device=self.device).repeat_interleave(rows)
            gap = F.invariance_gap(envs.outputs.flatten(0, 1), envs.y.flatten(), env, count).value
            loss = loss + settings["invariance_weight"] * invariance * gap.to(loss.dtype)
            self.record("gap", gap)
        for name, rival in passes.items():
            loss = loss + rival.risks.mean()
            self.record(f"risk/{name}", rival.risks.mean())
        if idle and self._trainer is not None and self.trainer.world_size > 1:
            # DDP waits for a gradient from every parameter.
            loss = loss + 0 * sum(p.sum() for p in self.networks()[idle].parameters())
        self.record("risk/specific", specific_risk)
        self.record("penalty", penalty)
        self.record("penalty_weight", weight)
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if idle := self.idle():
            # Even a zero gradient would let momentum and weight decay move the branch.
            self.networks()[idle].zero_grad(set_to_none=True)

    def evaluate(self, x: Tensor) -> Tensor:
        if self.trainer.state.fn != "fit":
            return super().evaluate(x)
        encoders = self._encode(x)
        return torch.cat([net.head(encoders[name]()) for name, net in self.networks().items()], 1)

    def consider(self, rows: EnvBatch) -> None:
        networks, step = self.networks(), self.global_step
        outputs = dict(zip(networks, rows.x.split(self.task.outputs, 1), strict=True))
        usual = without_strays(rows)
        general, specific, *_ = usual.x.split(self.task.outputs, 1)
        shared, _ = measure_separation(usual._replace(x=general), self.signal(specific))
        scale_free = self.settings["measure"] == "correlation"
        logged: dict[str, float | None] = {"val/dependence": shared}
        for name, network in networks.items():
            strength = None if name == "pooled" else self.strength(step - 1)
            penalty = self.settings["penalty_weight"] * shared * (scale_free and name != "linear")
            candidate = judge(rows._replace(x=outputs[name].clone()), step, strength, penalty)
            logged[f"val/gap/{name}"] = candidate["gap"]
            logged.setdefault("val/gap/noise", candidate["noise"])
            keep_better(self.best, name, candidate, network)
        self.log_values(logged)

    def choose(self, y: Tensor, env: Tensor) -> Candidate:
        usual = usual_rows(torch.cat([kept["outputs"] for kept in self.best.values()], 1), y, env)
        y, env = y[usual], env[usual]
        best = {name: kept.copy() for name, kept in self.best.items()}
        for kept in best.values():
            kept["outputs"] = kept["outputs"][usual]
        orient = self._orients and "division" not in self.outcome
        name = choice.choose(best, y, env, orient, joint=self.settings["schedule"] == "joint")
        chosen = self.best[name]
        if name == "specific":
            name, best["general"], best["specific"] = "general", best["specific"], best["general"]
        elif name == "linear":
            name, best["general"] = "general", best["linear"]
        signal = EnvBatch(self.signal(best["specific"]["outputs"]), y, env)
        self.outcome["verdict"] = verdict(best, name, signal, self.outcome.get("division"))
        columns, relied = self.spec["columns"], {}
        x = self.data.train_sample(1000).x if 0 < len(set(columns)) <= MAX_COLUMNS else None
        for branch, network in self.networks().items():
            network.load_state_dict(best[branch]["weights"])
            if x is not None and branch != "linear":
                relied[branch] = reliance(network, x, columns)
        self.outcome["verdict"]["reliance"] = relied
        return chosen
