"""What is known of a graph's tensors before any input is given: types, ranks and some sizes.

Everything here holds for every input on which the graph runs without an error.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from .. import ops
from ..errors import Error
from .base import BOOL, INT64, MOST_AXES, Op, Shape, Spec
from .elementwise import BINARY, UNARY
from .pool import WindowPool

Sizes = tuple[int | None, ...]  # None: depends on the input

SAME_SHAPE = (ops.Unary, ops.Cast, ops.BatchNorm, ops.GroupNorm, ops.LayerNorm, ops.Softmax, ops.LocalResponseNorm)
SAME_CHANNELS = (WindowPool, ops.GlobalPool, ops.AdaptivePool, ops.GridSample)
SAME_RANK = (ops.Split, ops.Slice, ops.Pad, ops.Resize, ops.Tile, ops.BlockShuffle, ops.TopK, ops.Scatter, ops.CumSum)


class Outline(NamedTuple):
    dtype: Any = None
    shape: Sizes | None = None  # None: even the rank is unknown
    value: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Outline":
        return cls(array.dtype, array.shape, array)

    @classmethod
    def declared(cls, dtype: np.dtype | None, shape: Sequence[int | str | None] | None) -> "Outline":
        return cls(dtype, None if shape is None else tuple(size if isinstance(size, int) else None for size in shape))

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and -len(self.shape) <= axis < len(self.shape) else None


def outline(op: Op, inputs: Sequence[Outline | None], count: int) -> list[Outline]:
    """The outlines of the `count` results of `op`."""
    if isinstance(op, ops.If):
        return [Outline(port.dtype) for port in op.then_net.outputs]
    if not op.data_dependent and all(_settled(x, index in op.static_inputs) for index, x in enumerate(inputs)):
        with suppress(Error):  # it is raised again, with its location, if the node ever runs
            specs = op.infer(*(x and Spec(cast(Shape, x.shape), x.dtype, x.value) for x in inputs))
            return [Outline(spec.dtype, spec.shape) for spec in (specs if isinstance(specs, tuple) else (specs,))]
    shape = _shape(op, *inputs)
    return [Outline(_dtype(op, index, inputs), shape) for index in range(count)]


def _settled(x: Outline | None, static: bool) -> bool:
    if x is None or x.value is not None:
        return True
    return not static and x.dtype is not None and x.shape is not None and None not in x.shape


def _dtype(op: Op, index: int, inputs: Sequence[Any]) -> np.dtype | None:
    match op:
        case ops.Cast(dtype=dtype) | ops.Quantize(dtype=dtype):
            return dtype
        case ops.Unary() | ops.Binary() if (function := UNARY.get(op.kind) or BINARY.get(op.kind)) and function.boolean:
            return BOOL
        case ops.ShapeOf() | ops.SizeOf() | ops.ArgReduce() | ops.NonZero() | ops.NonMaxSuppression():
            return INT64
        case ops.TopK() | ops.MaxPoolWithIndices() | ops.Unique() if index:
            return INT64
        case ops.Where() | ops.Dequantize():
            return inputs[1].dtype
        case ops.OneHot():
            return inputs[2].dtype
    return inputs[0].dtype


def _shape(op: Op, x: Any, other: Any = None, *rest: Any) -> Sizes | None:
    match op:
        case ops.Conv() if other.rank:
            return None, other.size(0), *_open(other.rank - 2)
        case ops.ConvTranspose() if other.rank:
            return None, other.size(1) and other.size(1) * op.groups, *_open(other.rank - 2)
        case ops.Reshape() if other.value is not None:
            return tuple(size if size > 0 else None for size in other.value.ravel()[:MOST_AXES].tolist())
        case ops.Reshape() if other.rank == 1 and other.size(0) is not None:
            return _open(other.size(0))
        case ops.Col2Im() if other.rank == 1 and other.size(0) is not None:
            return _open(2 + other.size(0))
        case ops.MaxRoiPool():
            return None, x.size(1), *op.sizes
        case ops.Flatten():
            return _open(2)
        case ops.Transpose() if x.shape is None or len(op.perm) not in (0, x.rank):
            return _open(len(op.perm)) or None
        case ops.ShapeOf():
            return (None if x.shape is None else len(x.shape[op.start : op.end]),)
    return None if x.shape is None else _shape_from_rank(op, x.shape, other, rest)


def _shape_from_rank(op: Op, shape: Sizes, other: Any, rest: Sequence[Any]) -> Sizes | None:
    rank = len(shape)
    listed = other.value.size if other and other.value is not None else 0  # the number of axes that it names
    match op:
        case _ if isinstance(op, SAME_SHAPE):
            return shape
        case _ if isinstance(op, SAME_CHANNELS):
            return shape[:2] + _open(rank - 2)
        case ops.Binary() if other.shape is not None:
            pairs = zip_longest(reversed(shape), reversed(other.shape), fillvalue=1)
            return tuple(b if a == 1 or (a is None and b != 1) else a for a, b in pairs)[::-1]
        case ops.Transpose():
            return tuple(shape[axis] for axis in op.order(rank))
        case ops.Concat() if -rank <= op.axis < rank:
            sizes = [part.size(op.axis) for part in (other, *rest) if part] + [shape[op.axis]]
            return *shape[: op.axis], None if None in sizes else sum(sizes), *shape[op.axis % rank + 1 :]
        case ops.FourierTransform():
            return _open(rank)
        case ops.Determinant():
            return shape[:-2]
        case ops.Linear():
            return *shape[:-1], other.size(0)
        case ops.MatMul() if rank > 1 and (other.rank or 0) > 1:
            return *_open(max(rank, other.rank) - 1), other.size(-1)
        case ops.Gather() if other.shape is not None:
            return _open(rank + other.rank - 1)
        case ops.Unsqueeze() if listed:
            return _open(rank + listed)
        case ops.Squeeze() if listed:
            return _open(rank - listed)
        case ops.Reduce(keepdims=False) if listed and rank:
            return _open(rank - len({axis % rank for axis in other.value.ravel().tolist()}))
        case _ if isinstance(op, SAME_RANK) or (isinstance(op, ops.Reduce) and op.keepdims):
            return _open(rank)
    return None


def _open(rank: int) -> Sizes:
    return (None,) * min(rank, MOST_AXES)
