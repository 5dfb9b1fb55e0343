"""Decimal and thousands marks. A column's own cells decide them, and then its file's."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tcri_lightning.data.tables.sheet import Array

UNKNOWN = "?"
"""The mark of a file that shows none, but whose semicolons suggest that it may be a comma."""
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_OTHER = {".": ",", ",": "."}
_DOUBTFUL = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_WHOLE = r"[-+]?\d+"


class Settled(NamedTuple):
    """Cells with their numbers written plainly, and those that could not be, with the reason."""

    text: pd.Series
    unclear: Array
    problem: str = ""


def _fits(text: pd.Series, mark: str) -> Array:
    """Which cells are numbers if this is the decimal mark."""
    whole = rf"\d*|[1-9]\d{{0,2}}([{_OTHER[mark]}{_SPACES}]\d{{3}})+"
    if mark == ".":
        whole += r"|[1-9]\d?(,\d\d)+,\d{3}"  # Lakhs and crores.
    pattern = rf"[-+]?({whole})([{mark}]\d+)?([eE][-+]?\d+)?"
    return np.asarray(text.str.fullmatch(pattern))


def _votes(text: pd.Series) -> dict[str, Array]:
    """For each mark, the cells that are numbers only with it."""
    point, comma = _fits(text, "."), _fits(text, ",")
    return {".": point & ~comma, ",": comma & ~point}


def shown_mark(text: pd.Series) -> str | None:
    """The decimal mark that most of these cells show, or None if none shows one."""
    counts = {mark: voters.sum() for mark, voters in _votes(text).items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def looks_grouped(values: Array) -> bool:
    """Whether numbers such as 950 and 1.950 would lie closer if the mark were for thousands."""
    sizes = np.abs(values)
    if ((sizes > 0) & (sizes < 1)).any():
        return False
    sizes = sizes[np.isfinite(sizes)]
    whole = sizes == np.round(sizes)
    plain, marked = sizes[whole & (sizes > 0) & (sizes != 999)], sizes[~whole]
    if not len(plain) or not len(marked) or plain.max() >= 1000:
        return False
    return bool(plain.max() > 30 * np.median(marked) or np.median(plain) > 10 * marked.min())


def settle(text: pd.Series, given: str | None, usual: str | None) -> Settled:
    """Write one file's column of numbers with a decimal point and no thousands marks.

    Args:
        text: The cells. Those that are no numbers stay as they are.
        given: The user's decimal mark, for a column that shows none.
        usual: The decimal mark of the file's other columns.
    """
    unclear, problem = np.zeros(len(text), dtype=bool), ""
    if not text.str.contains(rf"[.,]\d|\d[{_SPACES}]\d").any():
        return Settled(text, unclear)
    mark = shown_mark(text)
    if mark:
        unclear = _votes(text)[_OTHER[mark]]
        problem = f"has another decimal mark than the {mark!r} of its column. Write them alike."
    elif (doubtful := np.asarray(text.str.fullmatch(_DOUBTFUL))).any():
        mark = given or _likely(text, doubtful, usual)
        if mark is None:
            problem = "could separate decimals or thousands. Set the decimal option to '.' or ','."
            return Settled(text, doubtful, problem)
    mark = mark or "."
    plain = text.str.replace(f"[{_OTHER[mark]}{_SPACES}]", "", regex=True).str.replace(",", ".")
    return Settled(text.mask(_fits(text, mark), plain), unclear, problem)


def _likely(text: pd.Series, doubtful: Array, usual: str | None) -> str | None:
    """The decimal mark of a column whose marks all have three digits behind them."""
    used = set(text[doubtful].str[-4])
    numbers = text[doubtful | np.asarray(text.str.fullmatch(_WHOLE))].str.replace(",", ".")
    grouped = looks_grouped(numbers.astype(float).to_numpy())
    if len(used) > 1 or usual == UNKNOWN:
        return None
    if (usual or ".") in used:
        return None if grouped else usual or "."
    # Programs write points whatever the locale, so a column of them may be decimals anywhere.
    return usual if grouped or usual == "." else None
