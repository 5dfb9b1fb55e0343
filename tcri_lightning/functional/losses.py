"""Per-row losses and scores."""

import torch
from torch import Tensor


def losses(outputs: Tensor, y: Tensor) -> Tensor:
    """Each row's squared error or cross-entropy: (..., outputs) and (...) give (...)."""
    if y.is_floating_point():
        return (outputs.squeeze(-1) - y).square()
    return -torch.log_softmax(outputs, -1).gather(-1, y.unsqueeze(-1)).squeeze(-1)


def loss_gradients(outputs: Tensor, y: Tensor) -> Tensor:
    """The gradient of each row's `losses` in its outputs."""
    if y.is_floating_point():
        return 2 * (outputs - y.unsqueeze(-1))
    true = y.unsqueeze(-1) == torch.arange(outputs.shape[-1], device=y.device)
    return torch.softmax(outputs, -1) - true.to(outputs.dtype)


def target_score(outputs: Tensor, y: Tensor) -> Tensor:
    """One number per row, shape (..., 1): the prediction, or the log-odds of the true class."""
    if y.is_floating_point():
        return outputs
    true = y.unsqueeze(-1)
    return outputs.gather(-1, true) - outputs.scatter(-1, true, -torch.inf).logsumexp(-1, True)
