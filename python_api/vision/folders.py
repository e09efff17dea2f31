"""A folder of photos as batches for a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..engine.errors import ArgumentError
from ..engine.ir import Port
from .images import ImageInput, Preprocessing, read_image


def photos_in(folder: Path, most: int | None = None) -> list[Path]:
    """Those of its subfolders too, by name. If there are more than `most`, they are taken at even intervals."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = sorted(x for x in folder.rglob("[!.]*") if x.suffix.lower() in suffixes and x.is_file())
    if not paths:
        raise ArgumentError(f"there are no images in {folder}")
    count = min(most or len(paths), len(paths))
    return [paths[index] for index in np.linspace(0, len(paths) - 1, count).round().astype(int)]


class PhotoBatches(Sequence[np.ndarray]):
    """Read on demand, in the batch size and axis order that `port` declares. An integer port gets plain pixels."""

    def __init__(
        self,
        paths: Sequence[Path],
        port: Port,
        size: Sequence[int] | None = None,
        crop: float | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> None:
        self._paths, self._input, self._bgr = paths, ImageInput.of(port), bgr
        usual = self._input.fitted(Preprocessing())
        size, crop = size or (usual.height, usual.width), usual.crop_fraction if crop is None else crop
        mean, std = tuple(mean or usual.mean), tuple(std or usual.std)
        if len(size) > 2 or not 0 < crop <= 1:
            raise ArgumentError(f"expected one or two sides and a crop above 0 and up to 1, got {size} and {crop}")
        if not {len(mean), len(std)} <= {1, 3} or not min(std) > 0:
            raise ArgumentError(f"mean and std need one or three numbers, and std above 0, got {mean} and {std}")
        self._preprocessing = replace(usual, height=size[0], width=size[-1], crop_fraction=crop, mean=mean, std=std)

    def __len__(self) -> int:
        return -(-len(self._paths) // self._input.batch)

    def __getitem__(self, index: Any) -> Any:
        """The last batch is filled up with the first photos."""
        first = range(len(self))[index] * self._input.batch
        paths = (self._paths[place % len(self._paths)] for place in range(first, first + self._input.batch))
        return self._input.make_batch(map(self._read, paths), self._preprocessing)

    def _read(self, path: Path) -> Image.Image:
        image = read_image(path)
        return Image.merge("RGB", image.split()[::-1]) if self._bgr and not self._input.grey else image
