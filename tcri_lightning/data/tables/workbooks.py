"""Reading the one worksheet that holds the table."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from tcri_lightning.data.tables.grid import HEADER_ROWS, Grid, find_header, header_rank
from tcri_lightning.errors import listing, require, unknown

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 2_000_000_000
MAX_EMPTY_CELLS = 2_000_000
_FILLED = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')
_ERROR = re.compile(rb'\br="([A-Z]+)(\d+)"[^>]* t="e"[^>]*>.*?v>(#[^<]*)<', re.DOTALL)


def read_workbook(path: Path, anchors: Collection[str], sheet: str | None) -> Grid:
    """The sheet that has the anchors, from its header down."""
    errors = _inspect(path, sheet) if path.suffix.lower() in (".xlsx", ".xlsm") else {}
    with pd.ExcelFile(path, engine="calamine") as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise unknown("sheet", sheet, book.sheet_names, str(path))
        titles = None if sheet is None else [sheet]
        sheets = book.parse(titles, header=None, dtype=object, na_filter=False)
    tables = {}
    for title, cells in sheets.items():
        for (row, column), error in errors.get(title, {}).items():
            if row < cells.shape[0] and column < cells.shape[1]:
                cells.iat[row, column] = error
        if len(cells):
            head = cells.head(HEADER_ROWS).to_numpy().tolist()
            tables[title] = cells.iloc[find_header(head, anchors) :]
    require(tables, f"{path} is empty.")
    ranks = {title: header_rank(list(cells.iloc[0]), anchors) for title, cells in tables.items()}
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    require(
        len(best) == 1 or not ranks[best[0]][0],
        f"{path} has several sheets with these columns: {listing(best)}. Name one in the sheet "
        "option, or save each as a file.",
    )
    table = tables[best[0]]
    body = table.iloc[1:].reset_index(drop=True)
    return Grid(list(table.iloc[0]), [body[at] for at in body], np.asarray(table.index[1:]) + 1)


def _inspect(path: Path, sheet: str | None) -> dict[str, dict[tuple[int, int], str]]:
    """Refuse a sheet too large to load, and find the error cells, which load as empty ones."""
    errors = {}
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        require(
            size <= MAX_BYTES,
            f"{path} unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}. Save it as CSV.",
        )
        for title, member in _members(archive).items():
            if sheet in (None, title):
                xml = archive.read(member)
                _check_extent(xml, f"{path}, sheet {title!r}")
                found = _ERROR.findall(xml) if b't="e"' in xml else []
                errors[title] = {(int(r) - 1, _column(c)): e.decode() for c, r, e in found}
    return errors


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    """The file behind each sheet."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    files = {link.get("Id"): PurePosixPath("/xl", link.attrib["Target"]) for link in links}
    return {
        sheet.attrib["name"]: str(files[link])[1:]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, link in sheet.attrib.items()
        if key.endswith("}id") and link in files
    }


def _column(letters: bytes) -> int:
    return int(sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters))) - 1)


def _check_extent(xml: bytes, place: str) -> None:
    """A sheet loads as a full rectangle, so one stray cell far away could fill the memory."""
    if cells := _FILLED.findall(xml):
        widest = max({letters for letters, _ in cells}, key=_column)
        area = int(cells[-1][1]) * (_column(widest) + 1)
        require(
            area <= MAX_EMPTY_CELLS + 20 * len(cells),
            f"{place} has {len(cells):,} filled cells, but reaches to "
            f"{widest.decode()}{int(cells[-1][1])}. Delete the stray cells outside the table.",
        )
