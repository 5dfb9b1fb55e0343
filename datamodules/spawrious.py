"""Spawrious: four breeds of dog, in places that give them away in training."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from tcri_lightning.data.images.files import ImageFiles
from tcri_lightning.data.images.folders import find_images
from tcri_lightning.data.rows import Rows
from tcri_lightning.errors import require, unknown

Benchmark = Literal["o2o_easy", "o2o_medium", "o2o_hard", "m2m_easy", "m2m_medium", "m2m_hard"]
BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
PLACES = {
    "o2o_easy": ("desert jungle dirt snow", "dirt snow desert jungle", "beach"),
    "o2o_medium": ("mountain beach dirt jungle", "jungle dirt beach snow", "desert"),
    "o2o_hard": ("jungle mountain snow desert", "mountain snow desert jungle", "beach"),
    "m2m_easy": ("desert mountain dirt jungle", "dirt jungle mountain desert", None),
    "m2m_medium": ("beach snow mountain desert", "desert mountain beach snow", None),
    "m2m_hard": ("dirt jungle snow beach", "snow beach dirt jungle", None),
}
"""Each breed's place in training and in testing, and any place that all breeds share."""
SHARES = (0.97, 0.87)
FOLDER_IMAGES = 3168
TEST = "Test"


class Spawrious(ImageFiles):
    """The six benchmarks of Spawrious, mixed as DomainBed does, with `Test` held out.

    One to one (o2o), a breed is in its own place in 97% of `SC_group_1` and 87% of `SC_group_2`,
    and otherwise in a place that all share. Many to many (m2m), two breeds swap places between the
    groups. In `Test`, every breed is somewhere new to it.

    Args:
        path: The folder of `0/place/breed/` and `1/place/breed/`.
        benchmark: Which mixture.
    """

    def __init__(self, path: str | Path, benchmark: Benchmark = "o2o_easy", **kwargs: Any) -> None:
        super().__init__(path, **kwargs)
        if benchmark not in PLACES:
            raise unknown("benchmark", benchmark, PLACES)
        require(not self.path.is_file(), f"{self.path} is a file. Unpack it, and name the folder.")
        self.benchmark = benchmark

    def default_test_envs(self, names: list[str]) -> list[str]:
        return [TEST]

    def _images(self, part: int, place: str, breed: str) -> list[Path]:
        folder = self.path / str(part) / place / breed
        found = find_images(folder)
        require(found, f"No images in {folder}. The layout is <path>/<0 or 1>/<place>/<breed>/.")
        return found

    def _mixed(self) -> Iterator[tuple[list[Path], str, str]]:
        trained, tested, shared = PLACES[self.benchmark]
        for group, share in enumerate(SHARES):
            for at, breed in enumerate(BREEDS):
                # Many to many, the second group is the first with neighbours' places swapped.
                part, place = (group, at) if shared else (0, at ^ group)
                images = self._images(part, trained.split()[place], breed)[:FOLDER_IMAGES]
                if shared:
                    own = int(share * len(images))
                    images[own:] = self._images(part, shared, breed)[: len(images) - own]
                yield images, f"SC_group_{group + 1}", breed
                yield self._images(part, tested.split()[place], breed), TEST, breed

    def load(self) -> dict[str, Rows]:
        listed = [(image, env, breed) for images, env, breed in self._mixed() for image in images]
        damaged = self._skipped([image for image, _, _ in listed])
        kept = sorted((row for row in listed if row[0] not in damaged), key=lambda row: row[1])
        paths, envs, breeds = zip(*kept, strict=True)
        self.use_paths(list(paths))
        self.labels = sorted(BREEDS)
        y, sizes = torch.tensor(list(map(self.labels.index, breeds))), Counter(envs)
        everything, places = Rows(torch.empty(len(y), 0), y), torch.arange(len(y))
        return dict(
            zip(sizes, map(everything.subset, places.split([*sizes.values()])), strict=True)
        )
