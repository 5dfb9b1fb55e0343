"""Working on many groups of rows at once, such as sites or classes, however uneven they are."""

from collections.abc import Iterator

import torch
from torch import Tensor


def sums(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """The sum of each group's rows."""
    zeros = values.new_zeros(groups, *values.shape[1:])
    if values.is_cuda:
        # There, only this adds in a fixed order.
        return zeros.index_put((group,), values, accumulate=True)
    return zeros.index_add(0, group, values)


def blocks(group: Tensor, slack: float = 1.0, least: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of about one size together, so that a formula with batch dimensions can take them.

    Args:
        group: Each row's group, from 0.
        slack: How many times larger than another a block's largest group may be. At 1 nothing is
            padded, and there are at most `sqrt(2 rows)` blocks.
        least: Groups of fewer rows are left out.

    Yields:
        The places of the rows, (groups, rows), and which of them are real and not padding.
    """
    order, counts = group.argsort(stable=True), group.bincount()
    sizes, largest = counts.sort(descending=True, stable=True)
    starts, known, done = (counts.cumsum(0) - counts)[largest], sizes.cpu(), 0
    while done < len(known) and (width := int(known[done])) >= least:
        own = slice(done, done := int((known >= max(least, width / slack)).sum()))
        within = torch.arange(width, device=group.device)
        real = within < sizes[own, None]
        yield order[starts[own, None] + within * real], real
