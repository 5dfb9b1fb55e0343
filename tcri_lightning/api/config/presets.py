"""The configurations that come with the package."""

from pathlib import Path

from tcri_lightning import configs
from tcri_lightning.errors import unknown


def presets() -> dict[str, Path]:
    """Each preset's file, by name."""
    return {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """The user's file of this name, or else the preset."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name not in presets():
        raise unknown("file or preset", name, [*presets(), *map(str, path.parent.glob("*.y*ml"))])
    return presets()[name]
