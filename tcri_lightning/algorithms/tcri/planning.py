"""Which schedule the user's settings and the training rows call for."""

from typing import TYPE_CHECKING

from tcri_lightning.algorithms.tcri import recipe as recipes
from tcri_lightning.algorithms.tcri.joint import Joint
from tcri_lightning.algorithms.tcri.marked import Marked
from tcri_lightning.algorithms.tcri.schedule import Pooled, Schedule
from tcri_lightning.algorithms.tcri.split import Split
from tcri_lightning.algorithms.tcri.staged import Staged
from tcri_lightning.core.batches import EnvBatch
from tcri_lightning.errors import require
from tcri_lightning.shift.search import Finding

if TYPE_CHECKING:
    from tcri_lightning.algorithms.tcri.module import TCRI

SCHEDULES: dict[str, type[Schedule]] = {
    kind.name: kind for kind in (Split, Marked, Joint, Staged, Pooled)
}


def plan(model: "TCRI", sample: EnvBatch) -> Finding | None:
    """Settle a model's schedule and settings, and return the division if it is `split`."""
    name = model.fixed_schedule()
    seeks = name == "marked" or not (name or model.spec.get("migrated"))
    model.marks, model.shortcuts = Marked(model).search() if seeks else (None, [])
    require(
        model.marks or name != "marked",
        "No marks were found whose agreement with the class differs between sites, so schedule "
        "marked cannot be used. It takes images of one class each. Leave schedule unset.",
    )
    name = "marked" if model.marks else name
    found = Split(model).search(sample) if name in (None, "split") else None
    model.search = found.figures() if found else None
    division = model.division = None
    if found and found.divides:
        name, division = "split", found
    elif found and not name and model.given.get("choose", True):
        name = "pooled" if Split(model).rules_out_branches(found) else None
    require(
        division or name != "split",
        "No inputs were found whose removal ends a shift between sites, so schedule split "
        "cannot be used. Leave schedule unset.",
    )
    name = name or ("staged" if model.task.classes else "joint")
    steps = model.data.steps
    require(model.given.get("stage_steps", 0) < steps, f"stage_steps must be below {steps}.")
    defaults = SCHEDULES[name](model).defaults(steps) | {"schedule": name}
    model.settings = recipes.resolve(model.recipe, model.given, defaults)
    return division
