"""What TensorBoard shows beyond single scalars."""

import re
from collections.abc import Collection

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from tcri_lightning.algorithms import Algorithm


def layout(metrics: Collection[str]) -> dict[str, dict[str, list[object]]]:
    """Charts of several series each. A series is a regular expression over tags."""

    def chart(*prefixes: str) -> list[object]:
        return ["Multiline", [f"^{re.escape(prefix)}" for prefix in prefixes]]

    return {
        "Environments and the worst case": {
            f"validation {metric}": chart(f"val/{metric}/env/", f"val/{metric}/worst")
            for metric in metrics
        },
        "The mean and the worst case alone": {
            metric: chart(f"val/{metric}/mean", f"val/{metric}/worst", f"latest/{metric}/")
            for metric in metrics
        },
        "Training": {
            "risks": chart("train/risk/"),
            "penalty": ["Multiline", ["^train/penalty$"]],
            "penalty weight": chart("train/penalty_weight"),
            "invariance gaps": chart("val/gap/"),
        },
    }


class Board(Callback):
    """Puts all environments on one TensorBoard chart, and fills the hparams tab.

    Give the `TensorBoardLogger` `default_hp_metric=False`.
    """

    def __init__(self) -> None:
        self._rates: dict[str, float] = {}

    @staticmethod
    def _loggers(trainer: Trainer) -> list[TensorBoardLogger]:
        return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Algorithm)
        defaults = trainer.optimizers[0].param_groups[0]
        self._rates = {"lr": defaults.get("initial_lr", defaults["lr"])}
        self._rates["weight_decay"] = defaults.get("weight_decay", 0.0)
        for logger in self._loggers(trainer):
            logger.experiment.add_custom_scalars(
                layout([*pl_module.task.metrics, *pl_module.own_metrics])
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Algorithm)
        model = pl_module
        # The tab shows a tag's latest value, which need not be the kept checkpoint's.
        kept = {
            f"selected/{metric}/{key}": value
            for metric, summary in model.scores.get("val", {}).items()
            for key, value in (("mean", summary["mean"]), ("worst", summary["worst"]))
            if value is not None
        }
        used = {"backbone": model.backbone_name, **self._rates}
        settings = {"model": type(model).__name__, "seed": model.seed, **model.hparams, **used}
        settings |= model.outcome.get("settings", {})
        for logger in self._loggers(trainer):
            given = {name: value for name, value in settings.items() if value is not None}
            logger.log_hyperparams(given, kept, step=trainer.global_step)
