"""Lowers reductions, softmax and layer norm."""

from math import prod
from typing import Any

import numpy as np

from ..ops import GlobalPool, LayerNorm, Reduce, Softmax, Spec, Unary
from ..ops.base import Shape
from .band import Band
from .builder import NO_TENSOR, Builder
from .elementwise import Elementwise, activate, combine, fold
from .isa import LANES, ceil_div, kernels
from .layout import blocked, packed, plain, reshaped
from .lowering import lowers
from .tensors import Blocked, Placed, Plain
from .tiling import TASK_FLOATS, Cut, even_share

SUM, LARGEST, MOMENTS, SOFTMAX, LOG_SOFTMAX, NORMALIZE, FIRST_LARGEST, FIRST_LARGEST_NUMBER = (
    kind.value for kind in kernels.Reduction
)
NEGATE = Unary("neg")
SHORT_AXIS = 4  # up to this length, combining whole slices beats reducing rows


def _over_pixels(
    builder: Builder, reduction: int, x: Blocked, cut: Cut, target: Blocked, divisor: int, **others: Any
) -> dict[str, Any]:
    """The kernel's parameters."""
    return {
        "reduction": reduction,
        "source": builder.tensor(x),
        "target": builder.tensor(target),
        "variance": NO_TENSOR,
        "images": cut.rows // cut.blocks,
        "pixels": cut.length // LANES,
        "blocks": cut.blocks,
        "divisor": divisor,
        "task_planes": cut.task_rows,
        "task_pixels": cut.task_length // LANES,
    } | others


def _by_image(x: Blocked, images: int) -> Cut:
    return Cut(x.blocks, x.blocks * images, x.pixels // images * LANES)


def reduce_pixels(builder: Builder, x: Blocked, kind: str, shape: Shape, axis: int) -> Blocked:
    """Each pixel of the result stands for an equal run of the pixels of `x`."""
    target, work = Blocked(shape, axis), x.buffer.deferred
    images, divisor = target.pixels, x.pixels // target.pixels if kind == "mean" else 1
    if kind != "max" and isinstance(work, Band) and work.can_sum_rows(x, images):
        work.row_sums = Blocked((*x.shape[:3], 1), 1)
        builder.settle(x)
        x = work.row_sums
    elif isinstance(work, Elementwise) and images > 1:
        work.runs = images
    while x is not target:  # in rounds, of which the first can follow the arithmetic that makes `x`
        cut = _by_image(x, x.large_images if images == 1 else images)
        pieces = cut.rows // cut.blocks * ceil_div(cut.length, cut.task_length)
        result = target if pieces == images else Blocked((x.channels, pieces), 0)
        reduction = LARGEST if kind == "max" else SUM
        parameters = _over_pixels(builder, reduction, x, cut, result, divisor if result is target else 1)
        emit = builder.join if x.offset == 0 and builder.can_join(cut, [x]) else builder.emit
        emit(kernels.pixel_reduction(parameters), result, "reduce pixels", x.size)
        x = result
    return target


def moments(builder: Builder, x: Blocked, shape: Shape) -> tuple[Blocked, Blocked]:
    """The mean and variance of each channel, as `shape`: [channels] over the batch, or [images, channels]."""
    mean, variance = Blocked(shape, len(shape) - 1), Blocked(shape, len(shape) - 1)
    builder.settle(x)
    cut = _by_image(x, mean.pixels)
    share = even_share(cut.rows, 2 * TASK_FLOATS // (cut.length + 4 * LANES))
    own = {"variance": builder.tensor(variance), "task_pixels": cut.length // LANES, "task_planes": share}
    parameters = _over_pixels(builder, MOMENTS, x, cut, mean, 1, **own)
    builder.emit(kernels.pixel_reduction(parameters), mean, "moments", x.size)
    builder.start_plane_chain(x, cut.rows, kernels.pixel_reduction(parameters | {"task_planes": 1}), share)
    return mean, variance


def over_rows(
    builder: Builder,
    reduction: int,
    x: Placed,
    target: Placed,
    length: int,
    label: str,
    divisor: int = 1,
    norm: tuple[Placed | None, Placed | None, float] = (None, None, 0.0),
) -> None:
    """Rows are the channels of a blocked tensor, or runs of a packed one."""
    rows = x.size // length

    def layout(tensor: Placed) -> dict[str, int]:
        steps = (LANES, tensor.plane) if isinstance(tensor, Blocked) else (tensor.nbytes // 4 // rows, LANES)
        return {"slot": builder.slot(tensor), "row_step": steps[0], "vector_step": steps[1]}

    scale, shift = (operand and packed(builder, operand) for operand in norm[:2])
    parameters = {
        "reduction": reduction,
        "source": layout(x),
        "target": layout(target),
        "scale": builder.slot(scale),
        "shift": builder.slot(shift),
        "rows": rows,
        "length": length,
        "task_rows": even_share(rows, TASK_FLOATS // (length + 64), 2),
        "divisor": divisor,
        "epsilon": norm[2],
    }
    builder.emit(kernels.row_reduction(parameters), target, label, x.size)


def in_rows(builder: Builder, x: Placed, axis: int) -> tuple[Placed, Placed]:
    """`x` in a layout whose rows run along `axis`, and a new tensor like it."""
    if prod(x.shape[axis + 1 :]) == 1 and not (isinstance(x, Blocked) and x.axis == axis):
        return packed(builder, x), Plain.new(x.shape)
    return blocked(builder, x, axis), Blocked(x.shape, axis)


@lowers(GlobalPool)
def lower_global_pool(builder: Builder, op: GlobalPool, result: Spec, x: Placed) -> Placed:
    return _reduce(builder, "max" if op.kind == "max" else "mean", x, tuple(range(2, len(x.shape))), result.shape)


@lowers(Reduce)
def lower_reduce(builder: Builder, op: Reduce, result: Spec, x: Placed, axes: Placed | None = None) -> Placed | None:
    if op.kind in ("sum", "mean", "max"):
        return _reduce(builder, op.kind, x, op.axes(x, axes), result.shape)
    if op.kind == "min":
        terms = activate(builder, x, NEGATE)
        return terms and activate(builder, _reduce(builder, "max", terms, op.axes(x, axes), result.shape), NEGATE)
    if op.kind not in ("l1", "l2", "sum_square"):
        return None
    terms = activate(builder, x, Unary("abs")) if op.kind == "l1" else combine(builder, "mul", [x, x], x.shape)
    total = terms and _reduce(builder, "sum", terms, op.axes(x, axes), result.shape)
    return activate(builder, total, Unary("sqrt")) if total and op.kind == "l2" else total


def _reduce(builder: Builder, kind: str, x: Placed, axes: Shape, shape: Shape) -> Placed:
    axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    if not axes:
        return reshaped(builder, x, shape)
    if isinstance(x, Plain) and prod(shape) == 1 and x.size > TASK_FLOATS and x.size % LANES == 0 and x.is_packed:
        builder.settle(x)
        x, axes = Blocked((LANES, x.size // LANES), 0, x.buffer, x.offset), (0, 1)  # whose lanes are summed last
    kept = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    if isinstance(x, Blocked) and (spatial := [axis for axis in axes if axis != x.axis]):
        trailing = [x.shape[axis] for axis in kept if axis > spatial[0] and axis != x.axis]
        if prod(trailing) == 1:
            ones = tuple(1 if axis in spatial else size for axis, size in enumerate(x.shape))
            return _reduce(builder, kind, reduce_pixels(builder, x, kind, ones, x.axis), axes, shape)
    if len(axes) == 1 and x.shape[axes[0]] <= SHORT_AXIS and not (isinstance(x, Blocked) and x.axis in axes):
        source, axis = plain(builder, x), axes[0]
        ones = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        slices = [source.view(ones, source.strides, i * source.strides[axis]) for i in range(x.shape[axis])]
        total = fold(builder, "max" if kind == "max" else "add", slices)
        if total is not None and kind == "mean":
            total = combine(builder, "div", [total, Plain.constant(np.array(x.shape[axis], np.float32))], ones)
        if total is not None:
            return reshaped(builder, total, shape)
    length, target = prod(x.shape[axis] for axis in axes), Plain.new(shape)
    if len(axes) > 1 and length > 4 * TASK_FLOATS:  # in two rounds, which gives the threads rows to share
        ones = tuple(1 if axis in axes[1:] else size for axis, size in enumerate(x.shape))
        return _reduce(builder, kind, _reduce(builder, kind, x, axes[1:], ones), axes[:1], shape)
    rows = (
        in_rows(builder, x, axes[0])[0]
        if len(axes) == 1
        else packed(builder, plain(builder, x).transposed(kept + axes))
    )
    divisor = length if kind == "mean" else 1
    over_rows(builder, LARGEST if kind == "max" else SUM, rows, target, length, f"reduce {kind}", divisor)
    return target


@lowers(Softmax)
def lower_softmax(builder: Builder, op: Softmax, result: Spec, x: Placed) -> Placed:
    axis = op.axis % len(x.shape)
    source, target = in_rows(builder, x, axis)
    if axis == len(x.shape) - 1:
        target = Plain.new(x.shape)  # what follows is an output or a matrix product
    over_rows(builder, LOG_SOFTMAX if op.log else SOFTMAX, source, target, x.shape[axis], "softmax")
    return target


@lowers(LayerNorm)
def lower_layer_norm(
    builder: Builder, op: LayerNorm, result: Spec, x: Placed, scale: Placed | None = None, bias: Placed | None = None
) -> Placed:
    axis = op.axis % len(x.shape)
    length = prod(x.shape[axis:])
    source, target = in_rows(builder, x, axis) if axis == len(x.shape) - 1 else (packed(builder, x), Plain.new(x.shape))
    over_rows(builder, NORMALIZE, source, target, length, "layer norm", length, (scale, bias, op.epsilon))
    return target
