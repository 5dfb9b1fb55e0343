"""Column reliance, for tables of any width."""

import numpy as np
from torch import Tensor, nn

from tcri_lightning.algorithms.tcri.verdict import MAX_COLUMNS, reliance
from tcri_lightning.progress import working

BLOCKS, KEPT_BLOCKS = 64, 16
REST = "(all other columns)"
VALUES, LEAST_ROWS, MOST_ROWS = 2**20, 100, 1_000


def shuffled_rows(inputs: int) -> int:
    """How many rows to shuffle, if each has so many inputs."""
    return min(MOST_ROWS, max(LEAST_ROWS, VALUES // inputs))


@working("Shuffling columns")
def column_shares(network: nn.Module, x: Tensor, columns: list[str]) -> dict[str, float]:
    """As `reliance`. Of many columns, blocks are shuffled first, and the weak ones share a name."""
    left = list(dict.fromkeys(columns))
    while len(left) > (MAX_COLUMNS if len(left) == len(set(columns)) else BLOCKS):
        blocks = np.array_split(np.arange(len(left)), BLOCKS)
        homes = {left[at]: str(place) for place, block in enumerate(blocks) for at in block}
        shares = reliance(network, x, [homes.get(name, REST) for name in columns])
        strong = [block for block in shares if block != REST][:KEPT_BLOCKS]
        left = [name for name in left if homes[name] in strong]
    kept = set(left)
    return reliance(network, x, [name if name in kept else REST for name in columns])
