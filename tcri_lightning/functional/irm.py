"""The IRMv1 penalty of Arjovsky et al. (2019)."""

from torch import Tensor

from tcri_lightning.functional.losses import loss_gradients
from tcri_lightning.functional.precision import full_precision


@full_precision
def irm_penalty(outputs: Tensor, y: Tensor, split_batch: bool = False) -> Tensor:
    """The squared slope of the risk in a multiplier `w` on the outputs, at `w = 1`.

    The slope has a closed form, so no second backward pass is needed: `2 f (f - y)` for squared
    error, and `softmax(f) . f - f[y]` for cross-entropy.

    Args:
        outputs: Shape (..., rows, outputs).
        y: Shape (..., rows).
        split_batch: Multiply the slopes of the even and the odd rows instead of squaring one.
            This estimate is unbiased, and can be negative.

    Returns:
        Shape (...).
    """
    return slope_penalty(outputs, loss_gradients(outputs, y), split_batch)


@full_precision
def slope_penalty(outputs: Tensor, gradients: Tensor, split_batch: bool = False) -> Tensor:
    """`irm_penalty` for any loss, from each row's gradient of it in the outputs."""
    slopes = (gradients * outputs).sum(-1)
    if split_batch:
        return slopes[..., ::2].mean(-1) * slopes[..., 1::2].mean(-1)
    return slopes.mean(-1).square()
