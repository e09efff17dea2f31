"""Operators that only a graph in training has."""

from math import pi, prod
from typing import Any

import numpy as np

from .base import FLOAT32, Array, Gradients, Op, Shape, Spec, Term, check_choice, checked_shape
from .elementwise import Unary
from .shape import Reshaping

NORMAL_PIECE = 1 << 15


class Detach(Reshaping):
    """The same values, through which no gradient passes."""

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        return (None,)


class Clamp(Unary):
    """A clip whose gradient, unlike an activation's, also passes at the bounds."""

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        return (dy.where(x.apply(self).equals(x)),)


class Random(Op):
    """An integer key and a shape. Each element depends only on the key and on its position.

    "dropout" is 0 with probability `p`, and otherwise 1 / (1 - p).
    """

    kind: str
    p: float = 0.0

    static_inputs = (1,)

    def __post_init__(self) -> None:
        check_choice("the distribution", self.kind, ("uniform", "normal", "dropout"))

    def infer(self, key: Spec, shape: Spec) -> Spec:
        return Spec(checked_shape(shape.ints()), FLOAT32)

    def reference(self, xp: Any, key: Array, shape: Array) -> Array:
        counter = np.random.Generator(np.random.Philox(key=key.item()))
        sizes = tuple(shape.tolist())
        values = self.normal_numbers(counter, sizes) if self.kind == "normal" else counter.random(sizes, FLOAT32)
        return self.finished(xp.asarray(values))

    @staticmethod
    def normal_numbers(generator: "np.random.Generator", shape: Shape) -> np.ndarray:
        """By Box and Muller's formula, in pieces that stay in cache. NumPy's own take twice as long."""
        count = prod(shape)
        values = np.empty(count + count % 2, FLOAT32)
        for start in range(0, count, NORMAL_PIECE):
            first, second = generator.random(dtype=FLOAT32, out=values[start : start + NORMAL_PIECE]).reshape(2, -1)
            radius, angle = np.sqrt(-2 * np.log(1 - first)), second * (2 * pi)
            np.multiply(radius, np.cos(angle), first)
            np.multiply(radius, np.sin(angle), second)
        return values[:count].reshape(shape)

    def finished(self, values: Array) -> Array:
        """From uniform numbers, or from normal ones if those are asked for."""
        if self.kind != "dropout":
            return values
        return (values >= self.p) * np.float32(1 / (1 - self.p) if self.p < 1 else 0)
