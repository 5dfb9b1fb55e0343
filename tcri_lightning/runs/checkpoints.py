"""Writing checkpoints whole, and reading them without running anything that they name."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from tcri_lightning.collecting import uncollected
from tcri_lightning.core.migrations import migrate
from tcri_lightning.errors import UserError, require
from tcri_lightning.files import replacing
from tcri_lightning.runs.folder import RunFolder


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace a checkpoint, or leave the old one as it was."""
    # Through memory, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with replacing(path) as partial:
        partial.write_bytes(buffer.getbuffer())


@uncollected()
def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint's plain data and tensors, on the CPU."""
    require(path.is_file(), f"No checkpoint {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "a checksum is wrong")
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        dict(checkpoint["tcri"])["format"]
    except Exception as error:  # Damage can surface as almost any error.
        raise UserError(
            f"{path} is cut short, damaged or not a tcri-lightning checkpoint. "
            "Copy it again, or train again."
        ) from error
    migrate(checkpoint, path)
    return checkpoint


def find_checkpoint(run: str | Path) -> Path:
    """A run folder's trained model, or the checkpoint itself."""
    path = Path(run).expanduser()
    return path if path.is_file() else RunFolder(path).trained()
