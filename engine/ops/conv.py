"""Convolution."""

from dataclasses import replace
from itertools import product
from typing import Any

from ..errors import DTypeError, ShapeError
from ..options import CHOICES
from .base import Array, Gradients, Op, Spec, Term, along, check_choice, check_shape, checked_shape
from .movement import Slice
from .window import Axis, Window, check_extents, window_taps


class Conv(Op):
    """x [N, C, *sizes], weight [K, C / groups, *kernel] and an optional bias [K]."""

    window: Window = Window()
    groups: int = 1
    algorithm: str = "auto"  # "direct" turns Winograd off for this layer

    def __post_init__(self) -> None:
        check_extents("groups", (self.groups,), 1)
        check_choice("algorithm", self.algorithm, CHOICES["algorithm"])

    def axes(self, x: Spec, weight: Spec) -> tuple[Axis, ...]:
        return self.window.resolve(x.shape[2:], weight.shape[2:])

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        check_filter_operands(x, weight, bias)
        channels, filters = weight.shape[1] * self.groups, weight.shape[0]
        if x.shape[1] != channels:
            raise ShapeError(f"expected {channels} channels on axis 1, got an input of shape {x.shape}")
        if filters % self.groups:
            raise ShapeError(f"{filters} filters cannot be shared among {self.groups} groups")
        check_bias(bias, filters)
        return Spec((x.shape[0], filters, *[axis.out for axis in self.axes(x, weight)]), x.dtype)

    def reference(self, xp: Any, x: Array, weight: Array, bias: Array = None) -> Array:
        axes = self.axes(x, weight)
        sizes = tuple(axis.out for axis in axes)
        grouped_x = x.reshape(len(x), self.groups, weight.shape[1], *x.shape[2:])
        grouped_weight = weight.reshape(self.groups, -1, *weight.shape[1:])
        y = xp.zeros((len(x), *grouped_weight.shape[:2], *sizes), x.dtype)
        for position, taps in window_taps(xp, grouped_x, axes, 0):
            y += xp.einsum("ngc...,gkc->ngk...", taps, grouped_weight[..., *position])
        y = y.reshape(len(x), len(weight), *sizes)
        return y if bias is None else y + along(bias, 1, y.ndim)

    def gradient(self, dy: Term, y: Term, x: Term, weight: Term, bias: Term = None) -> Gradients:
        from .backward import ConvWeightGradient  # which is built on this module

        axes = self.axes(x, weight)
        unread = tuple(axis.size + axis.before + axis.after - axis.span - (axis.out - 1) * axis.stride for axis in axes)
        window = replace(self.window, pads=tuple((axis.before, axis.after) for axis in axes), padding_mode="explicit")
        dw = x.apply(ConvWeightGradient(self, weight.shape[2:]), dy)
        db = bias and _bias_gradient(dy)
        return dy.apply(ConvTranspose(window, self.groups, unread, algorithm=self.algorithm), weight), dw, db


class ConvTranspose(Op):
    """x [N, C, *sizes], weight [C, K / groups, *kernel] and an optional bias [K]."""

    window: Window = Window()
    groups: int = 1
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()  # the spatial sizes; replaces the window's padding
    algorithm: str = "auto"

    def __post_init__(self) -> None:
        check_extents("groups", (self.groups,), 1)
        check_extents("output padding", self.output_padding, 0)
        check_extents("output shape", self.output_shape, 1)

    def axes(self, x: Spec, weight: Spec) -> tuple[Axis, ...]:
        """Input `i` and tap `k` add to output `i * stride - before + k * dilation`, if that lies in [0, out)."""
        sizes, kernel = x.shape[2:], weight.shape[2:]
        rank, mode = len(sizes), self.window.padding_mode
        if len(self.output_padding) not in (0, rank) or len(self.output_shape) not in (0, rank):
            raise ShapeError(f"expected output padding and output shape for {rank} spatial axes")
        if 0 in sizes:
            raise ShapeError(f"the image {sizes} must not be empty")
        axes = []
        for index, (stride, dilation, (before, after)) in enumerate(self.window.per_axis(rank)):
            size, extra = sizes[index], self.output_padding[index] if self.output_padding else 0
            full = (size - 1) * stride + (kernel[index] - 1) * dilation + 1 + extra
            if self.output_shape or mode != "explicit":
                total = full - (self.output_shape[index] if self.output_shape else min(size * stride, full))
                before = max(total // 2 if mode == "same_upper" else total - total // 2, 0)
                after = total - before
            if full - before - after < 1:
                raise ShapeError(f"padding of {before} and {after} leaves none of {full} pixels (image size {sizes})")
            axes.append(Axis(size, full - before - after, kernel[index], stride, dilation, before, after))
        return tuple(axes)

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        check_filter_operands(x, weight, bias)
        channels, filters = weight.shape[0], weight.shape[1] * self.groups
        if x.shape[1] != channels:
            raise ShapeError(f"expected {channels} channels on axis 1, got an input of shape {x.shape}")
        if channels % self.groups:
            raise ShapeError(f"{channels} channels cannot be shared among {self.groups} groups")
        check_bias(bias, filters)
        return Spec(checked_shape((x.shape[0], filters, *(axis.out for axis in self.axes(x, weight)))), x.dtype)

    def reference(self, xp: Any, x: Array, weight: Array, bias: Array = None) -> Array:
        axes = self.axes(x, weight)
        sizes = tuple(axis.out for axis in axes)
        grouped_weight = weight.reshape(self.groups, -1, *weight.shape[1:])
        grouped_x = x.reshape(len(x), *grouped_weight.shape[:2], *x.shape[2:])
        y = xp.zeros((len(x), self.groups, weight.shape[1], *sizes), x.dtype)
        for position in product(*(range(axis.kernel) for axis in axes)):
            sources, targets = zip(*(axis.tap_slices(k, axis.size, axis.out) for axis, k in zip(axes, position)))
            y[..., *targets] += xp.einsum(
                "ngc...,gck->ngk...", grouped_x[..., *sources], grouped_weight[..., *position]
            )
        y = y.reshape(len(x), self.groups * weight.shape[1], *sizes)
        return y if bias is None else y + along(bias, 1, y.ndim)

    def gradient(self, dy: Term, y: Term, x: Term, weight: Term, bias: Term = None) -> Gradients:
        from .backward import ConvWeightGradient  # which is built on this module

        axes = self.axes(x, weight)
        after = [(axis.size - 1) * axis.stride + axis.span - axis.before - axis.out for axis in axes]
        pads = tuple((axis.before, max(width, 0)) for axis, width in zip(axes, after))
        conv = Conv(replace(self.window, pads=pads, padding_mode="explicit"), self.groups, self.algorithm)
        reached = dy
        if min(after) < 0:  # output padding that no input reaches
            ends = [axis.out + min(width, 0) for axis, width in zip(axes, after)]
            reached = dy.apply(Slice(), [0] * len(axes), ends, range(2, len(dy.shape)))
        dw = reached.apply(ConvWeightGradient(conv, weight.shape[2:]), x)
        db = bias and _bias_gradient(dy)
        return reached.apply(conv, weight), dw, db


def check_filter_operands(x: Spec, weight: Spec, bias: Spec | None) -> None:
    if len(weight.shape) < 3 or 0 in weight.shape:
        raise ShapeError(f"expected non-empty weights with at least 3 axes, got shape {weight.shape}")
    if len(x.shape) != len(weight.shape):
        raise ShapeError(f"expected an input with {len(weight.shape)} axes, got shape {x.shape}")
    if x.dtype.kind != "f" or weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        dtypes = [operand.dtype for operand in (x, weight, bias) if operand is not None]
        raise DTypeError(f"input, weights and bias must share one float type, got {', '.join(map(str, dtypes))}")


def check_bias(bias: Spec | None, filters: int) -> None:
    check_shape("a bias", bias, (filters,))


def _bias_gradient(dy: Term) -> Term:
    return dy.sum((0, *range(2, len(dy.shape))), keepdims=False)
