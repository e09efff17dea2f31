"""Changes of layout, and the copies behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from ..ir import Node
from ..ops import Cast
from ..ops.base import BOOL, FLOAT32, Shape
from .builder import Builder, Deferred
from .isa import LANES, ceil_div, kernels
from .tensors import Blocked, Placed, Plain, packed_strides
from .tiling import TASK_FLOATS, even_share

COPY_RANK = 6
UINT8 = np.dtype(np.uint8)
NATIVE_CASTS = {(FLOAT32, FLOAT32), (UINT8, FLOAT32), (BOOL, FLOAT32), (FLOAT32, BOOL)}


@dataclass
class Unblocking(Deferred):
    source: Blocked

    def emit(self, builder: Builder, target: Plain) -> None:
        copy(builder, self.source, target)


def plain(builder: Builder, x: Placed) -> Plain:
    if isinstance(x, Plain):
        return x
    assert isinstance(x, Blocked)
    if x.twin is None:
        builder.settle(x)
        if x.pixels == 1:  # both layouts are then the same
            return Plain(x.shape, FLOAT32, x.buffer, packed_strides(x.shape), x.offset)
        x.twin = builder.defer(Unblocking(x), Plain.new(x.shape))
        x.twin.exclusive = False
    assert isinstance(x.twin, Plain)
    return x.twin


def packed(builder: Builder, x: Placed) -> Plain:
    """Plain and in C order."""
    x = plain(builder, x)
    if x.is_packed:
        return x
    copy(builder, x, result := Plain.new(x.shape, x.dtype))
    return result


def blocked(builder: Builder, x: Placed, axis: int) -> Blocked:
    for candidate in (x, x.twin):
        if isinstance(candidate, Blocked) and candidate.axis == axis:
            return candidate
    source, result = plain(builder, x), Blocked(x.shape, axis)
    if source.value is not None and result.pixels == 1:
        vector = Plain.constant(builder.derive(padded_vector, source.value, source.size))
        return Blocked(x.shape, axis, vector.buffer)
    if result.pixels == 1 and result.channels % LANES == 0 and source.is_packed:
        builder.settle(source)
        return Blocked(x.shape, axis, source.buffer, source.offset)
    if not _relayout(builder, source, result, to_blocked=True):
        _relayout(builder, packed(builder, source), result, to_blocked=True)
    if source.buffer.array is None:
        source.twin, result.exclusive = result, False
    return result


def padded_vector(values: np.ndarray, channels: int) -> np.ndarray:
    """One value per channel, or one for all, as whole blocks."""
    vector = np.zeros(ceil_div(channels, LANES) * LANES, np.float32)
    vector[:channels] = values.reshape(-1)
    return vector


def reshaped(builder: Builder, x: Placed, shape: Shape) -> Placed:
    if shape == x.shape:
        return x
    if x.value is not None:
        return Plain.constant(builder.derive(np.reshape, x.value, shape))
    if isinstance(x, Blocked):
        before = prod(x.shape[: x.axis])
        for axis, size in enumerate(shape):
            if size == x.channels and prod(shape[:axis]) == before:
                return x.relabelled(shape, axis)
    x = plain(builder, x)
    if (strides := _strides_in_place(x, shape)) is not None:
        return x.view(shape, strides)
    return _shuffled_channels(builder, x, shape) or packed(builder, x).view(shape, packed_strides(shape))


def _strides_in_place(x: Plain, shape: Shape) -> Shape | None:
    """Strides that give `x` a new shape without a copy, if there are any."""
    runs = merged_axes(x.shape, [x.strides])
    strides, left, step = [], 1, 1
    for size in reversed(shape):
        if left == 1 and runs:
            left, (step,) = runs.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


def _shuffled_channels(builder: Builder, x: Plain, shape: Shape) -> Blocked | None:
    """A channel shuffle is exported as reshape, transpose, reshape. Done on lanes, it never leaves the layout."""
    work = x.buffer.deferred
    if not isinstance(work, Unblocking) or work.source.shape != shape or work.source.axis != 1 or len(shape) < 3:
        return None
    area, spatial = prod(shape[2:]), len(x.shape) - len(shape) + 2
    if x.shape[:1] + x.shape[spatial:] != shape[:1] + shape[2:] or x.step_over(spatial, len(x.shape)) != 1:
        return None
    if x.offset or (shape[0] > 1 and x.strides[0] != shape[1] * area):
        return None
    axes = [(size, stride) for size, stride in zip(x.shape[1:spatial], x.strides[1:spatial]) if size > 1]
    if any(stride <= 0 or stride % area for _, stride in axes):
        return None
    order = [0]
    for size, stride in axes:
        order = [channel + i * stride // area for channel in order for i in range(size)]
    return select_channels(builder, work.source, tuple(order))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, Shape]]:
    """The fewest loops, as (size, each operand's step), that walk `shape` in C order."""
    loops: list[tuple[int, Shape]] = []
    for size, steps in zip(shape, zip(*strides)):
        if size == 1:
            continue
        if loops and loops[-1][1] == tuple([step * size for step in steps]):
            size *= loops.pop()[0]
        loops.append((size, steps))
    return loops


def copy(builder: Builder, source: Placed, target: Plain) -> None:
    """`target` is a packed array or a box within one. Their types may differ."""
    if isinstance(source, Blocked) and target.dtype == FLOAT32 and _relayout(builder, target, source, to_blocked=False):
        return
    source = plain(builder, source)
    loops = merged_axes(source.shape, [source.strides, target.strides])
    if not loops or loops[-1][1][1] != 1:
        loops.append((1, (1, 1)))
    if (source.dtype, target.dtype) not in NATIVE_CASTS or len(loops) > COPY_RANK:
        builder.host(Node(Cast(target.dtype), (), (), builder.name), [source], [target])
        return
    *outer, (columns, column_steps) = loops
    if outer:  # rows are the axis along which the source is contiguous, or else a long one
        rows_axis = max(range(len(outer)), key=lambda i: (outer[i][1][0] == 1, min(outer[i][0], 64), i))
        outer.append(outer.pop(rows_axis))
    loops = [(1, (0, 0))] * (COPY_RANK - 1 - len(outer)) + outer + [(columns, column_steps)]
    rows = loops[-2][0]
    task_columns = even_share(columns, TASK_FLOATS // (1 if column_steps[0] == 1 else min(rows, 64)), LANES)
    parameters = {
        "source": builder.slot(source),
        "target": builder.slot(target),
        "from_bytes": source.dtype != FLOAT32,
        "to_booleans": target.dtype == BOOL,
        "sizes": [size for size, _ in loops],
        "source_steps": [steps[0] for _, steps in loops],
        "target_steps": [steps[1] for _, steps in loops],
        "task_rows": even_share(rows, TASK_FLOATS // task_columns, LANES if column_steps[0] != 1 else 1),
        "task_columns": task_columns,
    }
    builder.emit(kernels.copy(parameters), target, "copy")


def fill(builder: Builder, target: Plain, value: float) -> None:
    if target.size:
        copy(builder, Plain.constant(np.full(1, value, FLOAT32)).view(target.shape, (0,) * len(target.shape)), target)


def _relayout(builder: Builder, flat: Plain, tensor: Blocked, to_blocked: bool) -> bool:
    """False if the plain side's strides do not suit the kernel."""
    axis, rank = tensor.axis, len(tensor.shape)
    images, pixels = prod(tensor.shape[:axis]), prod(tensor.shape[axis + 1 :])
    image_step, pixel_step = flat.step_over(0, axis), flat.step_over(axis + 1, rank)
    channel_step = flat.step_over(axis, axis + 1)
    if pixels == 1:
        images, pixels, image_step, pixel_step = 1, images, 0, image_step
    if image_step is None or pixel_step is None or 1 not in (channel_step, pixel_step):
        return False
    task_pixels = even_share(tensor.pixels, max(TASK_FLOATS // tensor.channels, 256), LANES)
    parameters = {
        "blocked": builder.tensor(tensor),
        "plain": builder.slot(flat),
        "to_blocked": to_blocked,
        "images": images,
        "channels": tensor.channels,
        "pixels": pixels,
        "image_step": image_step,
        "channel_step": channel_step,
        "pixel_step": pixel_step,
        "task_blocks": even_share(tensor.blocks, 2 * TASK_FLOATS // (task_pixels * LANES)),
        "task_pixels": task_pixels,
    }
    builder.emit(
        kernels.relayout(parameters), tensor if to_blocked else flat, "to blocked" if to_blocked else "to plain"
    )
    return True


def select_channels(builder: Builder, x: Blocked, order: Sequence[int]) -> Blocked:
    """The channels `order` of `x`, where -1 leaves one undefined. `order` is a range or a tuple."""
    shape = x.with_channels(len(order))
    if isinstance(order, range) and order.step == 1 and order.start % LANES == 0:
        return Blocked(shape, x.axis, x.buffer, x.offset + order.start // LANES * x.plane * 4)
    move_channels(builder, x, order, result := Blocked(shape, x.axis), 0)
    return result


def move_channels(builder: Builder, source: Blocked, order: Sequence[int], target: Blocked, first: int) -> None:
    """Write the channels `order` of `source` to `target`, from its channel `first` on."""
    moves = _moves(order, first)
    parameters = {
        "source": builder.tensor(source),
        "target": builder.tensor(target),
        "moves": builder.array(moves),
        "count": len(moves),
        "pixels": source.pixels,
        "task_pixels": even_share(source.pixels, min(max(TASK_FLOATS // len(order), 32), 256)),
    }
    builder.emit(kernels.shuffle(parameters), target, "move channels")


@lru_cache(256)
def _moves(order: Sequence[int], first: int) -> np.ndarray:
    moves: dict[tuple[int, int], list[int]] = {}
    for to, channel in enumerate(order, first):
        if channel >= 0:
            moves.setdefault((to // LANES, channel // LANES), [-1] * LANES)[to % LANES] = channel % LANES
    return np.array([(*blocks, *lanes) for blocks, lanes in moves.items()], np.int32)
