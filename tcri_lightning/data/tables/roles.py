"""Columns that must not be inputs: identifiers, row counters and copies of the target."""

import re
from typing import Literal

import numpy as np
import pandas as pd
from torch import Tensor

from tcri_lightning.data.tables import amounts, cells, dates
from tcri_lightning.data.tables.labelled import Labelled
from tcri_lightning.data.tables.schema import FEW, Column
from tcri_lightning.data.tables.sheet import Array, Sheet
from tcri_lightning.errors import listing, require

Role = Literal["identifier", "repeating"]
SAMPLE = 5_000
MIN_GROUPS = 4
GLANCE = 64
_BEINGS = "patient|pat|pt|subject|subj|participant|person|individual|user|customer|client|member"
_BEINGS += "|student|employee|donor|animal|household|family|respondent|case|record"
_PAPERS = "account|invoice|order|serial|sample|specimen|visit|encounter|admission|chart|file|row"
_PAPERS += "|ticket|claim|policy|study|accession|registration|reference|ref|line|transaction"
_ID = re.compile(
    rf"(.* )?(id|uuid|guid|mrn|pid|ssn|eid)|id .*|unnamed \d+|index|seqn|accession|u?subjid"
    rf"|(.* )?({_BEINGS}|{_PAPERS}) ?(id|no|nr|num|nbr|number|code|key)|{_BEINGS}"
)
_BEING = re.compile(rf"\b({_BEINGS}|mrn|pid|usubjid)(id)?\b")
_COUNTER = re.compile(r"|n|no|nr|num|number|i|idx|row|line|seq|obs|count(er)?|s ?l? ?no|serial")
_MEASURE = re.compile(
    r"\b(age|year|yr|month|week|day|hour|minute|second|time|timestamp|dose|depth|height|weight"
    r"|temp|temperature|distance|price|cycle|level|percent)s?\b"
)


def _words(name: str) -> str:
    """A name in lower-case words: PatientID becomes patient id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.replace("#", " no"))
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def identifiers(table: Labelled, keys: list[str]) -> dict[str, Role]:
    """Which of these columns name or count rows, or groups of rows, by the training rows."""
    sheet, rows = table.sheet, table.training
    envs, y = table.env[rows], table.columns()[0][rows]
    found = {key: _role(sheet, sheet.names[key], rows, envs, y) for key in keys}
    return {key: role for key, role in found.items() if role}


def choose_group(table: Labelled, found: dict[str, Role], dropped: set[str]) -> str | None:
    """The coarsest identifier that repeats. A person's comes first, even if it is dropped."""
    sheet = table.sheet
    names = [
        sheet.names[key]
        for key, role in found.items()
        if role == "repeating" and (key not in dropped or _names_a_being(sheet.names[key]))
    ]
    counts = {name: sheet[name].iloc[table.training].nunique() for name in names}
    return min(names, key=lambda name: (not _names_a_being(name), counts[name]), default=None)


def _names_a_being(name: str) -> bool:
    return bool(_BEING.search(_words(name)))


def _are_fractions(values: Array) -> bool:
    first = values[:1000]
    return bool(2 * np.count_nonzero(first > np.floor(first)) > len(first))


def _role(sheet: Sheet, name: str, rows: Array, envs: Array, y: Array) -> Role | None:
    column, words = cells.present(sheet, name), _words(name)
    named, text = bool(_ID.fullmatch(words)), cells.is_text(column)
    if column.dtype.kind == "M":
        return None
    values = None if text else cells.maybe_numbers(column)[rows]
    known = np.asarray(column.notna())[rows] if values is None else ~np.isnan(values)
    own, envs, y = rows[known], envs[known], y[known]
    if not len(own) or (text and not named and len(column.iloc[own].unique()) <= FEW):
        return None
    values = cells.maybe_numbers(column.iloc[own]) if values is None else values[known]
    if 2 * np.count_nonzero(np.isnan(values)) <= len(values):
        if _are_fractions(values):
            return None
        if not named:
            return "identifier" if _counts_rows(words, values, own, envs, y) else None
    elif not named and (
        column.iloc[own].str.fullmatch(dates.DATE).mean() > 0.5
        or amounts.are_numbers(sheet, name, rows)
    ):
        return None
    column = column.iloc[own]
    codes, distinct = column.factorize()
    pairs = pd.DataFrame({"env": envs, "code": codes})
    sizes = pairs.value_counts()
    homes = sizes.groupby("code").size()
    nested = envs.min() < envs.max() and (homes == 1).mean() > 0.95
    many = len(distinct) > max(FEW, len(column) / (20 if named else 2))
    being = named and _names_a_being(name)
    if not (
        many or (nested and len(distinct) > FEW) or (being and len(distinct) >= 2 * MIN_GROUPS)
    ):
        return None
    repeated = sizes[sizes > 1].sum() / len(column)
    if sizes.groupby("env").size().min() >= MIN_GROUPS and (
        repeated > 0 if named else nested and repeated > 0.2
    ):
        return "repeating"
    return "identifier" if many or named else None


def _counts_rows(words: str, values: Array, rows: Array, envs: Array, y: Array) -> bool:
    """Whether whole numbers are a counter or record numbers. Measurements would repeat."""
    count, distinct = len(values), len(pd.unique(values))
    if distinct <= FEW or _MEASURE.search(words):
        return False
    first = np.fmin.reduce(values)
    if distinct >= 0.99 * count:
        low, high = np.nanquantile(values, [0.01, 0.99], method="nearest")
        # So many draws from this range would give this many equal pairs.
        dense = count**2 / (2 * (high - low + 1)) > 7 + 3 * (count - distinct)
        # A short run from elsewhere than the start, such as 18 to 90, is a designed measurement.
        from_start = first <= 1 or abs(first - rows[0]) <= 5
        if dense and (from_start or high > 2200 or count > 200):
            return True
        digits = low >= 1e6 and len(str(int(low))) == len(str(int(high)))
        return bool(digits and abs(pd.Series(values).rank().corr(pd.Series(y))) < 3 / count**0.5)
    if not 0 <= first <= 1:
        return False
    order = np.argsort(envs, kind="stable")
    within = np.diff(envs[order]) == 0
    if (np.diff(values[order])[within] == 1).mean() <= 0.9:
        return False
    if distinct <= count / (2 * len(np.unique(envs))):
        return False
    # A count within each environment harms only where the rows are sorted by their target.
    rises = np.diff(y[order])[within]
    return bool(_COUNTER.fullmatch(words)) or min((rises > 0).mean(), (rises < 0).mean()) < 0.01


def refuse_copies(targets: list[str], columns: list[Column], raw: Tensor, table: Labelled) -> None:
    """Refuse the columns that are a target over again, by the training rows of `raw`."""
    rows = table.training[:: len(table.training) // (4 * SAMPLE) + 1]
    sample = raw[rows].numpy()
    for target, y in zip(targets, table.columns()[:, rows], strict=True):
        wanted, classes = len(pd.unique(y)), table.labels is not None
        copies = [
            column["name"]
            for column, values in zip(columns, sample.T, strict=True)
            if column["kind"] != "date" and _copies(values, y, wanted, classes)
        ]
        require(
            not copies,
            f"The target {target!r} leaks: it can be read off {listing(copies, 30)}. List such a "
            "column in drop. If it is known before the target is, name it in features.",
        )


def _copies(values: Array, y: Array, wanted: int, classes: bool) -> bool:
    """Whether a column's raw values are the target under other labels, or on another scale.

    `wanted` is the number of the target's distinct values.
    """
    known = np.flatnonzero(~np.isnan(values))
    known = known[:: len(known) // SAMPLE + 1]
    if len(known) < FEW:
        return False
    x, y, whole = values[known].astype(float), y[known], len(known) == len(y)
    # A glance at some rows clears most columns.
    glance = slice(None, None, len(x) // GLANCE + 1)
    if classes and len(set(x[glance].tolist())) > wanted + 2:
        return False
    levels, wanted = len(pd.unique(x)), wanted if whole else len(pd.unique(y))
    if 1 < wanted <= levels <= wanted + 2 and wanted <= len(y) / 5:
        table = pd.crosstab(y, x).to_numpy()
        pure = (table.max(1) >= 0.99 * table.sum(1) - 1).all()
        wrong = len(y) - table.max(1).sum()
        apart = len(set(table.argmax(1))) == wanted and np.sort(table.sum(1))[-2] >= 5
        if pure and apart and wrong <= 0.01 * len(y):
            return True
    if classes or min(levels, wanted) < 10:
        return False
    if _turns(x[glance], y[glance]) > min(levels // 2, GLANCE // 5):
        return False
    # Sorted by the column, such a target never turns back, but for a slip or two.
    if _turns(x, y) <= min(levels // 50, 5):
        return True
    # Or rounding has made it turn, by a hair.
    return bool(abs(pd.Series(x).rank().corr(pd.Series(y).rank())) > 0.99999)


def _turns(x: Array, y: Array) -> int:
    """How often `y` goes against its direction, in the order of `x`."""
    ordered = (side[np.lexsort((side, x))] for side in (y, -y))
    return int(min(np.count_nonzero(side[1:] < side[:-1]) for side in ordered))
