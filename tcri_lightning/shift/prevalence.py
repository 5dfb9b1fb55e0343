"""Correcting probabilities for a site whose classes are more or less common than in training."""

import scipy
import torch
from torch import Tensor

from tcri_lightning.core.spec import Label
from tcri_lightning.errors import listing
from tcri_lightning.shift.adapter import Step
from tcri_lightning.shift.relearning import CHANCE, MIN_ROWS, ROWS_PER_WEIGHT

IMAGINARY_ROWS = 2.0
"""For each class, in the training shares. They keep an estimate away from 0."""
MAX_ROUNDS = 2000
VANISHED = 0.05
"""A class has all but vanished with less than this much of its training share."""


def correct_prevalence(stable: Tensor, shares: Tensor, classes: list[Label]) -> Step:
    """Estimate the site's class shares by EM, and move the logits to them.

    After Saerens, Latinne and Decaestecker, "Adjusting the Outputs of a Classifier to New a Priori
    Probabilities" (2002). It assumes that each class's inputs look as they did in training.

    Args:
        stable: The logits of the site's rows.
        shares: The classes' shares in training.
        classes: Their labels.
    """
    rows, kept = len(stable), "Did not correct the prevalence:"
    needed = max(MIN_ROWS, ROWS_PER_WEIGHT * len(classes))
    if rows < needed:
        return Step(f"{kept} {rows:,} rows are too few, and it takes {needed:,}.")
    ratios, found, imagined = stable.softmax(1) / shares, shares, IMAGINARY_ROWS * len(classes)
    for _ in range(MAX_ROUNDS):
        counts = found * (ratios.T @ (1 / (ratios @ found)))
        found, before = (counts + imagined * shares) / (rows + imagined), found
        if (found - before).abs().max() < 1e-7:
            break
    if 2 * (ratios @ found).log().sum() <= scipy.stats.chi2.isf(CHANCE, len(classes) - 1):
        return Step(f"{kept} these rows do not show that it differs from training's.")
    if (found / shares < VANISHED).sum() == len(classes) - 1:
        return Step(
            f"{kept} it would put nearly every row in the class {classes[int(found.argmax())]}. "
            "More likely the inputs have shifted, and not only the classes' shares."
        )
    moves = [
        f"{classes[at]} from {float(shares[at]):.1%} to {float(found[at]):.1%}"
        for at in (found - shares).abs().argsort(descending=True, stable=True).tolist()
    ]
    return Step(f"Corrected the prevalence: {listing(moves, 5)}.", torch.log(found / shares))
