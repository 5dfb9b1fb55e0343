"""The user's own table."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.data.cache import Cache
from tcri_lightning.data.module import MultiEnvDataModule
from tcri_lightning.data.rows import LazyInputs, Rows
from tcri_lightning.data.tables import labelled, limits, records, schema, screening, workbooks
from tcri_lightning.data.tables.encoder import Encoder
from tcri_lightning.data.tables.loaded import Contents, Loaded
from tcri_lightning.data.tables.parquet import parquet_tables
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.scanning import Scan
from tcri_lightning.data.tables.sheet import Format, Sheet, fold
from tcri_lightning.data.tables.streamed import DEFAULT_CACHE, Streamed
from tcri_lightning.errors import listing, require

HEAD_ROWS = 4_096


class Table(MultiEnvDataModule):
    """Tables with one row per example: text, workbooks, Parquet, Feather, JSON Lines, Stata, SPSS.

    Kinds of columns are inferred from training environments, and preprocessing is fitted on their
    training rows. `notes` says what was inferred and what was left out. Large Parquet files are
    not loaded, but read in chunks into a cache on disk.

    Args:
        path: A file, a folder of files or a glob. From Python, also a pandas DataFrame.
        target: The column to predict. Or several, which are all numbers or all have two classes.
        env: The column that names each row's environment. Without it, each file is one.
        features: The columns to read. By default all others, except identifiers and constants.
        drop: Columns to leave out.
        categorical: Columns to treat as categories, whatever they hold.
        task: By default, classification for text, for two values, and for up to ten whole numbers
            that count from 0 or 1. Otherwise regression.
        group: A column, such as a patient, whose rows stay on one side of the validation split.
            By default an identifier that repeats.
        encoding: The encoding of text files that are not UTF-8, such as cp1252 or utf-16.
        decimal: The decimal mark, where the numbers do not show it.
        date_order: How to read a date such as 01/02/2024, where the other dates do not show it.
        sheet: The worksheet, where several have the target column.
        missing: What stands for a missing value, besides an empty cell. By default the usual words,
            a lone dot or dash, and codes such as -999 that lie far from the rest of their column.
        allow_unseen: Score an environment even if much of a column holds categories that training
            never saw. They count as missing.
        attribute: A column, such as the scanner, that the model should not rely on. It is never an
            input, and may be empty on most rows. It gives scores by group, and balances training.
        cache: The folder in which large Parquet files are cached. By default ~/.cache/tcri/tables.
    """

    max_val_rows = 200_000

    def __init__(
        self,
        path: str | Path,
        target: str | list[str],
        env: str | None = None,
        features: list[str] | None = None,
        drop: list[str] | None = None,
        categorical: list[str] | None = None,
        task: Literal["regression", "classification"] | None = None,
        group: str | None = None,
        encoding: str | None = None,
        decimal: Literal[".", ","] | None = None,
        date_order: Literal["dmy", "mdy"] | None = None,
        sheet: str | None = None,
        missing: list[str | int | float] | None = None,
        allow_unseen: bool | None = None,
        attribute: str | None = None,
        cache: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(task in (None, "regression", "classification"), f"There is no task {task!r}.")
        for option, names in {
            "features": features,
            "drop": drop,
            "categorical": categorical,
            "missing": missing,
        }.items():
            require(not isinstance(names, str), f"{option} is a list: write [{names!r}].")
        self.target_names = [target] if isinstance(target, str) else list(target)
        named = [fold(name) for name in (*self.target_names, *filter(None, [env]))]
        require(self.target_names, "target names no column.")
        require(len(set(named)) == len(named), "target and env name the same column.")
        require(
            attribute is None or fold(attribute) not in map(fold, self.target_names),
            "target and attribute name the same column.",
        )
        self.attribute = attribute
        self.path: str | Path | pd.DataFrame = path
        self.env, self.group, self.task = env, group, task
        self.features, self.drop, self.categorical = features, drop or [], categorical or []
        self.format = Format(encoding, decimal, sheet, date_order, missing)
        self.allow_unseen, self.cache = allow_unseen, cache
        self._table: Contents
        self._layout: dict[str, Any] = {}
        self._identifiers: list[str] = []
        self._encoded: Tensor | LazyInputs | None = None

    def _read(self) -> Contents:
        text = [*filter(None, [self.env, self.group, self.attribute]), *self.categorical]
        form = self.format
        if self.task == "classification":
            text += self.target_names
        if self.trained:
            inputs = self.trained["inputs"]
            text += [column["name"] for column in inputs["columns"] if column["kind"] == "category"]
            if form.missing is None:
                form = replace(form, missing=inputs["missing"])
        options = (self.target_names, self.env, self.task, self.trained, self.training_names)
        if scan := self._scan(form, text):
            self._check_sheet_option([])
            self._leave_records(scan)
            cache = Cache(self.cache or DEFAULT_CACHE)
            return Streamed(scan, cache, self.test_envs, *options, self.notes)
        sheet = read_sheet(self.path, [*self.target_names, *filter(None, [self.env])], form, text)
        self._check_sheet_option(sheet.files)
        return Loaded(labelled.read_labelled(self._fill_records(sheet), *options, self.notes))

    def _scan(self, form: Format, text: list[str]) -> Scan | None:
        """The files, if they are to be read a chunk at a time."""
        if self.trained and (self.trained.get("migrated") or self.trained["inputs"]["filled"]):
            return None
        parts = [part for part in parquet_tables(self.path) if part.rows]
        rows = sum(part.rows for part in parts)
        if not parts or not limits.is_large(rows, len(parts[0].fields)):
            return None
        for part in parts:
            limits.check_size(part.path, rows=part.rows)
        return Scan(parts, form, text)

    def _check_sheet_option(self, files: list[str]) -> None:
        require(
            self.format.sheet is None or any(f.lower().endswith(workbooks.SUFFIXES) for f in files),
            "sheet applies to workbooks, and there is none.",
        )

    def _leave_records(self, scan: Scan) -> None:
        """Chunks would cut records apart, so their cells are not repeated."""
        self._layout = {"group": self.group, "filled": []}
        if not self.group:
            return
        if once := records.given_once(scan.head(0, HEAD_ROWS), self.group, self.target_names):
            said = (
                f"{listing(once, 30)} seems to stand only on the first row of a {self.group}, and "
                "is not repeated in a table this large."
            )
            require(fold(self.env or "") not in map(fold, once), f"{said} Fill in {self.env}.")
            self.notes.append(f"{said} On the other rows it counts as missing.")

    def _fill_records(self, sheet: Sheet) -> Sheet:
        once = records.given_once(sheet, self.group, self.target_names) if self.group else []
        if self.trained and not self.trained["inputs"]["filled"]:
            once = [name for name in once if self.env and fold(name) == fold(self.env)]
        self._layout = {"group": self.group, "filled": once}
        if self.group and once:
            self.notes.append(f"Repeated on every row of a {self.group}: {listing(once, 30)}.")
            return records.fill_records(sheet, self.group, once)
        return sheet

    def load(self) -> dict[str, Rows]:
        table = self._table = self._read()
        self.labels, self._encoded = table.labels, None
        group = (
            self.group or self.trained["inputs"]["group"] if self.trained else self._find_group()
        )
        groups = None
        if group and (self.group or fold(group) in table.sheet.columns):
            groups = table.group_codes(group, strict=bool(self.group))
        known, self.attribute_names = table.attribute_codes(self.attribute, needed=not self.trained)
        y = table.y()
        everything = Rows(torch.empty(len(y), 0), y, groups=groups, attributes=known)
        members = labelled.members(table.env, table.names)
        return {name: everything.subset(rows) for name, rows in members.items()}

    def where(self, env: str, position: int) -> str:
        return self._table.where(position)

    def _reserved(self) -> list[str]:
        """The columns that have another role than an input's."""
        return [*self.target_names, *filter(None, [self.env, self.group, self.attribute])]

    def _find_group(self) -> str | None:
        """Note the identifiers, and return the user's group or else one of them that repeats."""
        sheet = self._table.sheet
        asked = set(map(sheet.key, [*(self.features or []), *self.categorical]))
        asked |= set(map(sheet.key, self._reserved()))
        # An identifier ties its rows together even if the user does not list it as a feature.
        keys = [key for key in sheet.columns if key not in asked]
        self._identifiers, repeating = self._table.identifiers(keys, set(map(sheet.key, self.drop)))
        group = self.group or repeating
        if group != self.group:
            self.notes.append(
                f"{group} repeats, so it is the group: its rows stay on one side of the validation "
                "split."
            )
        self._layout["group"] = group
        return group

    def _candidates(self) -> list[str]:
        """The columns that the options allow as features, by folded name."""
        sheet = self._table.sheet
        barred = set(map(sheet.key, [*self._reserved(), *self.drop]))
        listed = sheet.columns if self.features is None else set(map(sheet.key, self.features))
        clash = barred & set(listed) if self.features else set()
        require(
            not clash,
            f"features lists {listing(sorted(clash))}, which is the target, the environment, the "
            "group, the attribute or dropped.",
        )
        keys = [key for key in sheet.columns if key in listed and key not in barred]
        unused = [name for name in self.categorical if sheet.key(name) not in keys]
        require(
            not unused,
            f"categorical lists {listing(unused)}, which is not a feature. For a target of "
            "classes, set task to classification.",
        )
        return keys

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        table, sheet, forced = self._table, self._table.sheet, set(map(fold, self.categorical))
        rows = torch.cat([part.positions for part in train.values()]).numpy()
        rows.sort()
        role, keys = dict.fromkeys(sheet.columns, "left out"), self._candidates()
        role |= {key: "identifier" for key in keys if key in self._identifiers}
        keys = [key for key in keys if role[key] != "identifier"]
        wanted = {sheet.names[key]: key in forced for key in keys}
        fitted = table.fit_columns(wanted, rows, self.screened)
        role |= {k: c["kind"] if c else "constant" for k, c in zip(keys, fitted, strict=True)}
        columns = [column for column in fitted if column]
        role |= dict.fromkeys(map(sheet.key, self.target_names), "target")
        special = {
            "attribute": self.attribute,
            "environment": self.env,
            "group": self._layout["group"],
        }
        role |= {sheet.key(name): title for title, name in special.items() if name}
        for title, reason in (("identifier", "identifiers"), ("constant", "constant or empty")):
            if names := [sheet.names[key] for key in role if role[key] == title]:
                self.notes.append(f"Left out as {reason}: {listing(names, 30)}.")
        require(columns, " ".join(["No column is left to learn from.", *self.notes]))
        self.notes += schema.describe(columns)
        missing = self.format.missing
        return {
            "kind": "table",
            "columns": columns,
            "date_order": self.format.date_order,
            "missing": None if missing is None else list(missing),
            "targets": table.targets,
            "roles": {sheet.names[key]: title for key, title in role.items()},
            **self._layout,
        }

    def encode_inputs(self, rows: Rows, inputs: dict[str, Any]) -> Rows:
        if self._encoded is None:
            self._screen(inputs["columns"])
            self._encoded = self._table.encoded(Encoder(inputs["columns"]))
        return replace(rows, x=self._encoded)

    def _screen(self, columns: list[schema.Column]) -> None:
        """Check the inputs of all rows."""
        table = self._table
        held = self.held_out(table.names)
        found = table.screen(columns, held)
        self.notes += screening.brief(found.notes)
        if not self.allow_unseen:
            self.objections += found.objections
        if self.trained is None and self.features is None:
            table.refuse_copies(self.target_names, columns)
        if found.shared:
            others = labelled.marked(table.env, table.names, held).sum()
            self.notes.append(
                f"{found.shared:,} of {others:,} held-out rows are identical to a row of a "
                "training environment. If they are copies, test scores will flatter the model."
            )

    def digest(self, rows: Rows) -> int:
        return self._table.digest(rows)

    def raw_sample(self, rows: int) -> tuple[Tensor, Tensor]:
        drawn = [part.positions for part in self._drawn(rows).values()]
        env = torch.arange(len(drawn)).repeat_interleave(torch.tensor(list(map(len, drawn))))
        return self._table.raw(torch.cat(drawn)), env

    def sample_cells(self, rows: int) -> dict[str, Tensor]:
        raw = self.raw_sample(rows)[0]
        return {
            column["name"]: raw[:, at] for at, column in enumerate(self.spec["inputs"]["columns"])
        }

    def input_columns(self, inputs: dict[str, Any]) -> list[str]:
        return Encoder(inputs["columns"]).names

    def input_layout(self, inputs: dict[str, Any]) -> dict[str, Any]:
        encoder = Encoder(inputs["columns"])
        return {"numbers": encoder.numbers, "embedded": encoder.embedded}
