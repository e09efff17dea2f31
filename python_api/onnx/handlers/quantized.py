"""Operators on quantised integers, each as Dequantize, a float operator and Quantize."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import FLOAT32, FLOAT64, INT64
from ..tensors import working_dtype
from . import arithmetic, layers, norms, tensors
from .registry import Input, Ints, contributed, handler
from .site import Site

INT32 = np.dtype(np.int32)
MAX_CENTRED_MAGNITUDE = 255  # of an 8-bit integer less its zero point
# float32 holds every partial sum if sum(abs(weights)) is at most this.
MAX_EXACT_WEIGHT_SUM = 2**24 // MAX_CENTRED_MAGNITUDE


@contributed
@handler
def QuantizeLinear(
    site: Site,
    x: Value,
    scale: Value,
    zero: Input = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    dtype = site.dtype(zero) if zero else working_dtype(output_dtype) if output_dtype else ops.Quantize.dtype
    return site.emit(ops.Quantize(axis, block_size, dtype), x, scale, zero)


@contributed
@handler
def DequantizeLinear(
    site: Site, x: Value, scale: Value, zero: Input = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    y = site.emit(ops.Dequantize(axis, block_size), x, scale, zero)
    return site.cast(y, working_dtype(output_dtype)) if output_dtype else y


@handler
def DynamicQuantizeLinear(site: Site, x: Value) -> tuple[Value, Value, Value]:
    low, high = (site.binary(kind, site.emit(ops.Reduce(kind, keepdims=False), x), 0) for kind in ("min", "max"))
    span = site.binary("sub", high, low)
    span = site.emit(ops.Where(), site.binary("equal", span, 0), site.number(255, x), span)
    scale = site.binary("div", span, 255)
    zero = QuantizeLinear(site, site.unary("neg", low), scale)
    return QuantizeLinear(site, x, scale, zero), scale, zero


@handler
def QLinearConv(
    site: Site,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Input = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = layers.Conv(
        site,
        DequantizeLinear(site, x, x_scale, x_zero),
        DequantizeLinear(site, weight, weight_scale, weight_zero, axis=0),
        bias and _bias(site, bias, x_scale, weight_scale),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return QuantizeLinear(site, y, scale, zero)


@handler
def QLinearMatMul(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    a, b = DequantizeLinear(site, a, a_scale, a_zero, axis=-2), DequantizeLinear(site, b, b_scale, b_zero, axis=-1)
    return QuantizeLinear(site, site.emit(ops.MatMul(), a, b), scale, zero, axis=-2)


@handler
def ConvInteger(
    site: Site,
    x: Value,
    weight: Value,
    x_zero: Input = None,
    weight_zero: Input = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    layers.check_kernel(site, weight, kernel_shape)
    op = ops.Conv(layers.window_of(strides, dilations, pads, auto_pad), group, "direct")  # Winograd is inexact
    rank = site.rank(weight)
    operands = _centred(site, x, x_zero), _centred(site, weight, weight_zero, rank - 1)
    magnitudes = _bound_magnitudes(site, weight, weight_zero, rank - 1)
    if magnitudes is not None and rank > 2:
        magnitudes = magnitudes.sum(tuple(range(2, rank))).T
    return _multiply_exactly(site, op, *operands, (1, 1), magnitudes if rank > 2 else None)


@handler
def MatMulInteger(site: Site, a: Value, b: Value, a_zero: Input = None, b_zero: Input = None) -> Value:
    operands, depth_axis = (_centred(site, a, a_zero, 1), _centred(site, b, b_zero)), -min(site.outline(b).rank or 1, 2)
    if (magnitudes := _bound_magnitudes(site, b, b_zero)) is not None:
        magnitudes = np.moveaxis(magnitudes, depth_axis, 0).reshape(magnitudes.shape[depth_axis], -1)
    return _multiply_exactly(site, ops.MatMul(), *operands, (-1, depth_axis), magnitudes)


@contributed
def QGemm(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Input = None,
    scale: Input = None,
    zero: Input = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (
        DequantizeLinear(site, a, a_scale, a_zero),
        DequantizeLinear(site, b, b_scale, b_zero, axis=0 if transB else 1),
    )
    c = c and _bias(site, c, a_scale, b_scale)
    y = arithmetic.Gemm(site, a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return QuantizeLinear(site, y, scale, zero) if scale else y


def _binary(
    kind: str,
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Input = None,
) -> Value:
    y = site.binary(kind, DequantizeLinear(site, a, a_scale, a_zero), DequantizeLinear(site, b, b_scale, b_zero))
    return _like(site, a, y, scale, zero)


contributed(partial(_binary, "add"), "QLinearAdd")
contributed(partial(_binary, "mul"), "QLinearMul")


@contributed
def QLinearSigmoid(site: Site, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Input = None) -> Value:
    return _like(site, x, site.unary("sigmoid", DequantizeLinear(site, x, x_scale, x_zero)), scale, zero)


@contributed
def QLinearLeakyRelu(
    site: Site, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Input = None, *, alpha: float = 0.01
) -> Value:
    return _like(site, x, site.unary("leaky_relu", DequantizeLinear(site, x, x_scale, x_zero), alpha), scale, zero)


@contributed
def QLinearSoftmax(
    site: Site, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Input = None, *, axis: int = -1, opset: int
) -> Value:
    y = norms.Softmax(replace(site, opset=opset), DequantizeLinear(site, x, x_scale, x_zero), axis=axis)
    return _like(site, x, y, scale, zero)


@contributed
def QLinearGlobalAveragePool(
    site: Site, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Input = None, *, channels_last: int = 0
) -> Value:
    _check_channels_first(channels_last)
    return _like(site, x, layers.GlobalAveragePool(site, DequantizeLinear(site, x, x_scale, x_zero)), scale, zero)


@contributed
def QLinearAveragePool(
    site: Site,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Input = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _check_channels_first(channels_last)
    y = layers.AveragePool(
        site,
        DequantizeLinear(site, x, x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _like(site, x, y, scale, zero)


@contributed
def QLinearWhere(
    site: Site,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    a, b = DequantizeLinear(site, a, a_scale, a_zero), DequantizeLinear(site, b, b_scale, b_zero)
    return QuantizeLinear(site, site.emit(ops.Where(), condition, a, b), scale, zero)


@contributed
def QLinearConcat(site: Site, scale: Value, zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ModelError("expected each part with its scale and zero point")
    parts = [DequantizeLinear(site, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return QuantizeLinear(site, tensors.Concat(site, *parts, axis=axis), scale, zero)


def _like(site: Site, model: Value, y: Value, scale: Value, zero: Input) -> Value:
    """`y`, quantised to the type of `model`."""
    return site.emit(ops.Quantize(dtype=site.dtype(model)), y, scale, zero)


def _bias(site: Site, steps: Value, x_scale: Value, weight_scale: Value) -> Value:
    return site.binary("mul", site.cast(steps, FLOAT32), site.binary("mul", x_scale, weight_scale))


def _centred(site: Site, x: Value, zero: Input, trailing: int = 0) -> Value:
    """As floats. A vector of zero points runs along the axis that has `trailing` others after it."""
    x = site.cast(x, FLOAT32)
    if zero is None:
        return x
    if trailing and site.outline(zero).rank == 1 and site.outline(x).rank != 1:
        zero = site.reshape(zero, [-1] + [1] * trailing)
    return site.binary("sub", x, site.cast(zero, FLOAT32))


def _bound_magnitudes(site: Site, weight: Value, zero: Input, trailing: int = 0) -> np.ndarray | None:
    """Return an upper bound of `abs(_centred(...))`, or None if the shape of `weight` is dynamic or empty."""
    shape: Any = site.outline(weight).shape
    if not shape or not all(shape):
        return None
    if not weight.storage or (zero and not zero.storage):
        return np.broadcast_to(np.int16(MAX_CENTRED_MAGNITUDE), shape)
    offsets = zero.storage.array if zero and zero.storage else np.zeros((), np.int16)
    offsets = offsets.reshape(-1, *(1,) * trailing) if offsets.ndim == 1 else offsets
    if offsets.ndim > len(shape) or any(size not in (1, full) for size, full in zip(offsets.shape[::-1], shape[::-1])):
        return None
    return np.abs(weight.storage.array.astype(np.int16) - offsets)


def _multiply_exactly(
    site: Site, op: ops.Op, x: Value, weight: Value, depth_axes: tuple[int, int], magnitudes: np.ndarray | None
) -> Value:
    """Apply `op` to centred integers, giving int32. `magnitudes` [depth, outputs] bounds the weights.

    The depth is split into chunks whose sums float32 holds exactly. Where that fails, it runs in float64.
    """
    if magnitudes is None or magnitudes.max() > MAX_EXACT_WEIGHT_SUM:
        y = site.emit(op, *(site.cast(operand, FLOAT64) for operand in (x, weight)))
        return site.cast(site.cast(y, INT64), INT32)
    depth, groups = len(magnitudes), getattr(op, "groups", 1)
    chunk_count = -(-int(magnitudes.sum(0).max()) // MAX_EXACT_WEIGHT_SUM)
    if chunk_count <= 1:
        return site.cast(site.emit(op, x, weight), INT32)
    while True:
        starts = range(0, depth, -(-depth // chunk_count))
        if np.add.reduceat(magnitudes, starts, dtype=INT64).max() <= MAX_EXACT_WEIGHT_SUM:
            break
        chunk_count += 1 + chunk_count // 4
    sizes = np.diff([*starts, depth]).tolist()
    inputs = site.emit_many(
        ops.Split(depth_axes[0], groups * len(sizes)), groups * len(sizes), x, site.ints(sizes * groups)
    )
    weights = site.emit_many(ops.Split(depth_axes[1], len(sizes)), len(sizes), weight, site.ints(sizes))
    partial_sums = (
        site.cast(site.emit(op, tensors.Concat(site, *inputs[index :: len(sizes)], axis=1), chunk), INT32)
        for index, chunk in enumerate(weights)
    )
    return reduce(partial(site.binary, "add"), partial_sums)


def _check_channels_first(channels_last: int) -> None:
    if channels_last:
        raise UnsupportedError("channels_last is not supported")
