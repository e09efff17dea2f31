"""Normalisations."""

from collections.abc import Sequence

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from .registry import Input, Ints, handler
from .site import Site


@handler
def BatchNormalization(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value | tuple[Value, ...]:
    scale, bias, *running = (site.cast(operand, site.dtype(x)) for operand in (scale, bias, mean, var))
    is_training = training_mode or len(site.outputs) > 1
    if not spatial and is_training:
        raise UnsupportedError("spatial=0 is not supported in training mode")
    if not spatial and site.outline(scale).rank != 1:  # the parameters have the shape of one sample
        factor = site.binary("div", scale, site.unary("sqrt", site.binary("add", running[1], epsilon)))
        return site.binary("add", site.binary("mul", site.binary("sub", x, running[0]), factor), bias)
    if not is_training:
        return site.emit(ops.BatchNorm(epsilon), x, scale, bias, *running)
    moments = site.emit_many(ops.ChannelMoments(), 2, x)
    y = site.emit(ops.TrainingBatchNorm(epsilon), x, scale, bias, *moments)
    shares = (
        (site.unary("affine", old, momentum), site.unary("affine", new, 1 - momentum))
        for old, new in zip(running, moments)
    )
    return y, *(site.binary("add", *pair) for pair in shares)


@handler
def InstanceNormalization(site: Site, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return site.emit(ops.GroupNorm(None, epsilon), x, scale, bias)


@handler
def GroupNormalization(
    site: Site, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if site.opset < 21 and site.outline(scale).shape == (num_groups,):  # one scale and bias per group
        grouped = site.emit(ops.GroupNorm(None, epsilon), site.reshape(x, (0, num_groups, -1)), scale, bias)
        return site.reshape_like(grouped, x)
    return site.emit(ops.GroupNorm(num_groups, epsilon), x, scale, bias)


@handler
def LayerNormalization(
    site: Site,
    x: Value,
    scale: Value,
    bias: Input = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value | tuple[Value, ...]:
    norm, shape, rank = ops.LayerNorm(axis, epsilon), site.outline(scale).shape, site.outline(x).rank
    exact = shape and 1 not in shape and len(shape) in (-axis, rank and rank - axis)
    if exact and (bias is None or site.outline(bias).shape == shape):
        y = site.emit(norm, x, scale, bias)
    else:  # they broadcast
        y = site.binary("mul", site.emit(norm, x), scale)
        y = site.binary("add", y, bias) if bias else y
    if len(site.outputs) == 1:
        return y
    axes = site.axes_from(axis, x)
    mean = site.reduce("mean", x, axes)
    return y, mean, site.unary("reciprocal", _root_mean_square(site, site.binary("sub", x, mean), axes, epsilon))


@handler
def RMSNormalization(
    site: Site, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = site.binary("div", x, _root_mean_square(site, x, site.axes_from(axis, x), epsilon))
    return site.binary("mul", site.cast(y, site.dtype(scale)), scale)


@handler
def MeanVarianceNormalization(site: Site, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centred = site.binary("sub", x, site.reduce("mean", x, axes))
    return site.binary("div", centred, site.binary("add", _root_mean_square(site, centred, axes, 0), epsilon))


@handler
def LpNormalization(site: Site, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = site.reduce(f"l{p}", x, [axis])
    return site.binary("div", x, site.emit(ops.Where(), site.binary("equal", norm, 0), site.number(1, x), norm))


@handler
def LRN(site: Site, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return site.emit(ops.LocalResponseNorm(size, alpha, beta, bias), x)


@handler
def Softmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    return _softmax(site, x, axis, log=False)


@handler
def LogSoftmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    return _softmax(site, x, axis, log=True)


def _softmax(site: Site, x: Value, axis: int | None, log: bool) -> Value:
    if site.opset >= 13:
        return site.emit(ops.Softmax(-1 if axis is None else axis, log), x)
    axis = 1 if axis is None else axis  # older opsets normalise over this and all later axes
    if axis == -1 or axis + 1 == site.outline(x).rank:
        return site.emit(ops.Softmax(-1, log), x)
    return site.reshape_like(site.emit(ops.Softmax(-1, log), site.emit(ops.Flatten(axis), x)), x)


def _root_mean_square(site: Site, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return site.unary("sqrt", site.binary("add", site.reduce("mean", site.binary("mul", x, x), axes), epsilon))
