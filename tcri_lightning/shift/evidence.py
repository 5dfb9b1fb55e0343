"""Whether a predictor that reads less is safer than one that reads everything."""

from typing import NamedTuple

import torch
from torch import Tensor

from tcri_lightning.core.outputs import Outputs
from tcri_lightning.functional import Gap
from tcri_lightning.functional.directions import centre_within

MIN_INFORMATION = 0.1
TOLERANCE = 0.2
MIN_COMPLETENESS = 0.8


class Comparison(NamedTuple):
    """A branch beside the pooled predictor, by gaps in the conditional mean.

    A noise level that differs between environments is no reason to give up accuracy: where the
    conditional mean is the same in all of them, the pooled predictor is the best in each.
    """

    branch: Gap
    both: Gap
    """The gap of heads that read the branch and the pooled predictor side by side."""

    @property
    def share(self) -> float:
        """The part of the information about the target that the branch keeps."""
        return min(1.0, float(self.branch.information / self.both.information.clamp_min(1e-9)))

    @property
    def favours_branch(self) -> bool:
        """Whether what the branch leaves out shifts, and what it keeps does not.

        A branch can also look invariant by being uninformative, which dilutes any shift. So the
        shift must still show after it is scaled by the branch's share.
        """
        shift = self.share * float(self.both.value)
        return (
            self.share >= MIN_INFORMATION
            and not self.both.within_noise
            and shift > float(self.branch.noise)
            and float(self.branch.value) <= max(float(self.branch.noise), TOLERANCE * shift)
        )


def weigh(branch: Outputs, pooled: Tensor) -> Comparison:
    """Compare a branch's outputs with the pooled predictor's on the same rows."""
    both = branch.of(torch.stack([branch.values, pooled], -1))
    return Comparison(branch.gap(mean_only=True), both.gap(mean_only=True))


def fits_a_chain(branch: Outputs, other: Tensor, pooled: Tensor) -> bool:
    """Whether two branches that were trained to look separated and invariant are so for a reason.

    Training can meet both penalties on any data. A cause and its effect also hold, between them,
    what the pooled predictor knows. And in regression the shift must be more than an offset of
    each environment's target, which some mixture of causes cancels by chance.
    """
    outputs, y, env, task, _ = branch
    together = weigh(branch, other).both.information
    if together < MIN_COMPLETENESS * weigh(branch, pooled).both.information:
        return False
    if not task.regression:
        return True
    parts = outputs, pooled, task.as_outputs(y)
    outputs, pooled, centred = (centre_within(part, env) for part in parts)
    return weigh(branch._replace(values=outputs, y=centred.view(y.shape)), pooled).favours_branch
