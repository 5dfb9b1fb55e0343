"""Recognising the rows that a model was adapted to, without keeping them."""

import torch
from torch import Tensor

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.data.module import MultiEnvDataModule

PROJECTIONS = 6
MODULUS = 2**31 - 1


def row_checksums(x: Tensor) -> Tensor:
    """31 bits for each row of a network's inputs.

    They are taken from a few rounded projections, since the inputs' last bits differ between
    processors.
    """
    flat, generator = x.flatten(1).cpu().double(), torch.Generator().manual_seed(0)
    mix = torch.rand(flat.shape[1], PROJECTIONS, generator=generator, dtype=flat.dtype) - 0.5
    total = torch.zeros(len(x), dtype=torch.long)
    for part in (flat @ mix).bfloat16().view(torch.int16).long().T:
        total = (total * 1_000_003 + part) % MODULUS
    return total.int()


def adapted_notes(model: Algorithm, data: MultiEnvDataModule) -> list[str]:
    """How many held-out rows of each environment an adapted model has seen. Others get no note."""
    if model.adapted is None or not model.adapted.record.used:
        return []
    record, names = model.adapted.record, data.env_names("test")
    counts = torch.zeros(len(names), dtype=torch.long)
    for x, _, env in data.pages("test"):
        seen = torch.isin(row_checksums(x), model.adapted.seen) & (env >= 0)
        counts += env[seen].bincount(minlength=len(names))
    notes = [f"This model was {record.label}, and is meant for that site alone."]
    caution = "It saw their inputs, and no labels."
    if record.labelled:
        caution = "If it saw their labels, these scores flatter it."
    for (name, rows), count in zip(data.rows("test").items(), counts.tolist(), strict=True):
        if count:
            notes.append(
                f"{count:,} of the {len(rows):,} rows of {name} are among those that it was "
                f"adapted to. {caution}"
            )
    return notes
