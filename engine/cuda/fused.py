"""Generated kernels: a formula for each element of a shape, whose results are stored or summed for each channel.

Sizes and strides are arguments, so a new shape seldom compiles anything.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import prod
from string import Template
from typing import Any, NamedTuple

import numpy as np

from ..cache import RecentlyUsed
from ..ops.base import FLOAT32, Array, Shape
from .expressions import Formula, Read, View
from .layout import channels_last, inverse
from .runtime import ALIGNMENT, THREADS_PER_BLOCK, Gpu, source_of

LANES = ALIGNMENT // FLOAT32.itemsize
MOST_SUMS = 32  # each takes a row of a block's threads
MOST_WIDE_SUMS = 12  # of LANES each, within 48 KB of shared memory
BLOCKS = 1024  # enough to fill a GPU
SHORT_SUM = 40  # rows for each thread that take no longer than a second launch
LARGEST_INT = 1 << 30  # leaves room for the rows past a block's last


class Tiling(NamedTuple):
    """The leading fields of `Arguments` in fused.cu."""

    columns: int
    rows: int  # in one group
    width: int
    height: int
    tiles: int
    shares: int
    each: int  # rows for one thread


class Launch(NamedTuple):
    kernel: Callable[..., None]
    grid: Shape
    block: Shape
    arguments: np.ndarray
    stored: Shape  # the shape of a result in memory
    axes: Shape | None  # the transpose that gives a result the operators' axes


class FusedKernel:
    """With `groups`, which is 1 or the batch size, it gives the sums as one array [group, result, channel]."""

    def __init__(self, gpu: Gpu, formula: Formula, shape: Shape, groups: int = 0) -> None:
        self._gpu, self._formula, self._shape, self._groups = gpu, formula, shape, groups
        self._launches: RecentlyUsed[Launch] = RecentlyUsed(8)

    def __call__(self, *arrays: Array) -> Any:
        key = tuple([(x.strides, x.data.ptr % ALIGNMENT) for x in arrays])
        kernel, grid, block, arguments, stored, axes = self._launches.get(key) or self._prepared(key, arrays)
        if self._groups:
            kernel(grid, block, (arguments, *arrays, sums := self._gpu.empty(stored)))
            return summed_rows(self._gpu, sums).reshape(self._groups, -1, self._shape[1])
        results = [self._gpu.empty(stored) for _ in self._formula.results]
        kernel(grid, block, (arguments, *arrays, *results))
        return tuple([y.transpose(axes) for y in results] if axes else results)

    def _prepared(self, key: Hashable, arrays: Sequence[Array]) -> Launch:
        formula, shape, groups = self._formula, self._shape, self._groups
        strides = [_strides(read, arrays[read.source], len(shape)) for read in formula.reads]
        has_taps = any(read.tap for read in formula.reads)
        order = channels_last(len(shape)) if groups or has_taps else _order(shape, strides)
        sizes, strides = [shape[axis] for axis in order], [[each[axis] for axis in order] for each in strides]
        if not has_taps:
            sizes, strides = _merged(sizes, strides, keeps_last=groups > 0)
        sums = len(formula.results) if groups else 0
        lanes = LANES if sizes[-1] % LANES == 0 and sums <= MOST_WIDE_SUMS else 1
        tiling = _tiling(sizes[-1], prod(sizes[:-1]), lanes, groups)
        reach = max(sum(abs(step) * size for step, size in zip(x.strides, x.shape)) // x.itemsize for x in arrays)
        size_type = np.int32 if max(reach, prod(shape) * max(sums, 1)) < LARGEST_INT else np.int64

        writer = _Writer(formula, sizes, lanes, sums)
        for index, read in enumerate(formula.reads):
            writer.load(index, arrays[read.source], strides[index])
        name = f"fused_{'window' if has_taps else 'elements'}{'_sums' if groups else ''}"  # for profilers
        kernel = self._gpu.compiled(writer.source(name, len(arrays), size_type, 1 if has_taps else 4), name)
        arguments = _packed([*tiling, *(writer.sizes or [0])], size_type, formula.numbers or (0.0,))
        grid, block = (max(groups, 1) * tiling.shares * tiling.tiles,), (tiling.width * tiling.height,)
        stored = (groups, tiling.shares, sums * shape[1]) if groups else tuple(shape[axis] for axis in order)
        axes = None if list(order) == sorted(order) else inverse(order)
        return self._launches.put(key, Launch(kernel, grid, block, arguments, stored, axes))


def summed_rows(gpu: Gpu, x: Array) -> Array:
    """[outer, rows, inner] -> [outer, 1, inner], added up as a tree that the shape fixes."""
    return x if x.shape[1] == 1 else _row_summer(gpu, *x.shape)(x)


@lru_cache(256)
def _row_summer(gpu: Gpu, outer: int, rows: int, inner: int) -> FusedKernel:
    formula = Formula((Read(0, View((0, 2, 1))),), (), (), ("x0.at[lane]",))
    return FusedKernel(gpu, formula, (outer, inner, rows), outer)


def _strides(read: Read, x: Array, rank: int) -> list[int]:
    """In elements, and 0 along the axes that broadcast."""
    own = [0 if axis is None or x.shape[axis] == 1 else x.strides[axis] // x.itemsize for axis in read.view.axes]
    return [0] * (rank - len(own)) + own


def _order(shape: Shape, strides: Sequence[Sequence[int]]) -> Shape:
    """That of an operand's memory. Any other goes before the plain one, so that channels-last lasts."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    for each in strides:
        order = sorted(long, key=lambda axis: -abs(each[axis]))
        if order != long and all(each[axis] for axis in long):
            return *(axis for axis in range(len(shape)) if axis not in long), *order
    return tuple(range(len(shape)))


def _merged(sizes: Sequence[int], strides: Sequence[Sequence[int]], keeps_last: bool) -> tuple[list, list[list]]:
    """The same walk over the fewest axes, but at least one."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(sizes):
        steps, is_kept = [each[axis] for each in strides], keeps_last and axis == len(sizes) - 1
        if axes and not is_kept and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1 or is_kept:
            axes.append((size, steps))
    axes = axes or [(1, [0] * len(strides))]
    return [size for size, _ in axes], [list(each) for each in zip(*(steps for _, steps in axes))]


def _tiling(columns: int, all_rows: int, lanes: int, groups: int) -> Tiling:
    rows, threads = all_rows // max(groups, 1), columns // lanes
    widest = THREADS_PER_BLOCK // MOST_SUMS if groups else max(THREADS_PER_BLOCK // rows, 32)
    width = -(-threads // (tiles := -(-threads // widest)))
    height = THREADS_PER_BLOCK // width
    filling, whole = all_rows * tiles // (height * BLOCKS), -(-rows // height)
    each = min(max(filling, 8), 256) if groups else min(max(filling // 2, 1), 8)
    if groups and whole <= SHORT_SUM:
        each = whole
    return Tiling(columns, rows, width, height, tiles, -(-whole // each), each)


def _packed(sizes: Sequence[int], size_type: type, numbers: Sequence[float]) -> np.ndarray:
    """An array of one structure, which CuPy passes by value."""
    layout = np.dtype([("sizes", size_type, len(sizes)), ("numbers", FLOAT32, len(numbers))], align=True)
    with np.errstate(over="ignore"):
        return np.array([(sizes, numbers)], layout)


class _Writer:
    """The source of one kernel, for a walk over axes of `extents`, of which the last are the columns."""

    def __init__(self, formula: Formula, extents: Sequence[int], lanes: int, sums: int) -> None:
        self._formula, self._lanes, self._sums = formula, lanes, sums
        self.sizes: list[int] = []
        self._names: dict[Hashable, str] = {}
        self._before: list[str] = []
        self._within: list[str] = []
        rest = "row"
        for axis in reversed(range(len(extents) - 1)):
            size = self._size(axis, extents[axis]) if axis else ""
            self._within.append(f"[[maybe_unused]] const Size c{axis} = {rest}{size and ' % '}{size};")
            rest += f" / {size}"

    def _size(self, meaning: Hashable, value: int) -> str:
        """An argument. One meaning has one name, so the compiler sees what the taps of a window share."""
        if meaning not in self._names:
            self._names[meaning] = f"a.sizes[{len(self.sizes)}]"
            self.sizes.append(value)
        return self._names[meaning]

    def load(self, index: int, x: Array, strides: Sequence[int]) -> None:
        source, view, tap = self._formula.reads[index]
        *steps, column_step = strides
        places = [f"c{axis}" for axis in range(len(steps))]
        if tap:
            for axis, (window, position) in enumerate(zip(tap.axes, tap.position), 1):
                size = self._size((tap.axes, axis), window.size)
                frame = f"Axis{{{size}, 0, 0, {window.stride}, {window.dilation}, {window.before}}}"
                places[axis] = f"{frame}.source(c{axis}, {position}, {int(tap.transposed)})"

        def stride(axis: int) -> str:
            return self._size((source, view.axes, axis), strides[axis])

        start = sum(x.strides[axis] // x.itemsize * position for axis, position in view.fixed)
        terms = [f"{place} * {stride(axis)}" for axis, place in enumerate(places) if steps[axis]]
        address = " + ".join([f"p{source}", *([self._size((source, view), start)] if view.fixed else []), *terms])
        is_aligned = not any(offset % self._lanes for offset in (x.data.ptr // x.itemsize, start, *steps))
        if column_step == 0:
            value = f"filled(*({address}))"
        elif column_step == 1 and is_aligned:
            value = f"*(const Lanes*)({address} + column)"
        else:
            value = f"gathered({address} + column * {stride(-1)}, {stride(-1)})"
        if tap:
            value = f"{places[1]} >= 0 && {places[2]} >= 0 ? {value} : filled(a.numbers[{tap.fill}])"
        (self._within if tap or terms else self._before).append(f"const Lanes x{index} = {value};")

    def source(self, name: str, operands: int, size_type: type, unroll: int) -> str:
        results = list(enumerate(self._formula.results))
        targets = range(1 if self._sums else len(results))
        pointers = [f"const float* __restrict__ p{index}" for index in range(operands)]
        pointers += [f"float* __restrict__ y{index}" for index in targets]
        if self._sums:
            declared, stores = [], []
            ends = [f"sums[{index}].at[lane] += {value};" for index, value in results]
        else:
            declared = [f"Lanes r{index};" for index in targets]
            stores = [f"*(Lanes*)(y{index} + row * a.columns + column) = r{index};" for index in targets]
            ends = [f"r{index}.at[lane] = {value};" for index, value in results]
        within = [*self._within, *declared, "EACH_LANE {", *self._formula.lines, *ends, "}", *stores]
        return Template(source_of("fused.cu", size_type)).substitute(
            name=name,
            lanes=self._lanes,
            sums=self._sums,
            threads=THREADS_PER_BLOCK,
            sizes=max(len(self.sizes), 1),
            numbers=max(len(self._formula.numbers), 1),
            pointers=", ".join(pointers),
            before="\n".join(self._before),
            unroll=unroll,
            within="\n".join(within),
        )
