"""A model's networks, and what rebuilds them from a checkpoint."""

import copy
import inspect
import io
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from tcri_lightning.algorithms import arguments
from tcri_lightning.algorithms.members import Members
from tcri_lightning.backbones import CUSTOM, Backbone, default_backbone, find_backbone
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.core.migrations import migrate
from tcri_lightning.core.results import Scores
from tcri_lightning.core.spec import FORMAT, EnvData, Serving, Spec, Split
from tcri_lightning.core.tasks import Task, task_of
from tcri_lightning.core.tasks.imbalance import ClassWeight, Threshold, check_options
from tcri_lightning.errors import require
from tcri_lightning.models.adapted import Adaptation, Adapted
from tcri_lightning.models.blueprint import Blueprint
from tcri_lightning.models.network import Network
from tcri_lightning.seeds import derive, run_seed
from tcri_lightning.shift.adapting import Home
from tcri_lightning.training import internals
from tcri_lightning.training.gathering import EnvRows

# A module or a function. As `nn.Module`, the command line's help would list all of torch's, and its
# parser takes a return type for the class to build.
if TYPE_CHECKING:
    Code = Callable[..., Any]
else:
    Code = Callable
_HANDED_BACK = "tcri"


class Scorer(Protocol):
    """A torchmetrics `Metric`, under a type whose help does not list them all."""

    def compute(self) -> Any: ...


class Builder(LightningModule):
    """Builds its networks when it meets its data or its checkpoint, so nobody types sizes.

    Args:
        backbone: ensemble, linear, mlp, cnn, timm/<name>, or your own nn.Module or its import path.
            By default ensemble for tables, linear for frozen features, cnn for images up to 64
            pixels a side, and a pretrained ResNet-18 for larger image files.
        backbone_args: Arguments of the backbone, such as width, depth and dropout.
        standardize: Whether inputs with one dimension are standardised by column. By default they
            are. TCRI can divide them only then.
        loss: In place of squared error or cross-entropy: a function of one environment's outputs
            and targets, such as torch.nn.HuberLoss. Regression targets are standardised.
        metrics: torchmetrics to report beside the usual ones: one, a list, or a dict by name. They
            get predictions in the target's units, or probabilities.
        class_weight: How much each class's rows count in the loss: balanced, or a weight by class.
            Probabilities are corrected for it, so it shows in the predicted classes.
        threshold: The probability above which the second of two classes is predicted, or such
            probabilities by class. balanced fits them on validation rows, and likeliest uses none.
            By default balanced if the classes are lopsided.
    """

    spec: Spec
    task: Task
    family: Backbone
    network: Network
    feature_width: int
    sample: EnvBatch | None
    """While networks are built for training, some training rows."""

    def __init__(
        self,
        backbone: str | Code | None = None,
        backbone_args: dict[str, Any] | None = None,
        standardize: bool | None = None,
        loss: Code | None = None,
        metrics: Scorer | list[Scorer] | dict[str, Scorer] | None = None,
        class_weight: ClassWeight = None,
        threshold: Threshold = None,
    ) -> None:
        super().__init__()
        frame = inspect.currentframe()
        assert frame is not None
        given = internals.constructor_arguments(frame, Builder)
        self.save_hyperparameters({k: arguments.plain(v) for k, v in given.items()}, logger=False)
        self._cli_arguments = internals.cli_hyperparameters()
        require(
            backbone is None or isinstance(backbone, str | nn.Module),
            f"backbone is a name, an import path or an instance of nn.Module, not {backbone!r}.",
        )
        module = isinstance(backbone, nn.Module)
        require(not (module and backbone_args), "backbone_args cannot change a ready-made module.")
        require(
            backbone != CUSTOM,
            "This model was trained on a network given as a module. Load it from Python with a "
            "new one: tcri_lightning.load(run, backbone=MyNetwork()). If you trust the run's "
            "config.yaml and it names the network, give that file as --config.",
        )
        # In a dict, modules are not registered, and so stay out of checkpoints.
        self._given: dict[str, Any] = {"backbone": backbone, "loss": arguments.own_loss(loss)}
        self._given |= {"placeholder": nn.Parameter(torch.zeros(1)), "lost": isinstance(loss, str)}
        self.own_metrics = arguments.own_metrics(metrics)
        check_options(class_weight, threshold)
        self.class_weight, self.threshold = class_weight, threshold
        self.backbone_args, self.standardize = backbone_args or {}, standardize
        self.seed = run_seed()
        self.collected = EnvRows()
        self.scores: dict[Split, Scores] = {}
        """Each split's latest scores. In and after `fit`, `val` describes the weights to keep."""
        self.frozen: dict[str, Tensor] = {}
        """The weights of the data's frozen backbone, kept so that restoring downloads nothing."""
        self.members: Members | None = None
        """What each of an ensemble's members leaves out, if they train apart."""
        self.home: Home | None = None
        """What adapting to a new site needs to know of the training sites."""
        self.adapted: Adapted | None = None
        self.profile: dict[str, Any] = {}
        """Summaries of the training sites, against which new rows are checked."""
        self._foreign = self._hands_back = False
        self._adopted: EnvData | None = None

    @classmethod
    def class_path(cls) -> str:
        """The name under which checkpoints know this class."""
        public = cls.__module__.startswith(f"{__package__}.")
        return f"{__package__ if public else cls.__module__}.{cls.__qualname__}"

    @property
    def built(self) -> bool:
        """Whether the model has met its data or its checkpoint."""
        return "spec" in vars(self)

    @property
    def given_backbone(self) -> nn.Module | None:
        """The backbone, if it was given as a module."""
        backbone = self._given["backbone"]
        return backbone if isinstance(backbone, nn.Module) else None

    @property
    def named_backbone(self) -> str | None:
        """The backbone, if the user gave it by name."""
        backbone = self._given["backbone"]
        return backbone if isinstance(backbone, str) else None

    @property
    def backbone_name(self) -> str:
        """The backbone's name or import path, or `custom` for a module."""
        return self.family.name

    @property
    def adaptation(self) -> Adaptation | None:
        """What adapting to a site did, if this model came from that."""
        return self.adapted.record if self.adapted else None

    @property
    def data(self) -> EnvData:
        """The attached Trainer's data."""
        data = self._find_data()
        require(data, "Give the Trainer a MultiEnvDataModule, or a dict of DataLoaders.")
        assert data is not None
        return data

    def _find_data(self) -> EnvData | None:
        data = self._adopted or internals.datamodule(self.trainer)
        return data if hasattr(data, "train_sample") else None

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Until there are weights, a placeholder that `fit` replaces in any optimizer."""
        return super().parameters(recurse) if self.built else iter([self._given["placeholder"]])

    def build(
        self, spec: Spec, sample: EnvBatch | None = None, saved: Mapping[str, Any] | None = None
    ) -> None:
        """Make the networks: for training on `sample`, or for the checkpoint `saved` to fill."""
        saved = saved or {}
        self.spec, self.task = spec, task_of(spec)
        self.places = {name: at for at, name in enumerate(spec["train_envs"])}
        self.task.loss = self._given["loss"]
        self.task.balance(self.class_weight, self.threshold)
        self._foreign = saved.get("foreign", False)
        self.family = self.family_for(spec, saved.get("backbone"))
        scaled, width = (
            self.standardize is not False and not self._foreign,
            saved.get("feature_width"),
        )
        self._blueprint = Blueprint(spec, self.family, self.task.outputs, scaled, width)
        self.sample = sample
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(self.seed, "weights"))
            # Networks meet their first rows on the CPU, and the Trainer moves them afterwards.
            own = self.given_backbone
            self.network = self.new_network(None if own is None else own.cpu())
            self.build_extras()
        self.sample = self.members = None
        if saved.get("members"):
            self.members = Members(**saved["members"])

    def family_for(self, spec: Spec, saved: str | None = None) -> Backbone:
        """The user's backbone, or else a checkpoint's, or else the default for these data."""
        chosen = self._given["backbone"]
        if chosen is None:
            chosen = saved or default_backbone(spec)
        family = find_backbone(chosen, self.backbone_args, self._foreign)
        family.expect(spec)
        return family

    def build_extras(self) -> None:
        """Add a method's own modules. `spec`, `task`, `network` and `feature_width` are set."""

    def new_network(self, backbone: nn.Module | None = None) -> Network:
        """A predictor on this backbone, or on a fresh one."""
        if backbone is None:
            backbone = copy.deepcopy(self.given_backbone)
        network = self._blueprint.network(backbone, self.sample)
        assert self._blueprint.width is not None
        self.feature_width = self._blueprint.width
        return network

    def setup(self, stage: str) -> None:
        require(
            self.trainer.precision not in ("16-true", "bf16-true"),
            "True half precision would round targets and penalties. Use bf16-mixed or 16-mixed.",
        )
        data = self._find_data()
        if data and stage != "predict":
            limit = getattr(self.trainer, f"limit_{'test' if stage == 'test' else 'val'}_batches")
            require(
                vars(self.trainer)["fast_dev_run"]
                or vars(self.trainer)["overfit_batches"]  # The data refuse that by its name.
                or limit == 0
                or (limit == 1 and isinstance(limit, float)),
                "Limiting validation or test batches would leave out whole environments. Lower "
                "val_fraction instead.",
            )
        if data and self.built and stage != "fit":
            data.use_spec(self.spec, self.frozen)
            # Other rows are new to all members, so they need no folds.
            folds = self.members.folds if self.members else 0
            data.serve(Serving(folds=folds if folds and data.same_training_rows() else 0))

    def teardown(self, stage: str) -> None:
        self._adopted = None
        self._hands_back = stage == "fit" and internals.returns_state_dict_only(self.trainer)

    def describe_state(self) -> dict[str, Any]:
        """What rebuilds this model, beside its weights."""
        return {
            "format": FORMAT,
            "class": self.class_path(),
            "arguments": dict(self.hparams),
            "backbone": self.backbone_name,
            "foreign": self._foreign,
            "feature_width": self._blueprint.width,
            "members": self.members and self.members.plain(),
            "seed": self.seed,
            "spec": self.spec,
            "scores": dict(self.scores),
            "thresholds": self.task.thresholds,
            "frozen": self.frozen,
            "home": self.home,
            "adapted": self.adapted.plain() if self.adapted else None,
            "profile": self.profile,
        }

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        """Take over what `describe_state` gave, with networks that its weights fit."""
        self.seed, self.scores, self.frozen = saved["seed"], dict(saved["scores"]), saved["frozen"]
        if not self.built or self.spec != saved["spec"] or self._foreign != saved["foreign"]:
            self.build(saved["spec"], saved=saved)
        self.task.restore_thresholds(saved["thresholds"])
        self.home, adapted = saved.get("home"), saved.get("adapted")
        self.adapted = Adapted.restore(adapted).to(self.device) if adapted else None
        self.profile = saved.get("profile", {})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tcri"] = self.describe_state()
        if self._cli_arguments is not None:
            checkpoint["hyper_parameters"] = self._cli_arguments

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)
        self.restore_state(checkpoint["tcri"])
        trainer = internals.attached(self)
        if trainer and trainer.state.fn and (data := self._find_data()):
            data.use_spec(self.spec, self.frozen)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self._hands_back:
            buffer = io.BytesIO()
            torch.save(self.describe_state(), buffer)
            state[_HANDED_BACK] = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Also takes what a spawned process hands back, whose model was built only there."""
        if _HANDED_BACK in state_dict:
            state_dict = dict(state_dict)
            packed = io.BytesIO(state_dict.pop(_HANDED_BACK).numpy().tobytes())
            saved = torch.load(packed, map_location="cpu", weights_only=True)
            vars(self).pop("spec", None)
            self.restore_state(saved)
        return super().load_state_dict(state_dict, *args, **kwargs)
