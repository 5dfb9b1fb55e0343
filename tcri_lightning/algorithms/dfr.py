"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, 2023)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tcri_lightning.algorithms.base import Algorithm, Envs
from tcri_lightning.algorithms.lines import fit_lines
from tcri_lightning.core.sites import by_site
from tcri_lightning.core.spec import Serving
from tcri_lightning.errors import require
from tcri_lightning.models.network import Network, apply_in_batches

ROWS = 20_000


class DFR(Algorithm):
    """Trains as ERM does, and fits the last layer anew on reserved rows, with groups balanced.

    A group is a class in an environment, or with an `attribute`, a class with one of its values.
    So its probabilities take all classes to be equally common. Other targets have no classes to
    balance. Paper: <https://arxiv.org/abs/2204.02937>.

    Args:
        reserve: The share of the training rows that only the new layer sees. At 0, and with the
            linear backbone, which is all last layer, it is fitted on all of them.
        ridge: The weight of that layer's squared slopes, on standardised features, against the
            loss summed over its rows.

    Examples:
        >>> from tcri_lightning import CausalChain, fit
        >>> run = fit(CausalChain(test_count=2), model=DFR(reserve=0.3), max_steps=10)
    """

    def __init__(self, reserve: float = 0.2, ridge: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(0 <= reserve < 1, f"reserve is a share, from 0 to below 1, not {reserve}.")
        require(ridge > 0, f"ridge must be positive, not {ridge}.")
        self.reserve, self.ridge, self._refitted = reserve, ridge, False

    def build_extras(self) -> None:
        self.require_row_losses()
        network, width = self.network, self.feature_width
        self.first_head = network.head
        if self.family.linear:
            self.first_head, network.backbone = network.backbone, nn.Flatten()
            width = math.prod(self.spec["input_shape"])
        network.head = nn.Linear(width, self.task.outputs).requires_grad_(False)

    def serving(self) -> Serving:
        return super().serving()._replace(reserve=0.0 if self.family.linear else self.reserve)

    def probed(self) -> list[Network]:
        return [Network(self.network.front, self.network.backbone, self.first_head)]

    def strength(self, step: int) -> float | None:
        # The plain validation loss would favour the step whose layer is the least balanced.
        return 1.0

    def forward_envs(self, x: Any, y: Tensor) -> Envs:
        features = self.network.features(x)
        return self.gather_envs(features, self.first_head(features), y)

    def row_weights(self, y: Tensor, env: Tensor, balance: Tensor | None) -> Tensor:
        """Weights with a sum of 1, under which all groups count the same."""
        group = y if self.task.classes else torch.zeros_like(env)
        if balance is None:
            weights, group = torch.ones(len(y)).double(), group + env * self.task.outputs
        else:
            weights = balance.double() / by_site(balance, env)[env]
        weights = weights / by_site(weights, group)[group]
        return weights / weights.sum()

    def refit(self) -> None:
        """Fit the last layer to the features as they are now."""
        network = self.network
        pages = [
            (apply_in_batches(network, page.x, network.features), page.y, page.env, page.weights)
            for page in self.data.reserved_pages(ROWS)
        ]
        *columns, balance = zip(*pages, strict=True)
        x, y, env = (torch.cat(column) for column in columns)
        self.check_finite(x.isfinite().all())
        weights = self.row_weights(y, env, None if balance[0] is None else torch.cat(balance))
        scale, ridge = x.std(0, correction=0) + 1e-6, self.ridge / len(x)
        found = fit_lines(x / scale, self.task.encode(y), weights[None], self.task, ridge)
        # Ranks must agree, though BatchNorm or rounding could make their layers differ.
        layer = self.trainer.strategy.broadcast({"weight": found[0].T / scale, "bias": found[1]})
        network.head.load_state_dict(layer)
        self._refitted = True

    def evaluate_all(self, x: Any) -> Tensor:
        if not self._refitted:
            with torch.autocast(self.device.type, enabled=False):
                self.refit()
        return super().evaluate_all(x)

    def take_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        self._refitted = False
        return super().take_rows()

    def on_train_end(self) -> None:
        super().on_train_end()
        if not self.trainer.limit_val_batches:
            self.refit()
