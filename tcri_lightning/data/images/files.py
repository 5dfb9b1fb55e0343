"""What the sources of image files share: checking, framing and serving them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from torch import Tensor

from tcri_lightning.backbones.pretrained import PREFIX
from tcri_lightning.data.images import bands, folders, framing, frozen, pixels
from tcri_lightning.data.images.pixels import Augmentation, ImageInputs
from tcri_lightning.data.images.source import Extracts
from tcri_lightning.data.rows import LazyInputs, Rows, checksum
from tcri_lightning.data.tables import labelled
from tcri_lightning.errors import UserError, listing, require, unknown
from tcri_lightning.progress import slow_progress

REMEDY = "Replace or remove them, or set skip_damaged to leave them out."
FULL_SIZE = 224


class ImageFiles(Extracts):
    """Images that lie in files. A source's `load` lists them, and passes them to `use_paths`.

    Args:
        path: Where the source finds them.
        image_size: The side of the square that the network reads. By default a named timm model's
            own, and otherwise the images' own, up to 224.
        stretch: Stretch the whole image to that square. By default a named timm model gets its own
            interpolation and central crop, and any other network the stretched image.
        augment: Random changes to training images. By default crop, and none with a frozen
            backbone. Add flip and colour where they cannot change the target.
        frozen_backbone: timm/<name>. Its features are cached, and models train on them.
        frozen_weights: A file of the frozen backbone's weights, in place of the download.
        cache: The folder for cached features.
        skip_damaged: Leave out images that cannot be read.
    """

    image = "path"
    """The column of paths in a manifest of new rows."""

    def __init__(
        self,
        path: str | Path,
        image_size: int | None = None,
        augment: list[Augmentation] | None = None,
        frozen_backbone: str | None = None,
        frozen_weights: str | None = None,
        cache: str = frozen.DEFAULT_CACHE,
        skip_damaged: bool | None = None,
        stretch: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(image_size is None or 4 <= image_size <= 4096, "image_size is from 4 to 4096.")
        for name in set(augment or []) - set(get_args(Augmentation)):
            raise unknown("augmentation", name, get_args(Augmentation))
        if frozen_backbone:
            require(frozen_backbone.startswith(PREFIX), "frozen_backbone is timm/<name>.")
            require(not augment, "Features are cached once, so augment needs no frozen_backbone.")
        require(frozen_backbone or not frozen_weights, "frozen_weights needs frozen_backbone.")
        self.path, self.cache = Path(path).expanduser().resolve(), Path(cache).expanduser()
        self.image_size, self.augment = image_size, ["crop"] if augment is None else augment
        self.frozen_backbone, self.frozen_weights = frozen_backbone, frozen_weights
        self.skip_damaged, self.stretch = skip_damaged, stretch
        self._timm = frozen_backbone
        self._checked: tuple[object, dict[Path, str]] = None, {}
        self.paths: list[Path] = []
        """Every image, an environment at a time."""
        self._encoded: Tensor | LazyInputs | None = None
        self._bands: bands.Ranges | None = None
        self._targets: list[labelled.Target] = []

    def use_paths(self, paths: list[Path]) -> None:
        """Take the images that the loaded rows' positions refer to."""
        self.paths = paths
        self._encoded = self.extracted = None

    def _skipped(self, paths: list[Path]) -> dict[Path, str]:
        """The damaged images to leave out, with a note of them."""
        if damaged := self._damaged(paths) if self.skip_damaged else {}:
            require(len(damaged) < len(set(paths)), "No image can be read.")
            names = listing(damaged, pixels.MAX_LISTED, 1000)
            self.notes.append(f"Left out {len(damaged):,} damaged image(s): {names}.")
        return damaged

    def where(self, env: str, position: int) -> str:
        return str(self.paths[position])

    def _damaged(self, paths: list[Path]) -> dict[Path, str]:
        question = folders.stamps(paths), self._bands, self.screened
        if self._checked[0] != question:
            self._checked = question, pixels.find_damaged(paths, self._bands, self.screened)
        return self._checked[1]

    def expect_backbone(self, name: str | None) -> None:
        wanted = self.frozen_backbone or (name if name and name.startswith(PREFIX) else None)
        if wanted != self._timm:
            self._timm = wanted
            self.read_again()

    def _find_bands(self, paths: list[Path]) -> bands.Ranges | None:
        """The ranges of the training images' bands, or None if they are ordinary pictures."""
        layouts = {}
        for path in slow_progress("Reading headers", iterable=paths, unit="image"):
            with suppress(UserError):  # Damage is listed later, all at once.
                layouts[path] = bands.layout(path)
        counts = Counter(layout.bands for layout in layouts.values())
        # A fourth band is often stored as alpha, so it is transparency only among other pictures.
        if all(layout.picture for layout in layouts.values()) and set(counts) != {4}:
            return None
        [(count, _)] = counts.most_common(1)
        usual = [p for p, layout in layouts.items() if layout.bands == count and bands.is_tiff(p)]
        readable = []
        sample = usual[:: len(usual) // 100 + 1] if 2 * len(usual) > len(layouts) else []
        for path in slow_progress("Measuring bands", iterable=sample, unit="image"):
            with suppress(UserError):
                readable.append(bands.sample_pixels(path))
        require(
            not readable or count == 3 or "colour" not in self.augment,
            f"The colour augmentation needs three bands, and the images have {count}.",
        )
        return bands.find_ranges(readable) if readable else None

    def _side(self, train: dict[str, Rows]) -> int:
        """The usual length of the training images' longer side."""
        sides = []
        for rows in train.values():
            for row in rows.positions[:: len(rows) // 20 + 1].tolist():
                with suppress(UserError):
                    if self._bands:
                        sides.append(max(bands.read_values(self.paths[row]).shape[1:]))
                        continue
                    with pixels.opened(self.paths[row]) as image:
                        sides.append(max(image.size))
        return int(np.median(sides or [FULL_SIZE]))

    def fit_inputs(self, train: dict[str, Rows]) -> dict[str, Any]:
        own_size, own = framing.own_framing(self._timm) if self._timm else (None, None)
        size = self.image_size or own_size or int(np.clip(self._side(train), 4, FULL_SIZE))
        own, count = None if self.stretch else own, len(self._bands or "RGB")
        kind = f"images of {count} band(s)" if self._bands else "images"
        self.notes.append(f"{len(self.paths):,} {kind}, {framing.in_words(size, own)}.")
        return {
            "kind": "images",
            "size": size,
            "framing": own,
            "bands": self._bands,
            "column": self.image,
            **self.fit_frozen(len(self.paths), count, size),
            "targets": self._targets,
        }

    def encode_inputs(self, rows: Rows, inputs: dict[str, Any]) -> Rows:
        if self._encoded is not None:
            return replace(rows, x=self._encoded)
        size, own = inputs["size"], inputs.get("framing")
        images = ImageInputs(self.paths, size, self._bands, self.augment, own)
        if inputs["frozen_backbone"]:
            try:
                stamps = folders.stamps(self.paths)
                self.extracted = self.extract(images, stamps, inputs)
                self._encoded = self.extracted.features
            except UserError:
                pixels.refuse_damaged(self._damaged(self.paths), REMEDY)
                raise
        else:
            if not self.skip_damaged:
                pixels.refuse_damaged(self._damaged(self.paths), REMEDY)
            self._encoded = images
        return replace(rows, x=self._encoded)

    def digest(self, rows: Rows) -> int:
        # By the files, since features differ in their last bits between devices.
        return checksum(rows.y, folders.digest([self.paths[at] for at in rows.positions.tolist()]))
