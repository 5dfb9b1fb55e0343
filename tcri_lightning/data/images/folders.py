"""Finding image files."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from tcri_lightning.data.tables.sheet import Sheet
from tcri_lightning.errors import UserError, require
from tcri_lightning.files import visible
from tcri_lightning.progress import slow_progress
from tcri_lightning.seeds import derive

SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_SPLIT = re.compile(r"(?i)(train(ing)?|val(id(ation)?)?|crossval|dev|eval|test(ing)?)([-_ ]?set)?")
Trail = tuple[str, ...]


def find_images(path: Path) -> list[Path]:
    """The images at or below a path, in order."""
    return _listing(_walk(path))


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in visible(path):
            yield from _walk(entry)
    elif path.suffix.lower() in SUFFIXES:
        yield path


def _listing(paths: Iterable[Path]) -> list[Path]:
    return list(_shown("Listing images", paths))


def _shown(title: str, paths: Iterable[Path]) -> Iterator[Path]:
    yield from slow_progress(title, iterable=paths, unit="image")


def scan(
    root: Path, names: Collection[str] = (), needs_env: bool = True
) -> list[tuple[Path, str, str]]:
    """The path, environment and class of each image in `root/environment/class/`.

    A level of folders that says nothing is passed over: train, val and test, or the same single
    folder everywhere. `names` are known to be environments or classes. Unless it `needs_env`, a
    layout of `root/class/` is one environment, named all.
    """
    images = _listing(image for env in filter(Path.is_dir, visible(root)) for image in _walk(env))
    require(images, f"No images in {root}. The layout is <path>/<environment>/<class>/<image>.")
    trails = [image.relative_to(root).parts[:-1] for image in _shown("Sorting images", images)]
    if not needs_env and all(len(trail) == 1 for trail in trails):
        trails = [("all", *trail) for trail in trails]
    levels = {trail: trail for trail in trails}
    for depth in (0, 1):
        while idle := _idle_parents(set(levels.values()), depth, names):
            levels = {
                key: (*trail[:depth], *trail[depth + 1 :]) if trail[:depth] in idle else trail
                for key, trail in levels.items()
            }
    for image, trail in zip(images, trails, strict=True):
        require(
            len(levels[trail]) > 1,
            f"{image} is not in a class folder. The layout is "
            "<path>/<environment>/<class>/<image>; for another, give a manifest table. For "
            "<path>/<class>/<image>, set discover to xrm.",
        )
    pairs = zip(images, trails, strict=True)
    return [(image, levels[trail][0], levels[trail][1]) for image, trail in pairs]


def _idle_parents(trails: set[Trail], depth: int, names: Collection[str]) -> set[Trail]:
    """The folders at a depth whose subfolders say nothing, and have enough levels below them."""
    below: dict[Trail, list[Trail]] = {}
    for trail in trails:
        below.setdefault(trail[:depth], []).append(trail)
    single = len({trail[depth : depth + 1] for trail in trails}) == 1
    return {
        parent
        for parent, own in below.items()
        if all(len(t) > 2 and t[depth] not in names for t in own)
        and (single or all(_SPLIT.fullmatch(t[depth]) for t in own))
    }


def listed(sheet: Sheet, column: str, root: Path | None = None) -> list[Path]:
    """The images that a manifest's column names, relative to `root` or the manifest's folder."""
    cells = sheet.as_typed(column).astype("str").fillna("").str.replace("\\", "/")
    roots = [root or Path(file).parent for file in sheet.files]
    paths = [roots[at] / cell for at, cell in zip(sheet.file, cells, strict=True)]
    problem = (
        f"is not a file. Paths are absolute, or relative to {roots[0]}. If the images lie in "
        "another folder, name it as image_root."
    )
    sheet.refuse(column, [not path.is_file() for path in _shown("Finding images", paths)], problem)
    return paths


def stamp(path: Path) -> tuple[str, int, int]:
    """What changes when a file is replaced or edited."""
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error
    return str(path.absolute()), status.st_size, status.st_mtime_ns


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Each file's `stamp`."""
    return list(map(stamp, _shown("Looking for changes", paths)))


def digest(paths: list[Path]) -> int:
    """A checksum of files' names and sizes, which copying them elsewhere does not change."""
    sized = zip(paths, stamps(paths), strict=True)
    return derive(*(f"{path.name} {size}" for path, (_, size, _) in sized)) % 2**32
