"""What a plan makes of quantised layers. No source graph holds these."""

from typing import Any, NamedTuple

from .base import FLOAT32, Array, Op, Spec, along
from .conv import Conv
from .elementwise import Unary
from .linear import Linear


class Rounding(Unary):
    """To the nearest of 256 steps of size alpha, of which number beta is zero."""

    def __post_init__(self) -> None:
        pass  # its kind is not one that graphs may name

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        return xp.rint(x / self.alpha).clip(-self.beta, 255 - self.beta) * self.alpha


class Grid(NamedTuple):
    """The values (code - zero) * scale, for the codes 0 to 255."""

    scale: float
    zero: float

    @property
    def rounding(self) -> Rounding:
        return Rounding("quantized", *self)


class ToCodes(Op):
    """Rounds to a grid, for readers that would rather have the codes."""

    grid: Grid

    def infer(self, x: Spec) -> Spec:
        return self.grid.rounding.infer(x)

    def reference(self, xp: Any, x: Array) -> Array:
        return self.grid.rounding.reference(xp, x)


class IntegerLayer(Op):
    """`layer` on floats that lie on `grid`, with int8 weights and a scale for each filter."""

    layer: Conv | Linear
    grid: Grid

    def infer(self, x: Spec, weight: Spec, scales: Spec, bias: Spec | None = None) -> Spec:
        return self.layer.infer(x, Spec(weight.shape, FLOAT32), bias)

    def reference(self, xp: Any, x: Array, weight: Array, scales: Array, bias: Array = None) -> Array:
        return self.layer.reference(xp, x, real_weights(weight, scales), bias)

    @property
    def label(self) -> str:
        return self.layer.label


def real_weights(weight: Array, scales: Array) -> Array:
    return weight * along(scales, 0, weight.ndim)
