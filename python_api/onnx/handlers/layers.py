"""Convolution, pooling, resampling and detection."""

from dataclasses import replace

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError
from ...engine.ir import Value
from ...engine.ops.base import check_choice
from ...engine.ops.window import check_extents
from .registry import Floats, Handler, Input, Ints, handler
from .site import Site

PADDING_MODES = {"NOTSET": "explicit", "VALID": "explicit", "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}


def window_of(strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int = 0) -> ops.Window:
    check_choice("auto_pad", auto_pad := auto_pad or "NOTSET", PADDING_MODES)
    if len(pads) % 2:
        raise ModelError(f"expected two padding widths per axis, got {pads}")
    pairs = tuple(zip(pads, pads[len(pads) // 2 :])) if auto_pad == "NOTSET" else ()
    return ops.Window(strides, dilations, pairs, PADDING_MODES[auto_pad], bool(ceil_mode))


def make_pool_window(strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int) -> ops.Window:
    """ONNX Runtime rounds the number of strides toward zero, so a window may be slightly larger than the image."""
    return replace(window_of(strides, dilations, pads, auto_pad, ceil_mode), allows_overhang=True)


def check_kernel(site: Site, weight: Value, kernel_shape: Ints) -> None:
    shape = site.outline(weight).shape
    if kernel_shape and weight.storage and shape and shape[2:] != kernel_shape:
        raise ModelError(f"kernel_shape {kernel_shape} does not fit weights of shape {shape}")


@handler
def Conv(
    site: Site,
    x: Value,
    weight: Value,
    bias: Input = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_kernel(site, weight, kernel_shape)
    return site.emit(ops.Conv(window_of(strides, dilations, pads, auto_pad), group), x, weight, bias)


@handler
def ConvTranspose(
    site: Site,
    x: Value,
    weight: Value,
    bias: Input = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_kernel(site, weight, kernel_shape)
    if len(output_shape) == site.outline(weight).rank:  # some exporters include the batch and the channels
        output_shape = output_shape[2:]
    window = window_of(strides, dilations, pads, auto_pad)
    return site.emit(ops.ConvTranspose(window, group, output_padding, output_shape), x, weight, bias)


@handler
def MaxPool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value | tuple[Value, ...]:
    window = make_pool_window(strides, dilations, pads, auto_pad, ceil_mode)
    if len(site.outputs) > 1:
        return site.emit_many(ops.MaxPoolWithIndices(kernel_shape, window, bool(storage_order)), 2, x)
    return site.emit(ops.MaxPool(kernel_shape, window), x)


@handler
def AveragePool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = make_pool_window(strides, dilations, pads, auto_pad, ceil_mode)
    return site.emit(ops.AveragePool(kernel_shape, window, bool(count_include_pad)), x)


@handler
def GlobalAveragePool(site: Site, x: Value) -> Value:
    return site.emit(ops.GlobalPool("average"), x)


@handler
def GlobalMaxPool(site: Site, x: Value) -> Value:
    return site.emit(ops.GlobalPool("max"), x)


def _adaptive_pool(site: Site, x: Value, *, kind: str, sizes: Ints) -> Value:
    return site.emit(ops.AdaptivePool(kind, tuple(size or None for size in sizes)), x)


ADAPTIVE_POOL = Handler(_adaptive_pool)  # of the function that saving writes, in place of its body


@handler
def MaxUnpool(
    site: Site,
    x: Value,
    indices: Value,
    shape: Input = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if shape is None:
        axes = zip(kernel_shape, window_of(strides, (), pads, "").per_axis(len(kernel_shape)))
        check_extents("kernel sizes", kernel_shape, 1)
        factors, offsets = zip((1, 0), (1, 0), *((s, side - s - sum(pad)) for side, (s, _, pad) in axes))
        scaled = site.binary("mul", site.emit(ops.ShapeOf(), x), site.ints(factors))
        shape = site.binary("add", scaled, site.ints(offsets))
    zeros = site.emit(ops.Expand(), site.number(0, x), shape)
    flat = (site.reshape(operand, [-1]) for operand in (zeros, indices, x))
    return site.reshape_like(site.emit(ops.Scatter(axis=0), *flat), zeros)


@handler
def Resize(
    site: Site,
    x: Value,
    region: Input = None,
    scales: Input = None,
    sizes: Input = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if site.opset < 11:
        return Upsample(site, x, region, mode=mode)  # its second input was the scales
    resize = ops.Resize(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        axes,
        keep_aspect_ratio_policy,
    )
    if resize.coordinates == "tf_crop_and_resize":
        return site.emit(ops.CropAndResize(resize, extrapolation_value), x, scales, sizes, region)
    return site.emit(resize, x, scales, sizes)


@handler
def Upsample(site: Site, x: Value, given: Input = None, *, mode: str = "nearest", scales: Floats = ()) -> Value:
    resize = ops.Resize(mode.removeprefix("bi"), "asymmetric", "by_direction")
    return site.emit(resize, x, given or site.constant(np.array(scales, np.float32)))


@handler
def GridSample(
    site: Site, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    return site.emit(ops.GridSample(mode.removeprefix("bi"), padding_mode, bool(align_corners)), x, grid)


@handler
def AffineGrid(site: Site, matrices: Value, shape: Value, *, align_corners: int = 0) -> Value:
    return site.emit(ops.AffineGrid(bool(align_corners)), matrices, shape)


@handler
def STFT(site: Site, x: Value, step: Value, window: Input = None, length: Input = None, *, onesided: int = 1) -> Value:
    return site.emit(ops.Spectrogram(bool(onesided)), x, step, window, length)


@handler
def RoiAlign(
    site: Site,
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    check_choice("the coordinate mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    half_pixel = site.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    op = ops.RoiAlign((output_height, output_width), mode, sampling_ratio, spatial_scale, half_pixel)
    return site.emit(op, x, regions, images)


@handler
def NonMaxSuppression(
    site: Site,
    boxes: Value,
    scores: Value,
    most: Input = None,
    overlap: Input = None,
    floor: Input = None,
    *,
    center_point_box: int = 0,
) -> Value:
    return site.emit(ops.NonMaxSuppression(bool(center_point_box)), boxes, scores, most, overlap, floor)


@handler
def TopK(
    site: Site,
    x: Value,
    count: Input = None,
    *,
    axis: int = -1,
    k: int | None = None,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Value, ...]:
    return site.emit_many(ops.TopK(axis, bool(largest)), 2, x, site.required("k", count, None if k is None else [k]))
