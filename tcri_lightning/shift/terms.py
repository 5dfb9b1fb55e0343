"""From a table's inputs to the terms that probes combine."""

import itertools

import torch
from torch import Tensor

from tcri_lightning.functional.directions import centre_within
from tcri_lightning.shift.spans import whitening

MAX_PARTS = 48
MAX_PART_INPUTS = 8
MAX_PRODUCT_PARTS = 8
MAX_HINGES = 48


def is_number(values: Tensor) -> bool:
    """Whether an input takes enough values to be bent or mixed."""
    return len(values[:: len(values) // 1000 + 1].unique()) > 5


def screen(parts: list[Tensor], targets: Tensor, env: Tensor) -> list[int]:
    """The parts that matter to the target, alone or beside others, and at most `MAX_PARTS`."""
    if len(parts) <= MAX_PARTS // 4:
        return list(range(len(parts)))
    x, targets = centre_within(torch.cat(parts, 1), env), centre_within(targets, env)
    x = x / x.norm(dim=0).clamp_min(1e-9)
    owner = torch.arange(len(parts)).repeat_interleave(torch.tensor([p.shape[1] for p in parts]))
    # About the largest squared correlation that chance gives among so many inputs.
    chance = (2 * torch.tensor(x.shape[1] * targets.shape[1]).log() + 2) / len(x)

    # What the chosen parts leave of the targets is known by its sums, since they may be many.
    moments, squares = x.T @ targets, targets.square().sum(0)

    def relevance(lengths: Tensor) -> Tensor:
        explained = moments.square() / squares.clamp_min(1e-12)
        shares: Tensor = explained.amax(1) / lengths
        return shares.new_zeros(len(parts)).scatter_reduce(0, owner, shares, "amax")

    lengths, span = torch.ones(x.shape[1]).double(), x[:, :0]
    alone = relevance(lengths)
    chosen: list[int] = []
    while len(chosen) < MAX_PARTS // 2:
        now = relevance(lengths).index_fill(0, torch.tensor(chosen, dtype=torch.long), 0)
        if now.max() < chance:
            break
        chosen.append(int(now.argmax()))
        own = x[:, owner == chosen[-1]]
        vectors, sizes, _ = torch.linalg.svd(own - span @ (span.T @ own), full_matrices=False)
        new = vectors[:, sizes > 1e-4]
        span, read, taken = torch.cat([span, new], 1), x.T @ new, new.T @ targets
        moments -= read @ taken
        squares -= taken.square().sum(0)
        lengths = (lengths - read.square().sum(1)).clamp_min(1e-4)
    chosen += [at for at in alone.argsort(descending=True).tolist() if alone[at] > chance]
    return sorted(list(dict.fromkeys(chosen))[:MAX_PARTS])


def leading(x: Tensor, targets: Tensor, count: int) -> Tensor:
    """The mixtures of many targets that the inputs predict best."""
    x = x - x.mean(0)
    moments = (x @ whitening(x)).T @ targets
    mixtures: Tensor = torch.linalg.eigh(moments.T @ moments).eigenvectors[:, -count:]
    return targets @ mixtures


def expand(parts: list[Tensor], targets: Tensor, curved: bool) -> tuple[Tensor, Tensor, int]:
    """The terms of these parts, which parts each is made of, and how many are plain inputs.

    If `curved`, a number also gets up to three hinges, and a few numbers their products.
    """
    terms: list[tuple[Tensor, tuple[int, ...], bool]] = []
    numbers = {}
    for at, part in enumerate(parts):
        part = part - part.mean(0)
        if part.shape[1] > MAX_PART_INPUTS:
            # Many categories speak through their fit to the target, and through the commonest.
            gram = part.T @ part + 10 * torch.eye(part.shape[1])
            fit = part @ torch.linalg.solve(gram, part.T @ targets)
            common = part[:, part.var(0).topk(MAX_PART_INPUTS // 2).indices]
            part = torch.cat([fit[:, : MAX_PART_INPUTS // 2], common], 1)
        vectors, sizes, _ = torch.linalg.svd(part, full_matrices=False)
        for values in (vectors[:, sizes > 1e-5 * len(part) ** 0.5] * len(part) ** 0.5).T:
            terms.append((values, (at,), True))
            if part.shape[1] == 1 and is_number(values):
                numbers[at] = values
    hinges = min(3, MAX_HINGES // max(1, len(numbers)))
    for at, values in numbers.items() if curved else ():
        knots = values.quantile(torch.arange(1, hinges + 1).double() / (hinges + 1)).unique()
        terms += [((values - knot).relu(), (at,), False) for knot in knots]
    if curved and len(numbers) <= MAX_PRODUCT_PARTS:
        for a, b in itertools.combinations(numbers, 2):
            terms.append((numbers[a].clamp(-3, 3) * numbers[b].clamp(-3, 3), (a, b), False))
    terms = terms or [(torch.zeros(len(targets)).double(), (0,), True)]
    owner = torch.tensor([[at in own for at in range(len(parts))] for _, own, _ in terms])
    return torch.stack([t[0] for t in terms], 1), owner, sum(t[2] for t in terms)
