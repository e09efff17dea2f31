"""Lowers operators that only move data: to views and addressing where possible, else to copies."""

from ..ops import BlockShuffle, Concat, Expand, Gather, Reshaping, Slice, Spec, Split, Transpose
from ..ops.base import FLOAT32, Shape
from .band import PICK
from .builder import Builder
from .elementwise import combine
from .isa import LANES
from .layout import blocked, copy, move_channels, plain, reshaped, select_channels
from .lowering import lowers
from .resampling import MOST_TAPS, picking, resample
from .tensors import ARENA, Blocked, Placed, Plain


@lowers(Reshaping, any_dtype=True)
def lower_reshape(builder: Builder, op: Reshaping, result: Spec, x: Placed, *_: Placed | None) -> Placed:
    return reshaped(builder, x, result.shape)


def transposed(builder: Builder, x: Placed, order: Shape) -> Placed:
    if isinstance(x, Blocked):
        others = [axis for axis in order if axis != x.axis and x.shape[axis] > 1]
        if others == sorted(others):
            return x.relabelled(tuple(x.shape[axis] for axis in order), order.index(x.axis))
    return plain(builder, x).transposed(order)


@lowers(Transpose, any_dtype=True)
def lower_transpose(builder: Builder, op: Transpose, result: Spec, x: Placed) -> Placed:
    return transposed(builder, x, op.order(len(x.shape)))


@lowers(BlockShuffle, any_dtype=True)
def lower_block_shuffle(builder: Builder, op: BlockShuffle, result: Spec, x: Placed) -> Placed:
    shape, order = op.steps(x.shape)
    return reshaped(builder, transposed(builder, reshaped(builder, x, shape), order), result.shape)


@lowers(Expand, any_dtype=True)
def lower_expand(builder: Builder, op: Expand, result: Spec, x: Placed, _: Placed) -> Placed:
    if x.shape == result.shape:
        return x
    if isinstance(x, Blocked) and (spread := combine(builder, "unary", [x], result.shape)):
        return spread
    source = plain(builder, x)
    return source.view(result.shape, source.broadcast_strides(len(result.shape)))


def _sliced(builder: Builder, x: Placed, ranges: dict[int, range]) -> Placed:
    ranges = {axis: taken for axis, taken in ranges.items() if taken != range(x.shape[axis])}
    if isinstance(x, Blocked) and (x.channels >= LANES or ranges.keys() <= {x.axis}):
        if x.axis in ranges:
            x = select_channels(builder, x, ranges.pop(x.axis))
        return resample(builder, x, {axis: picking(taken) for axis, taken in ranges.items()}, PICK, 0.0, "slice")
    source = plain(builder, x)
    taken = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    strides = tuple(stride * part.step for stride, part in zip(source.strides, taken))
    return source.view(tuple(map(len, taken)), strides, sum(s * part.start for s, part in zip(source.strides, taken)))


@lowers(Slice, any_dtype=True)
def lower_slice(builder: Builder, op: Slice, result: Spec, x: Placed, *operands: Placed) -> Placed:
    return _sliced(builder, x, dict(enumerate(op.ranges(x, *operands))))


@lowers(Split, any_dtype=True)
def lower_split(builder: Builder, op: Split, results: tuple[Spec, ...], x: Placed, *_: Placed | None) -> list[Placed]:
    axis, start, parts = op.axis % len(x.shape), 0, []
    for result in results:
        parts.append(_sliced(builder, x, {axis: range(start, start := start + result.shape[axis])}))
    return parts


@lowers(Gather, any_dtype=True)
def lower_gather(builder: Builder, op: Gather, result: Spec, x: Placed, indices: Placed) -> Placed | None:
    if indices.value is None:
        return None
    axis = op.axis % len(x.shape)
    order = tuple(index % x.shape[axis] for index in indices.ints())
    if len(order) == 1:
        return reshaped(builder, _sliced(builder, x, {axis: range(order[0], order[0] + 1)}), result.shape)
    if isinstance(x, Blocked) and x.axis == axis:
        return reshaped(builder, select_channels(builder, x, order), result.shape)
    if isinstance(x, Blocked) and max(len(order), x.shape[axis]) <= MOST_TAPS:
        return reshaped(builder, resample(builder, x, {axis: picking(order)}, PICK, 0.0, "gather"), result.shape)
    return None


@lowers(Concat)
def lower_concat(builder: Builder, op: Concat, result: Spec, *parts: Placed) -> Placed:
    axis = op.axis % len(result.shape)
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, Blocked) and part.axis == axis for part in parts):
        return join_channels(builder, [blocked(builder, part, axis) for part in parts], Blocked(result.shape, axis))
    target, start = Plain.new(result.shape, FLOAT32), 0
    for part in parts:
        copy(builder, part, target.view(part.shape, target.strides, start * target.strides[axis]))
        start += part.shape[axis]
    return target


def join_channels(builder: Builder, parts: list[Blocked], target: Blocked) -> Blocked:
    """A part that has a buffer to itself is not copied: that buffer becomes its place in the target."""
    runs: list[Blocked] = []  # parts that already lie side by side count as one
    for part in parts:
        builder.settle(part)
        root, within = part.buffer.root()
        run = Blocked(part.shape, part.axis, root, within + part.offset)
        last = runs[-1] if runs and runs[-1].buffer is root and runs[-1].channels % LANES == 0 else None
        if last and last.offset + last.blocks * last.plane * 4 == run.offset:
            run = Blocked(part.with_channels(runs.pop().channels + part.channels), part.axis, root, last.offset)
        runs.append(run)
    first = 0
    for run in runs:
        buffer = run.buffer
        if first % LANES == 0 and buffer.channels == run.channels and buffer.base == ARENA and buffer.parent is None:
            buffer.parent, buffer.offset = target.buffer, first // LANES * target.plane * 4
            target.buffer.writers += buffer.writers
        else:
            move_channels(builder, run, range(run.channels), target, first)
        first += run.channels
    return target
