"""A model's arguments that are objects: a backbone, a loss and metrics."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from tcri_lightning.backbones import CUSTOM
from tcri_lightning.errors import require


def plain(value: Any) -> Any:
    """A value as a checkpoint can hold it: code becomes a marker."""
    inside = value.values() if isinstance(value, Mapping) else value
    holds_code = isinstance(value, Mapping | list | tuple) and any(map(callable, inside))
    return CUSTOM if callable(value) or holds_code else value


def own_loss(loss: Any) -> Any:
    """A loss that the model may move between devices."""
    if loss is None or (isinstance(loss, str) and loss == CUSTOM):
        return None
    require(
        callable(loss) and not isinstance(loss, type),
        f"loss is a function of outputs and targets, such as torch.nn.L1Loss(), and not {loss!r}.",
    )
    if isinstance(loss, nn.Module):
        require(not list(loss.parameters()), "A loss with weights of its own needs a subclass.")
        return copy.deepcopy(loss)
    return loss


def own_metrics(metrics: Any) -> dict[str, Metric]:
    """Metrics by name. One without a name gets its class's, as in mean_absolute_error."""
    if metrics is None or (isinstance(metrics, str) and metrics == CUSTOM):
        return {}
    if not isinstance(metrics, Mapping | MetricCollection):
        listed = metrics if isinstance(metrics, list | tuple) else [metrics]
        metrics = {
            re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", type(m).__name__).lower(): m for m in listed
        }
    for name, metric in metrics.items():
        require(isinstance(metric, Metric), f"The metric {name} is not a torchmetrics Metric.")
    return {str(name): metric.clone().cpu() for name, metric in metrics.items()}
