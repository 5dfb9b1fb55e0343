"""Empirical risk minimisation."""

from tcri_lightning.algorithms.base import Algorithm


class ERM(Algorithm):
    """Minimises the mean of the training environments' risks: the baseline to beat."""

    fits_only = True
