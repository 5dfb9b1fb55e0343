"""A Parquet table that is too large to load, served from a cache on disk."""

import re
import zlib
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from tcri_lightning.core.spec import Spec
from tcri_lightning.data.cache import Cache, Entry, Writer
from tcri_lightning.data.mapped import MappedRows
from tcri_lightning.data.rows import LazyInputs, Rows, checksum
from tcri_lightning.data.tables import cells, labelled, records, roles, scanning, screening
from tcri_lightning.data.tables.encoder import Encoder
from tcri_lightning.data.tables.loaded import Account, fit_column, shared_rows
from tcri_lightning.data.tables.reading import join_sheets
from tcri_lightning.data.tables.scanned_labels import TrainingNames, scan_labelled
from tcri_lightning.data.tables.scanning import Names, Scan, draw
from tcri_lightning.data.tables.schema import Column, raw_dtype
from tcri_lightning.data.tables.sheet import Array, fold
from tcri_lightning.errors import require
from tcri_lightning.progress import progress

DEFAULT_CACHE = "~/.cache/tcri/tables"
RECIPE = 1
"""Part of every key. Change it whenever the same files and options would give other entries."""
RUN = 256
"""Identifiers are sought in runs of so many neighbours, in which counters and records show."""


class MappedInputs(LazyInputs):
    """Reads and encodes a batch at a time."""

    fixed = True

    def __init__(self, raw: MappedRows, encoder: Encoder) -> None:
        self.raw, self.encoder = raw, encoder

    def read(self, index: Tensor, seeds: Tensor | None) -> Tensor:
        return self.encoder.forward(torch.from_numpy(self.raw[index.numpy()]))


class Streamed:
    """`Contents` of which only environments, targets and groups are ever in memory whole.

    Decisions are made on samples of training rows, by the functions that judge a loaded table.
    Every row is then checked, a chunk at a time. Each result is an entry of the cache.

    Args:
        scan: The files.
        cache: Where results are kept.
        held_out: A value that, with `trained`, decides what `training_names` returns.

    The other arguments are those of `read_labelled`.
    """

    def __init__(
        self,
        scan: Scan,
        cache: Cache,
        held_out: object,
        targets: list[str],
        env: str | None,
        task: labelled.TaskName | None,
        trained: Spec | None,
        training_names: TrainingNames,
        notes: list[str],
    ) -> None:
        self._scan, self._cache, self._stamps = scan, cache, _stamps(scan)
        heads = [scan.head(file, 1) for file in range(len(scan.parts))]
        self.sheet = join_sheets(heads, [*targets, *filter(None, [env])])

        def build(writer: Writer) -> dict[str, Any]:
            said: list[str] = []
            found = scan_labelled(
                scan, self.sheet, targets, env, task, trained, training_names, said
            )
            arrays = {"env": found.env, "y": found.y, "dropped": found.scan.dropped}
            for name, values in arrays.items():
                writer.append(name, values)
            checks = [zlib.crc32(values.ravel().data) for values in arrays.values()]
            plain = {"names": found.names, "labels": found.labels, "targets": found.targets}
            return plain | {"notes": said, "rows": repr([checks, found.names])}

        self._rows = ""
        model = trained and _reading(trained)
        key = ["labels", self.sheet.files, targets, env, task, held_out, model]
        facts, arrays = self._fetch(key, build, len(scan) * (4 + 8 * len(targets)))
        self._rows, self._y, self.env = facts["rows"], arrays["y"], arrays["env"].whole()
        self.names: list[str] = facts["names"]
        self.labels: list[Any] | None = facts["labels"]
        self.targets: list[labelled.Target] = facts["targets"]
        if "dropped" in arrays:
            self._scan = scan.without(arrays["dropped"].whole())
        self._training = training_names(self.names)
        self._inputs: dict[str, MappedRows] = {}
        notes += facts["notes"]

    def _fetch(self, key: list[Any], build: Callable[[Writer], Any], size: int = 0) -> Entry:
        """An entry that depends on the files, on the rows that were kept, and on `key`."""

        def checked(writer: Writer) -> Any:
            facts = build(writer)
            pa.default_memory_pool().release_unused()
            require(
                _stamps(self._scan) == self._stamps,
                f"{self.sheet.files[0]} changed while it was read. Try again once it is complete.",
            )
            return facts

        code = [RECIPE, version("tcri-lightning"), scanning.SAMPLE]
        whole = [code, self._stamps, self._scan.form, self._rows, key]
        return self._cache.fetch(whole, checked, size)

    def _in(self, names: list[str]) -> Array:
        return labelled.marked(self.env, self.names, names)

    def _spread(self, names: list[str], run: int) -> Array:
        """A sample in which these environments have equal shares, as far as their rows go."""
        members, share = labelled.members(self.env, self.names), scanning.SAMPLE // len(names)
        return np.sort(np.concatenate([draw(members[name].numpy(), share, run) for name in names]))

    def _labelled(self, positions: Array) -> labelled.Labelled:
        """These rows as a table that is all training rows, and still without its cells."""
        y, rows = torch.from_numpy(self._y[positions]), np.arange(len(positions))
        env = self.env[positions]
        return labelled.Labelled(self.sheet, env, self.names, rows, y, self.labels, self.targets)

    def y(self) -> Tensor:
        y = torch.from_numpy(self._y.whole())
        return y if y.is_floating_point() else y.long()

    def where(self, position: int) -> str:
        return self._scan.where(position)

    def identifiers(self, keys: list[str], dropped: set[str]) -> tuple[list[str], str | None]:
        def build(writer: Writer) -> tuple[list[str], str | None]:
            positions = self._spread(self._training, RUN)
            table, found = self._labelled(positions), dict[str, roles.Role]()
            for key in _columns("Seeking identifiers", keys):
                found |= self._role(table._replace(sheet=self._scan.take([key], positions)), key)
            if repeating := [key for key in found if found[key] == "repeating"]:
                table = table._replace(sheet=self._scan.take(repeating, positions))
            return list(found), roles.choose_group(table, found, dropped)

        key = ["identifiers", self._training, keys, sorted(dropped)]
        found, group = self._fetch(key, build).facts
        return found, group

    def _role(self, table: labelled.Labelled, key: str) -> dict[str, roles.Role]:
        found = {} if table.sheet.faults else roles.identifiers(table, [key])
        if found.get(key) != "identifier" or not table.sheet[key].dropna().duplicated().any():
            return found
        if cells.is_text(table.sheet[key]):
            # Rows of one record that lie far apart are seldom drawn together. Draw whole records.
            training = self._in(self._training)
            every = np.uint64(training.sum() // scanning.SAMPLE + 1)
            hashes, known = self._hashes(key, strict=False)
            if len(positions := np.flatnonzero(training & known & (hashes % every == 0))):
                whole = self._labelled(positions)._replace(sheet=self._scan.take([key], positions))
                return found | roles.identifiers(whole, [key])
        return found

    def _hashes(self, name: str, strict: bool) -> tuple[Array, Array]:
        """For each row, a number that stands for its group, and whether it names one."""
        hashes, known = np.empty(len(self._scan), np.uint64), np.empty(len(self._scan), bool)
        numeric = is_numeric_dtype(self.sheet[name])
        for positions, _, sheet in self._scan.sheets([name], f"Reading {name}"):
            if strict:
                records.require_groups(sheet, name)
            column = cells.present(sheet, name)
            values = cells.maybe_numbers(column) if numeric else cells.categories(column).to_numpy()
            hashes[positions] = pd.util.hash_array(values, categorize=False)
            known[positions] = column.notna()
        return hashes, known

    def group_codes(self, group: str, strict: bool) -> Tensor:
        def build(writer: Writer) -> None:
            hashes, known = self._hashes(group, strict)
            codes, hashes = -1 - np.arange(len(known), dtype=np.int32), hashes[known]
            codes[known] = pd.factorize(hashes)[0]
            writer.append("groups", codes)

        entry = self._fetch(["groups", fold(group), strict], build, 4 * len(self._scan))
        return torch.from_numpy(entry.arrays["groups"].whole()).long()

    def attribute_codes(self, name: str | None, needed: bool) -> tuple[Tensor | None, list[str]]:
        if name is None or not (needed or fold(name) in self.sheet.columns):
            return None, []

        def build(writer: Writer) -> list[str]:
            found = Names(name, len(self._scan))
            for positions, _, sheet in self._scan.sheets([name], f"Reading {name}"):
                codes, names = records.attribute_codes(sheet, name, needed=False)
                if codes is not None:
                    found.add(positions, codes.numpy(), names)
            joined, names = found.sorted()
            writer.append("attributes", joined)
            return names

        names, arrays = self._fetch(
            ["attributes", self.sheet.key(name)], build, 4 * len(self._scan)
        )
        require(names or not needed, f"The attribute {name!r} is empty on every row.")
        return torch.from_numpy(arrays["attributes"].whole()).long() if names else None, names

    def fit_columns(
        self, forced: dict[str, bool], rows: Array, screened: bool
    ) -> list[Column | None]:
        def build(writer: Writer) -> list[Column | None]:
            drawn, columns = draw(rows, scanning.SAMPLE), []
            for name in _columns("Fitting columns", forced):
                positions, sheet = self._scan.sample([name], drawn, rows)
                own, envs = np.arange(len(positions)), self.env[positions]
                columns.append(fit_column(sheet, name, forced[name], own, own, envs, screened))
            return columns

        return list(self._fetch(["columns", forced, zlib.crc32(rows.data), screened], build).facts)

    def screen(self, columns: list[Column], held: list[str]) -> Account:
        def build(writer: Writer) -> Account:
            names, notes, unseen = [column["name"] for column in columns], [], set[str]()
            keys, places = np.empty(len(self._scan), np.uint64), list(map(self.names.index, held))
            for positions, _, sheet in self._scan.sheets(names, "Caching rows"):
                found = screening.screen(sheet, columns, _members(self.env[positions], places))
                writer.append("raw", found.raw.numpy())
                keys[positions] = screening.row_keys(found.raw)
                notes += found.notes
                unseen |= found.unseen.keys()
            writer.append("keys", keys)
            objections, shared = [], 0
            if held:
                shared = shared_rows(
                    keys, self._y.whole(), self._in(self._training), self._in(held)
                )
                objections = self._objections([c for c in columns if c["name"] in unseen], held)
            return Account(_merged(notes), objections, shared)

        size = len(self._scan) * (len(columns) * raw_dtype(columns).itemsize + 8)
        facts, self._inputs = self._fetch(["inputs", columns, self._training, held], build, size)
        return Account(*facts)

    def _objections(self, columns: list[Column], held: list[str]) -> list[str]:
        """They weigh a whole environment, of which a chunk may hold a few rows, or odd ones."""
        if not columns:
            return []
        positions = self._spread(held, 1)
        new = _members(self.env[positions], map(self.names.index, held))
        sheets = (self._scan.take([column["name"]], positions) for column in columns)
        found = (screening.screen(s, [c], new) for s, c in zip(sheets, columns, strict=True))
        return [objection for each in found for objection in each.objections]

    def refuse_copies(self, targets: list[str], columns: list[Column]) -> None:
        positions = draw(np.flatnonzero(self._in(self._training)), 4 * roles.SAMPLE - 1)
        raw = self.raw(torch.from_numpy(positions))
        roles.refuse_copies(targets, columns, raw, self._labelled(positions))

    def raw(self, positions: Tensor) -> Tensor:
        return torch.from_numpy(self._inputs["raw"][positions.numpy()])

    def encoded(self, encoder: Encoder) -> Tensor | LazyInputs:
        return MappedInputs(self._inputs["raw"], encoder)

    def digest(self, rows: Rows) -> int:
        value = checksum(rows.y)
        for part in rows.positions.split(2**20):
            value = zlib.crc32(self._inputs["keys"][part.numpy()].data, value)
        return value


def _stamps(scan: Scan) -> list[tuple[object, ...]]:
    """What changes when a file does. A copy can keep its time of change, but not its `ctime`."""
    stats = [(part.path, part.path.stat()) for part in scan.parts]
    return [(str(p.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in stats]


def _reading(trained: Spec) -> list[Any]:
    """What of a trained model decides how environments and targets are read."""
    given = trained["discovered"]["given"] if "discovered" in trained else trained["train_envs"]
    return [trained["task"], labelled.known_targets(trained), given]


def _columns(title: str, names: Iterable[str]) -> Iterable[str]:
    bar: Iterable[str] = progress(title, iterable=names, unit="column", delay=1)
    return bar


def _members(env: Array, places: Iterable[int]) -> list[Array]:
    """The rows of each of these environments that has any."""
    return [rows for place in places if len(rows := np.flatnonzero(env == place))]


def _merged(notes: list[str]) -> list[str]:
    """The chunks' notes, each `<count> <subject>: <examples>.`, as one for each subject."""
    found: dict[str, list[tuple[str, str]]] = {}
    for note in notes:
        count, _, rest = note.partition(" ")
        subject, ending, examples = rest.partition(" as missing: ")
        found.setdefault(subject + ending, []).append((count, examples))
    merged = []
    for subject, each in found.items():
        total, shown = sum(int(count.replace(",", "")) for count, _ in each), each[0][1]
        if any(examples != shown for _, examples in each):
            shown = re.sub(r" and [\d,]+ more\b", "", shown.removesuffix(".")) + ", among others."
        merged.append(f"{total:,} {subject}{shown}")
    return merged
