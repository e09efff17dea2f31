"""Operators between images and rectangular patches of them."""

from itertools import product
from math import floor, isfinite, prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, ShapeError
from .base import Array, Op, Spec, check_shape, check_types, checked_shape
from .window import Axis, Window, check_extents


class Col2Im(Op):
    """Columns [N, C * prod(block), blocks], the image's sizes and the block's sizes. Overlapping blocks are summed."""

    window: Window = Window()

    static_inputs = (1, 2)

    def resolve_axes(self, image: Spec, block: Spec) -> tuple[Axis, ...]:
        check_extents("block sizes", tuple(block.ints()), 1)
        return self.window.resolve(checked_shape(image.ints()), checked_shape(block.ints()))

    def infer(self, x: Spec, image: Spec, block: Spec) -> Spec:
        check_types("fiu", x)
        axes = self.resolve_axes(image, block)
        tap_count, block_count = prod(block.ints()), prod(axis.out for axis in axes)
        if not axes or len(x.shape) != 3 or x.shape[1] % tap_count or x.shape[2] != block_count:
            raise ShapeError(f"expected columns of shape (batch, channels * {tap_count}, {block_count}), got {x.shape}")
        return Spec(checked_shape((x.shape[0], x.shape[1] // tap_count, *image.ints())), x.dtype)

    def reference(self, xp: Any, x: Array, image: Array, block: Array) -> Array:
        specs = Spec.all_of(x, image, block)
        axes, y = self.resolve_axes(*specs[1:]), xp.zeros(self.infer(*specs).shape, x.dtype)
        if not y.size:
            return y
        taps = x.reshape(*y.shape[:2], -1, *(axis.out for axis in axes))
        for index, offsets in enumerate(product(*(range(axis.kernel) for axis in axes))):
            blocks, pixels = zip(*(axis.tap_slices(tap, axis.out, axis.size) for axis, tap in zip(axes, offsets)))
            y[:, :, *pixels] += taps[:, :, index, *blocks]
        return y


class MaxRoiPool(Op):
    """x [N, C, H, W] and regions [R, 5], each (image, x1, y1, x2, y2). Gives [R, C, *sizes]; an empty bin gives 0."""

    sizes: tuple[int, ...]
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        check_extents("pooled sizes", self.sizes, 1)
        if len(self.sizes) != 2 or not self.spatial_scale > 0:
            raise ArgumentError(f"expected 2 sizes and a positive scale, got {self.sizes} and {self.spatial_scale}")

    def infer(self, x: Spec, regions: Spec) -> Spec:
        check_types("f", x, regions)
        if len(x.shape) != 4:
            raise ShapeError(f"expected an input with 4 axes, got shape {x.shape}")
        check_shape("regions", regions, (prod(regions.shape[:1]), 5))
        return Spec(checked_shape((regions.shape[0], x.shape[1], *self.sizes)), x.dtype)

    def reference(self, xp: Any, x: Array, regions: Array) -> Array:
        y = xp.zeros((len(regions), x.shape[1], *self.sizes), x.dtype)
        boxes = (regions[:, 1:] * self.spatial_scale).tolist()
        for pooled, image, box in zip(y, regions[:, 0].tolist(), boxes):
            if not (0 <= image < len(x) and all(map(isfinite, box))):
                raise ShapeError(f"the region {box} of image {image} does not fit an input of shape {x.shape}")
            rows, columns = map(_list_bins, box[1::-1], box[:1:-1], self.sizes, x.shape[2:])
            for (row, row_slice), (column, column_slice) in product(rows, columns):
                pooled[:, row, column] = x[int(image), :, row_slice, column_slice].max((1, 2))
        return y


def _list_bins(low: float, high: float, bin_count: int, size: int) -> list[tuple[int, slice]]:
    """Return the index and pixels of each non-empty bin. Edges are computed in float32, as in ONNX Runtime."""
    first, last = (float(floor(abs(edge) + 0.5) * (-1 if edge < 0 else 1)) for edge in (low, high))
    edges = np.arange(bin_count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bin_count))
    starts, ends = ((side + first).clip(0, size).astype(int) for side in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [(index, slice(starts[index], ends[index])) for index in np.flatnonzero(starts < ends).tolist()]
