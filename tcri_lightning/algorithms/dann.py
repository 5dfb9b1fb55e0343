"""Domain-adversarial training (Ganin et al., 2016)."""

from torch import Tensor, nn

from tcri_lightning.algorithms.base import Envs
from tcri_lightning.algorithms.penalized import PenalizedAlgorithm
from tcri_lightning.functional import losses

ADVERSARY_WIDTH = 128


class DANN(PenalizedAlgorithm):
    """An adversary guesses the environment from the features, which learn to defeat it.

    The adversary minimises its cross-entropy. The features get that gradient reversed, and times
    the weight, so one optimizer trains both.
    """

    def build_extras(self) -> None:
        self.adversary = nn.Sequential(
            nn.Linear(self.feature_width, ADVERSARY_WIDTH),
            nn.ReLU(),
            nn.Linear(ADVERSARY_WIDTH, len(self.spec["train_envs"])),
        )

    def objective(self, envs: Envs) -> Tensor:
        weight, fixed = self.weight_now(), envs.features.detach()
        guesses = self.adversary(fixed - weight * (envs.features - fixed))
        env = self.step_places()[:, None].expand(fixed.shape[:2])
        confusion = losses(guesses, env).mean()
        self.record("penalty", -confusion)
        return envs.risks.mean() + confusion
