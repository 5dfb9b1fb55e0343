"""A predictor's outputs on rows of several environments."""

from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core import sites
from tcri_lightning.core.outliers import usual_rows
from tcri_lightning.core.tasks import Task, task_like
from tcri_lightning.functional import Gap, residuals, segments, target_design
from tcri_lightning.functional.losses import entropy, likeliest

RANKS = 8


class Outputs(NamedTuple):
    """Outputs of shape (rows, outputs), with the encoded targets and each row's environment.

    Attributes:
        cluster: Rows with the same number are not independent.
    """

    values: Tensor
    y: Tensor
    env: Tensor
    task: Task
    cluster: Tensor | None = None

    @property
    def envs(self) -> int:
        """The number of environments."""
        return int(self.env.max()) + 1

    def of(self, values: Tensor) -> "Outputs":
        """Another predictor's outputs on the same rows."""
        return self._replace(values=values)

    def subset(self, rows: Tensor) -> "Outputs":
        """The rows that a mask marks."""
        cluster = None if self.cluster is None else self.cluster[rows]
        return Outputs(self.values[rows], self.y[rows], self.env[rows], self.task, cluster)

    def usual(self) -> Tensor:
        """The rows that may judge a model: those of a known class, and without a stray error.

        `values` may hold several predictors' outputs side by side.
        """
        return self.task.known(self.y) & usual_rows(self.task.errors(self.values, self.y), self.env)

    def risks(self) -> Tensor:
        """The mean loss in each environment."""
        blocks = [rows for rows, _ in segments.blocks(self.env)]
        risks = torch.cat([self.task.risks(self.values[rows], self.y[rows]) for rows in blocks])
        return risks[self.env[torch.cat([rows[:, 0] for rows in blocks])].argsort()]

    def gap(self, mean_only: bool = False) -> Gap:
        """The invariance gap. `values` may have a third dimension of predictors.

        Its chi-squared noise level assumes independent rows with even noise, in large sites. So a
        gap counts as beyond noise only if a test that assumes none of that agrees.
        """
        if self.task.many_classes:
            return self._gap_of_ranks()
        gap = self.task.gap(self.values, self.y, self.env, self.envs, mean_only)
        if gap.within_noise or self._errors_differ(mean_only):
            return gap
        return gap._replace(noise=gap.value.detach())

    @torch.no_grad()
    def _gap_of_ranks(self) -> Gap:
        """The gap in which of a row's likeliest classes is true, if any.

        A site's own bias for each of many classes would mostly fit noise, and take far longer.
        """
        logits, rank, left = likeliest(
            self.values.reshape(*self.values.shape[:2], -1), self.y, RANKS
        )
        gap = Outputs(logits, rank, self.env, task_like(logits, rank), self.cluster).gap()
        more = entropy(self.y) - entropy(rank) - left.mean(0).min()
        return gap._replace(information=gap.information + more)

    @torch.no_grad()
    def _errors_differ(self, mean_only: bool) -> bool:
        """Whether sites differ in the level, the slope or the size of a shared head's errors."""
        each = self.values.double().reshape(*self.values.shape[:2], -1).unbind(-1)
        fits = torch.stack(
            [self.task.decode(values).reshape(len(values), -1) for values in each], -1
        )
        fits = (fits - fits.mean(0)) / fits.std(0).clamp_min(1e-12)
        errors = residuals(self.task.as_outputs(self.y), fits.flatten(1))
        if len(each) > 1:
            fits = torch.cat([fits, fits.diff(dim=-1)], -1)
        signs = [errors, (errors[..., None] * fits).flatten(1)]
        if self.task.regression and not mean_only:
            # Noise may well grow with the prediction, and sites differ in their predictions.
            signs.append(residuals(errors.abs(), target_design(fits[:, 0, 0], curved=True)))
        values = torch.cat(signs, 1)
        return bool(sites.differences(values, self.env, self.cluster, values.shape[1]).max() > 1)
