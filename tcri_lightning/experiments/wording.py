"""Figures in words, alike in the terminal and in reports."""

from collections.abc import Sequence
from typing import Any

from tcri_lightning.core.spec import Label
from tcri_lightning.errors import listing

_METRICS = {"mse": "MSE", "mae": "MAE", "r2": "R²", "auroc": "AUROC", "nll": "NLL"}
_METRICS |= {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
_METRICS |= {"average_precision": "Average precision", "brier": "Brier score"}


def figure(value: float | None) -> str:
    """A number to four digits, or a dash where it is undefined."""
    return "-" if value is None else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"


def metric_text(metric: str) -> str:
    """A metric's name at the start of a caption."""
    return _METRICS.get(metric, metric)


def counts_text(counts: dict[str, Any]) -> str:
    """Classes with their rows and shares, the rarest first if not all are shown."""
    if isinstance(next(iter(counts.values())), dict):
        return listing((f"{name} [{counts_text(each)}]" for name, each in counts.items()), 6)
    total = sum(counts.values()) or 1
    labels = list(counts) if len(counts) <= 12 else sorted(counts, key=counts.__getitem__)
    return listing(f"{label}: {counts[label]:,} ({counts[label] / total:.1%})" for label in labels)


def threshold_text(threshold: float | dict[str, float] | None, classes: Sequence[Label]) -> str:
    """How probabilities become classes. Empty if the likeliest class is predicted."""
    if isinstance(threshold, float) and threshold != 0.5:
        return (
            f"Threshold: {classes[1]} is predicted where its probability is above {threshold:.4g}."
        )
    if not isinstance(threshold, dict) or set(threshold.values()) == {0.5}:
        return ""
    values = listing(f"{name}: {value:.3g}" for name, value in threshold.items())
    if classes:
        return (
            f"Thresholds: {values}. The class that most exceeds its own, as a ratio, is predicted."
        )
    return f"Thresholds: {values}. A label is set where its probability is above its own."
