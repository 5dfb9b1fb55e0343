"""Keeping float64 off devices that have none, such as Apple's MPS."""

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    """Whether a device can hold such numbers."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def beside_float64(values: Tensor) -> Tensor:
    """A tensor where it is, or on the CPU if its device has no float64. Gradients flow back."""
    return values if has_float64(values.device) else values.cpu()
