"""TIFF files that are more than a picture: several bands or pages, or values in other units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcri_lightning.data.tables.codes import find_codes
from tcri_lightning.errors import UserError, import_extra

Ranges = list[list[float]]
"""For each band, the values that become 0 and 1."""
MAX_BANDS = 512
MAX_VALUES = 240_000_000
SAMPLED_PIXELS = 4096


class Layout(NamedTuple):
    """A file's number of bands, and whether reading it as a picture loses no more than alpha."""

    bands: int
    picture: bool


def is_tiff(path: Path) -> bool:
    """Whether a file is named as a TIFF."""
    return path.suffix.lower() in (".tif", ".tiff")


@contextmanager
def _pages(path: Path) -> Iterator[list[Any]]:
    """The full-size pages, without thumbnails and masks."""
    tifffile = import_extra("tifffile", "images")
    try:
        with tifffile.TiffFile(path) as file:
            first = file.pages.first
            pages = [p for p in file.pages if p.shape == first.shape and not p.aspage().is_mask]
            bands = len(pages) * first.samplesperpixel
            if bands > MAX_BANDS or len(pages) * first.size > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_BANDS} bands or {MAX_VALUES:,} values")
            yield pages
    except Exception as error:  # Each codec has errors of its own.
        raise UserError(f"Cannot read the image {path}: {error}.") from error


def layout(path: Path) -> Layout:
    """What a file holds, from its header."""
    if not is_tiff(path):
        return Layout(3, picture=True)
    with _pages(path) as pages:
        page, count = pages[0], len(pages) * pages[0].samplesperpixel
        kind, extra = page.photometric.name, [sample.name for sample in page.extrasamples]
        if len(pages) == 1 and kind in ("PALETTE", "SEPARATED", "YCBCR", "CIELAB"):
            return Layout(3, picture=True)
        plain = page.dtype in ("uint8", "bool") or (count == 1 and page.dtype == "uint16")
        colours = count - sum(name.endswith("ALPHA") for name in extra)
        picture = len(pages) == 1 and plain and colours == (3 if kind == "RGB" else 1)
        return Layout(count, picture)


def read_values(path: Path) -> Tensor:
    """Every band of every page, as (bands, height, width)."""
    with _pages(path) as pages:
        # A page's shape is (separate samples, depth, height, width, interleaved samples).
        parts = [np.moveaxis(page.asarray().reshape(page.shaped), -1, 1) for page in pages]
        values = np.concatenate([part.reshape(-1, *part.shape[-2:]) for part in parts])
        return torch.from_numpy(values.astype(np.float32))


def sample_pixels(path: Path) -> Tensor:
    """Some of a file's pixels, as (bands, pixels)."""
    values = read_values(path).flatten(1)
    return values[:, :: values.shape[1] // SAMPLED_PIXELS + 1].clone()


def find_ranges(samples: Sequence[Tensor]) -> Ranges:
    """Each band's usual range in samples of training pixels, without codes for no data."""
    ranges = []
    for band in torch.cat(list(samples), 1).double().numpy():
        values = band[np.isfinite(band)]
        values = values[~np.isin(values, find_codes(values))]
        low, high = np.quantile(values, [0.001, 0.999]).tolist() if len(values) else (0.0, 0.0)
        ranges.append([low, high if high > low else low + max(1.0, abs(low))])
    return ranges


def read_bands(path: Path, ranges: Ranges) -> Tensor:
    """A file's bands, scaled by their ranges. Values far outside stop one range away."""
    values = read_values(path) if is_tiff(path) else None
    if values is None or len(values) != len(ranges):
        found = "is no TIFF" if values is None else f"has {len(values)} band(s)"
        raise UserError(f"The image {path} {found}, and the others are TIFFs of {len(ranges)}.")
    low, high = torch.tensor(ranges).T[..., None, None]
    return torch.nan_to_num((values - low) / (high - low)).clamp(-1, 2)
