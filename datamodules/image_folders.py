"""The user's own images."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from tcri_lightning.core.spec import MISSING
from tcri_lightning.data.images import folders
from tcri_lightning.data.images.files import ImageFiles
from tcri_lightning.data.rows import Rows
from tcri_lightning.data.tables import labelled, records
from tcri_lightning.data.tables.reading import read_sheet
from tcri_lightning.data.tables.sheet import Format, Sheet, fold
from tcri_lightning.errors import require


class ImageFolders(ImageFiles):
    """Images in `path/environment/class/`, or listed in a manifest table.

    With `discover`, the folder may be `path/class/`, and the manifest needs no environments.

    Args:
        path: The folder, or the manifest.
        target: The manifest's column to predict. By default, target.
        env: The manifest's column of environments. By default, env.
        image: The manifest's column of paths. By default, path.
        group: A manifest column whose rows stay on one side of the validation split.
        task: For a manifest. By default it is inferred as in `Table`.
        image_root: The folder that a manifest's paths are relative to. By default its own.
        attribute: A manifest column that the model should not rely on, as in `Table`.
    """

    def __init__(
        self,
        path: str | Path,
        target: str | None = None,
        env: str | None = None,
        image: str | None = None,
        group: str | None = None,
        task: Literal["regression", "classification"] | None = None,
        *,
        image_root: str | None = None,
        attribute: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        require(
            not self.path.is_dir()
            or not (target or env or image or image_root or group or task == "regression"),
            "target, env, image, image_root, group and regression need a manifest, and path is a "
            "folder.",
        )
        require(not (attribute and self.path.is_dir()), "attribute is a column of a manifest.")
        require(
            attribute is None or fold(attribute) != fold(target or "target"),
            "target and attribute name the same column.",
        )
        self.attribute, self._needs_env = attribute, bool(env) or not self.discover
        self.target, self.env, self.image = target or "target", env or "env", image or "path"
        self.group, self.task = group, task
        self.image_root = Path(image_root).expanduser().resolve() if image_root else None

    def _manifest(self) -> Sheet:
        require(self.path.exists(), f"No folder or manifest {self.path}. Check --data.path.")
        columns = [self.image, self.env, self.target]
        if not self.path.is_dir():
            form = Format(missing=None if self.screened else MISSING)
            text = [*columns[:2], *filter(None, [self.group, self.attribute])]
            return read_sheet(self.path, columns if self._needs_env else columns[::2], form, text)
        frame = pd.DataFrame(self._scan(), columns=columns).astype("str")
        # A folder's name is never a missing value.
        sheet = read_sheet(frame, [], Format(missing=[]), columns)
        return replace(sheet, files=[str(self.path)])

    def _scan(self) -> list[tuple[Path, str, str]]:
        """The path, environment and class of each image in the folder."""
        known = [*self.trained["train_envs"], *self.trained["classes"]] if self.trained else []
        names = set(map(str, [*known, *(self.test_envs or [])]))
        return folders.scan(self.path, names, self._needs_env)

    def _labelled(self, sheet: Sheet) -> tuple[labelled.Labelled, list[Path]]:
        task = "classification" if self.path.is_dir() else self.task
        env = self.env if self._needs_env or fold(self.env) in sheet.columns else None
        table = labelled.read_labelled(
            sheet, [self.target], env, task, self.trained, self.training_names, self.notes
        )
        if self.path.is_dir():
            return table, list(map(Path, table.sheet.as_typed(self.image)))
        return table, folders.listed(table.sheet, self.image, self.image_root)

    def load(self) -> dict[str, Rows]:
        table, paths = self._labelled(self._manifest())
        if self.trained:
            self._bands = self.trained["inputs"].get("bands")
        else:
            self._bands = self._find_bands([paths[row] for row in table.training])
        if damaged := self._skipped(paths):
            marked = np.array([path in damaged for path in paths])
            table, paths = self._labelled(table.sheet.without(marked))
        self.labels, self._targets = table.labels, table.targets
        groups = records.group_codes(table.sheet, self.group) if self.group else None
        members = labelled.members(table.env, table.names)
        order = torch.cat(list(members.values()))
        self.use_paths([paths[row] for row in order.tolist()])
        known, self.attribute_names = records.attribute_codes(
            table.sheet, self.attribute, needed=not self.trained
        )
        unread = torch.empty(len(paths), 0)
        everything = Rows(unread, table.y, order.argsort(), groups, attributes=known)
        return {name: everything.subset(rows) for name, rows in members.items()}
