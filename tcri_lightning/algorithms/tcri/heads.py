"""Heads that differ by environment."""

import math

import torch
from torch import Tensor, nn


class EnvHeads(nn.Module):
    """A linear head for each environment, applied in one batched product."""

    def __init__(self, envs: int, features: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(features)
        self.weight = nn.Parameter(torch.empty(envs, features, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(envs * outputs))

    def forward(self, features: Tensor, places: Tensor) -> Tensor:
        """(environments, rows, features) to (environments, rows, outputs), by the heads' places."""
        bias = self.bias.view(len(self.weight), 1, -1).index_select(0, places)
        return torch.baddbmm(bias, features, self.weight.index_select(0, places))


class Votes(nn.Module):
    """Marks each row's likeliest class."""

    def forward(self, outputs: Tensor) -> Tensor:
        classes = torch.arange(outputs.shape[-1], device=outputs.device)
        return (outputs.argmax(-1, keepdim=True) == classes).to(outputs.dtype)


class VoteTable(nn.Module):
    """`log P(the specific branch's vote | class, environment)`, counted on training rows.

    If the branches are separated, `P(y | both, e)` is proportional to
    `P(y | general) P(vote | y, e)`. With this term added to its logits in training, the general
    branch gains nothing by copying the vote, and loses by opposing it.
    """

    table: Tensor

    def __init__(self, envs: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(envs, classes, classes))

    def fit(self, votes: Tensor, y: Tensor, env: Tensor) -> None:
        """Count, with one imaginary row per class and environment that votes like all rows."""
        counts = torch.zeros(self.table.shape).index_put_(
            (env, votes, y), torch.ones(len(y)), accumulate=True
        )
        overall = counts.sum((0, 2)) + 1
        counts += (overall / overall.sum())[:, None]
        self.table.copy_((counts / counts.sum(1, keepdim=True)).log())

    def forward(self, votes: Tensor, places: Tensor) -> Tensor:
        """(environments, rows) to (environments, rows, classes), by the environments' places."""
        return self.table[places[:, None], votes]
