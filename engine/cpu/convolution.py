"""Lowers convolutions."""

from math import gcd, prod

import numpy as np

from ..ops import Axis, Conv, Spec
from ..ops.window import pointwise_axis
from . import isa, winograd
from .band import DEPTHWISE, PICK, Band, band_source
from .builder import Builder
from .dense import Dense
from .elementwise import Elementwise, add_bias, fold
from .epilogue import Epilogue
from .filters import FLOATS, IN_PLACE, SHORTS, SHORTS_VNNI, Filter, Weights
from .isa import LANES, blocks_of, ceil_div
from .layout import blocked, packed, plain, reshaped, select_channels
from .lowering import lowers
from .padding import without_padding
from .resampling import picking, resample
from .tensors import Blocked, Placed, Plain
from .volumes import convolve_volume


def as_image(axes: tuple[Axis, ...]) -> tuple[Axis, Axis]:
    return axes[-2] if len(axes) > 1 else pointwise_axis(1), axes[-1]


def _filter_weights(builder: Builder, weight: Placed, groups: int) -> Weights:
    """From [filters, channels, *kernel]."""
    source = plain(builder, weight)
    if (tap_step := source.step_over(2, len(source.shape))) is None:
        source, tap_step = packed(builder, source), 1
    filters, channels, taps = source.shape[0] // groups, source.shape[1], prod(source.shape[2:])
    steps = source.strides[0], source.strides[1], tap_step
    return Weights(source, groups, filters, channels, taps, *steps, filters * steps[0])


@lowers(Conv)
def lower_conv(
    builder: Builder, op: Conv, result: Spec, x: Placed, weight: Placed, bias: Placed | None = None
) -> Placed | None:
    op, x = without_padding(op, x)
    axes = op.axes(x, weight)
    direct = builder.must_be_direct(op)
    if len(axes) > 3:
        return None
    if len(axes) == 3:
        biases = iter([bias])  # of several parts that are added, one takes it

        def planar(images: Placed, kernel: Plain, sides: tuple[Axis, ...], flat: Spec) -> Placed:
            weights = _filter_weights(builder, kernel, op.groups)
            return convolve(builder, images, *as_image(sides), weights, next(biases, None), flat, direct)

        return convolve_volume(builder, x, axes, plain(builder, weight), op.groups, result, planar)
    is_image = isinstance(x, Plain) and len(axes) == 2 and op.groups == 1
    if is_image and all(a.kernel == a.stride >= 8 and a.dilation == 1 and a.before == a.after == 0 for a in axes):
        return _convolve_patches(builder, plain(builder, x), axes[0], axes[1], packed(builder, weight), bias, result)
    if any(axis.kernel > 1 and gcd(axis.stride, axis.dilation) > 1 for axis in axes):
        x, axes = _without_unread_pixels(builder, x, axes)
    few_filters = op.groups == 1 and 2 * weight.shape[0] <= LANES < weight.shape[1]
    wide = len(axes) == 2 and axes[1].kernel >= 7 and axes[1].stride == 1 and axes[1].dilation <= axes[1].size
    if few_filters and wide and weight.value is not None:
        return add_bias(builder, _convolve_by_columns(builder, x, axes[0], axes[1], weight.value, result), bias)
    return convolve(builder, x, *as_image(axes), _filter_weights(builder, weight, op.groups), bias, result, direct)


def convolve(
    builder: Builder,
    x: Placed,
    y_axis: Axis,
    x_axis: Axis,
    weights: Weights,
    bias: Placed | None,
    result: Spec,
    direct: bool,
) -> Placed:
    images, groups, channels, filters = x.shape[0], weights.groups, weights.channels, weights.filters
    target = Blocked(result.shape, 1)
    f = Filter(y_axis, x_axis, Epilogue.of_filters(builder, groups * filters, bias), weights)
    if (constants := weights.source.value) is not None and builder.derive(winograd.has_integer_weights, constants):
        direct, f.epilogue.can_fold = True, False  # a scale that was folded into them would round each product

    if is_depthwise(groups, channels, filters):
        x = one_channel_per_filter(builder, x, groups, channels, filters)
        f.weights = weights._replace(groups=1, filters=groups * filters)
        return builder.defer(Band(DEPTHWISE, f, images, band_source(builder, x, y_axis.size, x_axis.size)), target)

    x = groups_in_blocks(builder, x, groups)
    if groups > 1 and filters % LANES:
        width = blocks_of(filters) * LANES
        f.epilogue = Epilogue(groups * width)
        padded = dense(builder, x, f, images, Blocked(target.with_channels(groups * width), 1), direct)
        y = select_channels(builder, padded, tuple(g * width + k for g in range(groups) for k in range(filters)))
        return add_bias(builder, y, bias)
    return dense(builder, x, f, images, target, direct)


def _without_unread_pixels(builder: Builder, x: Placed, axes: tuple[Axis, ...]) -> tuple[Placed, tuple[Axis, ...]]:
    """Where stride and dilation share a factor, the windows read a sparser grid. On it they suit faster kernels."""
    tables, denser = {}, list(axes)
    for index, axis in enumerate(axes):
        step = gcd(axis.stride, axis.dilation)
        if step > 1 and len(read := np.arange(-axis.before % step, axis.size, step)):
            tables[index + 2] = picking(read)
            stride, dilation, before = axis.stride // step, axis.dilation // step, ceil_div(axis.before, step)
            after = max((axis.out - 1) * stride + (axis.kernel - 1) * dilation + 1 - before - len(read), 0)
            denser[index] = Axis(len(read), axis.out, axis.kernel, stride, dilation, before, after)
    return resample(builder, blocked(builder, x, 1), tables, PICK, 0.0, "subsample"), tuple(denser)


def _convolve_patches(
    builder: Builder, x: Plain, y_axis: Axis, x_axis: Axis, weight: Plain, bias: Placed | None, result: Spec
) -> Placed:
    """Windows that tile the image, as a transformer's do, become the channels of a 1x1 convolution."""
    (images, channels, *_), (image_step, channel_step, row_step, column_step) = x.shape, x.strides
    sizes = images, y_axis.out, x_axis.out, channels, y_axis.kernel, x_axis.kernel
    steps = image_step, y_axis.stride * row_step, x_axis.stride * column_step, channel_step, row_step, column_step
    patches = plain(builder, reshaped(builder, x.view(sizes, steps), (*sizes[:3], depth := prod(sizes[3:]))))
    source = blocked(builder, patches, 3).relabelled((images, depth, *sizes[1:3]), 1)
    weights = Weights(weight, 1, weight.shape[0], depth, 1, depth, 1, 1)
    return convolve(
        builder, source, pointwise_axis(y_axis.out), pointwise_axis(x_axis.out), weights, bias, result, True
    )


def is_depthwise(groups: int, channels: int, filters: int) -> bool:
    """Whether every filter finds its inputs in its own block. Channels and filters are per group."""
    return groups > 1 and (channels == 1 or (channels == filters and LANES % channels == 0))


def one_channel_per_filter(builder: Builder, x: Placed, groups: int, channels: int, filters: int) -> Placed:
    if filters == channels:
        return x
    return select_channels(builder, blocked(builder, x, 1), tuple(k // filters for k in range(groups * filters)))


def groups_in_blocks(builder: Builder, x: Placed, groups: int) -> Placed:
    """`x`, spaced out so that each group of channels starts a block."""
    channels = x.shape[1] // groups
    if groups == 1 or channels % LANES == 0:
        return x
    width = blocks_of(channels) * LANES
    order = (g * channels + c if c < channels else -1 for g in range(groups) for c in range(width))
    return select_channels(builder, blocked(builder, x, 1), tuple(order))


def _half_dot(f: Filter) -> int:
    """Shorts, where there is enough work to repay making them."""
    assert f.weights is not None
    if f.weights.source.value is None or f.weights.channels % LANES or f.depth < 64 or f.blocks * LANES < 64:
        return FLOATS
    return SHORTS_VNNI if isa.VNNI else SHORTS if isa.NAME == "avx2" else FLOATS


def _direct_cost(f: Filter, rectified: bool) -> float:
    """Against a dense product on floats. Skipping the zeros of a ReLU gains most where the product is wide."""
    if f.instruction:
        return 0.55 if isa.VNNI else 0.8
    return 1.0 if not rectified else 0.55 if f.blocks >= 16 else 0.85 if f.y.stride > 1 else 1.0


def dense(builder: Builder, x: Placed, f: Filter, images: int, target: Blocked, direct: bool) -> Blocked:
    assert f.weights is not None
    work, whole = x.open_work, f.weights.groups == 1
    reads_planar = isinstance(x, Plain) or (2 * f.weights.channels <= LANES and f.weights.taps >= 25)
    if reads_planar and target.axis == 1 and whole and f.weights.channels <= min(LANES, 8) and f.suits_stem:
        f.planar, f.bundled, source = True, f.suits_bundles and not direct, packed(builder, x)
        builder.settle(source)
        return builder.defer(Dense(source, f, images), target)

    if builder.options.precision == "half":
        f.instruction = _half_dot(f)
    joins = isinstance(x, Blocked) and x.axis == target.axis and whole
    if joins and isinstance(work, Elementwise) and f.is_pointwise and (gated := work.as_gated(images)):
        x, f.gate = gated[0].relabelled(x.shape, target.axis), gated[1]
    f.weights = f.weights._replace(interleaved=True) if f.suits_halves else f.weights
    if joins and isinstance(x, Blocked) and isinstance(work, Band) and work.can_take(f, builder.lanes):
        return work.followed_by(builder, x, f, target)
    may_move = not (isinstance(work, Band) and work.can_take(f, lanes=1))
    dot = f.instruction if f.y.kernel <= 3 else FLOATS  # for Winograd, whose larger kernels need all of float32
    cost = _direct_cost(f, x.buffer.rectified)
    if pairs := 0 if direct else winograd.choose_pairs(f.y, f.x, images, f.weights.channels, f.blocks, cost, bool(dot)):
        f.instruction = FLOATS
    x = blocked(builder, x, target.axis)
    if not (f.reading == IN_PLACE and isinstance(work, Elementwise) and work.is_preactivation and joins):
        builder.settle(x)
    return builder.defer(Dense(x, f, images, pairs, dot, may_move=may_move), target)


def _columns_as_filters(weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight.transpose(3, 0, 1, 2)).reshape(-1, *weight.shape[1:3], 1)


def _convolve_by_columns(
    builder: Builder, x: Placed, y_axis: Axis, x_axis: Axis, weight: np.ndarray, result: Spec
) -> Placed:
    """So few filters would leave most lanes idle. Each kernel column becomes a filter, and their results are added."""
    columns = _filter_weights(builder, Plain.constant(builder.derive(_columns_as_filters, weight)), 1)
    padded = x_axis._replace(out=x_axis.out + x_axis.span - 1, kernel=1, dilation=1)
    shape = (x.shape[0], columns.filters, y_axis.out, padded.out)
    y = plain(builder, convolve(builder, x, y_axis, padded, columns, None, Spec(shape, x.dtype), direct=True))
    step = len(weight) * y.strides[1] + x_axis.dilation
    total = fold(builder, "add", [y.view(result.shape, y.strides, k * step) for k in range(x_axis.kernel)])
    assert total is not None
    return total
