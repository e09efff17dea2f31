"""Strided layouts, and the reading and writing of their elements in a C-ordered array on any device."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from . import ops
from .errors import ShapeError
from .memory import check_available
from .ops.base import INT64, Shape
from .resident import DeviceArray, device_of, placed

NATIVE_TRANSPOSE_MIN_SIZE = 1 << 14  # elements; NumPy is faster below this


class Layout(NamedTuple):
    """Element `i` is at `offset + sum(i * strides)`. Strides count elements and are not negative.

    With `parent`, that is an index into the parent's elements in C order: a reshape that no strides can express.
    """

    shape: Shape
    strides: Shape
    offset: int = 0
    parent: "Layout | None" = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.parent is None and _is_contiguous(self.shape, self.strides)

    @property
    def has_internal_overlap(self) -> bool:
        """Whether several of its elements may have one address, as after `expand`."""
        if 0 in self.strides and self.size and any(n > 1 and not stride for n, stride in zip(self.shape, self.strides)):
            return True
        return self.parent is not None and self.parent.has_internal_overlap

    def covers(self, size: int) -> bool:
        """Whether it has all of `size` elements, in order."""
        return prod(self.shape) == size and self.parent is None and _is_contiguous(self.shape, self.strides)

    def get_extent(self) -> range:
        """From its lowest address to its highest."""
        if not self.size:
            return range(0)
        if self.parent is not None:
            return self.parent.get_extent()
        return range(self.offset, self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides)) + 1)

    def may_overlap(self, other: "Layout") -> bool:
        first, second = self.get_extent(), other.get_extent()
        return max(first.start, second.start) < min(first.stop, second.stop)

    def get_addresses(self) -> np.ndarray:
        """The address of each element."""
        addresses = np.full((), self.offset, INT64)
        for size, stride in zip(self.shape, self.strides):
            addresses = addresses[..., None] + np.arange(size) * stride
        return addresses if self.parent is None else np.asarray(self.parent.get_addresses().ravel()[addresses])

    def permute(self, order: Sequence[int]) -> "Layout":
        shape, strides = (tuple([values[axis] for axis in order]) for values in (self.shape, self.strides))
        return Layout(shape, strides, self.offset, self.parent)

    def expand(self, shape: Shape) -> "Layout":
        added = len(shape) - len(self.shape)
        kept = (stride if old == new else 0 for old, new, stride in zip(self.shape, shape[added:], self.strides))
        return Layout(shape, (*(0,) * added, *kept), self.offset, self.parent)

    def reshape(self, shape: Shape) -> "Layout":
        """Its `parent` is this layout if no strides fit `shape`."""
        if not self.size:
            return contiguous_layout(shape)
        runs: list[list[int]] = []  # the size and stride of each run of mergeable axes, innermost last
        for size, stride in zip(self.shape, self.strides):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides, remaining, stride = [], 1, 1
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, stride = runs.pop()
            if remaining % size:
                return contiguous_layout(shape)._replace(parent=self)
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return Layout(shape, tuple(strides[::-1]), self.offset, self.parent)

    def select(self, items: Sequence[int | slice | None]) -> "Layout":
        """Basic indexing, with at most one integer or slice per axis. Steps are positive."""
        shape, strides, offset, axis = [], [], self.offset, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(1)
                continue
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                taken = range(size)[item]
                shape.append(len(taken))
                strides.append(stride * taken.step if len(taken) > 1 else stride)
                offset += stride * taken.start if taken else 0
            elif -size <= item < size:
                offset += stride * (item % size)
            else:
                raise ShapeError(f"index {item} is out of range for axis {axis} of size {size}")
            axis += 1
        return Layout((*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), offset, self.parent)


@lru_cache(1024)
def contiguous_layout(shape: Shape) -> Layout:
    return Layout(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))


@lru_cache(1024)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = contiguous_layout(shape).strides
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, expected))


def read_elements(source: Any, layout: Layout) -> Any:
    """The elements at `layout`, in C order. The result shares memory with `source` only if it has all of them."""
    is_on_host = type(source) is not DeviceArray
    if layout.covers(source.size):
        return source.reshape(layout.shape) if is_on_host else _reshape(source, layout.shape)
    check_available(layout.size * source.dtype.itemsize)
    if layout.size >= NATIVE_TRANSPOSE_MIN_SIZE or not is_on_host:
        order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
        moved = [axis for axis in order if layout.shape[axis] > 1]
        if moved != sorted(moved) and not layout.has_internal_overlap:  # read in memory order, then transpose
            inverse = tuple(map(order.index, range(len(order))))
            return _apply(ops.Transpose(inverse), read_elements(source, layout.permute(order)))
    if not is_on_host:
        return _apply(ops.Gather(0), _reshape(source, (source.size,)), layout.get_addresses())
    if layout.parent is not None:
        source = read_elements(source, layout.parent)
    return _view_strided(source, layout).copy()


def write_elements(target: Any, layout: Layout, values: Any, index: tuple = (...,)) -> Any:
    """Put `values` at the elements of `layout` that the NumPy `index` selects.

    A host array is changed and returned. A device array is immutable, so the result is a new one.
    """
    if type(target) is DeviceArray:
        return _scatter(target, layout.get_addresses()[index], values, "none")
    values = values if type(values) is np.ndarray else values.numpy()
    if layout.parent is None:
        _view_strided(target, layout)[index] = values
    else:
        target.reshape(-1)[layout.get_addresses()[index]] = values
    return target


def spread_elements(values: Any, layout: Layout, size: int) -> Any:
    """The adjoint of `read_elements`: `size` zeros, plus `values` at `layout`. It shares no host memory with them."""
    zeros = placed(np.zeros(size, values.dtype), device_of(values))
    if layout.has_internal_overlap:
        return _scatter(zeros, layout.get_addresses(), values, "add")
    return write_elements(zeros, layout, values)


def _view_strided(array: np.ndarray, layout: Layout) -> np.ndarray:
    if 0 in layout.shape:
        return np.empty(layout.shape, array.dtype)
    width = array.itemsize
    return np.ndarray(layout.shape, array.dtype, array, layout.offset * width, [n * width for n in layout.strides])


def _scatter(target: Any, addresses: np.ndarray, values: Any, reduction: str) -> Any:
    if not addresses.size:
        return target
    operands = _reshape(target, (target.size,)), addresses.ravel(), _reshape(values, (addresses.size,))
    return _reshape(_apply(ops.Scatter(0, reduction), *operands), target.shape)


def _reshape(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else _apply(ops.Reshape(allow_zero=True), x, np.array(shape, INT64))


def _apply(op: ops.Op, x: Any, *operands: Any) -> Any:
    """The result is on the device of `x`, whichever device is current."""
    from . import eager  # which is built on storages

    return placed(eager.apply(op, [x, *operands])[0], device_of(x))
