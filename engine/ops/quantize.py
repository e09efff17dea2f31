"""Conversion between floats and quantised integers."""

from math import prod
from typing import Any

import numpy as np

from ..errors import DTypeError
from .base import Array, Op, Spec, along, check_shape, check_types, normalize_axis
from .window import check_extents


class _Scaled(Op):
    """x, a scale and an optional zero point: one of each for all of x, per slice of `axis`, or per block along it."""

    axis: int = 1
    block: int = 0

    def __post_init__(self) -> None:
        check_extents("the block size", (self.block,), 0)

    def check_parameters(self, x: Spec, scale: Spec, zero: Spec | None) -> None:
        check_types("f", scale)
        for name, parameter in (("a scale", scale), ("a zero point", zero)):
            if parameter and prod(parameter.shape) != 1:
                axis = normalize_axis(self.axis, len(x.shape))
                blocks = self.block and (*x.shape[:axis], -(-x.shape[axis] // self.block), *x.shape[axis + 1 :])
                check_shape(name, parameter, blocks or (x.shape[axis],))

    def spread(self, xp: Any, parameter: Array, x: Array) -> Array:
        if parameter is None:
            return 0
        if parameter.size == 1:
            return parameter.reshape(())
        if self.block:
            return parameter.take(xp.arange(x.shape[self.axis]) // self.block, self.axis)
        return along(parameter, self.axis % x.ndim, x.ndim)


class Quantize(_Scaled):
    dtype: np.dtype = np.dtype(np.uint8)

    def infer(self, x: Spec, scale: Spec, zero: Spec | None = None) -> Spec:
        if self.dtype.kind not in "iu" or self.dtype.itemsize > 2:
            raise DTypeError(f"cannot quantise to {self.dtype}")
        self.check_parameters(x, scale, zero)
        return Spec(x.shape, self.dtype)

    def reference(self, xp: Any, x: Array, scale: Array, zero: Array = None) -> Array:
        steps = xp.rint(x / self.spread(xp, scale, x)) + self.spread(xp, zero, x)
        return steps.clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max).astype(self.dtype)


class Dequantize(_Scaled):
    def infer(self, x: Spec, scale: Spec, zero: Spec | None = None) -> Spec:
        check_types("iu", x, zero)
        self.check_parameters(x, scale, zero)
        return Spec(x.shape, scale.dtype)

    def reference(self, xp: Any, x: Array, scale: Array, zero: Array = None) -> Array:
        return (x.astype(np.int32) - self.spread(xp, zero, x)).astype(scale.dtype) * self.spread(xp, scale, x)
