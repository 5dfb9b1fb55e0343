"""Predicting and scoring with a model's networks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms.builder import Builder
from tcri_lightning.core.batches import EnvBatch, FoldBatch, Parts, fold_of, unpack
from tcri_lightning.core.results import Scores
from tcri_lightning.core.scores import score
from tcri_lightning.core.spec import Split
from tcri_lightning.errors import require
from tcri_lightning.functional.precision import widen
from tcri_lightning.models.adapted import Whole, own_readers
from tcri_lightning.models.network import Network
from tcri_lightning.shift.adapting import Signal
from tcri_lightning.training import loaders


class Predictor(Builder):
    """Predicts, and scores each environment in validation and testing."""

    def forward(self, x: Any) -> Tensor:
        """Predictions in the target's units, shape (rows,), or probabilities, (rows, classes).

        Several targets have a column each.
        """
        return self.task.decode(widen(self.adapt_outputs(self.network(x), x)))

    def readers(self) -> dict[str, nn.Module]:
        """What an adapter may read of the inputs, beside the stable outputs."""
        return own_readers(self.network)

    def shifting_signal(self) -> Signal | None:
        """What the predictor leaves out because it shifts. `readers` then has a reader of it."""
        return None

    def adapt_outputs(self, stable: Tensor, x: Any) -> Tensor:
        """`network`'s outputs on some inputs, as any adaptation changes them."""
        if self.adapted is None or self.adapted.adapter is None:
            return stable
        outputs: Tensor = self.adapted.adapter(stable, x, self.readers())
        return outputs

    def whole_network(self) -> nn.Module:
        """All that lies between the inputs and the outputs: `network`, and any adaptation."""
        if self.adapted is None or self.adapted.adapter is None:
            return self.network
        return Whole(self.network, self.adapted.adapter, self.readers())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        loaders.move_own_batches(self)

    def _require_built(self) -> None:
        require(self.built, "This model is untrained. Fit it, or load a run.")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        self._require_built()
        ours = isinstance(batch, EnvBatch | FoldBatch)
        x = batch.x if ours else self._unpack(batch, labelled=False)[0]
        outputs = self.adapt_outputs(self.held_out(self.network, x, fold_of(batch)), x)
        return self.task.decode((outputs[batch.env >= 0] if ours else outputs).cpu().double())

    def held_out(self, network: Network, x: Any, fold: Tensor | None) -> Tensor:
        """A network's outputs. Cross-fitted rows get those of the members that left them out."""
        if fold is not None and self.members is not None and self.members.folds:
            return self.members.held_out(network, x, fold)
        outputs: Tensor = network(x)
        return outputs

    def _unpack(self, batch: Any, labelled: bool = True) -> tuple[Any, Any]:
        """A user's own batch, with its inputs as the network takes them."""
        x, y = (batch, None) if isinstance(batch, Parts) else unpack(batch, labelled)
        shape = self.spec["input_shape"]
        if shape and isinstance(x, Mapping):
            # Collating has made tensors of a sample's other entries too, such as its number.
            fitting = [v for v in x.values() if list(getattr(v, "shape", [0])[1:]) == shape]
            require(len(fitting) == 1, f"A batch must have one input of shape {['rows', *shape]}.")
            [x] = fitting
        if isinstance(x, Tensor) and x.dtype == torch.float64:
            x = x.to(self.dtype)
        return x[:, None] if isinstance(x, Tensor) and x.ndim == 1 else x, y

    def _env_batch(self, batch: Any, loader: int) -> EnvBatch:
        """A user's own loader is one environment, and its targets are in their own labels."""
        if isinstance(batch, EnvBatch | FoldBatch):
            return EnvBatch(*batch)
        x, y = self._unpack(batch)
        y = y.flatten() if y[0].numel() == 1 else y
        indexed = any(isinstance(label, str) for label in self.task.classes)
        y = y.long() if indexed else self.task.prepare(y, None)
        return EnvBatch(x, y, torch.full([len(y)], loader, device=self.device))

    def evaluate(self, rows: EnvBatch, fold: Tensor | None) -> Tensor:
        """The outputs to collect in validation and testing, with the predictor's first."""
        stable = self.held_out(self.network, rows.x, fold)
        # Validation rows are of the training sites, to which no adaptation applies.
        return self.adapt_outputs(stable, rows.x) if self.trainer.testing else stable

    def predicting(self, outputs: Tensor) -> Tensor:
        """The predictor's part of what `evaluate` gave."""
        return outputs

    def validation_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """Collect a batch's outputs. Callbacks get its `loss`, `predictions`, `y` and `env`."""
        self._require_built()
        rows = self._env_batch(batch, dataloader_idx)
        outputs, y, env = widen(self.evaluate(rows, fold_of(batch))), rows.y, rows.env
        self.collected.update(outputs, y, env)
        outputs, known = self.predicting(outputs), self.task.known(y)
        encoded = self.task.encode(y[known], outputs.dtype).to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            loss = self.task.risks(outputs[None, known], encoded[None])[0]
        return {"loss": loss, "predictions": self.task.decode(outputs), "y": y, "env": env}

    def test_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    def take_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """All ranks' outputs, targets and environments since the last call."""
        rows: tuple[Tensor, Tensor, Tensor] = self.collected.compute()
        self.collected.reset()
        return rows

    def on_validation_epoch_end(self) -> None:
        self._report("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._report("test", self.trainer.test_dataloaders)

    def score_rows(
        self, outputs: Tensor, y: Tensor, env: Tensor, names: list[str], split: Split | None
    ) -> Scores:
        """Score each environment, and each group if these are all rows of a split of our data."""
        known = self.data.attributes(split) if split else None
        known = known if known and len(known.codes) == len(y) else None
        return score(outputs, y, env, self.task, names, self.own_metrics, known)

    def _report(self, split: Split, served: Any) -> None:
        names = loaders.env_names(served, split)
        ours = self._find_data() is not None and names == self.data.env_names(split)
        self.scores[split] = self.score_rows(*self.take_rows(), names, split if ours else None)
        self.log_dict(defined(tags(self.prefix(split), self.scores[split])))

    def prefix(self, split: Split) -> str:
        """What loggers show a split's scores under."""
        adapted = split == "test" and self.adaptation and self.adaptation.used
        return "adapted/test" if adapted else split


def defined(values: Mapping[str, float | None]) -> dict[str, float]:
    """The values that can be logged."""
    return {key: float(value) for key, value in values.items() if value is not None}


def tags(prefix: str, scores: Scores, envs: bool = True) -> dict[str, float | None]:
    """Scores under the names that loggers show."""
    found: dict[str, float | None] = {}
    for metric, summary in scores.items():
        values = {f"env/{name}": value for name, value in summary["envs"].items() if envs}
        values |= {"mean": summary["mean"], "worst": summary["worst"]}
        found |= {f"{prefix}/{metric}/{key}": value for key, value in values.items()}
    return found
