"""Pooling."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, ShapeError
from .base import (
    INT64,
    NUMBERS,
    Array,
    Gradients,
    Op,
    Spec,
    Term,
    along,
    check_choice,
    check_least_rank,
    check_types,
    checked_shape,
)
from .indexing import Gather
from .reduce import lowest
from .tables import Tabulated, Taps, averaging
from .window import Axis, Window, check_extents

KINDS = ("max", "average")


class WindowPool(Tabulated):
    """x [N, C, *sizes]."""

    kernel: tuple[int, ...]
    window: Window = Window()

    def __post_init__(self) -> None:
        check_extents("kernel sizes", self.kernel, 1)
        if not self.kernel:
            raise ArgumentError("the kernel needs at least one axis")

    def axes(self, x: Spec) -> tuple[Axis, ...]:
        return self.window.resolve(x.shape[2:], self.kernel)

    def taps(self, x: Spec, count_padding: bool = False) -> list[Taps | None]:
        """With the weights of an average."""
        tables: list[Taps | None] = [None, None]
        for axis in self.axes(x):
            starts = np.arange(axis.out)[:, None] * axis.stride - axis.before
            positions = starts + np.arange(axis.kernel) * axis.dilation
            inside = (positions >= 0) & (positions < axis.size)
            tables.append(averaging(positions, inside, positions < axis.size + axis.after if count_padding else inside))
        return tables

    def pooled(self, x: Spec, kinds: str) -> Spec:
        check_types(kinds, x)
        axes = self.axes(x)
        if any(max(axis.before, axis.after) >= axis.span for axis in axes):
            raise ShapeError(f"padding {self.window.pads} must be smaller than the window {self.kernel}")
        return Spec(checked_shape((*x.shape[:2], *(axis.out for axis in axes))), x.dtype)


class MaxPool(WindowPool):
    def infer(self, x: Spec) -> Spec:
        return self.pooled(x, NUMBERS)

    def reference(self, xp: Any, x: Array) -> Array:
        for dimension, axis in enumerate(self.axes(x), 2):
            x = _combine_taps(xp, xp.maximum, lowest(x.dtype), x, dimension, axis)
        return x

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        from .backward import MaxPoolGradient  # which is built on this module

        return (dy.apply(MaxPoolGradient(self), x),)


class AveragePool(WindowPool):
    """What ceil mode adds beyond the padding never counts."""

    count_include_pad: bool = False

    def infer(self, x: Spec) -> Spec:
        return self.pooled(x, "f")

    def taps(self, x: Spec, *_: Any) -> list[Taps | None]:
        return super().taps(x, self.count_include_pad)

    def reference(self, xp: Any, x: Array) -> Array:
        for dimension, axis in enumerate(self.axes(x), 2):
            low, high = (-axis.before, axis.size + axis.after) if self.count_include_pad else (0, axis.size)
            starts = xp.arange(axis.out) * axis.stride - axis.before
            first, end = (xp.clip(-((starts - edge) // axis.dilation), 0, axis.kernel) for edge in (low, high))
            counts = xp.maximum(end - first, 1).astype(x.dtype)
            x = _combine_taps(xp, xp.add, 0, x, dimension, axis) / along(counts, dimension, x.ndim)
        return x


class MaxPoolWithIndices(WindowPool):
    """Also gives each maximum's position in the flattened input; the first, if there are several."""

    column_major: bool = False  # the order in which the spatial axes are flattened

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        y = self.pooled(x, NUMBERS)
        return y, Spec(y.shape, INT64)

    def reference(self, xp: Any, x: Array) -> tuple[Array, Array]:
        sizes = x.shape[2:]
        planes = xp.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *(1,) * len(sizes))
        indices = planes * prod(sizes) + xp.arange(prod(sizes)).reshape(sizes, order="F" if self.column_major else "C")
        for dimension, axis in reversed(list(enumerate(self.axes(x), 2))):
            shape = (*x.shape[:dimension], axis.out, *x.shape[dimension + 1 :])
            best, where = xp.full(shape, lowest(x.dtype), x.dtype), xp.full(shape, -1, INT64)
            for source, target in _overlaps(dimension, axis):
                better = (x[source] > best[target]) | (where[target] < 0) | (x[source] != x[source])
                xp.copyto(best[target], x[source], where=better)
                xp.copyto(where[target], indices[source], where=better)
            x, indices = best, where
        return x, indices

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        return MaxPool(self.kernel, self.window).gradient(dy[0], y[0], x)


class AdaptivePool(Tabulated):
    """Output `o` of `n` covers inputs floor(o * size / n) up to ceil((o + 1) * size / n). None keeps a size."""

    kind: str
    sizes: tuple[int | None, ...]

    def __post_init__(self) -> None:
        check_choice("the kind of pooling", self.kind, KINDS)
        check_extents("output sizes", tuple(size for size in self.sizes if size is not None), 1)

    def infer(self, x: Spec) -> Spec:
        _check_image(x)
        if len(x.shape) != len(self.sizes) + 2:
            raise ShapeError(f"expected an input with {len(self.sizes) + 2} axes, got shape {x.shape}")
        return Spec((*x.shape[:2], *(out or size for out, size in zip(self.sizes, x.shape[2:]))), x.dtype)

    def taps(self, x: Spec) -> list[Taps | None]:
        """With the weights of an average."""
        return [None if size == out else _cells(size, out) for size, out in zip(x.shape, self.infer(x).shape)]

    def reference(self, xp: Any, x: Array) -> Array:
        combine = xp.max if self.kind == "max" else xp.mean
        for dimension, wanted in enumerate(self.sizes, 2):
            size = x.shape[dimension]
            out = wanted or size
            cells = (xp.arange(o * size // out, -(-(o + 1) * size // out)) for o in range(out))
            x = xp.stack([combine(x.take(cell, dimension), dimension) for cell in cells], dimension)
        return x

    def gradient(self, dy: Term, y: Term, x: Term, *operands: Term) -> Gradients:
        if self.kind == "average":
            return super().gradient(dy, y, x)

        def pooled(x: Term) -> Term:
            """With cells made equally long by repeats, it is a plain max pooling."""
            kernel = []
            for axis, (size, out) in enumerate(zip(x.shape[2:], y.shape[2:]), 2):
                cells = [range(o * size // out, -(-(o + 1) * size // out)) for o in range(out)]
                kernel.append(longest := max(map(len, cells)))
                x = x.apply(Gather(axis), [cell[min(k, len(cell) - 1)] for cell in cells for k in range(longest)])
            return x.apply(MaxPool(tuple(kernel), Window(tuple(kernel))))

        return dy.through(pooled, x)


class GlobalPool(Op):
    """[N, C, *sizes] -> [N, C, 1, ...]."""

    kind: str

    def __post_init__(self) -> None:
        check_choice("the kind of pooling", self.kind, KINDS)

    def infer(self, x: Spec) -> Spec:
        _check_image(x)
        return Spec(x.shape[:2] + (1,) * (len(x.shape) - 2), x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        return (xp.max if self.kind == "max" else xp.mean)(x, tuple(range(2, x.ndim)), keepdims=True)

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        if self.kind == "max":
            return MaxPool(x.shape[2:]).gradient(dy, y, x)
        return ((dy * (1 / prod(x.shape[2:]))).expand(x.shape),)


def _cells(size: int, out: int) -> Taps:
    cells = np.arange(out)[:, None]
    starts, stops = cells * size // out, -(-(cells + 1) * size // out)
    positions = starts + np.arange((stops - starts).max())
    return averaging(positions, positions < stops, positions < stops)


def _check_image(x: Spec) -> None:
    check_types("f", x)
    check_least_rank(x, 3)
    if 0 in x.shape[2:]:
        raise ShapeError(f"the image {x.shape[2:]} must not be empty")


def _overlaps(dimension: int, axis: Axis) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each tap that meets the image, the inputs it reads and the outputs they belong to."""
    leading = (slice(None),) * dimension
    first_tap = max((axis.before - (axis.out - 1) * axis.stride) // axis.dilation, 0)
    taps = range(first_tap, min((axis.size - 1 + axis.before) // axis.dilation + 1, axis.kernel))
    pairs = (axis.tap_slices(tap, axis.out, axis.size) for tap in taps)
    return [((*leading, source), (*leading, target)) for target, source in pairs]


def _combine_taps(xp: Any, combine: Any, neutral: Any, x: Array, dimension: int, axis: Axis) -> Array:
    y = xp.full((*x.shape[:dimension], axis.out, *x.shape[dimension + 1 :]), neutral, x.dtype)
    for source, target in _overlaps(dimension, axis):
        combine(y[target], x[source], out=y[target])
    return y
