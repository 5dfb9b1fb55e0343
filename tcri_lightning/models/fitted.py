"""What predicting needs of a trained model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.backbones import CUSTOM, find_backbone, is_import_path
from tcri_lightning.core.coverage import Coverage
from tcri_lightning.core.results import Calibration
from tcri_lightning.core.spec import Spec
from tcri_lightning.core.tasks import Task, task_of
from tcri_lightning.models.adapted import Adapted, Whole, own_readers
from tcri_lightning.models.blueprint import Blueprint
from tcri_lightning.models.network import Front, Network
from tcri_lightning.shift.adapter import SHIFTING
from tcri_lightning.shift.novelty import Novelty

OURS = "tcri_lightning.algorithms."


@dataclass(frozen=True)
class Fitted:
    """A trained model's predicting side. `Algorithm` describes the fields that it shares.

    Attributes:
        module: All that `step` runs, for moving it between devices.
        step: From a batch of inputs on that module's device, to decoded outputs on the CPU.
        dropped: The columns that training left out.
    """

    module: nn.Module
    step: Callable[[Tensor], Tensor]
    network: Network
    spec: Spec
    task: Task
    frozen: dict[str, Tensor]
    profile: dict[str, Any]
    adapted: Adapted | None
    novelty: Novelty | None
    calibration: Calibration | None
    dropped: Sequence[str]

    @property
    def device(self) -> torch.device:
        """Where the network is."""
        return self.network.temperature.device

    def coverage(self, level: float) -> Coverage:
        """Intervals or sets: from an adapted site's labels if they suffice, or else training's."""
        if self.adapted and self.adapted.calibration:
            own = Coverage(self.task, self.adapted.calibration, level)
            if own.vouched or not self.calibration:
                return own
        changed = bool(self.adapted and self.adapted.record.used)
        return Coverage(self.task, self.calibration, level, changed)

    @torch.no_grad()
    def novelty_of(self, x: Tensor) -> Tensor | None:
        """Each row's distance from the training rows, where 1 is usual, on the CPU."""
        if self.novelty is None:
            return None
        return self.novelty.of(self.network.front(x.to(self.device)).cpu())

    @classmethod
    def restore(cls, checkpoint: Mapping[str, Any]) -> "Fitted | None":
        """A checkpoint's predicting side, or None if only its method's class can build that.

        That is so for the user's classes, and where a method has rearranged its network.
        """
        saved, weights = checkpoint["tcri"], checkpoint["state_dict"]
        spec, arguments, outcome = saved["spec"], saved["arguments"], saved["outcome"]
        name = arguments.get("backbone") or saved["backbone"]
        if not saved["class"].startswith(OURS) or name == CUSTOM or is_import_path(name):
            return None
        task = task_of(spec)
        task.balance(arguments.get("class_weight"), arguments.get("threshold"))
        task.restore_thresholds(saved["thresholds"])
        family = find_backbone(name, arguments.get("backbone_args") or {}, saved["foreign"])
        family.expect(spec)
        standardize = arguments.get("standardize") is not False and not saved["foreign"]
        with torch.random.fork_rng(devices=[]):
            blueprint = Blueprint(spec, family, task.outputs, standardize, saved["feature_width"])
            network = blueprint.network()
        network.centre = task.centre().to(network.centre)
        if not _fill(network, weights, "network."):
            return None
        adapted = Adapted.restore(saved["adapted"]) if saved.get("adapted") else None
        whole: nn.Module = network
        if adapted and adapted.adapter:
            readers = own_readers(network)
            if SHIFTING in adapted.adapter.reads:
                # Where the inputs were divided, the signal is the dropped part of them.
                readers[SHIFTING] = Front(spec["input_shape"][0])
                divided = outcome.get("division")
                if not (divided and _fill(readers[SHIFTING], weights, "specific.front.")):
                    return None
            whole = Whole(network, adapted.adapter, readers)
        return cls(
            whole.eval(),
            lambda x: task.decode(whole(x).cpu().double()),
            network,
            spec,
            task,
            saved["frozen"],
            saved.get("profile", {}),
            adapted,
            Novelty(**saved["novelty"]) if saved.get("novelty") else None,
            saved["calibration"] and Calibration(**saved["calibration"]),
            outcome.get("verdict", {}).get("dropped", []),
        )


def _fill(module: nn.Module, weights: Mapping[str, Tensor], prefix: str) -> bool:
    """Load the weights under a prefix, and say whether they are exactly the module's."""
    own = {
        key.removeprefix(prefix): each for key, each in weights.items() if key.startswith(prefix)
    }
    try:
        module.load_state_dict(own)
    except RuntimeError:
        return False
    return True
