"""Operators that read or change shapes and leave the data in place, or make tensors from sizes."""

from math import ceil, isfinite, prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, ShapeError
from .base import INT64, NUMBERS, Array, Gradients, Op, Spec, Term, check_types, checked_shape, normalize_axes


class Reshaping(Op):
    """Input 0 keeps its elements in C order. Subclasses differ only in `infer`."""

    def reference(self, xp: Any, x: Array, *operands: Array) -> Array:
        spec = self.infer(*Spec.all_of(x, *operands))
        assert isinstance(spec, Spec)
        return x.reshape(spec.shape)

    def gradient(self, dy: Term, y: Term, x: Term, *operands: Term) -> Gradients:
        return (dy.reshape(*x.shape),)


class Reshape(Reshaping):
    """x and a shape, in which -1 takes what is left and, unless `allow_zero`, 0 keeps the input's size."""

    allow_zero: bool = False

    static_inputs = (1,)

    def infer(self, x: Spec, shape: Spec) -> Spec:
        sizes, total = shape.ints(), prod(x.shape)
        if 0 in sizes and not self.allow_zero:
            if 0 in sizes[len(x.shape) :]:
                raise ShapeError(f"cannot reshape {x.shape} to {shape.ints()}: a 0 has no size to keep")
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        if sizes.count(-1) == 1:
            # With an empty batch, the other axes still tell what is left.
            left = total if 0 not in sizes else prod(filter(None, x.shape))
            sizes[sizes.index(-1)] = left // abs(prod(filter(None, sizes)))
        if min(sizes, default=0) < 0 or prod(sizes) != total:
            raise ShapeError(f"cannot reshape {x.shape} to {shape.ints()}")
        return Spec(checked_shape(sizes), x.dtype)


class Flatten(Reshaping):
    """To a matrix whose rows are the axes before `axis`."""

    axis: int = 1

    def infer(self, x: Spec) -> Spec:
        if abs(self.axis) > len(x.shape):
            raise ShapeError(f"cannot flatten shape {x.shape} at axis {self.axis}")
        return Spec((prod(x.shape[: self.axis]), prod(x.shape[self.axis :])), x.dtype)


class Squeeze(Reshaping):
    """x and optional axes; without them, every axis of size 1 goes."""

    static_inputs = (1,)

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        if not (listed := axes and axes.ints()):
            return Spec(tuple(size for size in x.shape if size != 1), x.dtype)
        dropped = normalize_axes(listed, len(x.shape))
        if any(x.shape[axis] != 1 for axis in dropped):
            raise ShapeError(f"axes {dropped} of shape {x.shape} must have size 1")
        return Spec(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped), x.dtype)


class Unsqueeze(Reshaping):
    """x and the result's new axes."""

    static_inputs = (1,)

    def infer(self, x: Spec, axes: Spec) -> Spec:
        shape, added = list(x.shape), axes.ints()
        for axis in sorted(normalize_axes(added, len(shape) + len(added))):
            shape.insert(axis, 1)
        return Spec(checked_shape(shape), x.dtype)


class ShapeOf(Op):
    start: int = 0
    end: int | None = None

    def infer(self, x: Spec) -> Spec:
        return Spec.of(self.reference(np, x))

    def reference(self, xp: Any, x: Array) -> Array:
        return xp.array(x.shape[self.start : self.end], INT64)


class SizeOf(Op):
    def infer(self, x: Spec) -> Spec:
        return Spec.of(self.reference(np, x))

    def reference(self, xp: Any, x: Array) -> Array:
        return xp.array(prod(x.shape), INT64)


class Range(Op):
    """Start, limit and step."""

    static_inputs = (0, 1, 2)

    def infer(self, start: Spec, limit: Spec, step: Spec) -> Spec:
        check_types(NUMBERS, start, limit, step)
        distance, stride = limit.item() - start.item(), step.item()
        if not stride or not isfinite(distance / stride):
            raise ArgumentError(f"no range leads from {start.item()} to {limit.item()} in steps of {stride}")
        return Spec(checked_shape([max(ceil(distance / stride), 0)]), start.dtype)

    def reference(self, xp: Any, start: Array, limit: Array, step: Array) -> Array:
        (count,) = self.infer(*Spec.all_of(start, limit, step)).shape
        return xp.asarray(start.reshape(()) + np.arange(count).astype(start.dtype) * step.reshape(()))
