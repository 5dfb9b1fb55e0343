"""Several ridge or logistic regressions at once, each on its own weighting of the rows."""

import torch
from torch import Tensor

from tcri_lightning.core.tasks import Task

MAX_WHITENED = 512
STEPS = 25


@torch.enable_grad()
def fit_lines(
    x: Tensor, y: Tensor, weights: Tensor, task: Task, ridge: float
) -> tuple[Tensor, Tensor]:
    """For each row of `weights`, minimise the weighted loss plus `ridge` times the squared slopes.

    Returns:
        Slopes (inputs, lines * outputs) and intercepts (lines * outputs).
    """
    lines, mean, size = len(weights), x.mean(0), x.shape[1]
    x, basis = x - mean, None
    if size <= MAX_WHITENED:
        values, vectors = torch.linalg.eigh(x.double().T @ x.double() / len(x))
        basis = (vectors * (values.clamp_min(0) + ridge).rsqrt()).to(x)
    free = x.new_zeros(size + 1, lines * task.outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [free], max_iter=STEPS, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def slopes() -> Tensor:
        return free[:-1] if basis is None else basis @ free[:-1]

    def objective() -> Tensor:
        optimizer.zero_grad()
        now = slopes()
        outputs = torch.addmm(free[-1], x, now).unflatten(1, (lines, -1)).transpose(0, 1)
        losses = task.row_losses(outputs, y.expand(lines, *y.shape))
        loss = (weights * losses).sum() + ridge * now.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return slopes().detach(), (free[-1] - mean @ slopes()).detach()
