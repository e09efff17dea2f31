"""Operators that gradients are made of, where composing forward operators would cost passes over memory."""

from math import pi, prod, sqrt
from typing import Any

import numpy as np

from ..errors import ShapeError
from .base import Array, Op, Shape, Spec, along, check_choice, check_least_rank, check_shape, check_types
from .conv import Conv
from .elementwise import Unary
from .norm import BatchNorm
from .pool import MaxPool, MaxPoolWithIndices
from .tables import Tabulated, Taps, apply_tables, transposed
from .window import Axis, window_taps


class ConvWeightGradient(Op):
    """x and the gradient of `conv`'s result."""

    conv: Conv
    kernel: Shape

    def axes(self, x: Spec) -> tuple[Axis, ...]:
        return self.conv.window.resolve(x.shape[2:], self.kernel)

    def infer(self, x: Spec, dy: Spec) -> Spec:
        check_types("f", x, dy)
        check_least_rank(x, 3)
        check_least_rank(dy, 3)
        weight = Spec((dy.shape[1], x.shape[1] // self.conv.groups, *self.kernel), x.dtype)
        check_shape("a gradient", dy, self.conv.infer(x, weight).shape)
        return weight

    def reference(self, xp: Any, x: Array, dy: Array) -> Array:
        groups, axes = self.conv.groups, self.axes(x)
        x = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
        dy = dy.reshape(len(dy), groups, dy.shape[1] // groups, pixels := prod(dy.shape[2:]))
        dw = xp.empty((groups, dy.shape[2], x.shape[2], *self.kernel), x.dtype)
        for position, taps in window_taps(xp, x, axes, 0):
            dw[..., *position] = xp.einsum("ngcp,ngkp->gkc", taps.reshape(*x.shape[:3], pixels), dy)
        return dw.reshape(groups * dy.shape[2], *dw.shape[2:])


class ChannelMoments(Op):
    """x [N, C, ...] -> the mean and the biased variance of each channel."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        check_types("f", x)
        check_least_rank(x, 2)
        return Spec(x.shape[1:2], x.dtype), Spec(x.shape[1:2], x.dtype)

    def reference(self, xp: Any, x: Array) -> tuple[Array, Array]:
        mean = _channel_mean(x)
        return mean, _channel_mean((x - along(mean, 1, x.ndim)) ** 2)


class FilterVariance(Op):
    """x [N, C, ...] with zero means, filters [K, C], `estimate` and `least` [K] -> the variance of each filter's sums.

    That is the estimate, unless it is below `least`, where rounding may have spoilt it.
    """

    def infer(self, x: Spec, filters: Spec, estimate: Spec, least: Spec) -> Spec:
        check_types("f", x, filters, estimate, least)
        check_least_rank(x, 2)
        check_shape("filters", filters, (prod(estimate.shape), x.shape[1]))
        for vector in (estimate, least):
            check_shape("variances", vector, filters.shape[:1])
        return Spec(estimate.shape, x.dtype)

    def reference(self, xp: Any, x: Array, filters: Array, estimate: Array, least: Array) -> Array:
        return xp.where(estimate < least, _channel_mean(xp.einsum("nc...,kc->nk...", x, filters) ** 2), estimate)


class BatchNormGradient(Op):
    """dy, x, scale, bias and the ChannelMoments of x -> the gradients of x (through its moments too), scale and bias.

    With `activation`, dy is the gradient of that function of the normalised x.
    """

    epsilon: float
    activation: Unary | None = None

    ACTIVATIONS = ("clip", "leaky_relu", "hard_swish", "silu", "gelu")  # whose slope follows from their input

    def __post_init__(self) -> None:
        if self.activation:
            check_choice("the activation", self.activation.kind, self.ACTIVATIONS)

    def infer(self, dy: Spec, x: Spec, scale: Spec, bias: Spec, mean: Spec, var: Spec) -> tuple[Spec, ...]:
        check_types("f", dy, x, scale, bias, mean, var)
        check_least_rank(x, 2)
        check_shape("a gradient", dy, x.shape)
        for vector in (scale, bias, mean, var):
            check_shape("parameters", vector, x.shape[1:2])
        return Spec(x.shape, x.dtype), Spec(scale.shape, x.dtype), Spec(scale.shape, x.dtype)

    def reference(
        self, xp: Any, dy: Array, x: Array, scale: Array, bias: Array, mean: Array, var: Array
    ) -> tuple[Array, ...]:
        if self.activation:
            y = BatchNorm(self.epsilon).reference(xp, x, scale, bias, mean, var)
            dy = UnaryGradient(self.activation).reference(xp, dy, y)
        rank, count = x.ndim, x.size // max(x.shape[1], 1)
        inverse = along(1 / xp.sqrt(var + self.epsilon), 1, rank)
        normal = (x - along(mean, 1, rank)) * inverse
        slope, level = _channel_mean(dy * normal), _channel_mean(dy)
        dx = (dy - along(level, 1, rank) - normal * along(slope, 1, rank)) * inverse * along(scale, 1, rank)
        return dx, slope * count, level * count


def _channel_mean(x: Array) -> Array:
    """Zero for an empty batch."""
    return x.sum((0, *range(2, x.ndim))) / max(x.size // max(x.shape[1], 1), 1)


def _between(v: Array, low: float, high: float) -> Array:
    return ~((v <= low) | (v >= high))  # true for NaN, as in PyTorch


def _silu_slope(xp: Any, x: Array) -> Array:
    sigmoid = Unary("sigmoid").reference(xp, x)
    return sigmoid * (1 + x * (1 - sigmoid))


def _hard_swish_slope(xp: Any, x: Array, a: float, b: float) -> Array:
    return xp.where(a * x + b <= 0, 0, xp.where(a * x + b >= 1, 1, 2 * a * x + b))


def _gelu_slope(xp: Any, x: Array) -> Array:
    return (1 + Unary("erf").reference(xp, x * sqrt(0.5))) / 2 + x * xp.exp(-x * x / 2) / sqrt(2 * pi)


# Each takes the array module, dy, v, alpha and beta.
SLOPES = {
    "clip": lambda xp, dy, y, a, b: xp.where(_between(y, a, b), dy, 0),
    "sigmoid": lambda xp, dy, y, a, b: dy * y * (1 - y),
    "tanh": lambda xp, dy, y, a, b: dy * (1 - y * y),
    "leaky_relu": lambda xp, dy, x, a, b: xp.where(x > 0, dy, a * dy),
    "hard_sigmoid": lambda xp, dy, x, a, b: xp.where(_between(a * x + b, 0, 1), a * dy, 0),
    "hard_swish": lambda xp, dy, x, a, b: dy * _hard_swish_slope(xp, x, a, b),
    "silu": lambda xp, dy, x, a, b: dy * _silu_slope(xp, x),
    "gelu": lambda xp, dy, x, a, b: dy * _gelu_slope(xp, x),
}
FROM_RESULT = ("clip", "sigmoid", "tanh")


class UnaryGradient(Op):
    """dy and v: the function's result if its kind is in FROM_RESULT, else its input."""

    function: Unary

    def __post_init__(self) -> None:
        check_choice("the function", self.function.kind, SLOPES)

    def infer(self, dy: Spec, v: Spec) -> Spec:
        check_types("f", dy, v)
        check_shape("a gradient", dy, v.shape)
        return Spec(v.shape, v.dtype)

    def reference(self, xp: Any, dy: Array, v: Array) -> Array:
        return SLOPES[self.function.kind](xp, dy, v, self.function.alpha, self.function.beta)


class MaxPoolGradient(Op):
    """dy and x. Of equal maxima, the first gets the gradient."""

    pool: MaxPool

    def infer(self, dy: Spec, x: Spec) -> Spec:
        check_types("f", dy, x)
        check_shape("a gradient", dy, self.pool.infer(x).shape)
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, dy: Array, x: Array) -> Array:
        _, indices = MaxPoolWithIndices(self.pool.kernel, self.pool.window).reference(xp, x)
        dx = xp.zeros(x.size, x.dtype)
        xp.add.at(dx, indices[indices >= 0], dy[indices >= 0])
        return dx.reshape(x.shape)


class Adjoint(Tabulated):
    """The gradient of an average pooling, a resize or a padding of an input of `shape`: dy, then its other inputs."""

    op: Tabulated
    shape: Shape

    @property
    def static_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.op.static_inputs

    def infer(self, dy: Spec, *operands: Spec | None) -> Spec:
        check_types("f", dy)
        result = self.op.infer(x := Spec(self.shape, dy.dtype), *operands)
        if not isinstance(result, Spec) or result.shape != dy.shape:
            raise ShapeError(f"a gradient of shape {dy.shape} does not fit {self.op.label} of shape {self.shape}")
        return x

    def taps(self, dy: Spec, *operands: Any) -> list[Taps | None]:
        tables = self.op.taps(Spec(self.shape, np.dtype(dy.dtype)), *operands)
        return [table and transposed(table, size) for table, size in zip(tables, self.shape)]

    def reference(self, xp: Any, dy: Array, *operands: Array) -> Array:
        return (
            apply_tables(xp, dy, self.taps(*Spec.all_of(dy, *operands))) if dy.size else xp.zeros(self.shape, dy.dtype)
        )

    @property
    def label(self) -> str:
        return f"{self.op.label}Gradient"
