"""Lowers pooling, resizing and padding: all are tables of taps per axis."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod

import numpy as np

from ..cache import RecentlyUsed
from ..ops import AdaptivePool, Adjoint, AveragePool, Axis, MaxPool, Pad, Resize, Spec
from ..ops.tables import Tabulated
from ..ops.window import pointwise_axis
from .band import MAXIMUM, PICK, RESAMPLE, WEIGHTED, Band, Resampling, Taps, band_source
from .builder import Builder
from .dense import Dense
from .epilogue import Epilogue
from .filters import Filter
from .isa import LANES
from .layout import blocked
from .lowering import lowers
from .reductions import reduce_pixels
from .tensors import Blocked, Placed

MOST_TAPS = 1 << 26  # in one table; also keeps indices within int32
TABLE_BYTES_PER_PLACE = 32 << 10  # in the cache of tables: those of a long signal are as large as the signal


def resample(builder: Builder, x: Blocked, tables: dict[int, Taps], blend: int, fill: float, label: str) -> Blocked:
    """Apply a table to each of some axes: the last two spatial ones together, any other on its own."""
    spatial = [axis for axis in range(len(x.shape)) if axis != x.axis]
    last_two = spatial[-2:] if len(spatial) > 2 else spatial[-1:]
    passes = [[axis] for axis in spatial if axis in tables and axis not in last_two]
    for axes in passes + [last_two] * any(axis in tables for axis in last_two):
        if axes is last_two:
            height, width = [1, *(x.shape[axis] for axis in axes)][-2:]
            y_taps, x_taps = [None, *map(tables.get, axes)][-2:]
        else:
            height, width = x.shape[axes[0]], prod(x.shape[axis] for axis in spatial if axis > axes[0])
            y_taps, x_taps = tables[axes[0]], None
        resampling = Resampling(blend, fill, y_taps or _identity(height), x_taps or _identity(width), label)
        sides = (Axis(size, len(taps.indices), 1, 1, 1, 0, 0) for size, taps in zip((height, width), resampling[2:4]))
        y_axis, x_axis = sides
        builder.settle(x)
        work = Band(RESAMPLE, Filter(y_axis, x_axis, Epilogue(x.channels)), x.pixels // (height * width), x, resampling)
        shape = [len(tables[axis].indices) if axis in axes and axis in tables else n for axis, n in enumerate(x.shape)]
        x = builder.defer(work, Blocked(tuple(shape), x.axis))
    return x


@lru_cache(64)
def _identity(size: int) -> Taps:
    return Taps(np.arange(size, dtype=np.int32)[:, None], np.ones((size, 1), np.float32))


_recent_tables: RecentlyUsed[dict[int, Taps]] = RecentlyUsed(256)


def _convert_table(indices: np.ndarray, weights: np.ndarray | None, is_average: bool) -> Taps:
    """An average divides a plain sum, so that the mean of ones is 1, unless its reciprocals are exact."""
    indices = indices.astype(np.int32, "C")
    if weights is None:
        return Taps(indices)
    if is_average and (np.frexp(weights[:, 0])[0] != 0.5).any():
        return Taps(indices, np.ones(weights.shape, np.float32), np.rint(1 / weights[:, 0]).astype(np.float32))
    return Taps(indices, weights.astype(np.float32, "C"))


def _tables(op: Tabulated, x: Placed, *operands: Placed | None) -> dict[int, Taps]:
    static = (operands[index - 1] for index in op.static_inputs if index <= len(operands))
    key = op, x.shape, *(operand and tuple(operand.floats()) for operand in static)
    if (tables := _recent_tables.get(key)) is None:
        is_average = isinstance(op, AveragePool) or (isinstance(op, AdaptivePool) and op.kind == "average")
        tables = {
            axis: _convert_table(*table, is_average)
            for axis, table in enumerate(op.taps(x, *operands))
            if table is not None
        }
        nbytes = sum(part.nbytes for taps in tables.values() for part in taps if part is not None)
        _recent_tables.put(key, tables, 1 + nbytes // TABLE_BYTES_PER_PLACE)
    return tables


@lowers(MaxPool, AveragePool)
def lower_pool(builder: Builder, op: MaxPool | AveragePool, result: Spec, x: Placed) -> Placed | None:
    axes, is_max = op.axes(x), isinstance(op, MaxPool)
    if any(max(axis.size, axis.out * axis.kernel) > MOST_TAPS for axis in axes):
        return None
    if all(axis.kernel == axis.size and axis.out == axis.dilation == 1 and not axis.before for axis in axes):
        return reduce_pixels(builder, blocked(builder, x, 1), "max" if is_max else "mean", result.shape, 1)
    work, target = x.buffer.deferred, Blocked(result.shape, 1)
    if is_max and isinstance(work, Dense) and isinstance(x, Blocked) and work.take_pooling(x, axes, target):
        builder.settle(x)
        return target
    tables = _tables(op, x)
    blend, fill, label = (MAXIMUM, -inf, "max pool") if is_max else (WEIGHTED, 0.0, "average pool")
    if len(axes) != 2:
        # An axis that the window leaves alone needs no pass, and fills the lanes better than a few channels do.
        idle = [place for place, axis in enumerate(axes, 2) if axis.is_pointwise]
        across = max(1, *idle, key=x.shape.__getitem__) if idle and 2 * x.shape[1] <= LANES else 1
        tables = {place: taps for place, taps in tables.items() if place not in idle}
        return resample(builder, blocked(builder, x, across), tables, blend, fill, label)
    if not is_max and isinstance(work, Dense) and x.exclusive and work.commutes_with_averaging(x, axes):
        assert isinstance(work.source, Blocked)
        source = work.source.relabelled((x.shape[0], work.source.channels, *x.shape[2:]), 1)
        builder.settle(averaged := resample(builder, source, tables, blend, fill, label))
        work.source, work.images, x.buffer.deferred = averaged, x.shape[0], None
        work.filter.y, work.filter.x = (pointwise_axis(axis.out) for axis in axes)
        return builder.defer(work, target)
    # Unlike a table, a window tells which rows a band reads, so the layer before can be its producer.
    resampling = Resampling(blend, fill, tables[2], tables[3], label)
    band = Band(
        RESAMPLE,
        Filter(axes[0], axes[1], Epilogue(x.shape[1])),
        x.shape[0],
        band_source(builder, x, axes[0].size, axes[1].size),
        resampling,
    )
    return builder.defer(band, target)


@lowers(AdaptivePool, Resize, Adjoint)
def lower_tabulated(
    builder: Builder, op: Tabulated, result: Spec, x: Placed, *operands: Placed | None
) -> Placed | None:
    if max((*x.shape, *result.shape), default=0) > MOST_TAPS:
        return None
    blend, fill = WEIGHTED, 0.0
    if isinstance(op, AdaptivePool):
        is_max = op.kind == "max"
        if prod(result.shape[2:]) == 1:
            return reduce_pixels(builder, blocked(builder, x, 1), "max" if is_max else "mean", result.shape, 1)
        blend, fill = (MAXIMUM, -inf) if is_max else (WEIGHTED, 0.0)
    elif isinstance(op, Pad) and (value := (*operands, None)[1]):
        if value.value is None:
            return None
        fill = value.item()
    if not (tables := _tables(op, x, *operands)):
        return x
    if any(taps.weights is None for taps in tables.values()):
        blend = PICK
    # Whichever axis is left alone serves as the channels.
    candidates = [x.axis] if isinstance(x, Blocked) else []
    for axis in (*candidates, 1, len(x.shape) - 1, 0):
        if axis < len(x.shape) and axis not in tables:
            return resample(builder, blocked(builder, x, axis), tables, blend, fill, op.label)
    return None


def picking(indices: np.ndarray | Sequence[int]) -> Taps:
    return Taps(np.asarray(indices, np.int32)[:, None])
