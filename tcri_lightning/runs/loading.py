"""A checkpoint as its LightningModule, without importing anything that it names."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.backbones import CUSTOM, is_import_path
from tcri_lightning.errors import UserError, require
from tcri_lightning.runs.checkpoints import find_checkpoint, read_checkpoint


def _imported(path: str, kind: type[Any]) -> Any:
    """The class at an import path, if the program has already imported it."""
    module, _, name = path.rpartition(".")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    option = "--model" if kind is Algorithm else "--model.backbone"
    require(
        isinstance(found, type) and issubclass(found, kind),
        f"The checkpoint needs the class {path}, and loading imports nothing by itself. If you "
        f"trust it, add {option} {path} to the command. From Python, import {module} first.",
    )
    return found


def load(run: str | Path, backbone: nn.Module | None = None, **given: Any) -> Algorithm:
    """The trained model of a run folder or a checkpoint, on the CPU and in evaluation mode.

    Nothing is downloaded or imported. Import your own method or backbone class beforehand.

    Args:
        run: The run folder, or a checkpoint file.
        backbone: A new instance of the network, if the model was given one as a module.
        given: The model's `loss`, to train on, its `metrics`, to have them reported again, and
            another `threshold` to decide by.
    """
    path = find_checkpoint(run)
    checkpoint = read_checkpoint(path)
    try:
        saved = checkpoint["tcri"]
        arguments = saved["arguments"] | given
        name = arguments.get("backbone") or saved["backbone"]
        if is_import_path(name):
            _imported(name, nn.Module)
        if backbone is not None:
            require(name == CUSTOM, f"This model builds its own backbone, {name}.")
            arguments["backbone"] = backbone
        model: Algorithm = _imported(saved["class"], Algorithm)(**arguments)
        model.on_load_checkpoint(checkpoint)
        require(
            given.get("threshold") != "balanced" or saved["thresholds"] == model.task.thresholds,
            "A balanced threshold is fitted in training. Give a number, or train a new run.",
        )
        model.load_state_dict(checkpoint["state_dict"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} does not fit its model: {str(error)[:400]}") from error
    return model.eval()
