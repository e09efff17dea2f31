"""The sliding window that convolutions and poolings share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from ..errors import ArgumentError, ShapeError
from .base import Array, Shape

PADDING_MODES = ("explicit", "same_upper", "same_lower")
LARGEST_EXTENT = 2**24  # of a stride, dilation, padding or kernel side; keeps index arithmetic far from overflow


class Axis(NamedTuple):
    """A window along one axis of a known size. Output `o` reads `o * stride - before + k * dilation`."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == 1 and self.size == self.out and not self.before

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def tap_slices(self, tap: int, windows: int, pixels: int) -> tuple[slice, slice]:
        """Those of `windows` positions whose `tap` falls on one of `pixels`, and the pixels it falls on."""
        offset = tap * self.dilation - self.before
        first = max(-(offset // self.stride), 0)
        count = max(min((pixels - 1 - offset) // self.stride + 1, windows) - first, 0)
        start = first * self.stride + offset
        return slice(first, first + count), slice(start, start + count * self.stride, self.stride)


@lru_cache(512)
def pointwise_axis(size: int) -> Axis:
    return Axis(size, size, 1, 1, 1, 0, 0)


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis. An empty tuple means the default on every axis."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[tuple[int, int], ...] = ()  # before and after
    padding_mode: str = "explicit"  # the "same" modes ignore `pads` and give ceil(size / stride) outputs
    ceil_mode: bool = False
    allows_overhang: bool = False  # whether a window that exceeds the padded image by less than a stride gives 1 output

    def __post_init__(self) -> None:
        check_extents("strides", self.strides, 1)
        check_extents("dilations", self.dilations, 1)
        check_extents("padding", tuple(side for pad in self.pads for side in pad), 0)
        if self.padding_mode not in PADDING_MODES:
            raise ArgumentError(f"padding mode must be one of {PADDING_MODES}, got {self.padding_mode!r}")

    def per_axis(self, rank: int) -> Iterator[tuple[int, int, tuple[int, int]]]:
        """Stride, dilation and padding of each of `rank` axes."""
        for name in ("strides", "dilations", "pads"):
            if len(values := getattr(self, name)) not in (0, rank):
                raise ShapeError(f"expected {name} for {rank} spatial axes, got {values}")
        return zip(self.strides or (1,) * rank, self.dilations or (1,) * rank, self.pads or ((0, 0),) * rank)

    def further_padded(self, widths: Sequence[tuple[int, int]]) -> "Window":
        own = (pads for _, _, pads in self.per_axis(len(widths)))
        return replace(self, pads=tuple((more[0] + pads[0], more[1] + pads[1]) for more, pads in zip(widths, own)))

    @lru_cache(512)  # noqa: B019  (planning asks again and again, and windows are small)
    def resolve(self, sizes: Shape, kernel: Shape) -> tuple[Axis, ...]:
        if len(sizes) != len(kernel):
            raise ShapeError(f"a {len(kernel)}-D window needs {len(kernel)} spatial axes, got sizes {sizes}")
        if 0 in sizes or 0 in kernel:
            raise ShapeError(f"the image {sizes} and the window {kernel} must not be empty")
        axes = []
        for size, side, (stride, dilation, (before, after)) in zip(sizes, kernel, self.per_axis(len(sizes))):
            span = (side - 1) * dilation + 1
            if self.padding_mode != "explicit":
                total = max((size - 1) // stride * stride + span - size, 0)
                before = total // 2 if self.padding_mode == "same_upper" else total - total // 2
                after = total - before
            room = size + before + after - span
            out = (room + (stride - 1 if self.ceil_mode or (self.allows_overhang and room < 0) else 0)) // stride + 1
            if self.ceil_mode and (out - 1) * stride >= size + before:
                out -= 1  # the last window must start inside the image or its leading padding
            if out < 1:
                raise ShapeError(
                    f"the window {kernel} spans {span} pixels, but the padded image has only "
                    f"{size + before + after} (image size {sizes})"
                )
            axes.append(Axis(size, out, side, stride, dilation, before, after))
        return tuple(axes)


def check_extents(name: str, values: tuple[int, ...], least: int) -> None:
    if not all(type(value) is int and least <= value <= LARGEST_EXTENT for value in values):
        raise ArgumentError(f"{name} must be integers from {least} to {LARGEST_EXTENT}, got {values}")


def window_taps(xp: Any, x: Array, axes: tuple[Axis, ...], fill: Any) -> Iterator[tuple[Shape, Array]]:
    """Each kernel position, with what it reads for every output. `fill` stands outside the image."""
    for position in product(*(range(axis.kernel) for axis in axes)):
        taps = x
        for dimension, (k, axis) in enumerate(zip(position, axes), x.ndim - len(axes)):
            source = xp.arange(axis.out) * axis.stride + (k * axis.dilation - axis.before)
            taps = taps.take(source.clip(0, axis.size - 1), dimension)
            taps[(slice(None),) * dimension + ((source < 0) | (source >= axis.size),)] = fill
        yield position, taps
