"""The ways of adapting to a site, in the order in which they build on each other."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from tcri_lightning.core.coverage import MIN_LABELS
from tcri_lightning.core.outputs import Outputs
from tcri_lightning.core.tasks import Task
from tcri_lightning.progress import working
from tcri_lightning.shift.adapter import OUTPUTS, Readings, Step
from tcri_lightning.shift.correcting import correct
from tcri_lightning.shift.prevalence import correct_prevalence
from tcri_lightning.shift.relearning import Overlap, Trace, relearn

NOT_KEPT = "an earlier release trained this run, and kept no summary for it. Train it again"


class Home(TypedDict):
    """The stable predictor in the training sites, which count equally, as they do in training.

    Attributes:
        noise: For one number a row, the variance of its errors within a site.
        shares: For one class a row, each class's share.
    """

    noise: float
    shares: list[float]


def describe_home(validation: Outputs) -> Home:
    """Summarise a predictor's validation rows."""
    task, home = validation.task, Home(noise=0.0, shares=[])
    if not one_target(task):
        return home
    rows = validation.subset(validation.usual())
    sizes = rows.env.bincount().double()
    if task.regression:
        errors = (rows.values[:, 0] - rows.y).double()
        errors = errors - (rows.env.bincount(errors) / sizes)[rows.env]
        variances = rows.env.bincount(errors.square()) / (sizes - 1)
        home["noise"] = float(variances[sizes > 1].mean().nan_to_num())
    else:
        counts = rows.y.bincount(1 / sizes[rows.env], task.outputs).clamp_min(0.5 / sizes.max())
        home["shares"] = (counts / counts.sum()).tolist()
    return home


def one_target(task: Task) -> bool:
    """Whether a row has one number or one class."""
    return bool(task.classes) or (task.regression and task.outputs == 1)


class Signal(NamedTuple):
    """A signal that shifts, and that the stable predictor leaves out.

    Attributes:
        subject: Its name in a sentence.
        divided: Whether it is some of the flat inputs, and not a branch's outputs.
        overlap: If so, what it read of the other inputs in training.
        trace: If not, what the stable predictor still takes from it.
    """

    subject: str
    divided: bool = False
    overlap: Overlap | None = None
    trace: Trace | None = None


class Site(NamedTuple):
    """A new site's rows, in random order, with the positions and encoded targets of some."""

    readings: Readings
    labelled: Tensor
    y: Tensor


@working("Adapting")
def find_steps(
    site: Site,
    task: Task,
    home: Home | None,
    signal: Signal | None,
    prevalence: bool,
    codes: Sequence[int] = (),
) -> dict[str, Step]:
    """Try whatever the model and the rows allow.

    Args:
        site: The rows.
        task: Without class weights or a user's loss.
        home: What training kept, unless an earlier release did it.
        signal: What the model leaves out, if anything.
        prevalence: Whether to correct the classes' shares.
        codes: The flat inputs that are no quantities.

    Returns:
        Those of `prevalence`, `relearning` and `labels` that were tried.
    """
    steps: dict[str, Step] = {}
    outputs = site.readings[OUTPUTS]
    if prevalence:
        step = Step(f"Did not correct the prevalence: {NOT_KEPT}.")
        if home:
            step = correct_prevalence(outputs, outputs.new_tensor(home["shares"]), task.classes)
        steps["prevalence"] = _unless_refuted(step, outputs, site, task, "a corrected prevalence")
        outputs = outputs + steps["prevalence"].added(site.readings)
    if signal:
        step = _relearn({**site.readings, OUTPUTS: outputs}, task, home, signal)
        steps["relearning"] = _unless_refuted(step, outputs, site, task, signal.subject)
        outputs = outputs + steps["relearning"].added(site.readings)
    if len(site.labelled):
        steps["labels"] = correct(site.readings, outputs, site.labelled, site.y, task, codes)
    return steps


def _relearn(readings: Readings, task: Task, home: Home | None, signal: Signal) -> Step:
    kept = f"Did not relearn the use of {signal.subject}:"
    if not one_target(task):
        return Step(f"{kept} with several targets, that takes labels.")
    if (task.regression and not home) or (signal.divided and not signal.overlap):
        return Step(f"{kept} {NOT_KEPT}.")
    removal = signal.trace.removal() if signal.trace else Step("")
    cleaned = {**readings, OUTPUTS: readings[OUTPUTS] + removal.added(readings)}
    step = relearn(cleaned, task, home["noise"] if home else 0.0, signal.overlap, signal.subject)
    return step.after(removal)


def _unless_refuted(step: Step, before: Tensor, site: Site, task: Task, subject: str) -> Step:
    """A step that took no labels, unless the labelled rows show that it does harm."""
    if step.bias is None or len(site.labelled) < MIN_LABELS:
        return step
    pair = torch.stack([before, before + step.added(site.readings)])[:, site.labelled]
    if task.regression:
        # An offset is for the labels to mend, and would only blur the comparison.
        pair = pair + (site.y[:, None] - pair).mean(1, keepdim=True)
    harm = task.losses(pair[1], site.y) - task.losses(pair[0], site.y)
    if harm.mean() > harm.std() / len(harm) ** 0.5:
        return Step(f"Did not use {subject}: the labelled rows show that it would do harm.")
    return step
