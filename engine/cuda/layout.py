"""Arrays keep the operators' axes. Their layout is in their strides, and is channels-last after a convolution."""

from ..ops.base import Array, Shape
from .runtime import Gpu


def channels_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def memory_order(x: Array) -> Shape:
    """The axes of x, from the outermost in memory."""
    if x.flags.c_contiguous or 0 in x.strides:
        return tuple(range(x.ndim))
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def is_dense(x: Array) -> bool:
    """Whether its elements fill a span of memory, in any order of the axes."""
    return x.transpose(memory_order(x)).flags.c_contiguous


def dense(x: Array) -> Array:
    return x if is_dense(x) else x.copy(order="K")


def inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def restored(x: Array, order: Shape) -> Array:
    """Undo a transpose by `order`."""
    return x.transpose(inverse(order)) if len(order) > 1 else x


def empty_in_order(gpu: Gpu, shape: Shape, order: Shape, dtype: object) -> Array:
    return restored(gpu.empty([shape[axis] for axis in order], dtype), order)
