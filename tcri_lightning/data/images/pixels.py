"""From an image file to a tensor."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.data.images.bands import Ranges, layout, read_bands
from tcri_lightning.data.images.framing import Framing, resizing
from tcri_lightning.data.rows import LazyInputs
from tcri_lightning.errors import UserError, import_extra
from tcri_lightning.progress import slow_progress

Augmentation = Literal["crop", "flip", "colour"]
MAX_PIXELS = 80_000_000
MAX_LISTED = 200


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A PIL image, not yet decoded. Whatever goes wrong with it is reported by its path."""
    pil = import_extra("PIL.Image", "images")
    try:
        with pil.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, pil.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}.") from error


def find_damaged(
    paths: Sequence[Path], bands: Ranges | None, strict: bool = False
) -> dict[Path, str]:
    """Decode every image as cheaply as its format allows, and say what is wrong with any.

    If `strict`, a TIFF that is more than a picture is wrong among pictures.
    """

    def check(path: Path) -> str | None:
        try:
            if bands:
                read_bands(path, bands)
            elif strict and not (found := layout(path)).picture:
                return f"The image {path} has {found.bands} band(s) of data, unlike the others."
            else:
                with opened(path) as image:
                    image.draft(None, (8, 8))
                    image.load()
        except UserError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        checked = slow_progress(
            "Checking images", iterable=pool.map(check, paths), total=len(paths), unit="image"
        )
        problems = zip(paths, checked, strict=True)
        return {path: problem for path, problem in problems if problem}


def refuse_damaged(damaged: dict[Path, str], remedy: str = "Replace or remove them.") -> None:
    """List all damaged images at once, if there are any."""
    if damaged:
        lines = list(damaged.values())[:MAX_LISTED]
        count = f"{len(damaged):,} image(s) cannot be used."
        raise UserError("\n".join([f"{count} {remedy}", *lines]))


def read_image(path: Path) -> Tensor:
    """The upright image as (3, height, width) in [0, 1], with transparency on white."""
    pil, operations = import_extra("PIL.Image", "images"), import_extra("PIL.ImageOps", "images")
    with opened(path) as stored:
        image = operations.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            # PIL's own conversion would clip these at 255.
            top = 1 if image.mode == "F" else 65535
            grey = np.array(image, dtype=np.float32) / top
            if not 0 <= grey.min() <= grey.max() <= 1:
                raise ValueError(f"its values do not lie between 0 and {top}")
            return torch.from_numpy(grey).expand(3, -1, -1)
        if image.has_transparency_data:
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def _within_range(image: Tensor) -> Tensor:
    return image.clamp(0, 1)


class ImageInputs(LazyInputs):
    """Image files, brought to a square. Only training batches are augmented."""

    def __init__(
        self,
        paths: Sequence[Path],
        size: int,
        bands: Ranges | None = None,
        augment: Sequence[str] = (),
        framing: Framing | None = None,
    ) -> None:
        v2 = import_extra("torchvision.transforms.v2", "images")
        self.paths, self.bands = paths, bands
        self.resize = resizing([len(bands or "RGB"), size, size], framing)
        mode = v2.InterpolationMode(framing["interpolation"] if framing else "bilinear")
        crop = v2.RandomResizedCrop(size, scale=(0.7, 1.0), interpolation=mode)
        steps = [crop if "crop" in augment else self.resize]
        if framing and not bands:
            # Bicubic interpolation overshoots at edges.
            self.resize = v2.Compose([self.resize, _within_range])
            steps.append(_within_range)
        if "flip" in augment:
            steps.append(v2.RandomHorizontalFlip())
        if "colour" in augment:
            steps += [v2.ColorJitter(0.3, 0.3, 0.3, 0.3), v2.RandomGrayscale()]
        self.augment = v2.Compose(steps)

    def read(self, index: Tensor, seeds: Tensor | None) -> Tensor:
        images = []
        with torch.random.fork_rng(devices=[]):
            for place, row in enumerate(index.tolist()):
                if seeds is not None:
                    torch.default_generator.manual_seed(int(seeds[place]))
                transform = self.resize if seeds is None else self.augment
                path = self.paths[row]
                image = read_bands(path, self.bands) if self.bands else read_image(path)
                images.append(transform(image))
        return torch.stack(images)
