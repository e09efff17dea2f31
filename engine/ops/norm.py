"""Normalisations."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, ShapeError
from .base import Array, Gradients, Op, Spec, Term, along, check_least_rank, check_shape, check_types, normalize_axis
from .movement import Transpose
from .pool import AveragePool
from .reduce import extreme
from .window import Window, check_extents


class BatchNorm(Op):
    """x [N, C, ...] with stored statistics: scale, bias, mean and variance, each [C]."""

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        _check_epsilon(self.epsilon)

    def infer(self, x: Spec, scale: Spec, bias: Spec, mean: Spec, var: Spec) -> Spec:
        _check_per_channel(x, scale, bias, mean, var)
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, scale: Array, bias: Array, mean: Array, var: Array) -> Array:
        factor = scale / xp.sqrt(var + self.epsilon)
        return (x - along(mean, 1, x.ndim)) * along(factor, 1, x.ndim) + along(bias, 1, x.ndim)

    def as_affine(self, scale: Array, bias: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        """Each channel's factor and shift in float64, from arrays on the host."""
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(var.astype(np.float64) + np.float32(self.epsilon))  # as a saved file holds it
            return factor, bias - mean * factor

    def gradient(self, dy: Term, y: Term, *inputs: Term) -> Gradients:
        def normalized(x: Term, scale: Term, bias: Term, mean: Term, var: Term) -> Term:
            rank, factor = len(x.shape), scale / (var + self.epsilon).unary("sqrt")
            return (x - mean.along(1, rank)) * factor.along(1, rank) + bias.along(1, rank)

        return dy.through(normalized, *inputs)


class TrainingBatchNorm(BatchNorm):
    """Its statistics are the ChannelMoments of x, and the gradient of x accounts for that."""

    def gradient(self, dy: Term, y: Term, *inputs: Term) -> Gradients:
        from .backward import BatchNormGradient  # which is built on the forward operators

        return *dy.apply(BatchNormGradient(self.epsilon), *inputs), None, None


class GroupNorm(Op):
    """x [N, C, ...] and an optional scale and bias [C]. Without `groups` each channel is one: instance norm."""

    groups: int | None = None
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        _check_epsilon(self.epsilon)
        if self.groups is not None:
            check_extents("groups", (self.groups,), 1)

    def infer(self, x: Spec, scale: Spec | None = None, bias: Spec | None = None) -> Spec:
        _check_per_channel(x, scale, bias)
        if self.groups and x.shape[1] % self.groups:
            raise ShapeError(f"{x.shape[1]} channels cannot be shared among {self.groups} groups")
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, scale: Array = None, bias: Array = None) -> Array:
        y = _standardized(xp, x, len(x) * (self.groups or x.shape[1]), self.epsilon)
        y = y if scale is None else y * along(scale, 1, x.ndim)
        return y if bias is None else y + along(bias, 1, x.ndim)

    @property
    def label(self) -> str:
        return "GroupNorm" if self.groups else "InstanceNorm"

    def gradient(self, dy: Term, y: Term, x: Term, scale: Term = None, bias: Term = None) -> Gradients:
        rows, rank = x.shape[0] * (self.groups or x.shape[1]), len(x.shape)
        per_channel = (vector and vector.along(1, rank) for vector in (scale, bias))
        dx, *rest = dy.through(partial(_normalized_rows, rows, self.epsilon), x, *per_channel)
        return dx, *(vector and vector.reshape(x.shape[1]) for vector in rest)


class LayerNorm(Op):
    """Normalises over `axis` and all later axes. The optional scale and bias have the shape of those axes."""

    axis: int = -1
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        _check_epsilon(self.epsilon)

    def infer(self, x: Spec, scale: Spec | None = None, bias: Spec | None = None) -> Spec:
        check_types("f", x, scale, bias)
        shape = x.shape[normalize_axis(self.axis, len(x.shape)) :]
        check_shape("a scale", scale, shape)
        check_shape("a bias", bias, shape)
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, scale: Array = None, bias: Array = None) -> Array:
        y = _standardized(xp, x, prod(x.shape[: self.axis]), self.epsilon)
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    def gradient(self, dy: Term, y: Term, x: Term, scale: Term = None, bias: Term = None) -> Gradients:
        return dy.through(partial(_normalized_rows, prod(x.shape[: self.axis]), self.epsilon), x, scale, bias)


class Softmax(Op):
    axis: int = -1
    log: bool = False

    def infer(self, x: Spec) -> Spec:
        check_types("f", x)
        normalize_axis(self.axis, len(x.shape))
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        shifted = x - extreme(xp, "max", x, (self.axis % x.ndim,))
        powers = xp.exp(shifted)
        if not self.log:
            return powers / powers.sum(self.axis, keepdims=True)
        # The sum less the peak's own 1, so that a probability near 1 keeps its digits.
        peaks = shifted == 0
        rest = (powers - peaks).sum(self.axis, keepdims=True) + (peaks.sum(self.axis, x.dtype, keepdims=True) - 1)
        return shifted - xp.log1p(rest)

    @property
    def label(self) -> str:
        return "LogSoftmax" if self.log else "Softmax"

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        return (dy - y.unary("exp") * dy.sum([self.axis]) if self.log else y * (dy - (dy * y).sum([self.axis])),)


class LocalResponseNorm(Op):
    """x / (bias + alpha * the mean square over `size` neighbouring channels) ** beta."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def __post_init__(self) -> None:
        check_extents("size", (self.size,), 1)

    def infer(self, x: Spec) -> Spec:
        _check_per_channel(x)
        return Spec(x.shape, x.dtype)

    @property
    def pooling(self) -> AveragePool:
        """The mean over neighbours, once the channels are the last axis."""
        return AveragePool((self.size,), Window(pads=(((self.size - 1) // 2, self.size // 2),)), count_include_pad=True)

    def reference(self, xp: Any, x: Array) -> Array:
        squares, total = x * x, xp.empty_like(x)
        for channel in range(x.shape[1]):
            total[:, channel] = squares[:, max(channel - (self.size - 1) // 2, 0) : channel + self.size // 2 + 1].sum(1)
        return x / (self.bias + self.alpha / self.size * total) ** self.beta

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        def normalized(x: Term) -> Term:
            squares = (x * x).reshape(*x.shape[:2], prod(x.shape[2:]))
            means = squares.apply(swap).apply(self.pooling).apply(swap).reshape(*x.shape)
            return x / (self.bias + self.alpha * means) ** self.beta

        swap = Transpose((0, 2, 1))
        return dy.through(normalized, x)


def _check_epsilon(epsilon: float) -> None:
    if not 0 <= epsilon < inf:
        raise ArgumentError(f"epsilon must be finite and not negative, got {epsilon}")


def _check_per_channel(x: Spec, *vectors: Spec | None) -> None:
    check_types("f", x, *vectors)
    check_least_rank(x, 2)
    for vector in vectors:
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ShapeError(f"parameters of shape {vector.shape} do not fit axis 1 of an input of shape {x.shape}")


def _standardized(xp: Any, x: Array, rows: int, epsilon: float) -> Array:
    """Zero mean and unit variance within each of `rows` equal runs of x."""
    if not x.size:
        return x
    runs = x.reshape(rows, -1)
    centred = runs - runs.mean(1, keepdims=True)
    return (centred / xp.sqrt((centred * centred).mean(1, keepdims=True) + epsilon)).reshape(x.shape)


def _normalized_rows(rows: int, epsilon: float, x: Term, scale: Term, bias: Term) -> Term:
    """Group and layer norm, as a batch norm whose channels are `rows` equal runs of x."""
    from .backward import ChannelMoments  # which is built on the forward operators

    runs = x.reshape(1, rows, prod(x.shape) // max(rows, 1))
    unit = x.full(1, (rows,)), x.full(0, (rows,))
    y = runs.apply(TrainingBatchNorm(epsilon), *unit, *runs.apply(ChannelMoments())).reshape(*x.shape)
    y = y * scale if scale else y
    return y + bias if bias else y
