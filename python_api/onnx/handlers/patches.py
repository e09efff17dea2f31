"""Deformable convolution, Lp and region pooling, cropping and folding."""

from math import prod
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import INT64, checked_shape
from ...engine.ops.window import check_extents
from .layers import check_kernel, window_of
from .registry import Input, Ints, handler
from .site import Site


@handler
def DeformConv(
    site: Site,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Input = None,
    mask: Input = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """GridSample gathers each tap as a channel, and a pointwise convolution sums them."""
    check_kernel(site, weight, kernel_shape)
    kernel: Any = kernel_shape or (site.outline(weight).shape or ())[2:]
    if not kernel or None in kernel:
        raise UnsupportedError("kernel_shape must be given if the weights have a dynamic shape")
    check_extents("kernel sizes and offset_group", (*kernel, offset_group), 1)
    rank, tap_count = len(kernel), prod(checked_shape(kernel))
    batch_size, out_sizes = site.emit(ops.ShapeOf(0, 1), x), site.emit(ops.ShapeOf(2), offsets)
    group_count = site.binary("mul", batch_size, offset_group)  # each offset group is sampled as an image

    def reshape(tensor: Value, *sizes: Value | Ints) -> Value:
        return site.emit(ops.Reshape(), tensor, site.concat_sizes(*sizes))

    offsets = reshape(offsets, group_count, (tap_count, rank), out_sizes)
    padded = _pad_to_powers_of_two(site, x, rank)
    grid = _make_sampling_grid(site, x, padded, offsets, kernel, window_of(strides, dilations, pads, ""))
    grid = reshape(grid, (0, -1), site.emit(ops.ShapeOf(3, -1), grid), (rank,))  # the taps join the first spatial axis
    samples = site.emit(ops.GridSample(), reshape(padded, group_count, (-1,), site.emit(ops.ShapeOf(2), padded)), grid)
    if mask:
        samples = reshape(samples, (0, 0, tap_count), out_sizes)
        samples = site.binary("mul", samples, reshape(mask, group_count, (1, tap_count), out_sizes))
    columns = reshape(samples, batch_size, (-1,), out_sizes)
    return site.emit(ops.Conv(groups=group), columns, site.reshape(weight, (0, -1, *(1,) * rank)), bias)


def _pad_to_powers_of_two(site: Site, x: Value, rank: int) -> Value:
    """GridSample divides coordinates by the image's size. Only a power of two keeps whole pixels exact."""
    sizes, powers = site.emit(ops.ShapeOf(2), x), site.constant(2 ** np.arange(31, dtype=INT64)[:, None])
    candidates = site.emit(ops.Where(), site.binary("less", powers, sizes), site.ints(2**30), powers)
    widths = site.binary("sub", site.reshape(site.reduce("min", candidates, [0]), [rank]), sizes)
    return site.emit(ops.Pad(), x, site.concat_sizes([0] * (rank + 4), widths))


def _make_sampling_grid(site: Site, x: Value, padded: Value, offsets: Value, kernel: Ints, window: ops.Window) -> Value:
    """Pixel `offsets` [groups, taps, rank, *out_sizes] -> coordinates in `padded` [groups, taps, *out_sizes, rank]."""
    rank, dtype, coordinates = len(kernel), site.dtype(x), []
    taps = site.reshape(site.make_range(site.ints(prod(kernel))), (-1, *(1,) * rank))
    for axis, (stride, dilation, (before, after)) in enumerate(window.per_axis(rank)):
        size, span = site.get_size(x, 2 + axis), (kernel[axis] - 1) * dilation + 1
        out_size = site.binary("div", site.binary("add", size, before + after - span + stride), stride)
        starts = site.binary("sub", site.binary("mul", site.make_range(out_size), stride), before)
        # Reshaping to the size of `offsets` raises if that is not the output's size.
        shape = site.concat_sizes(site.emit(ops.ShapeOf(3 + axis, 4 + axis), offsets), (1,) * (rank - 1 - axis))
        tap_indices = site.binary("mod", site.binary("div", taps, prod(kernel[axis + 1 :])), kernel[axis])
        pixels = site.binary("add", site.emit(ops.Reshape(), starts, shape), site.binary("mul", tap_indices, dilation))
        pixels = site.binary("add", site.emit(ops.Gather(2), offsets, site.ints(axis)), site.cast(pixels, dtype))
        scaled = site.binary(
            "div", site.unary("affine", pixels, 2, 1), site.cast(site.get_size(padded, 2 + axis), dtype)
        )
        coordinates.append(site.emit(ops.Unsqueeze(), site.binary("sub", scaled, 1), site.ints([-1])))
    return site.emit(ops.Concat(-1), *reversed(coordinates))


@handler
def LpPool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_extents("kernel sizes and p", (*kernel_shape, p), 1)
    window = window_of(strides, dilations, pads, auto_pad)
    if ceil_mode and window.padding_mode == "explicit":  # as padding, the overhang counts towards the divisor
        axes = zip(kernel_shape, window.per_axis(len(kernel_shape)))
        extra = [
            max(min(stride - 1, (side - 1) * dilation - after), 0) for side, (stride, dilation, (_, after)) in axes
        ]
        window = window.further_padded([(0, width) for width in extra])
    means = site.emit(ops.AveragePool(kernel_shape, window, count_include_pad=True), _raise_magnitudes(site, x, p))
    return _take_root(site, site.binary("mul", means, float(prod(checked_shape(kernel_shape)))), p)


@handler
def GlobalLpPool(site: Site, x: Value, *, p: int = 2) -> Value:
    check_extents("p", (p,), 1)
    return _take_root(site, site.reduce("sum", _raise_magnitudes(site, x, p), site.axes_from(2, x)), p)


def _raise_magnitudes(site: Site, x: Value, p: int) -> Value:
    if p == 2:
        return site.binary("mul", x, x)
    return site.unary("abs", x) if p == 1 else site.binary("pow", site.unary("abs", x), p)


def _take_root(site: Site, x: Value, p: int) -> Value:
    return x if p == 1 else site.unary("sqrt", x) if p == 2 else site.binary("pow", x, 1 / p)


@handler
def MaxRoiPool(site: Site, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    return site.emit(ops.MaxRoiPool(pooled_shape, spatial_scale), x, regions)


@handler
def Col2Im(
    site: Site, x: Value, image: Value, block: Value, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    return site.emit(ops.Col2Im(window_of(strides, dilations, pads, "")), x, image, block)


@handler
def CenterCropPad(site: Site, x: Value, shape: Value, *, axes: Ints = ()) -> Value:
    """An odd difference puts the extra element at the end, for cropping and for padding."""
    sizes, listed = site.emit(ops.ShapeOf(), x), site.ints(axes) if axes else None
    sizes = site.emit(ops.Gather(), sizes, listed) if listed else sizes
    total = site.binary("sub", site.reshape_like(site.cast(shape, INT64), sizes), sizes)
    before = site.binary("div", total, 2)  # rounds toward zero
    return site.emit(ops.Pad(), x, site.concat_sizes(before, site.binary("sub", total, before)), None, listed)
