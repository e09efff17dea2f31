"""Padding, resizing and pixel shuffles."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import ArgumentError, ShapeError
from ...tensors import Tensor, apply, as_floats, as_tensor
from ...tensors.dispatch import built_once, to_constant
from ...tensors.shaping import integer
from ...tensors.sizes import is_open, listed_sizes, size_operand
from .pooling import adaptive_avg_pool
from .spatial import Sizes, per_axis

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
NEAREST_MODES = {"nearest": ("asymmetric", "floor"), "nearest-exact": ("half_pixel", "round_prefer_ceil")}
SAMPLING_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # with their number of spatial axes


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has the widths before and after each axis, starting from the last."""
    ops.base.check_choice("the padding mode", mode, PAD_MODES)
    x, widths = as_tensor(input), listed_sizes([pad])
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ArgumentError(f"expected two widths for each of at most {x.ndim} axes, got {widths}")
    widths += (0,) * (2 * x.ndim - len(widths))
    fill = np.array(value, x.dtype) if (value := to_constant(value)) else None
    op, pads = ops.Pad(PAD_MODES[mode]), size_operand(widths[-2::-2] + widths[::-2])
    if mode in ("reflect", "replicate") and any(map(_may_pad_and_crop, widths[::2], widths[1::2])):
        zero = np.zeros((), np.int64)  # ops.Pad crops first, but PyTorch pads from the uncropped input
        padded = apply(op, x, apply(ops.Binary("max"), pads, zero))
        return apply(ops.Pad(), padded, apply(ops.Binary("min"), pads, zero))
    return apply(op, x, pads, fill)


def _may_pad_and_crop(before: Any, after: Any) -> bool:
    """Return whether the widths of one axis can have opposite signs. A dynamic width can have either."""
    constants = [width for width in (before, after) if isinstance(width, int)]
    return before * after < 0 if len(constants) == 2 else 0 not in constants


@built_once
def _resize_op(
    rank: int, mode: str, align_corners: bool | None, antialias: bool, scale_factors: tuple[float, ...] = ()
) -> ops.Resize:
    ops.base.check_choice("mode", mode, (*NEAREST_MODES, *SMOOTH_MODES, "area"))
    shared: dict[str, Any] = {
        "axes": tuple(range(2, 2 + rank)),
        "convention": "pytorch",
        "scale_factors": scale_factors,
    }
    if mode in NEAREST_MODES:
        if align_corners is not None or antialias:
            raise ArgumentError(f"align_corners and antialias do not apply to the mode {mode!r}")
        return ops.Resize("nearest", *NEAREST_MODES[mode], **shared)
    if rank != SMOOTH_MODES[mode]:
        raise ShapeError(f"the mode {mode!r} needs an input with {SMOOTH_MODES[mode] + 2} axes, got {rank + 2}")
    if antialias and align_corners:
        raise ArgumentError("antialias cannot be combined with align_corners")
    return ops.Resize(
        "cubic" if mode == "bicubic" else "linear",
        "align_corners" if align_corners else "half_pixel",
        cubic_a=-0.5 if antialias else -0.75,
        exclude_outside=bool(antialias),
        antialias=bool(antialias),
        **shared,
    )


def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    x = as_floats(input)
    if (rank := x.ndim - 2) < 1:
        raise ShapeError(f"expected an input with at least 3 axes, got shape {x.shape}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give either size or scale_factor")
    if scale_factor is not None:
        if np.shape(scale_factor) not in ((), (rank,)):
            raise ArgumentError(f"scale_factor must be a number or {rank} of them, got {scale_factor}")
        scales = tuple(np.full(rank, scale_factor, np.float64).tolist())
        if not recompute_scale_factor and mode != "area":
            return apply(_resize_op(rank, mode, align_corners, antialias, scales), x)
        size = [math.floor(side * scale) for side, scale in zip(x.shape[2:], scales)]
    sizes: Any = size if is_open(size) else per_axis("size", size, rank)
    if mode == "area":
        return adaptive_avg_pool(rank, x, sizes)
    return apply(_resize_op(rank, mode, align_corners, antialias), x, None, size_operand(sizes))


def _shuffle(op: ops.Op, input: Any) -> Tensor:
    x = as_tensor(input)
    if x.ndim < 3:
        raise ShapeError(f"expected an input with at least 3 axes, got shape {x.shape}")
    if x.ndim == 4:
        return apply(op, x)
    y = apply(op, x.view(math.prod(x.shape[:-3]), *x.shape[-3:]))
    return y.view(x.shape[:-3] + y.shape[1:])


def grid_sample(
    input: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """It has no gradient."""
    ops.base.check_choice("mode", mode, SAMPLING_MODES)
    op = ops.GridSample(SAMPLING_MODES[mode], padding_mode, bool(align_corners))
    return apply(op, as_floats(input), as_floats(grid))


def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    return _shuffle(ops.DepthToSpace(integer(upscale_factor), "CRD"), input)


def pixel_unshuffle(input: Any, downscale_factor: int) -> Tensor:
    return _shuffle(ops.SpaceToDepth(integer(downscale_factor), "CRD"), input)
