"""Reductions, running sums and rankings along axes."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np

from ..errors import ShapeError
from .base import (
    ANY_TYPE,
    INT64,
    NUMBERS,
    Array,
    Gradients,
    Op,
    Shape,
    Spec,
    Term,
    check_choice,
    check_types,
    normalize_axis,
)
from .elementwise import camel_case
from .indexing import GatherElements

LONG_ROW = 8192  # elements that repay a Python loop over rows


def lowest(dtype: np.dtype) -> Any:
    return -inf if dtype.kind == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> Any:
    return inf if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max


def extreme(xp: Any, kind: str, x: Array, axes: Shape) -> Array:
    """The "max" or "min", which keeps `axes`. Where they are empty, it is the neutral value."""
    if x.size:
        return getattr(x, kind)(axes, keepdims=True) if axes else x
    return xp.full(_reduced(x.shape, axes, True), (lowest if kind == "max" else highest)(x.dtype), x.dtype)


def _log_sum_exp(xp: Any, x: Array, axes: Shape) -> Array:
    peak = extreme(xp, "max", x, axes)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    return xp.log(xp.exp(x - peak).sum(axes)) + peak.squeeze(axes)


REDUCTIONS: dict[str, Callable[[Any, Array, Shape], Array]] = {
    "sum": lambda xp, x, axes: x.sum(axes),
    "mean": lambda xp, x, axes: xp.true_divide(x.sum(axes), prod(x.shape[axis] for axis in axes)),
    "max": lambda xp, x, axes: extreme(xp, "max", x, axes),
    "min": lambda xp, x, axes: extreme(xp, "min", x, axes),
    "prod": lambda xp, x, axes: x.prod(axes),
    "l1": lambda xp, x, axes: xp.abs(x).sum(axes),
    "l2": lambda xp, x, axes: xp.sqrt((x * x).sum(axes)),
    "sum_square": lambda xp, x, axes: (x * x).sum(axes),
    "log_sum": lambda xp, x, axes: xp.log(x.sum(axes)),
    "log_sum_exp": _log_sum_exp,
}


def _among_equals(dy: Term, x: Term, y: Term, axes: Shape) -> Term:
    chosen = x.like(1).where(x.equals(y))
    return chosen * (dy / chosen.sum(axes))


def _product_of_others(dy: Term, x: Term, y: Term, axes: Shape) -> Term:
    zeros = x.like(1).where(x.equals(0))
    others = (x + zeros).apply(Reduce("prod", noop_with_empty_axes=True), axes) / (x + zeros)
    return dy * others.where(zeros.sum(axes).equals(zeros))


# What each element gets of dy. Each takes dy, x, the result and the axes; dy and the result keep those axes.
SHARES: dict[str, Callable[[Term, Term, Term, Shape], Term]] = {
    "sum": lambda dy, x, y, axes: dy,
    "mean": lambda dy, x, y, axes: dy * (1 / max(prod(x.shape[axis] for axis in axes), 1)),
    "max": _among_equals,
    "min": _among_equals,
    "prod": _product_of_others,
    "l1": lambda dy, x, y, axes: dy * x.unary("sign"),
    "l2": lambda dy, x, y, axes: x * (dy / y).where(y > 0),
    "sum_square": lambda dy, x, y, axes: 2 * dy * x,
    "log_sum": lambda dy, x, y, axes: dy / x.sum(axes),
    "log_sum_exp": lambda dy, x, y, axes: dy * (x - y).unary("exp"),
}


def _reduced(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


class Reduce(Op):
    """x and optional axes. No axes means all of them, or none with `noop_with_empty_axes`."""

    kind: str
    keepdims: bool = True
    noop_with_empty_axes: bool = False

    static_inputs = (1,)

    def __post_init__(self) -> None:
        check_choice("the reduction", self.kind, REDUCTIONS)

    def axes(self, x: Spec, axes: Spec | None = None) -> Shape:
        rank = len(x.shape)
        if listed := axes and axes.ints():
            return tuple(sorted({normalize_axis(axis, rank) for axis in listed}))
        return () if self.noop_with_empty_axes else tuple(range(rank))

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        check_types(ANY_TYPE if self.kind in ("max", "min") else NUMBERS, x)
        return Spec(_reduced(x.shape, self.axes(x, axes), self.keepdims), x.dtype)

    def reference(self, xp: Any, x: Array, axes: Array = None) -> Array:
        chosen = self.axes(*Spec.all_of(x, axes))
        y = xp.asarray(REDUCTIONS[self.kind](xp, x, chosen))
        return y.astype(x.dtype, copy=False).reshape(_reduced(x.shape, chosen, self.keepdims))

    @property
    def label(self) -> str:
        return f"Reduce{camel_case(self.kind)}"

    def gradient(self, dy: Term, y: Term, x: Term, axes: Term = None) -> Gradients:
        chosen = self.axes(x, axes)
        kept = _reduced(x.shape, chosen, keepdims=True)
        return (SHARES[self.kind](dy.reshape(*kept), x, y.reshape(*kept), chosen).expand(x.shape),)


class ArgReduce(Op):
    """The position of the largest or smallest element; among equals the first, or the `last`."""

    kind: str
    axis: int = 0
    keepdims: bool = True
    last: bool = False
    skips_nan: bool = False  # as ONNX Runtime does, unless the first element is NaN; otherwise a NaN is the extreme

    def __post_init__(self) -> None:
        check_choice("the reduction", self.kind, ("max", "min"))

    def infer(self, x: Spec) -> Spec:
        axis = normalize_axis(self.axis, len(x.shape))
        if not x.shape[axis]:
            raise ShapeError(f"axis {axis} of shape {x.shape} is empty")
        return Spec(_reduced(x.shape, (axis,), self.keepdims), INT64)

    def reference(self, xp: Any, x: Array) -> Array:
        if self.skips_nan and x.dtype.kind == "f":
            is_nan, neutral = xp.isnan(x), -inf if self.kind == "max" else inf
            is_extreme = x == extreme(xp, self.kind, xp.where(is_nan, neutral, x), (self.axis,))
            indices = ArgReduce("max", self.axis, True, self.last).reference(xp, is_extreme)
            indices = xp.where(is_nan[(slice(None),) * (self.axis % x.ndim) + (slice(1),)], 0, indices)
            return indices if self.keepdims else indices.squeeze(self.axis)
        find = xp.argmax if self.kind == "max" else xp.argmin
        if self.last:
            return x.shape[self.axis] - 1 - find(xp.flip(x, self.axis), self.axis, keepdims=self.keepdims)
        return find(x, self.axis, keepdims=self.keepdims)

    @property
    def label(self) -> str:
        return f"Arg{self.kind.title()}"


class CumSum(Op):
    """x and an axis."""

    exclusive: bool = False
    reverse: bool = False

    static_inputs = (1,)

    def infer(self, x: Spec, axis: Spec) -> Spec:
        check_types(NUMBERS, x)
        normalize_axis(axis.integer(), len(x.shape))
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, axis: Array) -> Array:
        step = -1 if self.reverse else 1
        y = xp.moveaxis(x, axis.item(), 0)[::step].cumsum(0, np.float64 if x.dtype.kind == "f" else x.dtype)
        y = y.astype(x.dtype, copy=False)
        if self.exclusive:
            y = xp.concatenate([xp.zeros_like(y[:1]), y[:-1]])
        return xp.moveaxis(y[::step], 0, axis.item())

    def gradient(self, dy: Term, y: Term, x: Term, axis: Term) -> Gradients:
        return (dy.apply(CumSum(self.exclusive, not self.reverse), axis),)


class TopK(Op):
    """x and k. Gives sorted values and their positions; among equals the first comes first. NaN is the largest."""

    axis: int = -1
    largest: bool = True

    static_inputs = (1,)

    def infer(self, x: Spec, k: Spec) -> tuple[Spec, Spec]:
        check_types(NUMBERS, x)
        axis, count = normalize_axis(self.axis, len(x.shape)), k.integer()
        if not 0 <= count <= x.shape[axis]:
            raise ShapeError(f"cannot take {count} elements along axis {axis} of shape {x.shape}")
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return Spec(shape, x.dtype), Spec(shape, INT64)

    def reference(self, xp: Any, x: Array, k: Array) -> tuple[Array, Array]:
        count, rows = k.item(), xp.moveaxis(x, self.axis, -1)
        keys = rows if not self.largest else -rows if x.dtype.kind == "f" else ~rows
        if self.largest and x.dtype.kind == "f" and (is_nan := xp.isnan(rows)).any():
            order = xp.argsort(keys, kind="stable")  # which puts NaN last
            nan_first = xp.argsort(~xp.take_along_axis(is_nan, order, -1), kind="stable")
            order = xp.take_along_axis(order, nan_first[..., :count], -1)
        else:
            order = _smallest(xp, keys, count)
        order = xp.moveaxis(order, -1, self.axis)
        return xp.take_along_axis(x, order, self.axis), order

    def gradient(self, dy: Term, y: Term, x: Term, k: Term) -> Gradients:
        return GatherElements(self.axis).gradient(dy[0], y[0], x, y[1])


def _smallest(xp: Any, keys: Array, count: int) -> Array:
    """The first `count` positions of a stable sort along the last axis."""
    if count and keys.size and keys.shape[-1] >= LONG_ROW + 16 * count:
        rows = [_few_smallest(xp, row, count) for row in keys.reshape(-1, keys.shape[-1])]
        return xp.stack(rows).reshape(*keys.shape[:-1], count)
    if count and keys.size and keys.shape[-1] > 4 * count:
        # Sort only the chosen ones, unless ties or NaN leave the choice open.
        chosen = keys <= xp.partition(keys, count - 1)[..., count - 1 : count]
        if (chosen.sum(-1) == count).all():
            positions = xp.nonzero(chosen)[-1].reshape(*keys.shape[:-1], count)
            return xp.take_along_axis(positions, xp.argsort(keys[chosen].reshape(positions.shape), kind="stable"), -1)
    return xp.argsort(keys, kind="stable")[..., :count]


def _few_smallest(xp: Any, keys: Array, count: int) -> Array:
    """Detectors take a few of very many. The minima of a few times as many groups bound those from above."""
    groups = max(4 * count, 1024)
    minima = keys[: len(keys) // groups * groups].reshape(-1, groups).min(0)
    candidates = xp.flatnonzero(~(keys > xp.sort(minima)[count - 1]))  # all of them if the bound is NaN
    return candidates[xp.argsort(keys[candidates], kind="stable")[:count]]
