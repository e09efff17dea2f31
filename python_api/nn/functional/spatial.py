"""What the functions over images share."""

import operator
from collections.abc import Sequence
from typing import Any

from ...engine import ops
from ...engine.errors import ArgumentError, ShapeError
from ...tensors import Tensor, apply

Sizes = int | Sequence[int]


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """One integer for all of `rank` axes, or one for each."""
    values = tuple(value) if isinstance(value, tuple | list) or getattr(value, "ndim", False) else (value,)
    if len(values) not in (1, rank) or not all(hasattr(size, "__index__") for size in values):
        raise ArgumentError(f"{name} must be an integer or {rank} of them, got {value!r}")
    return tuple(map(operator.index, values)) * (rank // len(values))


def window(rank: int, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool = False) -> ops.Window:
    pads = tuple((width, width) for width in per_axis("padding", padding, rank))
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    return ops.Window(strides, dilations, pads, ceil_mode=bool(ceil_mode))


def lacks_batch(x: Tensor, rank: int) -> bool:
    """Whether `x` is one image with `rank` spatial axes rather than a batch of them."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"expected an input with {rank + 2} axes, or {rank + 1} without a batch, got shape {x.shape}")
    return x.ndim == rank + 1


def apply_to_images(op: ops.Op, rank: int, x: Tensor, *operands: Tensor | None) -> Tensor:
    if len(x._shape) != rank + 2 and lacks_batch(x, rank):
        return apply(op, x.unsqueeze(0), *operands)[0]
    return apply(op, x, *operands)
