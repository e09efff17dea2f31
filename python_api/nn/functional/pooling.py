"""Poolings. The functions take the number of spatial axes first."""

import math
from typing import Any

from ...engine import ops
from ...engine.errors import ArgumentError, UnsupportedError
from ...tensors import Tensor, apply_all, as_floats
from ...tensors.dispatch import built_once
from .spatial import Sizes, apply_to_images, lacks_batch, per_axis, window


@built_once
def _window_pool_op(
    kind: type, rank: int, kernel_size: Sizes, stride: Any, padding: Sizes, dilation: Sizes, ceil_mode: bool, *more: Any
) -> Any:
    kernel = per_axis("kernel_size", kernel_size, rank)
    sliding = window(rank, kernel if stride in (None, ()) else stride, padding, dilation, ceil_mode)
    op = kind(kernel, sliding, *more)
    if any(width > side // 2 for (width, _), side in zip(sliding.pads, kernel)):
        raise ArgumentError(f"padding {padding} must be at most half of the kernel size {kernel_size}")
    return op


@built_once
def _adaptive_pool_op(kind: str, rank: int, output_size: Any) -> ops.Op:
    sizes = output_size if isinstance(output_size, tuple) else (output_size,) * rank
    if len(sizes) != rank:
        raise ArgumentError(f"output_size must be an integer or {rank} of them, got {output_size!r}")
    sizes = tuple(None if size is None else per_axis("output_size", size, 1)[0] for size in sizes)
    return ops.GlobalPool(kind) if set(sizes) == {1} else ops.AdaptivePool(kind, sizes)


def max_pool(
    rank: int,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    kind, x = ops.MaxPoolWithIndices if return_indices else ops.MaxPool, as_floats(input)
    op = _window_pool_op(kind, rank, kernel_size, stride, padding, dilation, ceil_mode)
    if not return_indices:
        return apply_to_images(op, rank, x)
    single = lacks_batch(x, rank)
    values, positions = apply_all(op, x[None] if single else x)
    positions = positions % math.prod(x.shape[-rank:])  # PyTorch counts within each channel
    return (values[0], positions[0]) if single else (values, positions)


def avg_pool(
    rank: int,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ArgumentError("divisor_override must not be 0")
    if divisor_override and ceil_mode:
        raise UnsupportedError("divisor_override cannot be combined with ceil_mode")
    whole_window = bool(count_include_pad or divisor_override)
    op = _window_pool_op(ops.AveragePool, rank, kernel_size, stride, padding, 1, ceil_mode, whole_window)
    y = apply_to_images(op, rank, as_floats(input))
    return y * (math.prod(op.kernel) / divisor_override) if divisor_override else y


def adaptive_avg_pool(rank: int, input: Any, output_size: Any) -> Tensor:
    return apply_to_images(_adaptive_pool_op("average", rank, output_size), rank, as_floats(input))


def adaptive_max_pool(rank: int, input: Any, output_size: Any, return_indices: bool = False) -> Tensor:
    if return_indices:
        raise UnsupportedError("adaptive max pooling cannot return indices")
    return apply_to_images(_adaptive_pool_op("max", rank, output_size), rank, as_floats(input))
