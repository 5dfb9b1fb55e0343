"""Writing predictions to a file, a part at a time."""

import csv
import io
import itertools
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pyarrow import parquet

from tcri_lightning.errors import require
from tcri_lightning.files import replacing, spreadsheet_text
from tcri_lightning.runs.guarding import FAR

OUTPUTS = (".csv", ".tsv", ".parquet")


def write_predictions(parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Save frames one below the other, as CSV, TSV or Parquet. No other data are replaced."""
    parts = iter(parts)
    first = next(parts)
    require(
        not path.exists() or _replaceable(path, list(first.columns)),
        f"{path} holds other data than these predictions' columns. Choose another --output.",
    )
    with replacing(path) as partial, tempfile.TemporaryFile(dir=path.parent) as waiting:
        # Only the last part settles whether there is a column of far inputs.
        far, count = FAR in first, 0
        for part in parts:
            pickle.dump(part, waiting, pickle.HIGHEST_PROTOCOL)
            far, count = far or FAR in part, count + 1
        waiting.seek(0)
        kept = itertools.chain([first], (pickle.load(waiting) for _ in range(count)))
        alike = (part.assign(**{FAR: ""}) if far and FAR not in part else part for part in kept)
        if path.suffix.lower() == ".parquet":
            _write_parquet(next(alike), alike, partial)
        else:
            _write_text(next(alike), alike, partial, _delimiter(path))


def _replaceable(path: Path, columns: list[str]) -> bool:
    """Whether a file is empty, or an earlier output with exactly these columns."""
    try:
        if not path.stat().st_size:
            return True
        if path.suffix.lower() == ".parquet":
            found = parquet.read_schema(path).names
        else:
            columns = list(map(spreadsheet_text, columns))
            with path.open(encoding="utf-8", newline="") as stream:
                found = next(csv.reader(stream, delimiter=_delimiter(path)))
    except (OSError, ValueError, csv.Error):
        return False
    return [name for name in found if name != FAR] == [name for name in columns if name != FAR]


def _delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _write_parquet(first: pd.DataFrame, rest: Iterator[pd.DataFrame], path: Path) -> None:
    table = pa.Table.from_pandas(first, preserve_index=False)
    # Looking for repeats among probabilities would take longer than writing them.
    labels = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    with parquet.ParquetWriter(path, table.schema, use_dictionary=labels) as writer:
        writer.write_table(table)
        for part in rest:
            writer.write_table(pa.Table.from_pandas(part, table.schema, preserve_index=False))


def _write_text(
    first: pd.DataFrame, rest: Iterator[pd.DataFrame], path: Path, delimiter: str
) -> None:
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter).writerow(map(spreadsheet_text, first.columns))
    with path.open("wb") as stream:
        stream.write(f"{header.getvalue()[:-2]}\n".encode())
        for part in itertools.chain([first], rest):
            columns = [_cells(column) for _, column in part.items()]
            texts = [column for column in columns if column.dtype == "str"]
            quoted = any(text.str.contains(f'["\r\n{delimiter}]').any() for text in texts)
            if len(columns) == 1 and columns[0].hasnans:
                # An empty line would be no row.
                columns, quoted = [columns[0].astype("str").fillna("")], True
            options = pyarrow.csv.WriteOptions(
                include_header=False,
                batch_size=2**14,
                delimiter=delimiter,
                quoting_style="needed" if quoted else "none",
            )
            table = pa.table(list(map(pa.array, columns)), names=list(map(str, part.columns)))
            pyarrow.csv.write_csv(table, stream, options)


def _cells(column: pd.Series) -> pd.Series:
    """A column as numbers, or as text that a spreadsheet does not run."""
    if column.dtype.kind in "iuf":
        return column
    if column.dtype == object:
        column = column.map(_listed, na_action="ignore")
    text = column.astype("str")
    risky = text.str.match(r"[-=+@\t\r]")
    return text.mask(risky, text[risky].map(spreadsheet_text)) if risky.any() else text


def _listed(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell
