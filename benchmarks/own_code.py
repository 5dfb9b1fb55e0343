"""Do a user's own network, and `TCRILoss` in a module of their own, find the chain's cause?"""

from typing import Any

import lightning
import torch
from tcri_lightning.datamodules import CausalChain
from torch import Tensor, nn

from benchmarks import harness
from tcri_lightning.algorithms import TCRI
from tcri_lightning.api.trainers import new_trainer
from tcri_lightning.shift.loss import TCRILoss


def network() -> nn.Sequential:
    """A plain MLP."""
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())


class HandWritten(lightning.LightningModule):
    """Two predictors under `TCRILoss`, with a constant learning rate."""

    def __init__(self, linear: bool) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Linear(2, 1) if linear else network().append(nn.Linear(64, 1)) for _ in range(2)
        )
        self.loss, self.lr = TCRILoss(), 0.02 if linear else 0.003

    def training_step(self, batch: Any) -> Tensor:
        x, y = (torch.cat(part) for part in zip(*batch.values(), strict=True))
        env = torch.arange(len(batch)).repeat_interleave(len(y) // len(batch))
        loss: Tensor = self.loss(self.first(x), self.second(x), y, env)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def own_network(seed: int) -> float:
    """The worst test MSE of TCRI on the user's network. The causal predictor's is about 1.1."""
    return float(harness.run(lambda: TCRI(backbone=network()), CausalChain, seed).test("mse"))


def effect_weight(seed: int, linear: bool) -> float:
    """The slope of the picked predictor on the effect. ERM's is 0.23."""
    lightning.seed_everything(seed, verbose=False)
    model, data = HandWritten(linear), CausalChain(test_count=2)
    trainer = new_trainer({"max_steps": 1000, "enable_progress_bar": False}, None, [])
    data.trainer = trainer
    trainer.fit(model, data.train_dataloader())
    x = data.train_sample(4000).x
    with torch.no_grad():
        predictions = model.loss.pick(model.first, model.second)(x)
    return float(torch.linalg.lstsq(x, predictions).solution[1])


def main() -> None:
    """Print each seed's figure."""
    options = harness.parser(__doc__).parse_args()
    seeds = range(options.first_seed, options.first_seed + (options.seeds or 10))
    errors = harness.each(own_network, [(seed,) for seed in seeds], options.workers)
    print("Own network, worst test MSE:", *(f"{error:.2f}" for error in errors), flush=True)
    for name, linear in (("linear", True), ("MLP", False)):
        weights = harness.each(effect_weight, [(seed, linear) for seed in seeds], options.workers)
        print(
            f"TCRILoss, {name}, weight on the effect:", *(f"{w:.2f}" for w in weights), flush=True
        )


if __name__ == "__main__":
    main()
