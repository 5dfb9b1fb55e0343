"""The files of one run."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml

from tcri_lightning.core.migrations import check_format
from tcri_lightning.core.spec import FORMAT
from tcri_lightning.errors import UserError
from tcri_lightning.files import write_json

if TYPE_CHECKING:
    from tcri_lightning.algorithms import Algorithm


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of ours."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not ours. Move it away and run again.") from error
    check_format(version, path)
    return record


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of a folder. The lock ends with the process, however that ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=-1 if wait else 0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"Another run is writing {folder}. Wait, or choose another --run."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write {folder}: {error.strerror}. Choose another --run."
        ) from error
    try:
        for abandoned in folder.glob(".*.partial"):
            abandoned.unlink()
        yield
    finally:
        lock.release()


class RunFolder:
    """Where a run keeps its configuration, checkpoints and results."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.model = self.path / "model.ckpt"
        self.last = self.path / "last.ckpt"
        self.results = self.path / "results.json"
        self.roles = self.path / "roles.json"

    def read_config(self) -> dict[str, Any]:
        """The run's saved configuration, or nothing if it has none."""
        if not self.config.is_file():
            return {}
        try:
            return dict(yaml.safe_load(self.config.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"{self.config} is not a run's configuration: {error}") from error

    def trained(self) -> Path:
        """The finished model's checkpoint."""
        if self.model.is_file():
            return self.model
        remedy = "Run tcri fit with this --run first."
        if self.last.is_file():
            remedy = "Its training was interrupted: run the same tcri fit again."
        elif (self.path / "best").is_dir():
            remedy = f"It holds a comparison, whose pick is {self.path / 'best'}."
        raise UserError(f"There is no trained model in {self.path}. {remedy}")

    def update_results(
        self, model: "Algorithm", by_split: dict[str, dict[str, Any]] | None = None, **more: Any
    ) -> None:
        """Add to `results.json`, which starts from what the model's training found.

        Args:
            model: The run's model.
            by_split: Entries that keep what they already hold of other splits.
            more: Entries to replace.
        """
        if self.results.exists():
            results = read_record(self.results)
        else:
            results = {
                "format": FORMAT,
                "model": type(model).__name__,
                "seed": model.seed,
                "backbone": model.backbone_name,
                "task": model.spec["task"],
                "train_envs": model.spec["train_envs"],
                **({"val": model.scores["val"]} if "val" in model.scores else {}),
                **model.outcome,
            }
            if model.adaptation:
                results["adaptation"] = asdict(model.adaptation)
            if not model.task.regression:
                results["classes"] = model.spec["classes"]
                results["threshold"] = model.task.describe_threshold()
            if roles := model.spec["inputs"].get("roles"):
                write_json(self.roles, {"format": FORMAT, "columns": roles})
        for key, splits in (by_split or {}).items():
            if splits:
                results[key] = results.get(key, {}) | splits
        write_json(self.results, results | more)
