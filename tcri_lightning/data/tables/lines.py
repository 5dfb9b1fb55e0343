"""Checking the lines of a text table, whose reader would pad short rows and swallow others."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tcri_lightning.data.tables.sheet import Array
from tcri_lightning.errors import UserError

BLOCK_CELLS = 2**16
_PROSE = re.compile(r"[#*(]|\S+\s+\S+\s+\S|\D+:")


class Lines(NamedTuple):
    """The records below a header.

    Attributes:
        real: For each record up to the last row, whether it is a row and not an empty line.
        widest: The most cells in any.
        to_the_end: Whether nothing follows the last row.
    """

    real: Array
    widest: int
    to_the_end: bool


def records(lines: Iterator[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """The cells of each record."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def check_lines(lines: Iterator[str], delimiter: str, width: int, first: int, file: str) -> Lines:
    """Refuse a stray quote or a short row. Footnotes below the table are left out.

    Args:
        lines: The lines below the header.
        delimiter: What separates cells.
        width: The cells that a row needs.
        first: The number of the first line.
        file: The file's name.
    """
    counts: list[int] = []
    number = first - 1
    # Most files are regular throughout, and pass a block at a time.
    while block := list(itertools.islice(lines, max(8, BLOCK_CELLS // width))):
        found = list(map(str.count, block, itertools.repeat(delimiter)))
        if min(found) + 1 < width or not _quotes_are_idle("".join(block), delimiter):
            lines = itertools.chain(block, lines)
            break
        counts += found
        number += len(block)
    counts = (np.array(counts, dtype=int) + 1).tolist()
    short: list[tuple[int, str]] = []
    end = len(counts)
    for line in lines:
        number += 1
        start = number
        if '"' in line:
            count, spanned = _quoted(line, lines, delimiter, width, f"{file}, line {start}")
            number += spanned - 1
        else:
            count = line.count(delimiter) + 1
        if count >= width:
            if short:
                break
            end = len(counts) + 1
        elif not line.strip(f" \t\r\n\x1a{delimiter}"):
            count = 0
        else:
            apart = len(counts) > end and count == 1 and line.endswith(("\n", "\r"))
            short.append((start, f"has {count} cell(s), and the header has {width}"))
            if not (apart or _PROSE.match(line.lstrip('"').split(delimiter)[0])):
                break
        counts.append(count)
    else:
        sizes = np.array(counts[:end], dtype=int)
        return Lines(sizes > 0, int(sizes.max(initial=0)), end == len(counts))
    raise UserError(
        f"{file}, line {short[0][0]} {short[0][1]}. The file is cut short or a cell is lost. "
        "Give every row all its cells; they may be empty."
    )


def _quotes_are_idle(text: str, delimiter: str) -> bool:
    """Whether all quotes close within their cells, so that counting delimiters counts cells."""
    if '"' not in text:
        return True
    pieces = text.split('"')
    inside = "".join(pieces[1::2])
    return len(pieces) % 2 == 1 and not any(mark in inside for mark in (delimiter, "\n", "\r"))


def _quoted(
    line: str, rest: Iterator[str], delimiter: str, width: int, place: str
) -> tuple[int, int]:
    """The cells and the lines of a record that starts with this line."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        # The last line is reached only if a quote is still open at the end.
        for each in itertools.chain([line], rest, [""]):
            taken.append(each)
            yield each

    try:
        cells = next(records(feed(), delimiter))
        if len(taken) == 1:
            return len(cells), 1
        next(records(iter(taken), delimiter, strict=True))
        swallowed = [each.count(delimiter) + 1 >= width for each in taken if each.strip()]
        if width == 1 or not all(swallowed):
            return len(cells), len(taken)
    except csv.Error:
        pass
    raise UserError(
        f"{place} opens a quote that does not close there, so the rows below would vanish into "
        'one cell. Remove the ", or write it as "" inside a quoted cell.'
    )
