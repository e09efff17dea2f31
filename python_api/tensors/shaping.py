"""The methods of a tensor that rearrange or select its elements."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..engine import ops
from ..engine.errors import ArgumentError, ShapeError, StateError
from ..engine.memory import check_available
from ..engine.ops.base import normalize_axis
from ..engine.storage import View
from ..engine.strides import Layout
from . import traced_views
from .data import array_of
from .dispatch import Traced, dispatch, recording, refuse_while_tracing, state
from .dtypes import float32, int64, to_array, uint8
from .layouts import check_no_overlap
from .sizes import OpenSize, listed_sizes, size_operand
from .views import TensorViews

if TYPE_CHECKING:
    from .tensor import Tensor

END, ALL = 2**63 - 1, slice(None)
TO_MATRIX, SLICE = ops.Flatten(1), ops.Slice()
RESHAPE, RESHAPE_TO_EMPTY = ops.Reshape(), ops.Reshape(allow_zero=True)


def integers(values: Sequence[Any]) -> tuple[int, ...]:
    """Sizes or axes that were given either one by one or as one sequence."""
    try:
        is_listed = (
            len(values) == 1 and type(values[0]) is not int and (isinstance(values[0], tuple) or np.ndim(values[0]))
        )
        return tuple(map(operator.index, values[0] if is_listed else values))
    except TypeError:
        raise ArgumentError(f"expected integers, got {values}") from None


def integer(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"expected an integer, got {value!r}") from None


@lru_cache(256)
def _transposition(dims: tuple[int, ...]) -> ops.Transpose:
    return ops.Transpose(tuple(normalize_axis(axis, len(dims)) for axis in dims))


def _parse_reshape(shape: Sequence[Any]) -> tuple[ops.Op, Sequence[Any]]:
    sizes = listed_sizes(shape)
    return RESHAPE_TO_EMPTY if any(type(size) is int and not size for size in sizes) else RESHAPE, sizes


class TensorShaping(TensorViews):
    __slots__ = ()

    def is_contiguous(self) -> bool:
        return self._get_static_layout().is_contiguous

    def stride(self, dim: int | None = None) -> Any:
        """In elements."""
        if (layout := self._get_static_layout()).parent is not None:
            raise StateError(f"no strides describe this view of shape {self._shape}; use contiguous() first")
        return layout.strides if dim is None else layout.strides[normalize_axis(dim, self.ndim)]

    def storage_offset(self) -> int:
        return self._get_static_layout().offset

    def _get_static_layout(self) -> Layout:
        refuse_while_tracing("reading a tensor's strides")
        return self._get_layout()

    def contiguous(self) -> Any:
        if not self._is_traced():
            return self if self._get_layout().is_contiguous else self.clone()
        if type(self._operand) is Traced and self._view is None:
            return self
        return traced_views.copy_unless_strided(self, self._alias(), needs_contiguous=True)

    def view(self, *shape: Any) -> "Tensor":
        """Unlike PyTorch's, it takes any strides."""
        return self._views(*_parse_reshape(shape))[0]

    def reshape(self, *shape: Any) -> "Tensor":
        return self._reshape(*_parse_reshape(shape))

    def _reshape(self, op: ops.Op, *sizes: Any) -> "Tensor":
        """A view if strides can express it, and otherwise a copy."""
        if self._is_traced():
            return traced_views.copy_unless_strided(self, self._views(op, *sizes)[0], needs_contiguous=False)
        is_view = (layout := self._get_layout()).is_contiguous or self._infer_layouts(op, sizes)[0].parent is None
        return (self if is_view and layout.parent is None else self.clone())._views(op, *sizes)[0]

    def view_as(self, other: TensorViews) -> "Tensor":
        return self.view(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Tensor":
        rank = max(self.ndim, 1)
        start, end = normalize_axis(start_dim, rank), normalize_axis(end_dim, rank)
        if start > end:
            raise ArgumentError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        if end < rank - 1:
            shape = self.shape
            return self.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
        return self._reshape(TO_MATRIX) if start == 1 else self._reshape(RESHAPE, [0] * start + [-1])

    def squeeze(self, dim: int | Sequence[int] | None = None) -> "Tensor":
        axes = [axis for axis in (range(self.ndim) if dim is None else integers([dim])) if self.size(axis) == 1]
        return self._views(ops.Squeeze(), axes)[0] if axes else self._alias()

    def unsqueeze(self, dim: int) -> "Tensor":
        return self._views(ops.Unsqueeze(), [integer(dim)])[0]

    def permute(self, *dims: Any) -> "Tensor":
        if len(order := integers(dims)) != self.ndim:
            raise ShapeError(f"the permutation {order} does not fit shape {self._shape}")
        return self._views(_transposition(order))[0]

    def transpose(self, dim0: int, dim1: int) -> "Tensor":
        order = list(range(self.ndim))
        first, second = normalize_axis(dim0, self.ndim), normalize_axis(dim1, self.ndim)
        order[first], order[second] = second, first
        return self.permute(tuple(order))

    def t(self) -> "Tensor":
        return self.permute(1, 0) if self.ndim > 1 else self._alias()

    @property
    def T(self) -> "Tensor":
        return self.permute(range(self.ndim)[::-1])

    def expand(self, *sizes: Any) -> "Tensor":
        shape = [1 if type(size) is int and size == -1 else size for size in listed_sizes(sizes)]
        return self._views(ops.Expand(), shape)[0]

    def expand_as(self, other: TensorViews) -> "Tensor":
        return self.expand(other.shape)

    def repeat(self, *repeats: Any) -> "Tensor":
        counts = integers(repeats)
        return self[(None,) * (len(counts) - self.ndim)]._compute(ops.Tile(), counts)

    def flip(self, dims: int | Sequence[int], *more: int) -> "Tensor":
        axes = [normalize_axis(axis, self.ndim) for axis in integers([dims, *more])]
        last, beyond_first, steps = ([bound] * len(axes) for bound in (-1, -END, -1))
        return self._compute(SLICE, last, beyond_first, axes, steps)

    def _compute(self, op: ops.Op, *integers: Any) -> "Tensor":
        return self._wrap(dispatch(op, [self._input(), *map(size_operand, integers)])[0])

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple["Tensor", ...]:
        sizes = integers([split_size])
        if not np.ndim(split_size):
            if sizes[0] < 1:
                raise ArgumentError(f"the size of a part must be at least 1, got {split_size}")
            total = self.size(dim)
            sizes = tuple(min(sizes[0], total - start) for start in range(0, total or 1, sizes[0]))
        axis = normalize_axis(dim, self.ndim)
        return tuple(self._views(ops.Split(axis, len(sizes)), sizes))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Tensor", ...]:
        if chunks < 1:
            raise ArgumentError(f"the number of chunks must be at least 1, got {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple["Tensor", ...]:
        return tuple(part.squeeze(dim) for part in self.split(1, dim)) if self.size(dim) else ()

    def __iter__(self) -> Iterator["Tensor"]:
        return iter(self.unbind())

    def __getitem__(self, index: Any) -> "Tensor":
        items, arrays = _split_index(index, self.ndim)
        result = self._select(items) if items or not arrays else cast("Tensor", self)
        return result._gather(arrays) if arrays else result

    def _select(self, items: Sequence[Any]) -> "Tensor":
        """Basic indexing, which gives a view."""
        if self._has_lazy_views():
            return self._link(self._get_layout().select(items))
        result, axis = cast("Tensor", self), 0
        for item in items:
            if item is None:
                result = result.unsqueeze(axis)
            elif isinstance(item, int):
                result = result._views(ops.Gather(axis), item)[0]
                continue
            elif item != ALL:
                start, stop = item.start or 0, END if item.stop is None else item.stop
                result = result._views(SLICE, (start,), (stop,), (axis,), (item.step or 1,))[0]
            axis += 1
        return self._alias() if result is self else result

    def _gather(self, arrays: dict[int, np.ndarray]) -> "Tensor":
        """Index with arrays of positions or masks, each under the first axis that it stands for."""
        (axis, positions), *others = arrays.items()
        if not others and positions.dtype.kind != "b":
            return self._wrap(dispatch(ops.Gather(axis), [self._input(), positions])[0])
        if self._has_lazy_views():
            return self._wrap(_index_array(array_of(self._values()), arrays))
        return self.flatten()._gather({0: _index_array(traced_views.number_elements(self), arrays)})

    def __setitem__(self, index: Any, value: Any) -> None:
        items, arrays = _split_index(index, self.ndim)
        value = self._convert_value(value)
        if self._is_traced() or (arrays and state.gradients and (self._edge or value._edge)):
            self._scatter(items, arrays, value)
            return
        layout = self._get_layout().select(items)
        if not arrays and self._is_view_at(layout, value):
            return  # the last step of `x[index] += y`
        shape = _index_array(np.broadcast_to(False, layout.shape), arrays).shape if arrays else layout.shape
        values, is_fill = self._broadcast_values(shape, value)
        if not is_fill:
            check_no_overlap(layout)
        self._write_part(layout, _to_numpy_index(arrays) if arrays else (...,), values)

    def _is_view_at(self, layout: Layout, other: "Tensor") -> bool:
        if type(view := other._operand) is not View or (state.gradients and (self._edge or other._edge)):
            return False
        return view.memory is getattr(self._operand, "memory", None) and view.layout == layout

    def _scatter(self, items: Sequence[Any], arrays: dict[int, np.ndarray], value: Any) -> None:
        """An assignment as operators on the whole tensor, which a trace or the tape can record."""
        positions = traced_views.number_elements(self)
        with recording(None):
            positions = self._wrap(positions)._select(items).numpy()
        positions = _index_array(positions, arrays) if arrays else positions
        values, _ = self._broadcast_values(positions.shape, value)
        self._become(self._wrap(traced_views.replace_elements(self, positions, values._input())))

    def _convert_value(self, value: Any) -> "Tensor":
        if isinstance(value, TensorViews):
            return cast("Tensor", value)
        return self._of(value, float32 if self.dtype == float32 else None)

    def _broadcast_values(self, shape: tuple[int, ...], value: Any) -> tuple["Tensor", bool]:
        """`value` in this tensor's type, broadcast to `shape`, and whether it is one number without a gradient."""
        source = self._convert_value(value).to(self.dtype)
        is_fill = not source._shape and not (source._edge and state.gradients)
        if not self._is_traced() and source._shape == shape:
            return source, is_fill
        if is_fill and source._has_lazy_views():
            check_available(math.prod(shape) * self.dtype.itemsize)
            return self._wrap(np.full(shape, array_of(source._values()))), True
        values = source.expand(shape)
        if values.numel() != math.prod(shape) or values.shape[values.ndim - len(shape) :] != shape:
            raise ShapeError(f"values of shape {source._shape} do not broadcast to shape {shape}")
        return values.view(shape), is_fill


def _split_index(index: Any, rank: int) -> tuple[Sequence[Any], dict[int, np.ndarray]]:
    """The basic index, and the arrays that then apply, each under the first axis that it stands for."""
    if type(index) in (int, slice) and rank:
        return [_index_item(index)], {}
    items: list[Any] = []
    arrays, axis = {}, 0
    for item in _one_per_axis(index, rank):
        if isinstance(item, np.ndarray):
            arrays[axis] = item
            items += [ALL] * _axes_taken(item)
        else:
            items.append(item)
        axis += 0 if type(item) is int else _axes_taken(item) or 1
    while items and items[-1] == ALL:
        items.pop()
    return items, arrays


def _to_numpy_index(arrays: dict[int, np.ndarray]) -> tuple[Any, ...]:
    index: list[Any] = []
    axis = 0
    for first, array in arrays.items():
        index += [*[ALL] * (first - axis), array]
        axis = first + _axes_taken(array)
    return tuple(index)


def _index_array(array: np.ndarray, arrays: dict[int, np.ndarray]) -> np.ndarray:
    try:
        return np.asarray(array[_to_numpy_index(arrays)], order="C")
    except IndexError as error:
        raise ShapeError(f"cannot index shape {array.shape}: {error}") from None


def _one_per_axis(index: Any, rank: int) -> tuple[Any, ...]:
    """The index as None, integers, slices and arrays, with any ellipsis spelled out."""
    items = [_index_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = rank - sum(map(_axes_taken, items))
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if spare < 0 or len(ellipses) > 1:
        raise ShapeError(f"too many indices for a tensor with {rank} axes")
    for position in ellipses:
        items[position : position + 1] = [slice(None)] * spare
    return tuple(items)


def _index_item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if type(item) is slice:
        bounds = [
            x if x is None or type(x) in (int, OpenSize) else integer(x) for x in (item.start, item.stop, item.step)
        ]
        if bounds[2] is not None and bounds[2] < 1:
            raise ArgumentError(f"the step of a slice must be at least 1, got {item.step}")
        return slice(*bounds)
    array = to_array(item, what="an index")
    if array.dtype == uint8 and not isinstance(item, np.generic | list):  # a mask, as in PyTorch
        array = array.astype(bool)
    if array.dtype.kind == "b" and array.ndim:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentError(f"an index must be an integer, a slice, or an array of integers or booleans, got {item!r}")
    return array.astype(int64) if array.ndim else int(array)


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype.kind == "b" else 1
