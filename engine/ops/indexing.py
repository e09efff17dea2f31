"""Operators that read or write at positions given by a tensor. Negative positions count from the end."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ShapeError
from .base import (
    ANY_TYPE,
    INT64,
    MOST_ELEMENTS,
    Array,
    Gradients,
    Op,
    Shape,
    Spec,
    Term,
    along,
    check_choice,
    check_least_rank,
    check_scalar,
    check_shape,
    check_types,
    checked_shape,
    normalize_axis,
)

SCATTER_REDUCTIONS = {"none": "", "add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
SCATTER_CHUNK_ELEMENTS = 1 << 20


class Gather(Op):
    """x and indices, whose axes replace `axis`."""

    axis: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        check_types("iu", indices)
        axis = normalize_axis(self.axis, len(x.shape))
        if indices.value is not None:
            _in_range(indices.value, x.shape[axis])
        return Spec(checked_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :]), x.dtype)

    def reference(self, xp: Any, x: Array, indices: Array) -> Array:
        return x.take(_in_range(indices, x.shape[self.axis]), self.axis)

    def gradient(self, dy: Term, y: Term, x: Term, indices: Term) -> Gradients:
        return (_scattered(dy, indices, self.axis % len(x.shape), x.shape[self.axis]),)


class GatherElements(Op):
    """x and indices of the same rank, each of which replaces its own position along `axis`."""

    axis: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        _check_element_indices(x, indices, self.axis)
        return Spec(indices.shape, x.dtype)

    def reference(self, xp: Any, x: Array, indices: Array) -> Array:
        return x[_element_positions(xp, x, indices, self.axis)]

    def gradient(self, dy: Term, y: Term, x: Term, indices: Term) -> Gradients:
        return (x.full(0).apply(Scatter(self.axis, "add"), indices, dy),)


class GatherND(Op):
    """x and indices whose last axis holds coordinates. They share the first `batch_axes` axes."""

    batch_axes: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        return Spec(_addressed_shape(x, indices, self.batch_axes), x.dtype)

    def reference(self, xp: Any, x: Array, indices: Array) -> Array:
        return x[_coordinates(xp, x, indices, self.batch_axes)]

    def gradient(self, dy: Term, y: Term, x: Term, indices: Term) -> Gradients:
        return super().gradient() if self.batch_axes else (x.full(0).apply(Scatter(None, "add"), indices, dy),)


class Scatter(Op):
    """x, indices and updates: the inverse of GatherElements along `axis`, or without an axis of GatherND."""

    axis: int | None = None
    reduction: str = "none"

    def __post_init__(self) -> None:
        check_choice("the reduction", self.reduction, SCATTER_REDUCTIONS)

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        check_types(ANY_TYPE, x, updates)
        gather = GatherND() if self.axis is None else GatherElements(self.axis)
        check_shape("updates", updates, gather.infer(x, indices).shape)
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, indices: Array, updates: Array) -> Array:
        y = x.copy()
        where = _coordinates(xp, x, indices, 0) if self.axis is None else _element_positions(xp, x, indices, self.axis)
        if self.reduction == "none":
            y[where] = updates
        else:
            _combine_at(xp, SCATTER_REDUCTIONS[self.reduction], y, where, updates)
        if self.reduction == "mean":
            counts = xp.ones(x.shape, INT64)
            _combine_at(xp, "add", counts, where, xp.ones(updates.shape, INT64))
            y = (y / counts if x.dtype.kind == "f" else y // counts).astype(x.dtype)
        return y

    def gradient(self, dy: Term, y: Term, x: Term, indices: Term, updates: Term) -> Gradients:
        if self.reduction not in ("none", "add"):
            return super().gradient()
        taken = dy.apply(GatherND() if self.axis is None else GatherElements(self.axis), indices)
        return dy if self.reduction == "add" else dy.apply(self, indices, updates.full(0)), None, taken


class OneHot(Op):
    """Indices, a depth, and the pair of values for off and on."""

    axis: int = -1

    static_inputs = (1,)

    def infer(self, indices: Spec, depth: Spec, values: Spec) -> Spec:
        check_shape("values", values, (2,))
        axis = normalize_axis(self.axis, len(indices.shape) + 1)
        if not 1 <= depth.item() < MOST_ELEMENTS:
            raise ShapeError(f"the depth must be positive, got {depth.item()}")
        return Spec(checked_shape((*indices.shape[:axis], int(depth.item()), *indices.shape[axis:])), values.dtype)

    def reference(self, xp: Any, indices: Array, depth: Array, values: Array) -> Array:
        count, hot = int(depth.item()), xp.expand_dims(indices.astype(INT64), self.axis)
        classes = along(xp.arange(count if hot.size else 1), self.axis % hot.ndim, hot.ndim)
        y = xp.where((hot == classes) | (hot == classes - count), values[1], values[0])
        return y.reshape(self.infer(*Spec.all_of(indices, depth, values)).shape)


class Trilu(Op):
    """The upper or lower triangle of x's last two axes, from an optional diagonal."""

    upper: bool = True

    def infer(self, x: Spec, diagonal: Spec | None = None) -> Spec:
        check_least_rank(x, 2)
        if diagonal:
            check_types("iu", diagonal)
            check_scalar(diagonal)
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, diagonal: Array = None) -> Array:
        offset = 0 if diagonal is None else min(max(diagonal.item(), -x.shape[-2]), x.shape[-1])
        return (xp.triu if self.upper else xp.tril)(x, offset) if x.size else x

    def gradient(self, dy: Term, y: Term, x: Term, diagonal: Term = None) -> Gradients:
        return (dy.apply(self, diagonal),)


class NonZero(Op):
    """The coordinates [rank, count] of the elements that are not zero."""

    data_dependent = True

    def reference(self, xp: Any, x: Array) -> Array:
        return xp.argwhere(x).T.astype(INT64)


class Compress(Op):
    """The slices of x along `axis` for which a condition holds. Without an axis, x is flattened."""

    axis: int | None = None

    data_dependent = True

    def reference(self, xp: Any, x: Array, condition: Array) -> Array:
        check_shape("a condition", condition, (prod(condition.shape),))
        x, axis = (x.ravel(), 0) if self.axis is None else (x, normalize_axis(self.axis, x.ndim))
        return x.take(_in_range(xp.flatnonzero(condition), x.shape[axis]), axis)


def _in_range(indices: Array, size: int) -> Array:
    if indices.size:
        low, high = (indices.item(),) * 2 if indices.size == 1 else (int(indices.min()), int(indices.max()))
        if low < -size or high >= size:
            raise ShapeError(f"index {low if low < -size else high} is out of range for an axis of size {size}")
    return indices.astype(INT64, copy=False)


def _check_element_indices(x: Spec, indices: Spec, axis: int) -> None:
    check_types("iu", indices)
    axis = normalize_axis(axis, len(x.shape))
    too_long = any(m > n for other, (m, n) in enumerate(zip(indices.shape, x.shape)) if other != axis)
    if too_long or len(indices.shape) != len(x.shape):
        raise ShapeError(f"indices of shape {indices.shape} do not fit an input of shape {x.shape}")


def open_grid(xp: Any, shape: Shape) -> list[Array]:
    """The positions along each axis, shaped to broadcast with one another."""
    return [along(xp.arange(size), axis, len(shape)) for axis, size in enumerate(shape)]


def _combine_at(xp: Any, name: str, y: Array, where: tuple[Array, ...], updates: Array) -> None:
    """`ufunc.at` on a C-ordered y. CuPy has it for few functions and types, so the others take repeats in turns."""
    if not updates.size:
        return
    if xp is np:  # in chunks, since `at` holds the GIL
        indices = np.ravel(np.ravel_multi_index(where, y.shape[: len(where)], mode="wrap"))
        rows, updates = y.reshape(-1, *y.shape[len(where) :]), updates.reshape(-1, *y.shape[len(where) :])
        chunk_size = max(SCATTER_CHUNK_ELEMENTS // updates[0].size, 1)
        for start in range(0, len(indices), chunk_size):
            getattr(np, name).at(rows, indices[start : start + chunk_size], updates[start : start + chunk_size])
        return
    if name != "multiply" and y.dtype.char in "fd":
        getattr(xp, name).at(y, where, updates)
        return
    places, flat = xp.arange(y.size).reshape(y.shape)[where].ravel(), y.reshape(y.size)
    order = xp.argsort(places)
    places, updates = places[order], updates.ravel()[order]
    turns = xp.arange(places.size) - xp.searchsorted(places, places)
    for turn in range(int(turns.max()) + 1):
        chosen = places[turns == turn]
        flat[chosen] = getattr(xp, name)(flat[chosen], updates[turns == turn])


def _element_positions(xp: Any, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    positions = open_grid(xp, indices.shape)
    positions[axis] = _in_range(indices, x.shape[axis])
    return tuple(positions)


def _addressed_shape(x: Spec, indices: Spec, batch_axes: int) -> Shape:
    check_types("iu", indices)
    if not (
        0 <= batch_axes < len(indices.shape)
        and 1 <= indices.shape[-1] <= len(x.shape) - batch_axes
        and indices.shape[:batch_axes] == x.shape[:batch_axes]
    ):
        raise ShapeError(f"indices of shape {indices.shape} do not fit shape {x.shape} with {batch_axes} batch axes")
    return checked_shape(indices.shape[:-1] + x.shape[batch_axes + indices.shape[-1] :])


def _coordinates(xp: Any, x: Array, indices: Array, batch_axes: int) -> tuple[Array, ...]:
    batch = open_grid(xp, indices.shape[:-1])[:batch_axes]
    return (*batch, *map(_in_range, xp.moveaxis(indices, -1, 0), x.shape[batch_axes:]))


def _scattered(dy: Term, indices: Term, axis: int, size: int) -> Term:
    """Undo a Gather from an axis of `size`, adding up what came from one position."""
    before, count, after = dy.shape[:axis], prod(indices.shape), dy.shape[axis + len(indices.shape) :]
    rows = dy.reshape(prod(before), count, prod(after)).permute(1, 0, 2)
    total = dy.full(0, (size, *rows.shape[1:])).apply(Scatter(None, "add"), indices.reshape(count, 1), rows)
    return total.permute(1, 0, 2).reshape(*before, size, *after)
