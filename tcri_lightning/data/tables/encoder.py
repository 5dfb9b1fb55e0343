"""The numeric half of a table's preprocessing, as a module that can be exported."""

import math
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tcri_lightning.collecting import uncollected
from tcri_lightning.data.rows import LazyInputs
from tcri_lightning.data.tables.schema import Column, raw_dtype
from tcri_lightning.errors import require

MAX_INPUTS = 50_000
MAX_INDICATORS = 1_000
COMMONEST = 128
"""A category with more labels than `MAX_INDICATORS` gets a code, and indicators for so many."""


class _Input(NamedTuple):
    source: int
    shift: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    level: float = math.nan
    """If a number, the input is the indicator of this value."""
    wave: float = 0.0
    """If 1, the input is the sine of the scaled value."""
    fill: float = 0.0
    squash: float = 0.0
    """If above 0, the input is this multiple of the scaled value's signed logarithm."""

    @property
    def is_value(self) -> bool:
        """Whether the input is the column's value on another scale."""
        return math.isnan(self.level) and not self.wave and not self.squash


def _inputs(source: int, column: Column) -> list[_Input]:
    made = []
    if column["kind"] != "category":
        low, high = column.get("span", (-math.inf, math.inf))
        made.append(_Input(source, column["mean"], column["scale"], low, high))
    if "tail" in column:
        centre, width, gain = column["tail"]
        made.append(_Input(source, centre, width, squash=gain))
    for period in column.get("periods", []):
        made += [_Input(source, at, period / math.tau, wave=1.0) for at in (0.0, period / 4)]
    levels = column.get("levels", [])
    marked = list(range(len(levels)))
    if len(levels) > MAX_INDICATORS:
        made.append(_Input(source, shift=-1.0))
        marked = sorted(marked, key=lambda index: -column["shares"][index])[:COMMONEST]
    for index in marked:
        value = float(levels[index]) if column["kind"] == "number" else index
        made.append(_Input(source, level=value, fill=column["shares"][index]))
    return made


class Encoder(nn.Module):
    """Turns `raw_matrix` into a network's inputs: scaled, with indicators, cycles and no gaps.

    Attributes:
        names: The column behind each input.
        numbers: The inputs that are quantities.
        embedded: By position, the inputs that are a category's code from 1 up, and the highest.
    """

    source: Tensor
    table: Tensor
    reach: Tensor
    codes: Tensor

    @uncollected()
    def __init__(self, columns: list[Column]) -> None:
        super().__init__()
        inputs = [made for pair in enumerate(columns) for made in _inputs(*pair)]
        require(
            len(inputs) <= MAX_INPUTS,
            f"The columns and their categories make {len(inputs):,} inputs, and the limit is "
            f"{MAX_INPUTS:,}. Drop some.",
        )
        self.names = [columns[made.source]["name"] for made in inputs]
        valued = {at: columns[made.source] for at, made in enumerate(inputs) if made.is_value}
        self.numbers = [at for at, c in valued.items() if c["kind"] in ("number", "date")]
        self.embedded = {
            str(at): len(c["levels"]) for at, c in valued.items() if c["kind"] == "category"
        }
        self.waves = any(made.wave for made in inputs)
        self.spans = any(math.isfinite(made.low) for made in inputs)
        self.levels = any(not math.isnan(made.level) for made in inputs)
        self.tails = any(made.squash for made in inputs)
        self.register_buffer("source", torch.tensor([made.source for made in inputs]))
        table = torch.tensor([made[1:] for made in inputs], dtype=raw_dtype(columns))
        self.register_buffer("table", table.T.contiguous())
        # For exported models, whose callers have not screened their rows.
        reach = [column.get("reach", (-math.inf, math.inf)) for column in columns]
        self.register_buffer("reach", torch.tensor(reach, dtype=table.dtype).T.contiguous())
        codes = zip_longest(*(column.get("codes", []) for column in columns), fillvalue=math.nan)
        self.register_buffer("codes", torch.tensor(list(codes), dtype=table.dtype))

    def forward(self, raw: Tensor) -> Tensor:
        shift, scale, low, high, level, wave, fill, squash = self.table.unbind()
        absent = (raw < self.reach[0]) | (raw > self.reach[1])
        for code in self.codes.unbind() if len(self.codes) else ():
            absent = absent | (raw == code)
        x = torch.where(absent, torch.nan, raw).index_select(1, self.source)
        made = ((torch.minimum(torch.maximum(x, low), high) if self.spans else x) - shift) / scale
        if self.waves:
            made = torch.where(wave > 0, made.sin(), made)
        if self.tails:
            made = torch.where(squash > 0, squash * made.sign() * made.abs().log1p(), made)
        if self.levels:
            made = torch.where(level.isnan(), made, (x == level).to(x.dtype))
        return torch.where(x.isnan(), fill, made).float()


class EncodedInputs(LazyInputs):
    """Encodes a batch at a time, for tables whose indicators would not fit in memory."""

    fixed = True

    def __init__(self, raw: Tensor, encoder: Encoder) -> None:
        self.raw, self.encoder = raw, encoder

    def read(self, index: Tensor, seeds: Tensor | None) -> Tensor:
        return self.encoder.forward(self.raw.index_select(0, index))
