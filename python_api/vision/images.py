"""Photos as networks expect them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..engine.errors import FileError, ModelError
from ..engine.ir import Dimension, Port

WHITE_LEVELS = (1, 255, 65535)  # the usual ones of float and 32-bit images
MIN_PEAK_FRACTION = 1 / 16  # an image that would be darker than this is taken to have some other range


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """A photo in RGB and upright, with white behind whatever is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
                image = _scale_to_8_bits(image, _get_bit_depth(file))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def _get_bit_depth(file: Image.Image) -> int | None:
    """Return None for float, signed and 32-bit pixels, whose file does not say which value is white."""
    if file.mode.startswith("I;16"):
        return getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])[0]  # TIFF also has 12 bits
    return 16 if file.mode == "I" and file.format in ("PNG", "PPM") else None


def _scale_to_8_bits(image: Image.Image, bit_depth: int | None) -> Image.Image:
    values = np.asarray(image)
    pixels = values >> (bit_depth - 8) if bit_depth else np.rint(values * (255 / _infer_white_level(values)))
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels.astype(np.uint8))


def _infer_white_level(values: np.ndarray) -> int:
    low, high = values.min(), values.max()
    for level in WHITE_LEVELS:
        if low >= 0 and (high == 0 or MIN_PEAK_FRACTION * level < high <= level):
            return level
    raise ValueError(
        f"its {values.dtype} pixels range from {low} to {high}, so the value of white is unknown; "
        "scale them to the range 0 to 1, 0 to 255 or 0 to 65535"
    )


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre and normalise. The defaults are the usual ones for ImageNet."""

    height: int = 224
    width: int = 224
    crop_fraction: float = 0.875
    resampling: Image.Resampling = Image.Resampling.BICUBIC
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    keep_aspect_ratio: bool = True

    def __call__(self, image: Image.Image) -> np.ndarray:
        """A float32 array [3, height, width]."""
        # Only the crop is resampled, so a long, thin image never makes a huge intermediate.
        x_scale, y_scale = image.width / self.width, image.height / self.height
        if self.keep_aspect_ratio:
            x_scale = y_scale = min(x_scale, y_scale)
        left = max(image.width - self.width * (x_scale * self.crop_fraction), 0) / 2
        top = max(image.height - self.height * (y_scale * self.crop_fraction), 0) / 2
        crop = (left, top, image.width - left, image.height - top)
        pixels = np.asarray(image.resize((self.width, self.height), self.resampling, crop)) / 255
        return np.ascontiguousarray(((pixels - self.mean) / self.std).transpose(2, 0, 1), np.float32)


@dataclass(frozen=True)
class ImageInput:
    """What a model's input declares about the images that it takes."""

    batch: int
    channels_last: bool
    grey: bool
    sides: tuple[Dimension, ...]
    takes_integers: bool = False

    @classmethod
    def of(cls, port: Port) -> "ImageInput":
        if len(shape := port.shape or (None,) * 4) != 4:
            raise ModelError(f"input {port.name!r} does not take a batch of images: its shape is {shape}")
        last = shape[3] == 3 or (shape[3] == 1 and shape[1] not in (1, 3))
        batch = shape[0] if isinstance(shape[0], int) else 1
        takes_integers = np.dtype(port.dtype).kind in "iu"
        return cls(batch, last, shape[3 if last else 1] == 1, shape[1:3] if last else shape[2:], takes_integers)

    def fitted(self, preprocessing: Preprocessing) -> Preprocessing:
        """With the declared size. An integer input gets plain pixels: such a model normalises them itself."""
        if self.takes_integers:
            preprocessing = replace(preprocessing, mean=(0,), std=(1 / 255,))
        height, width = self.sides
        fixed = {name: side for name, side in (("height", height), ("width", width)) if isinstance(side, int)}
        return replace(preprocessing, **fixed)  # type: ignore[arg-type]

    def make_batch(self, images: Iterable[Image.Image], preprocessing: Preprocessing) -> np.ndarray:
        """Return RGB `images` in the declared axis order. A grey input uses the first mean and deviation."""
        if self.grey:
            images = (image.convert("L").convert("RGB") for image in images)
        batch = np.stack([preprocessing(image)[: 1 if self.grey else 3] for image in images])
        batch = np.rint(batch) if self.takes_integers else batch
        return batch.transpose(0, 2, 3, 1) if self.channels_last else batch
