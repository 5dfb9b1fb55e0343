"""Formulas on tensors. Nothing here needs a Trainer, and only torch is imported.

Leading dimensions are batch dimensions, normally one per environment. Integer targets are class
indices; floating-point targets are regression targets.
"""

from tcri_lightning.functional.alignment import (
    coral,
    gradient_variances,
    head_variances,
    loss_mmd,
    mmd,
)
from tcri_lightning.functional.class_kernels import class_hsic
from tcri_lightning.functional.conditional import (
    conditional_covariance,
    residuals,
    squared_partial_correlation,
    target_design,
)
from tcri_lightning.functional.directions import mean_shift_directions, noise_shift_directions
from tcri_lightning.functional.gap import Gap, chi_squared_limit, invariance_gap
from tcri_lightning.functional.irm import irm_penalty, slope_penalty
from tcri_lightning.functional.kernels import hsic, median_distance, random_feature_hsic
from tcri_lightning.functional.losses import loss_gradients, losses, target_score

__all__ = [
    "Gap",
    "chi_squared_limit",
    "class_hsic",
    "conditional_covariance",
    "coral",
    "gradient_variances",
    "head_variances",
    "hsic",
    "invariance_gap",
    "irm_penalty",
    "loss_gradients",
    "loss_mmd",
    "losses",
    "mean_shift_directions",
    "median_distance",
    "mmd",
    "noise_shift_directions",
    "random_feature_hsic",
    "residuals",
    "slope_penalty",
    "squared_partial_correlation",
    "target_design",
    "target_score",
]
