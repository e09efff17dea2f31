"""Lowers the gradients of weights and of max pooling, and the optimiser's update."""

from math import prod
from typing import Any

from ..ops import Axis, Spec
from ..ops.backward import ConvWeightGradient, MaxPoolGradient
from ..ops.update import ParameterUpdate
from . import winograd
from .builder import Builder
from .convolution import as_image, groups_in_blocks, is_depthwise, one_channel_per_filter
from .epilogue import Epilogue
from .filters import Filter, Weights
from .isa import L2_BYTES, LANES, SMALL_CACHES, VECTOR_BYTES, blocks_of, ceil_div, kernels
from .layout import blocked, packed, plain, reshaped
from .lowering import lowers
from .tensors import Blocked, Placed, Plain
from .tiling import TASK_FLOATS, even_share

PASS_UNITS = 96 if SMALL_CACHES else 128  # pixels or tiles in one product, whose strips stay in L1
LEAST_TASKS = 8  # shards are added until there are this many tasks; they must not depend on the thread count
LEAST_SHARD_UNITS = {"winograd": 192, "direct": 384}  # tiles or pixels, which must repay the adding up of the shards
MOST_SHARD_PIXELS = 16384  # bounds the rounding error of one running sum


@lowers(ConvWeightGradient)
def lower_weight_gradient(
    builder: Builder, op: ConvWeightGradient, result: Spec, x: Placed, dy: Placed
) -> Placed | None:
    if len(axes := op.axes(x)) > 2:
        return None
    if _suits_phases(builder, op, x, axes):
        return _gradient_by_phases(builder, op, result, x, axes, dy)
    return _weight_gradient(builder, op, result, x, axes, dy)


def _suits_phases(builder: Builder, op: ConvWeightGradient, x: Placed, axes: tuple[Axis, ...]) -> bool:
    is_stem = op.kernel == (7, 7) and op.conv.groups == 1 and x.shape[1] <= 4
    halves = all((axis.stride, axis.dilation) == (2, 1) and axis.size % 2 == 0 and axis.out >= 16 for axis in axes)
    return is_stem and halves and not builder.must_be_direct(op.conv)


def _gradient_by_phases(
    builder: Builder, op: ConvWeightGradient, result: Spec, x: Placed, axes: tuple[Axis, ...], dy: Placed
) -> Placed:
    """With 2x2 pixels as channels, a 7x7 stem at stride 2 is part of a 4x4 at stride 1, which suits Winograd."""
    (images, channels, height, width), filters = x.shape, result.shape[0]
    pairs = plain(builder, reshaped(builder, x, (images, channels, height // 2, 2, width // 2, 2)))
    phases = reshaped(builder, pairs.transposed((0, 1, 3, 5, 2, 4)), (images, 4 * channels, height // 2, width // 2))
    halved = tuple(Axis(axis.size // 2, axis.out, 4, 1, 1, ceil_div(axis.before, 2), 3) for axis in axes)
    whole = _weight_gradient(builder, op, Spec((filters, 4 * channels, 4, 4), x.dtype), phases, halved, dy, 3)
    taps = packed(builder, whole.view((filters, channels, 4, 2, 4, 2), (64 * channels, 64, 4, 32, 1, 16)))
    return taps.view(result.shape, (64 * channels, 64, 8, 1), 8 * (axes[0].before % 2) + axes[1].before % 2)


def _weight_gradient(
    builder: Builder,
    op: ConvWeightGradient,
    result: Spec,
    x: Placed,
    axes: tuple[Axis, ...],
    dy: Placed,
    pairs: int = 0,
) -> Plain:
    """`pairs` asks for that Winograd transform."""
    images, groups, target = x.shape[0], op.conv.groups, Plain.new(result.shape)
    filters, channels, taps = result.shape[0] // groups, result.shape[1], prod(result.shape[2:])
    if depthwise := is_depthwise(groups, channels, filters) and _worth_staging(axes):
        x, groups, filters = one_channel_per_filter(builder, x, groups, channels, filters), 1, groups * filters
    f = Filter(*as_image(axes), Epilogue(filters), Weights(target, groups, filters, channels, taps, 0, 0, 0))
    f.planar = isinstance(x, Plain) and groups == 1 and not (depthwise or pairs) and channels <= 4 and f.suits_stem
    x = packed(builder, x) if f.planar else blocked(builder, groups_in_blocks(builder, x, groups), 1)
    dy = blocked(builder, groups_in_blocks(builder, dy, groups), 1)

    direct = depthwise or f.planar or builder.must_be_direct(op.conv)
    pairs = 0 if direct else pairs or winograd.choose_pairs(f.y, f.x, images, channels, f.blocks)
    algorithm = "depthwise" if depthwise else "stem" if f.planar else "winograd" if pairs else "direct"
    tiling, units = _tiling(algorithm, f, images, channels, pairs)
    tasks = groups * ceil_div(channels, tiling["task_channels"]) * ceil_div(f.blocks, tiling["task_blocks"])
    shards = max(ceil_div(LEAST_TASKS, tasks), min(dy.pixels // MOST_SHARD_PIXELS, 64))
    shards = max(min(shards, units // LEAST_SHARD_UNITS.get(algorithm, 1)), 1)
    shards = 1 << shards.bit_length() - 1  # a power of two suits the usual thread counts
    if algorithm in LEAST_SHARD_UNITS:
        tiling["pass_size"] = even_share(ceil_div(units, shards), tiling["pass_size"])
        if (pieces := builder.lanes // (tasks * shards)) > 1:  # unlike shards, this changes no sum
            tiling["task_blocks"] = ceil_div(tiling["task_blocks"], pieces)
    parts = Plain.new((shards * groups * f.blocks * f.depth * LANES,)) if shards > 1 else None
    parameters = {
        "filter": f.parameters(builder),
        "source": builder.tensor(x),
        "gradient": builder.tensor(dy),
        "parts": builder.slot(parts),
        "target": builder.slot(None if parts else target),
        "filters": filters,
        "pairs": pairs,
        "images": images,
        "groups": groups,
        "shards": shards,
    }
    step = getattr(kernels, f"{algorithm}_gradient")(parameters | tiling)
    builder.emit(step, parts or target, f"{algorithm} {f.y.kernel}x{f.x.kernel} weight gradient", f.flops(images))
    if parts:
        slots = {"parts": builder.slot(parts), "target": builder.slot(target)}
        builder.emit(kernels.unpack(parameters | slots | {"channels": channels, "taps": taps}), target, "unpack")
    return target


def _worth_staging(axes: tuple[Axis, ...]) -> bool:
    """The depthwise kernel copies the image with its padding, which a huge stride or dilation can make vast."""
    padded = prod((axis.out - 1) * axis.stride + axis.span for axis in axes)
    return padded <= 16 * (prod(axis.size for axis in axes) + prod(axis.out * axis.kernel for axis in axes))


def _tiling(algorithm: str, f: Filter, images: int, channels: int, pairs: int) -> tuple[dict[str, int], int]:
    """The kernel's sizes, and how many bands, rows, tiles or pixels the shards share."""
    if algorithm == "depthwise":
        size = even_share(f.y.out, 16384 // (VECTOR_BYTES * f.x.size * f.y.stride) + 2)
        units, task_channels = images * ceil_div(f.y.out, size), channels
        task_blocks = even_share(f.blocks, TASK_FLOATS // (images * f.y.size * f.x.size * LANES))
    elif algorithm == "stem":
        size, units, task_channels, task_blocks = even_share(f.x.out, 128), images * f.y.out, channels, f.blocks
    elif algorithm == "winograd":
        units = images * winograd.tile_count(f.y, f.x, pairs)
        size, task_blocks = PASS_UNITS if channels > LANES else 50, even_share(f.blocks, 16)
        task_channels = even_share(blocks_of(channels), 128 // LANES) * LANES
    else:
        units, taps = images * f.y.out * f.x.out, f.y.kernel * f.x.kernel
        size, task_blocks = PASS_UNITS, even_share(f.blocks, 256 // LANES)
        most = min(L2_BYTES // 4 // (size * taps * VECTOR_BYTES), 320 // LANES)
        task_channels = even_share(blocks_of(channels), most) * LANES
    panel = {"panel_blocks": min(task_blocks, 64 // LANES), "panel_channels": min(task_channels, 64)}
    return {"pass_size": size, "task_channels": task_channels, "task_blocks": task_blocks} | panel, units


@lowers(MaxPoolGradient)
def lower_max_pool_gradient(
    builder: Builder, op: MaxPoolGradient, result: Spec, dy: Placed, x: Placed
) -> Placed | None:
    if len(axes := op.pool.axes(x)) > 2:
        return None
    (y_axis, x_axis), target = as_image(axes), Blocked(x.shape, 1)
    tensors = {"gradient": blocked(builder, dy, 1), "source": blocked(builder, x, 1), "target": target}
    sizes = {"y": y_axis._asdict(), "x": x_axis._asdict(), "images": x.shape[0], "blocks": target.blocks}
    slots: dict[str, Any] = {name: builder.tensor(tensor) for name, tensor in tensors.items()}
    builder.emit(kernels.max_pool_gradient(slots | sizes), target, "max pool gradient")
    return target


@lowers(ParameterUpdate)
def lower_update(
    builder: Builder, op: ParameterUpdate, results: tuple[Spec, ...], *inputs: Placed | None
) -> list[Placed]:
    names = ("parameter", "gradient", "rule", "first", "second")
    tensors = dict.fromkeys(names) | {name: x and packed(builder, x) for name, x in zip(names, inputs)}
    new = {f"new_{name}": tensors[name] and Plain.new(results[0].shape) for name in ("parameter", "first", "second")}
    slots = {name: builder.slot(tensor) for name, tensor in (tensors | new).items()}
    outputs: list[Placed] = [tensor for tensor in new.values() if tensor is not None]
    length = prod(results[0].shape)
    builder.emit(
        kernels.update(slots | {"length": length, "task_length": TASK_FLOATS}), outputs[0], "update", 8 * length
    )
    return outputs
