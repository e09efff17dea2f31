"""Convolutions and the linear layer. The functions take the number of spatial axes first."""

from dataclasses import replace
from typing import Any

from ...engine import ops
from ...engine.errors import ArgumentError
from ...tensors import Tensor, apply, as_floats
from ...tensors.dispatch import built_once
from ...tensors.shaping import integer
from .spatial import Sizes, apply_to_images, per_axis, window

LINEAR = ops.Linear()


def optional_floats(data: Any) -> Tensor | None:
    return None if data is None else as_floats(data)


@built_once
def conv_op(rank: int, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int, algorithm: str) -> ops.Conv:
    sliding = window(rank, stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same" and set(sliding.strides) == {1}:
        sliding = replace(sliding, padding_mode="same_upper")
    elif isinstance(padding, str) and padding != "valid":
        raise ArgumentError(f"padding must be integers, 'valid' or, with a stride of 1, 'same'; got {padding!r}")
    return ops.Conv(sliding, integer(groups), algorithm)


@built_once
def conv_transpose_op(
    rank: int, stride: Sizes, padding: Sizes, output_padding: Sizes, groups: int, dilation: Sizes
) -> ops.ConvTranspose:
    sliding, extra = window(rank, stride, padding, dilation), per_axis("output_padding", output_padding, rank)
    if any(size >= max(steps) for size, *steps in zip(extra, sliding.strides, sliding.dilations)):
        raise ArgumentError(f"output_padding {extra} must be smaller than the stride or the dilation")
    return ops.ConvTranspose(sliding, integer(groups), extra)


def conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """`algorithm="direct"` turns Winograd off."""
    op = conv_op(rank, stride, padding, dilation, groups, algorithm)
    return apply_to_images(op, rank, as_floats(input), as_floats(weight), optional_floats(bias))


def conv_transpose(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    op = conv_transpose_op(rank, stride, padding, output_padding, groups, dilation)
    return apply_to_images(op, rank, as_floats(input), as_floats(weight), optional_floats(bias))


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    return apply(LINEAR, as_floats(input), as_floats(weight), optional_floats(bias))
