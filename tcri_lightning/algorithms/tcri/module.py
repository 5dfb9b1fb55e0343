"""The TCRI LightningModule."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from torch import Tensor, nn

from tcri_lightning.algorithms.tcri import recipe as recipes
from tcri_lightning.algorithms.tcri.branches import Branches
from tcri_lightning.algorithms.tcri.heads import EnvHeads, VoteTable
from tcri_lightning.algorithms.tcri.marked import Marks
from tcri_lightning.algorithms.tcri.planning import SCHEDULES, plan
from tcri_lightning.algorithms.tcri.recipe import Heads, Measure, Recipe, ScheduleName, Settings
from tcri_lightning.algorithms.tcri.schedule import Schedule, usual_rows
from tcri_lightning.algorithms.tcri.split import Split
from tcri_lightning.algorithms.tcri.verdict import MAX_COLUMNS, find_verdict, reliance
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.results import Verdict
from tcri_lightning.core.spec import Serving, Spec
from tcri_lightning.errors import listing, require
from tcri_lightning.models.network import Network, Trunk
from tcri_lightning.shift.adapter import SHIFTING
from tcri_lightning.shift.adapting import Signal
from tcri_lightning.shift.relearning import Overlap, Trace, find_trace
from tcri_lightning.shift.separation import measure_separation

TRUNK_LAYER = 128


class TCRI(Branches):
    """Learns a general and a specific branch that are independent given the target.

    The objective is `R(general) + specific_weight * R(specific) + penalty_weight * dependence`,
    each term averaged over environments. Only the general branch predicts. Settings left unset
    follow the recipe and the data; `settings` shows what was used, and `verdict` what was found.

    An `objective` of your own is applied to each network that could end up predicting, and the
    specific branch's risk is added to it. `super().objective` includes the penalty for the general
    branch only.

    Args:
        recipe: robust is what works with defaults. paper2021 and paper2024 are the published
            objectives.
        schedule: split divides flat inputs between the branches. marked gives the specific one the
            images' shifting marks, and staged the easiest signal. joint trains both on everything.
            By default the data decide.
        measure: The dependence: squared partial correlation of the branches' scores, L1 norm of
            their features' conditional cross-covariance, or HSIC on residuals or within classes.
        heads: What scores the specific branch: one shared head, or a head per environment that
            reads the specific branch, or both branches.
        penalty_weight: The weight of the dependence.
        specific_weight: The weight of the specific branch's risk.
        invariance_weight: The weight of the general branch's invariance gap, from halfway on.
        warmup: The share of the run over which the dependence's weight rises from zero.
        stage_steps: The steps for which staged and marked train the specific branch.
        choose: Orient the branches by their invariance gaps, and predict with an unpenalised
            network unless the general branch is shown to be safer.
        share_trunk: Put both branches on one backbone, each with a layer of its own.
        guard: How many times the training sites' differences a new site's may be. By default 5.
            The larger it is, the more accuracy on known sites is given up to drop what shifts.
    """

    fits_only = True
    votes: VoteTable | None

    def __init__(
        self,
        recipe: Recipe = "robust",
        schedule: ScheduleName | None = None,
        measure: Measure | None = None,
        heads: Heads | None = None,
        penalty_weight: float | None = None,
        specific_weight: float | None = None,
        invariance_weight: float | None = None,
        warmup: float | None = None,
        stage_steps: int | None = None,
        choose: bool | None = None,
        share_trunk: bool = False,
        guard: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments, names = locals(), [field.name for field in fields(Settings)]
        self.given = {name: arguments[name] for name in names if arguments[name] is not None}
        recipes.check(recipe, self.given)
        require(
            not share_trunk or recipes.fixed_schedule(recipe, self.given) in (None, "joint"),
            "A shared trunk needs schedule joint: it can be neither divided nor half frozen.",
        )
        self.recipe, self.share_trunk = recipe, share_trunk
        self.verdict: Verdict | None = None
        self.division: dict[str, Any] | None = None
        self.search: dict[str, Any] | None = None
        """What the search among flat inputs found, if it ran."""
        self.shortcuts: list[dict[str, Any]] = []
        """The marks on the images that shift."""
        self.marks: Marks | None = None
        self.overlap: Overlap | None = None
        """What the dropped inputs read of the kept ones in the training sites."""
        self.trace: Trace | None = None
        """Without a division, what the general branch still takes from the specific one."""

    @property
    def schedule(self) -> Schedule:
        """How the branches train."""
        return SCHEDULES[self.settings.schedule](self)

    @property
    def orients(self) -> bool:
        """Whether the specific branch may turn out to be the general one."""
        settled = self.division or self.shortcuts
        return self.settings.choose and self.settings.heads == "shared" and not settled

    @property
    def found_spurious_signal(self) -> bool:
        """Whether training left a signal that shifts in the specific branch, and only there."""
        found = self.verdict
        if found is None or not self.settings.choose:
            return False
        return found.predictor == "general" and bool(found.separated) and found.environments_differ

    @property
    def outcome(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            "division": self.division,
            "settings": self.built and asdict(self.settings),
        }
        own["search"], own["shortcuts"] = self.search, self.shortcuts
        own["verdict"] = self.verdict and asdict(self.verdict)
        return {key: value for key, value in own.items() if value} | super().outcome

    def restore_outcome(self, outcome: Mapping[str, Any]) -> None:
        super().restore_outcome(outcome)
        settings = Settings(**outcome["settings"])
        if self.built and settings.schedule != self.settings.schedule:
            del self.spec  # The networks are arranged otherwise, and must be built again.
        self.settings, self.division = settings, outcome.get("division")
        self.search, self.shortcuts = outcome.get("search"), outcome.get("shortcuts", [])
        self.verdict = Verdict(**outcome["verdict"]) if "verdict" in outcome else None

    def describe_state(self) -> dict[str, Any]:
        own = {"overlap": self.overlap, "trace": self.trace}
        return super().describe_state() | {k: v and v._asdict() for k, v in own.items()}

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        super().restore_state(saved)
        self.overlap = Overlap(**saved["overlap"]) if saved.get("overlap") else None
        self.trace = Trace(**saved["trace"]) if saved.get("trace") else None

    def shifting_signal(self) -> Signal | None:
        found = self.verdict
        if found is None or found.predictor != "general":
            return None
        if self.division:
            subject = listing(found.dropped, 8) or "the dropped mixture of inputs"
            return Signal(subject, divided=True, overlap=self.overlap)
        return Signal("the specific branch", trace=self.trace) if found.separated else None

    def readers(self) -> dict[str, nn.Module]:
        own = {SHIFTING: self.schedule.reader()} if self.shifting_signal() else {}
        return super().readers() | own

    def forget_choice(self) -> None:
        super().forget_choice()
        self.verdict = None

    def reusable(self) -> Network | None:
        # After a division, the weights know only a part of the inputs.
        return None if self.division or self.share_trunk else self.network

    def check_setup(self) -> None:
        super().check_setup()
        require(
            len(self.data.env_names("val")) > 1,
            "TCRI compares environments in validation too. Give validation rows by environment. "
            "For WILDS, set validation to [val, id_val].",
        )

    def fixed_schedule(self) -> str | None:
        """The schedule that the user's settings imply, or None if the data are to decide."""
        return "joint" if self.share_trunk else recipes.fixed_schedule(self.recipe, self.given)

    def may_train_apart(self, spec: Spec) -> bool:
        return self.fixed_schedule() in (None, "split") and super().may_train_apart(spec)

    def trains_apart(self) -> bool:
        return self.schedule.apart and super().trains_apart()

    def serving(self) -> Serving:
        serving = super().serving()._replace(by_row=self.schedule.by_row())
        # The penalty is a correlation within each environment, which needs rows.
        compares = self.members and self.division and not self.settings.stage_steps
        return serving._replace(rows=256, envs=4) if compares else serving

    def build_extras(self) -> None:
        found = plan(self, self.sample) if self.sample is not None else None
        self.rival = self.votes = self.env_heads = self.overlap = self.trace = None
        if not self.schedule.branches:
            return
        if self.share_trunk:
            require(not self.family.linear, "A linear backbone has no trunk to share.")
            trunk, width = Trunk(self.network.front, self.network.backbone), self.feature_width
            own = self.feature_width = min(width, TRUNK_LAYER)
            self.network, self.specific, twin = (
                Network(trunk, nn.Linear(width, own), nn.Linear(own, self.task.outputs))
                for _ in range(3)
            )
        else:
            self.specific, twin = self.new_network(), copy.deepcopy(self.network)
        if self.sample is not None:
            self.division = Split(self).divide(found, self.sample.x) if found else None
            self.overlap = Split(self).overlap(self.sample) if found else None
        rival = self.schedule.arrange(twin)
        self.rival = rival if self.settings.choose else None
        if self.settings.heads != "shared":
            width = self.feature_width * (2 if self.settings.heads == "both" else 1)
            self.env_heads = EnvHeads(len(self.spec["train_envs"]), width, self.task.outputs)

    def probed(self) -> list[Network]:
        # Such a head reads what shifts, and would start both branches alike.
        return [network for name, network in self.networks().items() if name == "pooled"]

    def signal(self, outputs: Tensor) -> Tensor:
        """What the general branch is separated from: the specific one's outputs, or its votes."""
        return self.schedule.signal(outputs)

    def strength(self, step: int) -> float | None:
        if self.members is not None or not self.schedule.branches:
            return None
        separation, invariance = self.settings.ramps(step, self.steps)
        if self.settings.invariance_weight:
            return min(separation, invariance)
        return separation if self.settings.penalty_weight else None

    def consider(self, rows: dict[str, Outputs]) -> dict[str, float | None]:
        logged: dict[str, float | None] = {}
        shared, scale_free = 0.0, self.settings.measure == "correlation"
        if self.schedule.branches:
            usual = usual_rows(rows)
            signal = self.signal(usual["specific"].values)
            shared = logged["val/dependence"] = measure_separation(usual["general"], signal)[0]
        for name in self.networks():
            by = self.schedule.judged(name, rows[name])
            strength = None if name == "pooled" or by else self.strength(self.global_step - 1)
            penalty = (
                self.settings.penalty_weight * shared if scale_free and name != "linear" else 0
            )
            found = self.rank(name, rows[name], strength, penalty, by)
            logged[f"val/gap/{name}"] = found["gap"]
            logged.setdefault("val/gap/noise", found["noise"])
        return logged

    def choose(self, rows: dict[str, Outputs]) -> str:
        if self.rival is None:
            return next(iter(self.networks()))
        if self.search and not (self.search["differ"] or self.division):
            return "pooled"
        return self.schedule.choose(rows, self.orients)

    def conclude(self, name: str, rows: dict[str, Outputs]) -> None:
        # Whichever branch was chosen is the general one from here on.
        roles = {role: role for role in self.networks()}
        if name == "specific":
            roles |= {"general": "specific", "specific": "general"}
        elif name == "linear":
            roles["general"] = "linear"
        usual = usual_rows({role: rows[source] for role, source in roles.items()})
        predictor = "pooled" if name == "pooled" else "general"
        signal = self.signal(usual["specific"].values) if self.schedule.branches else None
        found = find_verdict(usual, predictor, self.best[name], signal, self.search, self.shortcuts)
        columns, relied = self.spec["columns"], {}
        # Shuffling every column is too slow for each checkpoint along the way.
        wanted = self._finished and 0 < len(set(columns)) <= MAX_COLUMNS
        x = self.data.train_sample(1000).x if wanted else None
        for role, network in self.networks().items():
            network.load_state_dict(self.best[roles[role]]["weights"])
            if x is not None and role != "linear":
                relied[role] = reliance(network, x, columns)
        self.verdict = replace(found, reliance=relied)
        traced = found.separated and predictor == "general" and not self.division
        self.trace = find_trace(usual["general"], signal) if traced and signal is not None else None
        super().conclude(name, rows)
