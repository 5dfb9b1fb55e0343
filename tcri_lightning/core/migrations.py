"""Bringing what an earlier release stored up to the current format."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from tcri_lightning.core.spec import FORMAT, FORMULA_ERRORS, MISSING
from tcri_lightning.errors import require


def check_format(version: object, source: object) -> None:
    """Refuse a file that a later release wrote."""
    require(
        version in range(1, FORMAT + 1),
        f"{source} has format {version}, and this release reads formats up to {FORMAT}. It is "
        "from a newer release: upgrade tcri-lightning.",
    )


def _from_1(checkpoint: dict[str, Any]) -> None:
    """Such a model learned from codes and far values as numbers, so it still gets them."""
    saved = checkpoint["tcri"]
    spec = saved["spec"] = copy.deepcopy(saved["spec"])
    saved["arguments"] = dict(checkpoint.get("hyper_parameters", {}))
    saved |= {"finished": "selection" in saved["outcome"], "validated": None, "live": None}
    # Only a backbone that was given by its short name had its inputs standardised.
    saved |= {"foreign": saved["backbone"] not in ("linear", "mlp"), "feature_width": None}
    saved["thresholds"] = saved["calibration"] = None
    saved["best"] = {
        name: kept | {"improved": 0, "weights": kept["weights"] | {"temperature": torch.ones(())}}
        for name, kept in saved["best"].items()
    }
    weights = checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
    for name in {key.partition(".")[0] for key in weights} & {"network", "specific", "rival"}:
        weights[f"{name}.temperature"] = torch.ones(())
    spec |= {"screened": False, "target_limits": [], "migrated": True}
    if spec["inputs"]["kind"] == "table":
        levels = {level for c in spec["inputs"]["columns"] for level in c.get("levels", [])}
        errors = [error for error in FORMULA_ERRORS if error.lower() not in levels]
        spec["inputs"] |= {"missing": [*MISSING, *errors], "group": None, "filled": []}
        for column in spec["inputs"]["columns"]:
            column["closed"] = False


_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_1}


def migrate(checkpoint: dict[str, Any], source: object = "The checkpoint") -> None:
    """Change a checkpoint of any earlier format into one of the current format."""
    saved = checkpoint["tcri"] = copy.copy(checkpoint["tcri"])
    check_format(saved["format"], source)
    for version in range(saved["format"], FORMAT):
        _STEPS[version](checkpoint)
        saved["format"] = version + 1
