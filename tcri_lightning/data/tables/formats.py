"""Which files are tables, and which reader each takes."""

import csv
import glob
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
from pyarrow import ArrowException, dataset
from python_calamine import CalamineError

from tcri_lightning.data.tables import limits, workbooks
from tcri_lightning.data.tables.delimited import count_lines, read_delimited
from tcri_lightning.data.tables.grid import Grid
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.errors import UserError, listing, require, unknown
from tcri_lightning.files import visible

PACKED = (".gz", ".bz2", ".xz", ".zip")
TEXT = (".csv", ".tsv")
ARROW = {".parquet": "parquet", ".feather": "feather", ".arrow": "feather"}
JSON_LINES = (".jsonl", ".ndjson")
STATISTICS = (".dta", ".sav", ".zsav")
SUFFIXES = (*TEXT, *workbooks.SUFFIXES, *ARROW, *JSON_LINES, *STATISTICS)
_OTHER_TEXT = (".json", ".xml", ".html", ".htm", ".yaml", ".yml", ".sql", ".pdf", ".rtf")
_DAMAGE = (
    *(OSError, ValueError, LookupError, EOFError, ImportError, csv.Error, struct.error),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
    *(ArrowException, CalamineError, ParseError),
)


def unpacked(path: Path) -> Path:
    """The path without the ending of its compression."""
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def find_tables(path: str | Path) -> list[Path]:
    """The file at a path, the tables in a folder, or the files that a glob matches."""
    path = Path(path).expanduser()
    if path.is_dir():
        found = [entry for entry in visible(path) if unpacked(entry).suffix.lower() in SUFFIXES]
        require(found, f"The folder {path} holds no file that ends in {listing(SUFFIXES, 20)}.")
        stems = [unpacked(entry).stem for entry in found]
        twice = [e.name for e, stem in zip(found, stems, strict=True) if stems.count(stem) > 1]
        require(
            not twice,
            f"{path} seems to hold a table more than once: {listing(twice)}. Give a glob, such as "
            f"'{path / '*'}{found[0].suffix}'.",
        )
        return found
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    if found := sorted(m for m in matches if m.is_file() and not m.name.startswith("~$")):
        return found
    if path.parent.is_dir() and (beside := [entry.name for entry in visible(path.parent)]):
        raise unknown("file", path.name, beside, str(path.parent.absolute()))
    raise UserError(f"No file {path}. Check the path.")


def frame_grid(frame: pd.DataFrame, before: int = 0) -> Grid:
    """A DataFrame's columns, and the levels of its index that have names."""
    named = [name for name in frame.index.names if name and name not in frame.columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    rows = np.arange(len(frame)) + before + 1
    return Grid(list(frame.columns), [column for _, column in frame.items()], rows)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Word what a reader raises on a damaged file."""
    try:
        yield
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(f"Cannot read {path}: {str(error).strip()}") from error


def read_grid(
    path: Path, anchors: Collection[str], form: Format, verbatim: Collection[str]
) -> Grid:
    """A file's cells, by its ending. One with an ending of no known format is tried as text."""
    suffix = unpacked(path).suffix.lower()
    foreign = (
        f"{path} has an unknown format. Tables are delimited text, which may be compressed, or end "
        f"in {listing(SUFFIXES[2:], 20)}."
    )
    require(suffix not in _OTHER_TEXT, foreign)
    with reading(path):
        try:
            if suffix in workbooks.SUFFIXES:
                return workbooks.read_workbook(path, anchors, form.sheet)
            if suffix in (*ARROW, *JSON_LINES, *STATISTICS):
                return frame_grid(_read_frame(path, suffix, form))
            return read_delimited(path, anchors, form, verbatim)
        except UnicodeError as error:
            if suffix not in (*TEXT, *JSON_LINES, ".txt") and not form.encoding:
                raise UserError(f"{foreign} If it is text, set the encoding option.") from error
            raise UserError(
                f"{path} is not {form.encoding or 'UTF-8'} text. Set the encoding option: Excel "
                "on Windows saves CSV as cp1252, and Unicode text as utf-16. If it has another "
                "format, give it that format's ending."
            ) from error


def _read_frame(path: Path, suffix: str, form: Format) -> pd.DataFrame:
    if suffix in ARROW:
        stored = dataset.dataset(path, format=ARROW[suffix])
        limits.check_size(path, stored.count_rows(), len(stored.schema))
        return pd.read_parquet(path) if suffix == ".parquet" else pd.read_feather(path)
    if suffix in JSON_LINES:
        count_lines(path)
        encoding = form.encoding or "utf-8-sig"
        return pd.read_json(
            path,
            lines=True,
            dtype=False,
            convert_dates=False,
            precise_float=True,
            encoding=encoding,
        )
    if suffix == ".dta":
        return pd.read_stata(path)
    import pyreadstat  # Slow to import.

    try:
        stored = pyreadstat.read_sav(path, metadataonly=True)[1]
        limits.check_size(path, stored.number_rows or 0, stored.number_columns)
        return pd.read_spss(path)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error
