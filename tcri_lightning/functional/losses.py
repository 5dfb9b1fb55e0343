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


def entropy(y: Tensor) -> Tensor:
    """That of the classes' shares among these rows."""
    each: Tensor = torch.special.entr(y.bincount().double() / len(y))
    return each.sum()


def likeliest(logits: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each row's likeliest classes, and merge the others into a last one.

    Args:
        logits: Those of several predictors, (rows, classes, predictors), which rank together.
        y: Shape (rows,).
        count: How many classes to keep.

    Returns:
        The new logits and classes. Then what merging takes from the losses, (rows, predictors).
    """
    top = logits.sum(2).topk(count).indices
    each = top[..., None].expand(-1, -1, logits.shape[2])
    others, hit = logits.scatter(1, each, -torch.inf).logsumexp(1), top == y[:, None]
    rank = hit.byte().argmax(1).where(hit.any(1), count)
    left = (others - logits[torch.arange(len(y)), y]) * (rank == count)[:, None]
    return torch.cat([logits.gather(1, each), others[:, None]], 1), rank, left
