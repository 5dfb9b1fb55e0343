"""How long an epoch and a run are."""

import math
from typing import NamedTuple

from lightning.pytorch import Trainer

from tcri_lightning.errors import require

EPOCHS = 30
MIN_EPOCH_STEPS = 10


class Plan(NamedTuple):
    """A run's optimizer steps, those of one epoch, and the batches that its loader offers."""

    steps: int
    epoch_steps: int
    batches: int


def plan(trainer: Trainer, pass_batches: int) -> Plan:
    """With `max_epochs`, an epoch is a pass over the largest environment.

    With `max_steps` alone it is a thirtieth of the run, or the batches of `val_check_interval`: a
    small table's pass can be a single step.
    """
    epochs, each = trainer.max_epochs or -1, trainer.accumulate_grad_batches
    every = trainer.val_check_interval
    require(
        max(trainer.max_steps, epochs) > 0, "Set a positive max_steps or max_epochs on the Trainer."
    )
    if epochs > 0:
        length = math.ceil(pass_batches / each)
    elif isinstance(every, int):
        length = math.ceil(every / each)
    else:
        length = min(trainer.max_steps, max(MIN_EPOCH_STEPS, trainer.max_steps // EPOCHS))
    batches, limit = length * each, trainer.limit_train_batches
    used = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    require(used, "limit_train_batches leaves no batch in an epoch.")
    epoch_steps = math.ceil(used / each)
    steps = min(limit for limit in (trainer.max_steps, epochs * epoch_steps) if limit > 0)
    most = steps * each if trainer.check_val_every_n_epoch is None else min(used, steps * each)
    require(
        not isinstance(every, int) or 0 < every <= most,
        f"val_check_interval is a share of an epoch or a number of batches, up to its {most}.",
    )
    return Plan(steps, epoch_steps, batches)
