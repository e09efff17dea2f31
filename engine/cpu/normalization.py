"""Lowers batch and group norm, forward and backward."""

from ..ops import BatchNorm, GroupNorm, Spec
from ..ops.backward import BatchNormGradient, ChannelMoments, FilterVariance
from .builder import Builder
from .elementwise import Elementwise, apply_affine, combine
from .epilogue import activation_parameters
from .isa import LANES, kernels
from .layout import blocked, packed
from .lowering import lowers
from .reductions import moments
from .tensors import Blocked, Placed, Plain
from .tiling import Cut

LEAST_COLD_BYTES = 10 << 20  # of a gradient that would leave the cache before the next layer reads it


@lowers(BatchNorm)
def lower_batch_norm(builder: Builder, op: BatchNorm, result: Spec, x: Placed, *statistics: Placed) -> Placed | None:
    if all(operand.value is not None for operand in statistics):
        affine = builder.derive(BatchNorm.as_affine, op, *(operand.value for operand in statistics))
        return apply_affine(builder, x, affine, 1)
    return _normalized(builder, x, _batch_factors(builder, op.epsilon, len(x.shape), *statistics))


@lowers(GroupNorm)
def lower_group_norm(
    builder: Builder, op: GroupNorm, result: Spec, x: Placed, scale: Placed | None = None, bias: Placed | None = None
) -> Placed | None:
    mean, variance = moments(builder, blocked(builder, x, 1), x.shape[:2])
    group_channels = x.shape[1] // op.groups if op.groups else 1
    factors = _factors(builder, len(x.shape), mean, variance, scale, bias, group_channels, op.epsilon)
    return _normalized(builder, x, factors)


def _normalized(builder: Builder, x: Placed, factors: tuple[Blocked, Blocked]) -> Placed | None:
    y = combine(builder, "mul_add", [blocked(builder, x, 1), *factors], x.shape)
    if isinstance(y, Blocked) and isinstance(work := y.open_work, Elementwise):
        work.normalizes = True
    return y


def _batch_factors(
    builder: Builder, epsilon: float, rank: int, scale: Placed, bias: Placed, mean: Placed, var: Placed
) -> tuple[Blocked, Blocked]:
    return _factors(builder, rank, blocked(builder, mean, 0), blocked(builder, var, 0), scale, bias, 1, epsilon)


def _factors(
    builder: Builder,
    rank: int,
    mean: Blocked,
    variance: Blocked,
    scale: Placed | None,
    bias: Placed | None,
    group_channels: int,
    epsilon: float,
) -> tuple[Blocked, Blocked]:
    """What to multiply by and to add. The moments are per channel, and per image or for the whole batch."""
    shape = (mean.pixels, mean.channels) + (1,) * (rank - 2)
    factor, offset = Blocked(shape, 1), Blocked(shape, 1)
    scale, bias = (operand and packed(builder, operand) for operand in (scale, bias))
    tensors = {"mean": mean, "variance": variance, "factor": factor, "offset": offset}
    parameters = {
        **{name: builder.tensor(tensor) for name, tensor in tensors.items()},
        "scale": builder.slot(scale),
        "shift": builder.slot(bias),
        "images": mean.pixels,
        "channels": mean.channels,
        "group_channels": group_channels,
        "epsilon": epsilon,
    }
    if LANES % group_channels == 0 and builder.can_join(Cut.of_planes(mean.pixels * mean.blocks), [mean]):
        builder.join(kernels.group_statistics(parameters | {"task_channels": LANES}), factor, "statistics")
    else:
        builder.emit(kernels.group_statistics(parameters | {"task_channels": mean.channels}), factor, "statistics")
    return factor, offset


@lowers(ChannelMoments)
def lower_channel_moments(builder: Builder, op: ChannelMoments, results: object, x: Placed) -> list[Placed]:
    return list(moments(builder, blocked(builder, x, 1), x.shape[1:2]))


@lowers(FilterVariance)
def lower_filter_variance(builder: Builder, op: FilterVariance, result: Spec, x: Placed, *operands: Placed) -> Placed:
    source, target = blocked(builder, x, 1), Plain.new(result.shape)
    tensors = dict(zip(("weights", "estimate", "least"), [packed(builder, operand) for operand in operands]))
    slots = {name: builder.slot(tensor) for name, tensor in (tensors | {"target": target}).items()}
    sizes = {"pixels": source.pixels, "channels": source.channels, "filters": target.size}
    builder.emit(kernels.filter_variance(slots | sizes | {"source": builder.tensor(source)}), target, "filter variance")
    return target


@lowers(BatchNormGradient)
def lower_batch_norm_gradient(
    builder: Builder, op: BatchNormGradient, results: object, dy: Placed, x: Placed, *vectors: Placed
) -> list[Placed]:
    scale, mean, variance = (blocked(builder, vectors[index], 0) for index in (0, 2, 3))
    # The forward pass's very numbers, so that both agree on which side of a kink each value lies.
    factor, offset = _batch_factors(builder, op.epsilon, 2, *vectors) if op.activation else (None, None)
    target, scale_gradient, bias_gradient = Blocked(x.shape, 1), Blocked(x.shape[1:2], 0), Blocked(x.shape[1:2], 0)
    dy, x = blocked(builder, dy, 1), blocked(builder, x, 1)
    if isinstance(work := dy.buffer.deferred, Elementwise):
        work.by_plane = True
    tensors = {
        "gradient": dy,
        "source": x,
        "target": target,
        "scale": scale,
        "mean": mean,
        "variance": variance,
        "factor": factor,
        "offset": offset,
        "scale_gradient": scale_gradient,
        "bias_gradient": bias_gradient,
    }
    parameters = {
        **{name: builder.tensor(tensor) for name, tensor in tensors.items()},
        "activation": activation_parameters(op.activation),
        "pixels": target.pixels,
        "blocks": target.blocks,
        "epsilon": op.epsilon,
        "cold": target.nbytes >= LEAST_COLD_BYTES,
    }
    builder.may_overwrite(target, dy, x)
    emit = builder.join if builder.can_join(Cut.of_planes(target.blocks), [dy]) else builder.emit
    emit(kernels.norm_gradient(parameters), target, "batch norm gradient", 8 * x.size)
    return [target, scale_gradient, bias_gradient]
