"""Real images with planted shortcuts."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from tcri_lightning.data.attributes import MAX_VALUES
from tcri_lightning.data.images import folders, frozen, pixels
from tcri_lightning.data.images.digits import DEFAULT_ROOT, read_digits
from tcri_lightning.data.images.marks import Mark, Painted, Stored
from tcri_lightning.data.images.source import Extracts
from tcri_lightning.data.rows import LazyInputs, Rows, checksum
from tcri_lightning.data.simulated import Simulated
from tcri_lightning.errors import require, unknown
from tcri_lightning.progress import slow_progress

MAX_STORED_BYTES = 2**30
MAX_CLASSES = 100


class Shortcuts(Simulated, Extracts):
    """Deals images into sites at random, and paints marks that agree with the class by site.

    A mark has a variant for each class. An image gets its own class's with the site's agreement,
    and otherwise any other. One share of the images is kept for testing, and each test environment
    paints it anew. Runs with the same seed have the same images in each site, whatever their marks.

    Args:
        path: A folder of `class/image` or `environment/class/image`, whose environments are
            pooled, or one that holds `MNIST/`, as any set in MNIST's format may. By default MNIST,
            which is downloaded.
        marks: Any of tint, tag, border and blur. They agree independently. With none, the images
            stay as they are.
        train_agreements: For each training site, how often a mark agrees with the class. Or such a
            list for each mark.
        test_agreements: The same for the test environments. With several marks, there is also one
            for each mark alone, in which the others agree as in training on average.
        classes: The classes to use. By default all.
        rows: The most images to use.
        image_size: The side to which images are stretched. By default 28 for MNIST, and 112.
        frozen_backbone: timm/<name>. Its features are cached, and models train on them.
        frozen_weights: A file of the frozen backbone's weights, in place of the download.
        cache: The folder for cached features.
        known_attributes: On how many rows of the training sites the marks are given as the
            attribute, or all. Test rows then have it too.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        marks: tuple[Mark, ...] = ("tint",),
        train_agreements: tuple[float, ...] | dict[str, tuple[float, ...]] = (0.95, 0.85, 0.75),
        test_agreements: tuple[float, ...] = (0.1,),
        classes: list[str | int] | None = None,
        rows: int | None = None,
        image_size: int | None = None,
        frozen_backbone: str | None = None,
        frozen_weights: str | None = None,
        cache: str = frozen.DEFAULT_CACHE,
        known_attributes: int | Literal["all"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(not isinstance(marks, str), f"marks is a list: write [{marks!r}].")
        for mark in set(marks) - set(get_args(Mark)):
            raise unknown("mark", mark, get_args(Mark))
        require(image_size is None or 8 <= image_size <= 4096, "image_size is from 8 to 4096.")
        require(rows is None or rows > 0, "rows must be positive.")
        require(frozen_backbone or not frozen_weights, "frozen_weights needs frozen_backbone.")
        known = self.known_attributes = known_attributes
        require(
            known is None or (marks and (known == "all" or (isinstance(known, int) and known > 0))),
            "known_attributes is a positive number of rows or all, and needs marks.",
        )
        self.path = Path(path).expanduser().resolve() if path else None
        self.marks, self.classes, self.most = list(dict.fromkeys(marks)), classes, rows
        self.image_size, self.cache = image_size, Path(cache).expanduser()
        self.frozen_backbone, self.frozen_weights = frozen_backbone, frozen_weights
        self.sites = _training_sites(self.marks, train_agreements)
        self.tests = _test_sites(self.marks, test_agreements, list(self.sites.values()))
        self.tested = list(self.tests)
        self.painted: Painted
        """Every environment's images, end to end."""
        self._stamps: list[object] = []

    def _originals(self) -> tuple[Sequence[Path] | Tensor, list[str]]:
        """The image files or the digits, and each one's class."""
        if self.path is None or (self.path / "MNIST").is_dir():
            root = str(self.path or DEFAULT_ROOT)
            images, digits = zip(*(read_digits(root, part) for part in (True, False)), strict=True)
            return torch.cat(images), list(map(str, torch.cat(digits).tolist()))
        require(self.path.is_dir(), f"No folder {self.path}. Check --data.path.")
        paths = folders.find_images(self.path)
        require(paths, f"No images in {self.path}. The layout is <path>/<class>/<image>.")
        return paths, [path.parent.name for path in paths]

    def _choose(self, names: list[str]) -> tuple[Tensor, Tensor]:
        """The images to use in a random order, and their classes. This sets `labels`."""
        labels = sorted(set(map(str, self.classes or names)))
        for name in set(labels) - set(names):
            raise unknown("class", name, set(names), "the images")
        require(2 <= len(labels) <= MAX_CLASSES, f"Marks need 2 to {MAX_CLASSES} classes.")
        self.labels, places = list(labels), {name: at for at, name in enumerate(labels)}
        y = torch.tensor([places.get(name, -1) for name in names])
        order = torch.randperm(len(y), generator=self.generator("order"))
        order = order[y[order] >= 0][: self.most]
        return order, y[order]

    def _unmarked(self, originals: Sequence[Path] | Tensor, order: Tensor) -> LazyInputs:
        if isinstance(originals, Tensor):
            self.side = self.image_size or originals.shape[-1]
            scaled = torch.nn.functional.interpolate(
                originals[order], self.side, mode="bilinear", antialias=True
            )
            return Stored(Stored.pack(scaled))
        self.side, paths = self.image_size or 112, [originals[at] for at in order.tolist()]
        files = pixels.ImageInputs(paths, self.side)
        if self.frozen_backbone or 3 * self.side**2 * len(paths) > MAX_STORED_BYTES:
            return files
        batches = slow_progress("Reading images", iterable=torch.arange(len(paths)).split(64))
        return Stored(torch.cat([Stored.pack(files.read(rows, None)) for rows in batches]))

    def load(self) -> dict[str, Rows]:
        originals, names = self._originals()
        order, y = self._choose(names)
        count, shares = len(self.labels or ()), len(self.sites) + 1
        dealt = [torch.arange(len(y))[at::shares] for at in range(shares)]
        sources = dict(zip(self.sites, dealt, strict=False)) | dict.fromkeys(self.tests, dealt[-1])
        drawn = {
            mark: [
                self._variants(f"{name} {mark}", y[sources[name]], agreements[mark], count)
                for name, agreements in (self.sites | self.tests).items()
            ]
            for mark in self.marks
        }
        source = torch.cat(list(sources.values()))
        variants: dict[str, Tensor] = {mark: torch.cat(each) for mark, each in drawn.items()}
        self.painted = Painted(self._unmarked(originals, order), source, variants, count)
        self.extracted = None
        places = torch.arange(len(source)).split(list(map(len, sources.values())))
        self._stamps = self._stamp(originals, order[source]) if self.frozen_backbone else []
        known = self._attributes(variants, sum(map(len, places[: len(self.sites)])))
        everything = Rows(torch.empty(len(source), 0), y[source], attributes=known)
        return {name: everything.subset(rows) for name, rows in zip(sources, places, strict=True)}

    def _attributes(self, variants: Mapping[Any, Tensor], training: int) -> Tensor | None:
        """Each row's combination of variants, where it is known. This sets `attribute_names`."""
        if self.known_attributes is None:
            return None
        labels = self.labels or []
        shape = [len(labels)] * len(variants)
        require(
            len(labels) ** len(variants) <= MAX_VALUES,
            f"known_attributes takes up to {MAX_VALUES} combinations of marks. Use fewer classes.",
        )
        each = ([f"{mark} of {label}" for label in labels] for mark in variants)
        self.attribute_names = [" and ".join(names) for names in itertools.product(*each)]
        codes = torch.arange(len(self.attribute_names)).view(shape)[tuple(variants.values())]
        if self.known_attributes != "all":
            order = torch.randperm(training, generator=self.generator("known attributes"))
            codes[order[self.known_attributes :]] = -1
        return codes

    def _variants(self, purpose: str, y: Tensor, agreement: float, count: int) -> Tensor:
        generator = self.generator(purpose)
        other = (y + torch.randint(1, count, y.shape, generator=generator)) % count
        return torch.where(torch.rand(len(y), generator=generator) < agreement, y, other)

    def _stamp(self, originals: Sequence[Path] | Tensor, used: Tensor) -> list[object]:
        """What tells the cache of features each row's pixels."""
        images = [originals[at] for at in used.tolist()]
        stamps = [checksum(i) if isinstance(i, Tensor) else folders.stamp(i) for i in images]
        marks = sorted(self.marks)
        painted = [self.painted.variants[mark].tolist() for mark in marks]
        what = [marks, self.painted.count] if marks else []
        return [(*what, *row) for row in zip(stamps, *painted, strict=True)]

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        return {
            "kind": "images",
            "size": self.side,
            "bands": None,
            "column": "path",
            **self.fit_frozen(len(self.painted.source), 3, self.side),
            "targets": [],
        }

    def encode_inputs(self, rows: Rows, inputs: dict[str, Any]) -> Rows:
        if self.extracted is None and inputs["frozen_backbone"]:
            self.extracted = self.extract(self.painted, self._stamps, inputs)
        return replace(rows, x=self.extracted.features if self.extracted else self.painted)

    def digest(self, rows: Rows) -> int:
        return checksum(rows.y, super().digest(rows))


def _training_sites(
    marks: Sequence[str], agreements: Sequence[float] | dict[str, tuple[float, ...]]
) -> dict[str, dict[str, float]]:
    """Each training site's agreement by mark."""
    by_mark = (
        agreements if isinstance(agreements, dict) else dict.fromkeys([*marks, ""], agreements)
    )
    sizes = set(map(len, by_mark.values()))
    require(
        set(marks) <= by_mark.keys() and len(sizes) == 1 and 0 not in sizes,
        "train_agreements is one list, or equally long lists for all the marks.",
    )
    _check([value for values in by_mark.values() for value in values])
    return {
        f"site{at + 1}": {mark: by_mark[mark][at] for mark in marks} for at in range(sizes.pop())
    }


def _test_sites(
    marks: Sequence[str], agreements: Sequence[float], training: list[dict[str, float]]
) -> dict[str, dict[str, float]]:
    """Each test environment's agreement by mark."""
    _check(agreements)
    usual = {mark: sum(site[mark] for site in training) / len(training) for mark in marks}
    sites = {}
    for agreement in agreements:
        sites[f"agreement={agreement:g}"] = dict.fromkeys(marks, agreement)
        for mark in marks if len(marks) > 1 else ():
            sites[f"{mark}={agreement:g}"] = usual | {mark: agreement}
    return sites


def _check(agreements: Sequence[float]) -> None:
    require(all(0 <= value <= 1 for value in agreements), "Agreements lie between 0 and 1.")
