"""Which scalars get a chart, and which share one."""

import re
from collections.abc import Iterable

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.algorithms.chooser import MAX_LOGGED_ENVS

FEW_ENVS = 6
"""Up to so many environments each have a series of every metric."""
MAX_ENVS = MAX_LOGGED_ENVS
"""Up to so many each have a series of the main metric and of the user's own."""
MAX_PARTS = 12
"""The most scores of single classes or targets that get series."""


def whole_metrics(model: Algorithm) -> list[str]:
    """The metrics that cover all classes or targets, from the main one on."""
    return list(dict.fromkeys([model.task.main_metric, *model.task.metrics, *model.own_metrics]))


def group_metric(metrics: Iterable[str]) -> str:
    """The score of an attribute's groups, given a task's metrics."""
    return f"group_{next(iter(metrics))}"


def _parts(model: Algorithm) -> list[str]:
    return [metric for metric in model.task.higher_is_better() if metric not in model.task.metrics]


def _by_env(model: Algorithm, envs: int) -> list[str]:
    """The metrics of which each environment has a series."""
    if envs <= FEW_ENVS:
        return whole_metrics(model)
    return [model.task.main_metric, *model.own_metrics] if envs <= MAX_ENVS else []


def hidden(model: Algorithm, envs: int) -> tuple[str, ...]:
    """The starts of the tags that would crowd the board of so many environments."""
    parts, shown = _parts(model), _by_env(model, envs)
    ends = [f"{metric}/env/" for metric in whole_metrics(model) if metric not in shown]
    ends.append(f"{group_metric(model.task.metrics)}/env/")
    if len(parts) > MAX_PARTS:
        ends += [f"{metric}/" for metric in parts]
    elif envs > FEW_ENVS:
        ends += [f"{metric}/env/" for metric in parts]
    splits = ("val", "latest", "selected", "test", "adapted/test")
    starts = [f"{split}/{end}" for split in splits for end in ends]
    return (*starts, "train/risk/env/") if envs > FEW_ENVS else tuple(starts)


def layout(model: Algorithm, envs: int, grouped: bool) -> dict[str, dict[str, list[object]]]:
    """Charts of several series each. A series is a regular expression over tags."""

    def chart(*prefixes: str) -> list[object]:
        return ["Multiline", [f"^{re.escape(prefix)}" for prefix in prefixes]]

    groups = [group_metric(model.task.metrics)] if grouped else []
    sections = {
        "Environments and the worst case": {
            f"validation {metric}": chart(f"val/{metric}/env/", f"val/{metric}/worst")
            for metric in _by_env(model, envs)
        },
        "The mean and the worst case alone": {
            metric: chart(f"val/{metric}/mean", f"val/{metric}/worst", f"latest/{metric}/")
            for metric in [*groups, *whole_metrics(model)]
        },
        "Training": {"risks": chart("train/risk/"), "invariance gaps": chart("val/gap/")},
    }
    if not model.fits_only or len(model.networks()) > 1:
        sections["Training"] |= {
            "penalty": ["Multiline", ["^train/penalty$"]],
            "penalty weight": chart("train/penalty_weight"),
        }
    return {title: charts for title, charts in sections.items() if charts}
