"""The training loop that every method shares. A method overrides `objective` or `penalty`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, cast

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from tcri_lightning.algorithms import members, probing, profiling
from tcri_lightning.algorithms.averager import Averager
from tcri_lightning.algorithms.chooser import AVERAGING, MAX_LOGGED_ENVS
from tcri_lightning.algorithms.decay import PRECISIONS, choose_precision
from tcri_lightning.core.batches import Batch, FoldBatch, Stacked, join
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.spec import SAMPLE_VALUES, Serving, Spec, sample_rows
from tcri_lightning.errors import listing, require
from tcri_lightning.models.network import Network
from tcri_lightning.seeds import derive
from tcri_lightning.shift.adapting import describe_home
from tcri_lightning.training import internals, loaders
from tcri_lightning.training.gathering import gather
from tcri_lightning.training.optimizer import Adam, refill

PRIOR_PRECISION = 10.0
_HOOKS = {"objective", "penalty", "step_loss", "forward_envs", "run_step", "training_step"}
_NEED_WEIGHTS = (*AVERAGING, BaseFinetuning, ModelPruning)


class Envs(NamedTuple):
    """One step's forward pass, gathered from all devices, in at least float32.

    Attributes:
        features: Shape (environments, rows, features).
        outputs: Shape (environments, rows, outputs).
        y: Class indices or standardised targets, shape (environments, rows). Several targets add
            a dimension.
        risks: Each environment's mean loss.

    Many environments take turns, and `Algorithm.step_envs` names those of the step.
    """

    features: Tensor
    outputs: Tensor
    y: Tensor
    risks: Tensor


class Algorithm(Averager):
    """Trains with Adam and a cosine decay, and ends holding the weights that validation chose.

    Args:
        lr: The initial learning rate. Each backbone has its default.
        weight_decay: L2 decay of the weights. By default it suits the backbone and the rows.
        probe: Fit the head to the backbone's features first.

    Attributes:
        make_optimizer: If set, it makes the optimizer from the weights, and there is no decay.
        make_scheduler: If set, it makes a scheduler of epochs from the optimizer.
    """

    min_envs: ClassVar[int] = 1
    whole_batch: ClassVar[bool] = False
    """Whether the objective is more than a mean over rows, so that accumulation would change it."""
    fits_only: ClassVar[bool] = False
    """Whether the objective only weighs the risks, so that an ensemble's members can train apart.

    A subclass that changes the objective does not inherit it.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "fits_only" not in vars(cls) and _HOOKS & vars(cls).keys():
            cls.fits_only = False

    def __init__(
        self,
        lr: float | None = None,
        weight_decay: float | None = None,
        probe: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(lr is None or lr > 0, f"lr must be positive, not {lr}.")
        require(weight_decay is None or weight_decay >= 0, "weight_decay cannot be negative.")
        self.lr, self.weight_decay, self.probe = lr, weight_decay, probe
        self._new_heads = False
        self._chosen_precision: float | None = None
        self.make_optimizer: Callable[..., torch.optim.Optimizer] | None = None
        self.make_scheduler: Callable[..., Any] | None = None
        self.steps = 1
        self.step_envs: list[str] = []
        """The environments of the current step, in the order of `Envs`."""
        self.batch: Stacked | None = None
        """During a step, this device's rows."""
        self._terms: dict[str, Tensor | float] = {}
        self._finite: Tensor | bool = True

    def objective(self, envs: Envs) -> Tensor:
        """The loss to minimise."""
        return envs.risks.mean()

    def step_loss(self, envs: Envs) -> Tensor:
        """All that a step minimises. A method with further networks or passes adds their losses."""
        return self.objective(envs)

    def record(self, name: str, value: Tensor | float) -> None:
        """Show a term of this step's objective in TensorBoard, as `train/<name>`."""
        self._terms[name] = value

    def step_places(self) -> Tensor:
        """The places of this step's environments in `spec["train_envs"]`."""
        places = torch.tensor([self.places[name] for name in self.step_envs])
        return places.to(self.device, non_blocking=True)

    def partners(self, values: Tensor) -> Tensor:
        """For each environment, another one's values. Over the steps, every pair gets its turn."""
        return values.roll(1 + self.global_step % (len(values) - 1), 0)

    def sample_size(self, values: int = SAMPLE_VALUES) -> int:
        """How many training rows to look at outside the training loop."""
        return sample_rows(self.data.spec, values)

    def configure_callbacks(self) -> list[Callback]:
        # These callbacks take the weights in their setup, which comes before a module's.
        early = any(isinstance(c, _NEED_WEIGHTS) for c in vars(self.trainer)["callbacks"])
        if early and self.trainer.state.fn == "fit":
            self.setup("fit")
        return []

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._find_data() is None:
            self._adopted = loaders.adopt(self.trainer)
        super().setup(stage)
        if stage != "fit":
            return
        require(not self._given["lost"], "To train on, give the loss again: load(run, loss=...).")
        # An adapter fits only the weights that it was made for.
        self.adapted = self.home = self._chosen_precision = None
        self.data.expect_backbone(self.named_backbone)
        known = self.built and self._knows_data()
        self.check_setup()
        if not known:
            self.data.serve(Serving())
            self._build_for_data()
        self.data.serve(self.serving())
        self.steps, self._finite = self.data.steps, True
        if not known:
            self._start_members()
        if "configure_optimizers" in vars(self):
            # LightningCLI made its optimizer before there were weights.
            refill(self.configure_optimizers(), self._given["placeholder"], list(self.parameters()))

    def _knows_data(self) -> bool:
        """Whether the model was built on these rows. If not, the data are left to describe them."""
        if self.spec.get("migrated"):
            self.data.use_spec(self.spec, self.frozen)
            if self.data.same_training_rows():
                return True
        self.data.use_spec(None, {})
        return self.data.spec == self.spec

    def _build_for_data(self) -> None:
        """Build anew. What was learned on other data carries over where it still fits."""
        spec = self.data.spec
        old = (self.spec, self.reusable()) if self.built else None
        self.scores, self.frozen = {}, self.data.frozen
        self.profile = profiling.before_training(self.data)
        self.forget_choice()
        sample = self.data.train_sample(self.sample_size() if len(spec["input_shape"]) == 1 else 0)
        self.build(spec, sample)
        self._new_heads = True
        if old and old[1] and _alike(old[0], spec, "input_shape", "columns", "task", "classes"):
            fresh = self.network.state_dict()
            kept = {k: v for k, v in old[1].state_dict().items() if not k.startswith("front.")}
            if all(key in fresh and fresh[key].shape == v.shape for key, v in kept.items()):
                self._new_heads = False
                for network in self.networks().values():
                    network.load_state_dict(kept, strict=False)
        if self.trains_apart():
            self.members = members.Members.deal(self.network, sample, self.task, self.seed)
            # Discovered environments are no sites: either alone has a perfect shortcut.
            self.members.unseen &= "discovered" not in spec

    def may_train_apart(self, spec: Spec) -> bool:
        """Whether an ensemble's members might, before anything is built."""
        return self.fits_only and self.family_for(spec).packed

    def trains_apart(self) -> bool:
        """Whether the members of the networks that were just built do."""
        if not self.may_train_apart(self.spec):
            return False
        return self.task.mean_of_rows(self.task.encode(self.data.train_sample(256).y))

    def serving(self) -> Serving:
        """How the data are to serve this model. Without a penalty, small steps do."""
        return Serving(128, 8, self.members.count // 2) if self.members else Serving()

    def _start_members(self) -> None:
        if self.members is None:
            return
        self.members.folds = self.data.folds
        size = min(self.sample_size(), SAMPLE_VALUES // (self.members.count * self.task.outputs))
        self.start_lines(self.members, self.data.fold_sample(size))

    def start_lines(self, apart: members.Members, rows: FoldBatch) -> None:
        """Fit the lines from which members that train apart start."""
        decay = self.rates()["weight_decay"]
        for network in self.networks().values():
            apart.start(network, rows, self.task, decay)

    def reusable(self) -> Network | None:
        """The network whose weights may start a run on other data."""
        return self.network

    def conclude(self, name: str, rows: dict[str, Outputs]) -> None:
        super().conclude(name, rows)
        self.home = describe_home(rows[name])

    def require_row_losses(self) -> None:
        """While building for training, refuse a loss that rows do not have alone."""
        require(
            self.sample is None or self.task.mean_of_rows(self.task.encode(self.sample.y[:256])),
            f"{type(self).__name__} needs a loss that is a plain mean over rows. To weigh classes, "
            "use class_weight.",
        )

    def check_setup(self) -> None:
        """Refuse data and Trainer settings that the method cannot honour."""
        method, trainer, envs = type(self).__name__, self.trainer, self.data.spec["train_envs"]
        require(
            len(envs) >= self.min_envs,
            f"{method} needs at least {self.min_envs} training environments, and there is only "
            f"{listing(envs)}. Name the environment column, hold out fewer, or use ERM.",
        )
        require(
            trainer.accumulate_grad_batches == 1 or not self.whole_batch,
            f"Gradient accumulation would change {method}'s objective, which is computed on a "
            "whole batch. Raise batch_size instead.",
        )

    def _precision(self) -> float:
        """That of the prior behind the default decay."""
        if not self.spec["inputs"].get("frozen_backbone"):
            return PRIOR_PRECISION
        if not self.family.linear or self.weight_decay is not None or self.spec.get("migrated"):
            return PRECISIONS[0]
        if self._chosen_precision is None:
            x, y, env = self.data.train_sample(self.sample_size(2**22))
            x, y = (x - x.mean(0)) / x.std(0).clamp_min(1e-6), self.task.encode(y, x.dtype)
            self._chosen_precision = choose_precision(x, y, env, self.task, self.data.train_rows)
        return self._chosen_precision

    def rates(self) -> dict[str, float]:
        """The learning rate and the weight decay of the default optimizer."""
        prior = self._precision() / self.data.train_rows
        prior *= members.PRIOR_SHARE if self.members else 1
        decay = self.family.weight_decay(prior) if self.weight_decay is None else self.weight_decay
        return {"lr": self.lr or self.family.lr, "weight_decay": decay}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.make_optimizer:
            optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad])
        else:
            # In mixed precision, Lightning refuses to clip a fused optimizer's gradients.
            fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
            optimizer = Adam(self.parameters(), fused=fused, **self.rates())
        if self.make_scheduler:
            own = self.make_scheduler(optimizer)
            monitor = getattr(own, "monitor", None)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": own, "monitor": monitor}}
        if self.make_optimizer:
            return optimizer
        cosine = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (1 + math.cos(math.pi * step / self.steps)) / 2
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}

    def probed(self) -> list[Network]:
        """The networks that may start from the head with the lowest risk."""
        return list(self.networks().values())

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.probe and self._new_heads and self.global_step == 0:
            probing.fit_heads(self, self.probed(), PRECISIONS[0])
        self._new_heads = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Dropout then depends on the step alone, and a resumed run repeats it.
        each = self.trainer.accumulate_grad_batches
        seed = derive(self.seed, self.global_step * each + batch_idx % each, self.global_rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def step_values(self, field: str) -> Tensor | None:
        """This step's `beliefs` or `offsets` from all devices, if its rows have them."""
        values = getattr(self.batch, field, None)
        return None if values is None else self.gather(values)

    def training_step(self, batch: Mapping[str, Batch | FoldBatch], batch_idx: int = 0) -> Tensor:
        self.batch = rows = Stacked.of(batch)
        self.step_envs, y = rows.names, self.task.encode(rows.y, cast(torch.dtype, self.dtype))
        loss, risks = self.run_step(rows.inputs, y.to(self.device))
        self._finite = loss.detach().isfinite() & self._finite
        # Logging costs more than a small model's step, so log only what will be written.
        trainer = internals.attached(self)
        if trainer is not None and internals.will_log(trainer):
            self.check_finite()
            each = (
                zip(rows.names, risks, strict=True) if len(self.places) <= MAX_LOGGED_ENVS else ()
            )
            terms = {f"risk/env/{name}": risk for name, risk in each}
            self.log("train/loss", loss, prog_bar=True)
            terms |= {"risk/mean": risks.mean()}
            self.log_dict({f"train/{name}": value for name, value in (terms | self._terms).items()})
        self.batch, self._terms = None, {}
        return loss

    def run_step(self, inputs: Tensor | list[Any], y: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and each environment's risk, from each one's inputs and the stacked targets."""
        envs = self.forward_envs(join(inputs), y)
        with torch.autocast(self.device.type, enabled=False):
            return self.step_loss(envs), envs.risks

    def forward_envs(self, x: Any, y: Tensor) -> Envs:
        """One forward pass over all environments' rows `x`, whose targets `y` are stacked."""
        return self.forward_network(self.network, x, y)

    def forward_network(self, network: Network, x: Any, y: Tensor) -> Envs:
        """`forward_envs` of any network. Members that train apart count their own rows' risk."""
        if self.members is None:
            features = network.features(x)
            return self.gather_envs(features, network.head(features), y)
        passed, shape = members.forward(network, x), y.shape[:2]
        with torch.autocast(self.device.type, enabled=False):
            losses = self.members.losses(passed, y.flatten(0, 1), self.task).unflatten(1, shape)
        fold = self.batch.fold if self.batch else None
        seen = self.members.seen(self.step_places()[:, None].expand(shape), fold)
        losses, counts = (self.gather(each.sum(0)) for each in (losses * seen, seen))
        features, outputs = (self.gather(part.unflatten(0, shape)) for part in passed[:2])
        return Envs(features, outputs, self.gather(y), self.member_risks(losses, counts))

    def member_risks(self, losses: Tensor, counts: Tensor) -> Tensor:
        """Each environment's risk, from each row's summed loss and its number of members."""
        return losses.sum(1) / counts.sum(1)

    def gather_envs(self, features: Tensor, outputs: Tensor, y: Tensor) -> Envs:
        """Bundle this device's features and outputs, each (rows, width), with the others'."""
        features, outputs = (
            self.gather(part.unflatten(0, y.shape[:2])) for part in (features, outputs)
        )
        y = self.gather(y)
        with torch.autocast(self.device.type, enabled=False):
            return Envs(features, outputs, y, self.task.risks(outputs, y))

    def gather(self, values: Tensor) -> Tensor:
        """Join all devices' (environments, rows, ...) along the rows, keeping gradients."""
        return gather(self, values)

    def check_finite(self, finite: Tensor | bool = True) -> None:
        """Stop a run that has diverged. This waits for the device, so it is not done every step."""
        super().check_finite(self._finite & finite)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.global_step >= self.steps and not self.trainer.is_last_batch:
            # This makes Lightning validate the last step, though its epoch is not over.
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        super().on_train_end()
        self.profile = self.profile | profiling.after_training(self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached(self)
        resuming = trainer is not None and trainer.state.fn == "fit"
        super().on_load_checkpoint(checkpoint)
        if resuming:
            require(
                not self.adapted, "An adapted run cannot be resumed. Resume the one it is from."
            )
            require(
                self.data.same_training_rows(),
                "The checkpoint was trained on other rows, or with another seed, so it cannot be "
                "resumed. To start from its weights, fit tcri_lightning.load(checkpoint).",
            )
            internals.place_loops(checkpoint, self.trainer, self.data.epoch_steps)


def _alike(old: Spec, new: Spec, *keys: str) -> bool:
    return all(dict(old)[key] == dict(new)[key] for key in keys)
