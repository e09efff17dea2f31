"""Lowers 3-D convolutions, plain and transposed, to 2-D ones on the volume's slices."""

from collections.abc import Callable

import numpy as np

from ..ops import Axis, Spec
from ..ops.window import pointwise_axis
from .band import PICK
from .builder import Builder
from .elementwise import add
from .isa import LANES
from .layout import blocked, copy, fill, packed, plain, reshaped
from .movement import join_channels
from .resampling import picking, resample
from .tensors import Blocked, Placed, Plain

# From a batch of images, a 2-D kernel, its two axes and the result's spec, to the result.
Planar = Callable[[Placed, Plain, tuple[Axis, ...], Spec], Placed | None]


def convolve_volume(
    builder: Builder, x: Placed, axes: tuple[Axis, ...], weight: Plain, groups: int, result: Spec, planar: Planar
) -> Placed | None:
    depth, (images, channels, _, *sides) = axes[0], x.shape
    if all(axis.is_pointwise for axis in axes[1:]):  # a slice is then one long row
        area = sides[0] * sides[1]
        rows, kernel = reshaped(builder, x, (*x.shape[:3], area)), reshaped(builder, weight, weight.shape[:4])
        flat = Spec((*result.shape[:3], area), result.dtype)
        y = planar(rows, plain(builder, kernel), (depth, pointwise_axis(area)), flat)
        return y and reshaped(builder, y, result.shape)

    flat = Spec((images * depth.out, result.shape[1], *result.shape[3:]), result.dtype)
    reads = [range(first, first + depth.out * depth.stride, depth.stride) for first in _leads(depth)]
    total: Placed | None = None
    if groups == 1:  # the depth taps become channels
        if isinstance(x, Plain) and channels < LANES:
            stack: Placed = _stacked(builder, x, reads)
        else:
            parts = [_slices(builder, blocked(builder, x, 1), np.array(read)) for read in reads]
            stack = join_channels(builder, parts, Blocked(parts[0].with_channels(channels * depth.kernel), 1))
        total = planar(stack, _taps_as_channels(builder, weight), axes[1:], flat)
    else:
        for tap, read in enumerate(reads):
            slices = _slices(builder, blocked(builder, x, 1), np.array(read))
            if (part := planar(slices, _plane_of(weight, tap), axes[1:], flat)) is None:
                return None
            total = part if total is None else add(builder, part, total)
    return total and blocked(builder, total, 1).relabelled(result.shape, 1)


def spread_volume(
    builder: Builder, x: Placed, axes: tuple[Axis, ...], weight: Plain, result: Spec, planar: Planar
) -> Placed | None:
    """Each depth tap spreads every slice in 2-D, and its results are added to the slices that it reaches."""
    depth, slices = axes[0], _slices(builder, blocked(builder, x, 1), np.arange(x.shape[2]))
    flat = Spec((slices.shape[0], result.shape[1], *result.shape[3:]), result.dtype)
    total: Placed | None = None
    for tap, lead in enumerate(_leads(depth)):
        if (part := planar(slices, _plane_of(weight, tap), axes[1:], flat)) is None:
            return None
        volume = blocked(builder, part, 1).relabelled((*result.shape[:2], depth.size, *result.shape[3:]), 1)
        placed = _slices(builder, volume, spacing(depth, lead, depth.out)).relabelled(result.shape, 1)
        total = placed if total is None else add(builder, placed, total)
    return total


def spacing(axis: Axis, lead: int, size: int) -> np.ndarray:
    """The inputs a stride apart, from position `lead` on, among `size` times -1."""
    index, gap = np.divmod(np.arange(size) - lead, axis.stride)
    return np.where((gap == 0) & (index >= 0) & (index < axis.size), index, -1)


def _leads(axis: Axis) -> list[int]:
    return [tap * axis.dilation - axis.before for tap in range(axis.kernel)]


def _slices(builder: Builder, volume: Blocked, indices: np.ndarray) -> Blocked:
    """As a batch of images, with zeros where an index lies outside."""
    images, channels, size, *sides = volume.shape
    shape = (images * len(indices), channels, *sides)
    if np.array_equal(indices, np.arange(size)):
        return Blocked(shape, 1, volume.buffer, volume.offset)  # not exclusive: each tap reads it
    taps = picking(np.where((indices >= 0) & (indices < size), indices, -1))
    return resample(builder, volume, {2: taps}, PICK, 0.0, "slices").relabelled(shape, 1)


def _stacked(builder: Builder, x: Plain, reads: list[range]) -> Plain:
    """[image and slice, tap and channel, row, column], with the slices that each tap reads."""
    images, channels, size, *sides = x.shape
    stack = Plain.new((images, len(reads[0]), len(reads), channels, *sides))
    source, steps = x.transposed((0, 2, 1, 3, 4)), stack.strides[:2] + stack.strides[3:]
    for tap, read in enumerate(reads):
        start, stop = (int(np.searchsorted(read, bound)) for bound in (0, size))
        for first, last in ((0, start), (start, stop), (stop, len(read))):
            shape = (images, last - first, channels, *sides)
            target = stack.view(shape, steps, first * steps[1] + tap * stack.strides[2])
            if first < last and 0 <= read[first] < size:
                strides = (source.strides[0], source.strides[1] * read.step, *source.strides[2:])
                copy(builder, source.view(shape, strides, read[first] * source.strides[1]), target)
            else:
                fill(builder, target, 0.0)
    return plain(builder, reshaped(builder, stack, (images * len(reads[0]), len(reads) * channels, *sides)))


def _depth_first(weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight.swapaxes(1, 2))


def _taps_as_channels(builder: Builder, weight: Plain) -> Plain:
    filters, channels, taps, *kernel = weight.shape
    if weight.value is None:
        swapped = packed(builder, weight.transposed((0, 2, 1, 3, 4)))
    else:
        swapped = Plain.constant(builder.derive(_depth_first, weight.value))
    return plain(builder, reshaped(builder, swapped, (filters, taps * channels, *kernel)))


def _plane_of(weight: Plain, tap: int) -> Plain:
    """One depth tap of a 3-D kernel."""
    shape, strides = weight.shape, weight.strides
    return weight.view(shape[:2] + shape[3:], strides[:2] + strides[3:], tap * strides[2])
