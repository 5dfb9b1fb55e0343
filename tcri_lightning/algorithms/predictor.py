"""The half of every algorithm that does not train: networks, prediction, scores, checkpoints."""

import copy
import inspect
import math
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn

from tcri_lightning.algorithms.network import Front, Gain, Network, feature_width
from tcri_lightning.backbones import build_backbone, default_backbone
from tcri_lightning.errors import require
from tcri_lightning.functional.precision import widen
from tcri_lightning.metrics import EnvRows, Evaluated, Scores, score
from tcri_lightning.migrations import migrate
from tcri_lightning.seeds import derive, run_seed
from tcri_lightning.tasks import Task
from tcri_lightning.types import FORMAT, EnvBatch, EnvData, Spec, Split

CUSTOM = "custom"
"""Stands in the hyperparameters for a backbone that was given as a module."""


class Predictor(LightningModule):
    """Builds its networks when it meets its data or its checkpoint, so nobody types sizes.

    Args:
        backbone: linear, mlp, cnn, timm/<name>, or the import path of your own nn.Module. By
            default mlp for tables, linear for frozen features, cnn for images up to 64 pixels a
            side, and a pretrained ResNet-18 for larger image files.
        backbone_args: Arguments of the backbone, such as width, depth and dropout for mlp.
    """

    spec: Spec
    task: Task
    network: Network
    feature_width: int

    def __init__(
        self, backbone: str | nn.Module | None = None, backbone_args: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        frame = inspect.currentframe()
        assert frame is not None
        # Only the outermost constructor's arguments are sure to rebuild a subclass.
        arguments = collect_init_args(frame, [], classes=(Predictor,))[-1]
        plain = {k: CUSTOM if isinstance(v, nn.Module) else v for k, v in arguments.items()}
        self.save_hyperparameters(plain, logger=False)
        require(
            backbone is None or isinstance(backbone, str | nn.Module),
            f"backbone is a name, an import path or an instance of nn.Module, not {backbone!r}.",
        )
        given = isinstance(backbone, nn.Module)
        require(not (given and backbone_args), "backbone_args cannot change a ready-made module.")
        require(
            backbone != CUSTOM,
            "This model was trained on a network given as a module. Load it from Python with a "
            "new one: tcri_lightning.load(run, backbone=MyNetwork()). If you trust the run's "
            "config.yaml and it names the network, give that file as --config.",
        )
        # In a list, the module is not registered a second time.
        self._given = [backbone] if isinstance(backbone, nn.Module) else []
        self.backbone_name = backbone if isinstance(backbone, str) else CUSTOM if given else ""
        self.backbone_args = backbone_args or {}
        self.seed = run_seed()
        self.collected = EnvRows()
        self.scores: dict[Split, Scores] = {}
        """Each split's latest scores. After `fit`, `val` describes the weights that were kept."""
        self.frozen: dict[str, Tensor] = {}
        """The weights of the data's frozen backbone, kept so that restoring downloads nothing."""
        self.outcome: dict[str, Any] = {}
        """What training decided, as plain data: it is saved in checkpoints and results."""

    @classmethod
    def class_path(cls) -> str:
        """The name under which checkpoints know this class."""
        public = cls.__module__.startswith(f"{__package__}.")
        return f"{__package__ if public else cls.__module__}.{cls.__qualname__}"

    @property
    def given_backbone(self) -> nn.Module | None:
        """The backbone, if it was given as a module."""
        return self._given[0] if self._given else None

    @property
    def data(self) -> EnvData:
        """The attached Trainer's DataModule."""
        data = getattr(self.trainer, "datamodule", None)
        require(
            hasattr(data, "train_sample"),
            "Give the Trainer a MultiEnvDataModule, as in trainer.fit(model, FromDatasets(...)).",
        )
        return cast(EnvData, data)

    def build(self, spec: Spec, sample: EnvBatch | None = None) -> None:
        """Make the networks: for training on `sample`, or without one for a checkpoint to fill."""
        self.spec, self.task = spec, Task(spec)
        self.backbone_name = self.backbone_name or default_backbone(spec)
        self._sample = sample
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(self.seed, "weights"))
            self.network = self.new_network()
            self.build_extras()
        self._sample = None

    def build_extras(self) -> None:
        """Add a method's own modules. `spec`, `task`, `network` and `feature_width` are set."""

    def new_network(self) -> Network:
        """A freshly initialised predictor."""
        shape, sample, name = self.spec["input_shape"], self._sample, self.backbone_name
        if self._given:
            backbone = copy.deepcopy(self._given[0]) if hasattr(self, "network") else self._given[0]
        else:
            outputs = self.task.outputs
            backbone = build_backbone(name, self.backbone_args, shape, outputs, sample is not None)
        front: nn.Module = nn.Identity()
        if len(shape) == 1 and name in ("linear", "mlp"):
            front = Front(shape[0])
            if sample is not None:
                front.fit(sample.x, whiten=name == "linear")
        dtype = torch.long if self.spec["inputs"].get("integers") else torch.get_default_dtype()
        self.feature_width = feature_width(backbone, torch.zeros(2, *shape, dtype=dtype))
        head = Gain() if name == "linear" else nn.Linear(self.feature_width, self.task.outputs)
        return Network(front, backbone, head)

    def sample_size(self, values: int = 2**24) -> int:
        """How many training rows to look at outside the training loop."""
        return min(20_000, values // math.prod(self.data.spec["input_shape"]))

    def setup(self, stage: str) -> None:
        require(
            self.trainer.precision not in ("16-true", "bf16-true"),
            "True half precision would round targets and penalties. Use bf16-mixed or 16-mixed.",
        )
        if stage == "predict":
            return
        limit = getattr(self.trainer, f"limit_{'test' if stage == 'test' else 'val'}_batches")
        require(
            vars(self.trainer)["fast_dev_run"]
            or limit == 0
            or (limit == 1 and isinstance(limit, float)),
            "Limiting validation or test batches would leave out whole environments. Lower "
            "val_fraction instead.",
        )
        if hasattr(self, "spec"):
            self.data.use_spec(self.spec, self.frozen)
        elif stage == "fit":
            flat = len(self.data.spec["input_shape"]) == 1
            self.build(self.data.spec, self.data.train_sample(self.sample_size() if flat else 0))
            self.frozen = self.data.frozen

    def forward(self, x: Tensor) -> Tensor:
        """Predictions in the target's units, shape (rows,), or probabilities, (rows, classes)."""
        return self.task.decode(widen(self.network(x)))

    def predict_step(self, batch: Tensor | EnvBatch, batch_idx: int = 0) -> Tensor:
        x = batch if isinstance(batch, Tensor) else batch[0]
        return self.task.decode(self.network(x).cpu().double())

    def evaluate(self, x: Tensor) -> Tensor:
        """The outputs to collect in validation and testing."""
        outputs: Tensor = self.network(x)
        return outputs

    def validation_step(self, batch: EnvBatch, batch_idx: int = 0) -> None:
        require(hasattr(self, "spec"), "This model is untrained. Fit it, or load a run.")
        self.collected.update(widen(self.evaluate(batch.x)), batch.y, batch.env)

    def test_step(self, batch: EnvBatch, batch_idx: int = 0) -> None:
        self.validation_step(batch)

    def take_rows(self) -> Evaluated:
        """All ranks' outputs since the last call."""
        rows: Evaluated = self.collected.compute()
        self.collected.reset()
        return rows

    def on_validation_epoch_end(self) -> None:
        self.report("val", self.take_rows())

    def on_test_epoch_end(self) -> None:
        self.report("test", self.take_rows())

    def report(self, split: Split, rows: Evaluated) -> None:
        """Score a split and log it."""
        self.scores[split] = score(rows, self.task, self.data.env_names(split))
        for metric, summary in self.scores[split].items():
            values = {f"env/{name}": value for name, value in summary["envs"].items()}
            values |= {"mean": summary["mean"], "worst": summary["worst"]}
            self.log_values({f"{split}/{metric}/{key}": value for key, value in values.items()})

    def log_values(self, values: dict[str, float | None]) -> None:
        """Log the defined ones among values that every rank already agrees on."""
        self.log_dict({key: value for key, value in values.items() if value is not None})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tcri"] = {
            "format": FORMAT,
            "class": self.class_path(),
            "backbone": self.backbone_name,
            "seed": self.seed,
            "spec": self.spec,
            "outcome": self.outcome,
            "scores": self.scores,
            "frozen": self.frozen,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)
        saved = checkpoint["tcri"]
        self.seed, self.outcome, self.scores = saved["seed"], saved["outcome"], saved["scores"]
        self.frozen = saved["frozen"]
        migrated = saved["spec"].get("migrated")
        if not hasattr(self, "spec") or (migrated and self.spec != saved["spec"]):
            self.backbone_name = self.backbone_name or saved["backbone"]
            self.build(saved["spec"])
        stages = ("fit", "validate", "test") if migrated else ("validate", "test")
        if self._trainer is not None and self.trainer.state.fn in stages:
            self.data.use_spec(self.spec, self.frozen)
