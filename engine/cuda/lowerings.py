"""The tuned float32 paths. A lowering gives its results, or None to leave the operator to its reference."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from .. import ops
from ..ops import Axis, Spec
from ..ops.base import FLOAT32, INT64, Array, Shape, along
from ..ops.window import pointwise_axis
from ..passes.ports import TO_NCHW, TO_NHWC
from . import cublas, cudnn, products, windows
from .algorithms import Convolution, choose
from .builder import Builder
from .expressions import Expression, NotFusable, Symbolic
from .layout import empty_in_order, memory_order, restored

Lowering = Callable[..., Any]  # of the builder, the operator, the first result's spec and the inputs

LOWERINGS: dict[type, Lowering] = {}
SINGLE_ROW = pointwise_axis(1)  # makes a signal an image
CHANNELS_LAST = "channels-last"


def lowers(*kinds: type) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


@lowers(ops.Unary, ops.Clamp, ops.Binary, ops.Cast, ops.UnaryGradient, ops.ParameterUpdate)
@lowers(ops.BatchNorm, ops.TrainingBatchNorm, ops.ChannelMoments, ops.BatchNormGradient)
def _arithmetic(builder: Builder, op: ops.Op, _: Spec, *inputs: Spec | None) -> Any:
    try:
        with np.errstate(all="ignore"):
            results = op.reference(Symbolic(), *[x if x is None or x.value is None else x.value for x in inputs])
    except NotFusable:
        return None
    results = results if isinstance(results, tuple) else (results,)
    return [y if isinstance(y, Expression) else Spec.of(np.asarray(y)) for y in results]


@lowers(ops.GlobalPool, ops.Reduce)
def _sum(builder: Builder, op: Any, y: Spec, x: Spec, *operands: Spec | None) -> Any:
    axes = op.axes(x, *operands) if isinstance(op, ops.Reduce) else tuple(range(2, len(x.shape)))
    if op.kind not in ("sum", "mean", "average"):
        return None
    try:
        total = builder.channel_sums(x, axes).reshape(*y.shape)
    except NotFusable:
        return None
    return [total if op.kind == "sum" else total / prod(x.shape[axis] for axis in axes)]


def _planar(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return (SINGLE_ROW, *axes)[-2:]


def _four_axes(x: Array) -> Array:
    return x if x.ndim == 4 else x[:, :, None]


def _image(builder: Builder) -> Callable[[Array], Array]:
    gpu = builder.gpu
    return lambda x: gpu.packed(_four_axes(x), TO_NHWC)


def _shaped(y: Array, shape: Shape) -> Array:
    return y if len(shape) == 4 else y[:, :, 0]


@lowers(ops.Conv, ops.ConvTranspose, ops.ConvWeightGradient)
def _convolution(builder: Builder, op: Any, y: Spec, x: Spec, other: Spec, bias: Spec | None = None) -> Any:
    if len(x.shape) > 4:
        return None
    gpu, options, image, shape = builder.gpu, builder.options, _image(builder), y.shape
    if isinstance(op, ops.ConvWeightGradient):
        conv = Convolution("weights", _planar(op.axes(x)), x.shape[0], x.shape[1], other.shape[1], op.conv.groups)
    else:
        kind: Any = "forward" if isinstance(op, ops.Conv) else "transposed"
        conv = Convolution(kind, _planar(op.axes(x, other)), x.shape[0], x.shape[1], shape[1], op.groups)
    if 1 < conv.groups == conv.channels == conv.filters and prod(conv.weight[2:]) <= windows.MOST_TAPS:
        result = _depthwise(builder, conv, _as_image(builder, x), other).reshape(*shape)
        return [result if bias is None else result + along(builder.expression(bias), 1, len(shape))]
    if getattr(op, "conv", op).algorithm == "direct":
        options = options.changed({"algorithm": "direct"})
    engines = (cudnn, products) if options.backend == "cudnn" else (products,)
    algorithm = choose(gpu, conv, [engine.algorithms(gpu, conv, options) for engine in engines], options)

    def arranged(weight: Array) -> Array:
        return algorithm.arrange(_four_axes(weight))

    if is_packed := conv.kind != "weights" and other.value is not None:
        other = builder.constant(other.value, (algorithm.name, conv.kind, conv.groups), arranged)

    def run(first: Array, second: Array) -> Array:
        if conv.kind == "weights":
            return _shaped(algorithm.run(image(first), image(second)), shape)
        result = algorithm.run(image(first), second if is_packed else gpu.packed(arranged(second)))
        return _shaped(result.transpose(TO_NCHW), shape)

    flops = 2 * prod(conv.weight) * prod((conv.source if conv.kind == "transposed" else conv.target)[:3])
    (result,) = builder.step(algorithm.name, run, [x, other], [y], flops, CHANNELS_LAST)
    return [result if bias is None else result + along(builder.expression(bias), 1, len(shape))]


def _depthwise(builder: Builder, conv: Convolution, x: Expression, other: Spec) -> Expression:
    if conv.kind == "weights":
        sums = builder.summed(windows.depthwise_weight_terms(x, _as_image(builder, other), conv.axes))
        taps_first = (1, *conv.weight[2:], conv.channels)
        weight = Spec(conv.weight, FLOAT32)
        return builder.step("view", lambda y: y.reshape(taps_first).transpose(3, 0, 1, 2), [sums], [weight])[0]
    return windows.depthwise(x, _as_image(builder, other), conv.axes, conv.kind == "transposed")


@lowers(ops.Linear, ops.MatMul)
def _product(builder: Builder, op: ops.Op, y: Spec, a: Spec, b: Spec, bias: Spec | None = None) -> Any:
    is_linear, gpu, precision, shape = isinstance(op, ops.Linear), builder.gpu, builder.options.precision, y.shape
    if not is_linear and min(len(a.shape), len(b.shape)) < 2:
        return None

    def run(left: Array, right: Array) -> Array:
        result = target = gpu.empty(shape)
        if right.ndim == 2:
            left, target = left.reshape(-1, left.shape[-1]), result.reshape(-1, shape[-1])
        else:
            left, right = (gpu.xp.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in (left, right))
        cublas.multiply(gpu, left, right.T if is_linear else right, target, precision)
        return result

    (result,) = builder.step("cublas", run, [a, b], [y], 2 * prod(shape) * a.shape[-1], "plain")
    return [result if bias is None else result + builder.expression(bias)]


def _as_image(builder: Builder, x: Spec) -> Expression:
    return builder.expression(x).reshape(*x.shape[:2], *(1, *x.shape[2:])[-2:])


@lowers(ops.MaxPool)
def _max_pool(builder: Builder, op: ops.MaxPool, y: Spec, x: Spec) -> Any:
    if len(x.shape) > 4 or not (stages := windows.pooling_stages(_planar(op.axes(x)))):
        return None
    return [reduce(windows.max_pool, stages, _as_image(builder, x)).reshape(*y.shape)]


@lowers(ops.MaxPoolGradient)
def _max_pool_gradient(builder: Builder, op: ops.MaxPoolGradient, dx: Spec, dy: Spec, x: Spec) -> Any:
    if len(x.shape) > 4 or not (stages := windows.pooling_stages(_planar(op.pool.axes(x)))):
        return None
    inputs = accumulate(stages[:-1], windows.max_pool, initial=_as_image(builder, x))
    gradient = _as_image(builder, dy)
    for axes, pooled in reversed(list(zip(stages, inputs))):
        gradient = windows.max_pool_gradient(gradient, pooled, axes)
    return [gradient.reshape(*dx.shape)]


@lowers(ops.AveragePool, ops.AdaptivePool, ops.Resize, ops.Pad, ops.Adjoint)
def _by_tables(builder: Builder, op: ops.Tabulated, _: Spec, x: Spec, *operands: Spec | None) -> Any:
    fill = operands[1] if isinstance(op, ops.Pad) and len(operands) > 1 else None
    if (isinstance(op, ops.AdaptivePool) and op.kind == "max") or (fill and fill.value is None):
        return None
    tables = [(axis, table) for axis, table in enumerate(op.taps(x, *operands)) if table is not None]
    for axis, (sources, weights) in sorted(tables, key=lambda entry: len(entry[1][0]) / x.shape[entry[0]]):
        weights = np.ones(sources.shape) if weights is None else weights
        inputs = [x, Spec.of(sources.astype(INT64)), Spec.of(weights.astype(FLOAT32))]
        result = Spec((*x.shape[:axis], len(sources), *x.shape[axis + 1 :]), FLOAT32)
        (x,) = builder.step("resample", _resampler(builder, axis, float(fill.item() if fill else 0)), inputs, [result])
    return [x]


def _resampler(builder: Builder, axis: int, fill: float) -> Callable[..., Array]:
    gpu = builder.gpu

    def run(x: Array, sources: Array, weights: Array) -> Array:
        order, (out, taps) = memory_order(x), sources.shape
        x, place = gpu.packed(x, order), order.index(axis)
        inner = x.shape[place + 1 :]
        y = gpu.empty((*x.shape[:place], out, *inner))
        gpu.launch("resample", y.size, x, sources, weights, y, fill, x.shape[place], out, prod(inner), taps)
        return restored(y, order)

    return run


@lowers(ops.Concat)
def _concat(builder: Builder, op: ops.Concat, y: Spec, *parts: Spec) -> Any:
    gpu, axis = builder.gpu, op.axis % len(y.shape)
    ends = list(accumulate(part.shape[axis] for part in parts))

    def run(*arrays: Array) -> Array:
        result = empty_in_order(gpu, y.shape, memory_order(arrays[0]), y.dtype)
        for x, end in zip(arrays, ends):
            gpu.xp.copyto(result[(slice(None),) * axis + (slice(end - x.shape[axis], end),)], x)
        return result

    return builder.step("concat", run, parts, [y])


@lowers(ops.Gather)
def _gather(builder: Builder, op: ops.Gather, y: Spec, x: Spec, indices: Spec) -> Any:
    """Known positions have been checked, so the call need not wait for them."""
    if indices.value is None:
        return None
    positions = Spec.of(np.asarray(indices.value.astype(INT64) % x.shape[op.axis]))
    return builder.step("gather", lambda array, places: array.take(places, op.axis), [x, positions], [y])


@lowers(ops.Random)
def _random(builder: Builder, op: ops.Random, y: Spec, key: Spec, _: Spec) -> Any:
    gpu = builder.gpu

    def run(seed: Array) -> Array:
        result = gpu.empty(y.shape)
        gpu.launch("draw", result.size, seed.astype(INT64), result, int(op.kind == "normal"))
        return result

    return [op.finished(builder.step("random", run, [key], [y])[0])]
