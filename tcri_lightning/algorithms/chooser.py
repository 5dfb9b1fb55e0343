"""Which weights a run would ship, at each validation and at its end."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from tcri_lightning.algorithms.calibrating import HeldOut
from tcri_lightning.algorithms.members import VIEWS, choose_blend
from tcri_lightning.algorithms.placing import Placer
from tcri_lightning.algorithms.predictor import defined, tags
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.calibration import temper
from tcri_lightning.core.coverage import Coverage
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.results import Calibration, Expected, Scores, Selection, Tested
from tcri_lightning.core.spec import Spec, Split
from tcri_lightning.errors import require
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.models.network import Network, evaluating
from tcri_lightning.training import internals, loaders
from tcri_lightning.training.selection import Snapshot, judge, keep_better, weights_of

AVERAGING = (StochasticWeightAveraging, WeightAveraging)
MAX_LOGGED_ENVS = 32
"""Beyond so many, training logs no single environment: Lightning is slow with thousands of keys."""


class Chooser(Placer):
    """Keeps each network's best step, and knows which of them `fit` would end with.

    A checkpoint's weights and the `val/` scores are always those. What is needed to train on lies
    beside them in the checkpoint.

    Args:
        calibrate: Whether probabilities get a temperature, fitted on held-out rows. By default
            they do.

    Attributes:
        best: By network, its best step so far.
        selection: The step that the finished run kept.
        calibration: What the validation rows said of how far to trust that step.
        tested: The rows of the latest test. No checkpoint holds them.
        validated: The same of the validation rows, as the chosen weights see them.
    """

    def __init__(self, calibrate: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.calibrate = calibrate
        self.calibration: Calibration | None = None
        self.tested: Tested | None = None
        self.validated: Tested | None = None
        self.best: dict[str, Snapshot] = {}
        self.selection: Selection | None = None
        self._finished = False
        self._validated: dict[str, Any] | None = None
        self._leading: tuple[str, int] | None = None
        self._blended: dict[str, float] = {}
        self._site_outputs: dict[str, Tensor] = {}

    def build(
        self, spec: Spec, sample: EnvBatch | None = None, saved: Mapping[str, Any] | None = None
    ) -> None:
        super().build(spec, sample, saved)
        self.network.centre = self.task.centre().to(self.network.centre)

    @property
    def outcome(self) -> dict[str, Any]:
        """What training decided, as plain data. Checkpoints and results hold the same."""
        found: dict[str, Any] = {"selection": asdict(self.selection)} if self.selection else {}
        if stored := self.calibration:
            brief = ("temperature", "held_out", "sites", "rows")
            found["calibration"] = {key: getattr(stored, key) for key in brief}
        return found | ({"expected": self.expected} if self.expected else {})

    @property
    def expected(self) -> Expected | None:
        """The scores to expect at a new site. They do not describe an adapted model."""
        return self.calibration.expected if self.calibration and not self.adapted else None

    def fitted(self) -> Fitted:
        """What predicting needs of this model. It shares the model's networks."""
        self._require_built()
        return Fitted(
            self,
            self.predict_step,
            self.network,
            self.spec,
            self.task,
            self.frozen,
            self.profile,
            self.adapted,
            self.novelty,
            self.calibration,
            self.outcome.get("verdict", {}).get("dropped", []),
        )

    def coverage(self, level: float) -> Coverage:
        """Intervals or sets that are meant to hold this share of a new site's targets."""
        return self.fitted().coverage(level)

    def restore_outcome(self, outcome: Mapping[str, Any]) -> None:
        """Take over an earlier `outcome`."""
        self.selection = Selection(**outcome["selection"]) if "selection" in outcome else None

    def networks(self) -> dict[str, Network]:
        """The networks that train side by side. The first ends up with the chosen weights."""
        return {"network": self.network}

    def strength(self, step: int) -> float | None:
        """The share of its full weight that the penalty has at a step, or None without one."""
        return None

    def check_finite(self, finite: Tensor | bool = True) -> None:
        """Stop a run that has diverged."""
        require(
            finite,
            f"The loss became NaN or infinite by step {self.global_step}, so there is no result. "
            "Lower lr or penalty_weight, and check the inputs for extreme values.",
        )

    def consider(self, rows: dict[str, Outputs]) -> dict[str, float | None]:
        """Judge this step by each network's validation outputs, and return what to log."""
        found = self.rank("network", rows["network"], self.strength(self.global_step - 1))
        return {"val/gap/predictor": found["gap"], "val/gap/noise": found["noise"]}

    def rank(
        self,
        name: str,
        rows: Outputs,
        strength: float | None,
        penalty: float = 0.0,
        by: Outputs | None = None,
    ) -> Snapshot:
        """`judge` a network at this step, by the loss of `by` if given, and keep its best."""
        found = judge(rows, self.global_step, strength, penalty)
        found["loss"] = self._blended.get(name, float(by.risks().mean()) if by else found["loss"])
        if name in self._site_outputs:
            found["site_outputs"] = self._site_outputs[name]
        keep_better(self.best, name, found, self.networks()[name])
        return found

    @property
    def idle_steps(self) -> int:
        """The steps since the leading network's validation loss last fell."""
        kept = self.best.get(self._leading[0]) if self._leading else None
        return self.global_step - kept["improved"] if kept else 0

    def choose(self, rows: dict[str, Outputs]) -> str:
        """The network to ship, given each one's validation outputs at its best step."""
        return "network"

    def conclude(self, name: str, rows: dict[str, Outputs]) -> None:
        """Load the chosen network's best weights, and record why."""
        kept = self.best[name]
        self.network.load_state_dict(kept["weights"])
        full = kept["strength"] == 1
        self.selection = Selection(
            kept["step"], self.global_step, kept["rule"], full, kept["gap"], kept["noise"]
        )

    def forget_choice(self) -> None:
        """Let a model train on, and choose anew."""
        self.best, self._validated, self._leading, self._finished = {}, None, None, False
        self.selection = self.calibration = self.tested = self.validated = None

    def evaluate(self, rows: EnvBatch, fold: Tensor | None) -> Tensor:
        self.place(rows)
        if self.trainer.state.fn != "fit":
            return super().evaluate(rows, fold)
        if self.members is None:
            return self.evaluate_all(rows.x)
        site = rows.env.new_tensor(self.val_places())[rows.env]
        each = [self.members.views(own, rows.x, site, fold) for own in self.networks().values()]
        return torch.cat(each, 1)

    def evaluate_all(self, x: Any) -> Tensor:
        """Every network's outputs, side by side."""
        return torch.cat([network(x) for network in self.networks().values()], 1)

    def predicting(self, outputs: Tensor) -> Tensor:
        if self.trainer.state.fn != "fit":
            return outputs
        at = list(self.networks()).index(self._leading[0]) if self._leading else 0
        return outputs.chunk(len(self.networks()), 1)[at][:, : self.task.outputs]

    def on_train_start(self) -> None:
        super().on_train_start()
        for network in self.networks().values():
            network.temperature.fill_(1)
        if self._finished:
            self.forget_choice()

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn != "fit":
            super().on_validation_epoch_end()
        elif self.trainer.sanity_checking:
            self.take_rows()
        else:
            internals.log_validation(self.trainer, defined(self._judge()))

    def on_test_epoch_end(self) -> None:
        outputs, y, env = self.collected.compute()
        names = loaders.env_names(self.trainer.test_dataloaders, "test")
        ours = self._find_data() is not None and names == self.data.env_names("test")
        groups = self._groups("test", y) if ours else None
        self.tested = Tested(outputs, y, env, names, groups, self.placed())
        super().on_test_epoch_end()

    def _groups(self, split: Split, y: Tensor) -> Tensor | None:
        groups = self.data.groups(split)
        # A trial run scores a few batches only.
        return groups if groups is not None and len(groups) == len(y) else None

    def _outputs(self, values: Tensor) -> Outputs:
        assert self._validated is not None
        y, env = self._validated["y"], self._validated["env"]
        return Outputs(values, self.task.encode(y), env, self.task, self._validated["groups"])

    def _held_out(self, values: Tensor, sites: Tensor | None) -> HeldOut:
        assert self._validated is not None
        y, novelty = self._validated["y"], self._validated.get("novelty")
        return HeldOut(self._outputs(values), sites, y, novelty)

    def _settle(self, held: HeldOut) -> tuple[float, Tensor]:
        """Fit a temperature, then the thresholds to the outputs that it gives. Return those too."""
        wanted = self.calibrate is not False and not self.spec.get("migrated")
        temperature = held.temperature() if wanted else 1.0
        values = temper(held.rows.values, temperature, self.task.centre())
        self.task.fit_thresholds(values, held.y)
        return temperature, values

    def _score(self, values: Tensor, sites: Tensor | None) -> Scores:
        held, names = self._held_out(values, sites), self.data.env_names("val")
        values = self._settle(held)[1]
        return self.score_rows(values, held.y, held.rows.env, names, "val")

    def _best_outputs(self) -> dict[str, Outputs]:
        return {name: self._outputs(kept["outputs"]) for name, kept in self.best.items()}

    def _judge(self) -> dict[str, float | None]:
        """Weigh the collected validation rows, and return what to log."""
        novelty = self.placed()
        outputs, y, env = self.take_rows()
        self.check_finite(outputs.isfinite().all())
        groups = self._groups("val", y)
        self._validated = {"y": y, "env": env, "groups": groups, "step": self.global_step}
        self._validated["novelty"] = novelty
        now = dict(zip(self.networks(), outputs.chunk(len(self.networks()), 1), strict=True))
        self._blended, self._site_outputs = {}, {}
        by_site = self.holds_out_sites()
        for name, network in self.networks().items() if self.members else ():
            views = self._outputs(now[name][:, -VIEWS * self.task.outputs :])
            now[name], sites, self._blended[name] = choose_blend(network, views)
            if by_site:
                self._site_outputs[name] = sites
        logged = self.consider({name: self._outputs(values) for name, values in now.items()})
        name = self.choose(self._best_outputs())
        latest, kept = self._score(now[name], self._site_outputs.get(name)), self.best[name]
        if kept["step"] == self.global_step:
            self.scores["val"] = latest
        elif self._leading != (name, kept["step"]):
            self.scores["val"] = self._score(kept["outputs"], kept.get("site_outputs"))
        self._leading = name, kept["step"]
        few = len(self.data.env_names("val")) <= MAX_LOGGED_ENVS
        return logged | tags("val", self.scores["val"], few) | tags("latest", latest, envs=False)

    def _validate_now(self) -> None:
        """A validation outside Lightning's loop, of weights that it has not seen."""
        trainer = self.trainer
        with evaluating(self):
            for batch in internals.validation_loader(trainer) or self.data.pages("val"):
                batch = trainer.precision_plugin.convert_input(batch)
                with trainer.precision_plugin.forward_context():
                    self.validation_step(trainer.strategy.batch_to_device(batch))
        self._judge()

    def on_train_end(self) -> None:
        self.check_finite()
        trainer = self.trainer
        averaging = [c for c in vars(trainer)["callbacks"] if isinstance(c, AVERAGING)]
        for callback in averaging:
            if isinstance(callback, StochasticWeightAveraging):
                internals.take_average(callback, self)
            self.forget_choice()
        current = self._validated is not None and self._validated["step"] == self.global_step
        if trainer.limit_val_batches and not current:
            self._validate_now()
        self._finished = True
        if self.best:
            self._conclude()
        self.best, self._validated = {}, None

    def _conclude(self) -> None:
        rows = self._best_outputs()
        name = self.choose(rows)
        held = self._held_out(rows[name].values, self.best[name].get("site_outputs"))
        temperature, shipped = self._settle(held)
        names = self.data.env_names("val")
        self.validated = Tested(shipped, held.y, held.rows.env, names, held.rows.cluster)
        self.conclude(name, rows | {name: rows[name].of(shipped)})
        self.network.temperature.fill_(temperature)
        self.calibration = held.summarize(temperature, len(self.places))

    def describe_state(self) -> dict[str, Any]:
        progress = {"best": self.best, "validated": self._validated, "finished": self._finished}
        found = {
            "outcome": self.outcome,
            "calibration": self.calibration and asdict(self.calibration),
        }
        return super().describe_state() | progress | found | {"live": None}

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        self.restore_outcome(saved["outcome"])
        super().restore_state(saved)
        self.best, self._validated = dict(saved["best"]), saved["validated"]
        self._finished, self._leading = saved["finished"], None
        self.calibration = saved["calibration"] and Calibration(**saved["calibration"])
        self.tested = self.validated = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()
        if self._validated is None or self.best.keys() != self.networks().keys():
            return super().on_save_checkpoint(checkpoint)
        live, before, calibration = weights_of(self), self.outcome, self.calibration
        with torch.no_grad():
            self._conclude()
            checkpoint["state_dict"] = weights_of(self)
            super().on_save_checkpoint(checkpoint)
            self.load_state_dict(live)
        self.restore_outcome(before)
        self.calibration = calibration
        if "optimizer_states" in checkpoint:
            checkpoint["tcri"]["live"] = {"weights": live, "outcome": before}
        else:
            checkpoint["tcri"] |= {"best": {}, "validated": None, "finished": True}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        trainer, live = internals.attached(self), checkpoint["tcri"]["live"]
        if trainer is None or trainer.state.fn != "fit":
            # From here, training would start from the shipped weights.
            self.best, self._validated, self._finished = {}, None, True
        elif live:
            checkpoint["state_dict"] = live["weights"]
            self.restore_outcome(live["outcome"])
            self.calibration = None
