"""Resizing, as one table of source positions and weights per axis."""

from collections.abc import Callable
from math import ceil, inf, isfinite
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError, ShapeError
from ..memory import check_available
from .base import (
    ANY_TYPE,
    MOST_ELEMENTS,
    NUMBERS,
    Array,
    Op,
    Spec,
    along,
    check_choice,
    check_least_rank,
    check_types,
    checked_shape,
    normalize_axes,
)
from .tables import Tabulated, Taps, apply_tables

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
HALFWAY_TOLERANCE = 1e-6  # ONNX Runtime counts a position this close to halfway as a tie
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - HALFWAY_TOLERANCE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + HALFWAY_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
    "by_direction": np.floor,  # but ceil when shrinking, as in ONNX's opsets before 11
}
TABLE_BYTES = 128  # per pair of taps, while a table is worked out
# Up to this output height plus width, PyTorch finds the nearest pixels of an image with another CPU kernel.
MAX_SMALL_OUTPUT_EXTENT = 128


class Stretch(NamedTuple):
    """How one axis is resized."""

    size: int
    out: int
    scale: float | None = None  # as given; None if it is out / size
    region: tuple[float, float] = (0.0, 1.0)


class Resize(Tabulated):
    """x, either scales or sizes, and an optional region. An empty operand counts as left out.

    `convention` names the library whose arithmetic decides the output size and the nearest pixel: ONNX Runtime and
    PyTorch both round them in floating point, and differently.
    """

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"  # of mode "nearest"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    axes: tuple[int, ...] = ()  # those that the operands describe; empty means all
    aspect: str = "stretch"
    convention: str = "onnx"
    scale_factors: tuple[float, ...] = ()  # in place of the scales operand, since PyTorch's are float64

    static_inputs = (1, 2, 3)

    def __post_init__(self) -> None:
        check_choice("the resize mode", self.mode, ("nearest", "linear", "cubic"))
        check_choice("the coordinate mode", self.coordinates, COORDINATES)
        check_choice("the rounding mode", self.rounding, ROUNDINGS)
        check_choice("the aspect policy", self.aspect, ("stretch", "not_larger", "not_smaller"))
        check_choice("convention", self.convention, ("onnx", "pytorch"))
        if not abs(self.cubic_a) <= 16:
            raise ArgumentError(f"the cubic coefficient must be from -16 to 16, got {self.cubic_a}")

    def stretches(
        self, x: Spec, scales: Spec | None = None, sizes: Spec | None = None, region: Spec | None = None
    ) -> list[Stretch]:
        axes = normalize_axes(self.axes, len(x.shape)) or range(len(x.shape))
        inputs = [x.shape[axis] for axis in axes]
        factors: list[Any] = scales.floats() if scales else list(self.scale_factors)
        outs = sizes.ints() if sizes and 0 not in sizes.shape else []
        if sorted((len(factors), len(outs))) != [0, len(axes)]:
            raise ShapeError(f"expected either {len(axes)} scales or as many sizes, got {factors} and {outs}")
        if factors:
            if not all(0 < factor <= MOST_ELEMENTS for factor in factors):
                raise ArgumentError(f"scales must be positive and finite, got {factors}")
            precision = np.float64 if self.convention == "pytorch" else np.float32
            outs = [size if f == 1 else int(precision(size * f)) for size, f in zip(inputs, factors)]
        elif self.aspect != "stretch" and 0 not in inputs:
            factor = (min if self.aspect == "not_larger" else max)(out / size for out, size in zip(outs, inputs))
            factor = float(np.float32(factor))  # as in ONNX Runtime; halfway cases round up
            factors, outs = [factor] * len(axes), [int(float(np.float32(size * factor)) + 0.5) for size in inputs]
        bounds = [0.0] * len(axes) + [1.0] * len(axes)
        if self.coordinates == "tf_crop_and_resize":
            bounds = region.floats() if region else []
            if len(bounds) != 2 * len(axes) or not all(map(isfinite, bounds)):
                raise ShapeError(f"expected a region of {2 * len(axes)} finite numbers, got {bounds}")
        regions = zip(bounds, bounds[len(axes) :])
        chosen = dict(zip(axes, map(Stretch, inputs, outs, factors or [None] * len(axes), regions)))
        return [chosen.get(axis) or Stretch(size, size) for axis, size in enumerate(x.shape)]

    def infer(self, x: Spec, scales: Spec | None = None, sizes: Spec | None = None, region: Spec | None = None) -> Spec:
        check_types(ANY_TYPE if self.mode == "nearest" else NUMBERS, x)
        check_least_rank(x, 1)
        shape = checked_shape(stretch.out for stretch in self.stretches(x, scales, sizes, region))
        if any(out and not size for size, out in zip(x.shape, shape)):
            raise ShapeError(f"cannot resize the empty shape {x.shape} to {shape}")
        return Spec(shape, x.dtype)

    def taps(self, *specs: Any) -> list[Taps | None]:
        """For each axis its table, or None if the axis is unchanged. Positions lie inside the input."""
        stretches = self.stretches(*specs)
        keeps_shape = all(s.size == s.out and s.region == (0, 1) for s in stretches)
        if self.convention == "onnx" and keeps_shape:  # ONNX Runtime copies, whatever the scales
            return [None] * len(stretches)
        is_small = len(self.axes) == 2 and sum(stretches[axis].out for axis in self.axes) <= MAX_SMALL_OUTPUT_EXTENT
        return [
            None
            if s.size == s.out and (s.scale in (None, 1) or self.copies_equal_sizes) and s.region == (0, 1)
            else self._taps(s, is_small)
            for s in stretches
        ]

    @property
    def copies_equal_sizes(self) -> bool:
        """Whether an axis whose size does not change is copied, whatever its scale."""
        return self.convention == "pytorch" and (self.mode == "linear" or self.antialias)

    def reference(self, xp: Any, x: Array, *operands: Array) -> Array:
        specs = Spec.all_of(x, *operands)
        if 0 in (shape := self.infer(*specs).shape):
            return xp.empty(shape, x.dtype)
        y = x if self.mode == "nearest" or x.dtype.kind == "f" else x.astype(np.float64)
        y = apply_tables(xp, y, self.taps(*specs))
        if y.dtype != x.dtype:
            y = xp.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
        return y

    def positions(self, stretch: Stretch) -> np.ndarray:
        """Where each output lies in the input.

        A rounding error changes the nearest pixel, so that mode repeats ONNX Runtime's float32 operations in order.
        """
        size, out, scale, region = stretch
        real: Any = np.float32 if self.mode == "nearest" else np.float64
        outputs, mode, (start, end) = np.arange(out, dtype=real), self.coordinates, map(real, region)
        if mode == "tf_crop_and_resize" and out == 1:
            return outputs + (start + end) / 2 * (size - 1)
        if mode in ("align_corners", "tf_crop_and_resize"):
            return start * (size - 1) + outputs * (end - start) * (size - 1) / max(out - 1, 1)
        if not out or (mode == "pytorch_half_pixel" and out == 1):
            return outputs
        scale = real(scale or out / size)
        if mode == "half_pixel_symmetric":
            offset = real(size / 2) * (1 - out / (scale * size))
            return (offset + (outputs.astype(np.float64) + 0.5) / scale - 0.5).astype(real)
        positions = (outputs if mode == "asymmetric" else outputs + 0.5) / scale
        return positions if mode in ("asymmetric", "tf_half_pixel_for_nn") else positions - 0.5

    def _find_pytorch_indices(self, stretch: Stretch, is_small: bool) -> np.ndarray:
        """PyTorch multiplies by the float32 inverse of the scale, where ONNX Runtime divides by the scale."""
        size, out, scale, _ = stretch
        is_centred = self.coordinates == "half_pixel"
        if scale is None or (is_small and not is_centred and out in (size, 2 * size)):
            step = np.float32(size / max(out, 1))
        else:
            step = np.float32(1 / scale)
        products = (np.arange(out) + 0.5 * is_centred) * float(step)
        shift = 0.5 if is_centred and not is_small else 0.0  # subtracted in a fused multiply-add, and added back
        positions = (products - shift).astype(np.float32) + np.float32(shift)
        return np.minimum(positions.astype(np.int64), size - 1)

    def _taps(self, stretch: Stretch, is_small: bool) -> Taps:
        size, out, scale, _ = stretch
        check_available(out * TABLE_BYTES)
        if self.mode == "nearest" and self.convention == "pytorch":
            return self._find_pytorch_indices(stretch, is_small)[:, None], None
        positions = self.positions(stretch).astype(np.float64)[:, None]
        if self.mode == "nearest":
            rounding = "ceil" if self.rounding == "by_direction" and out < size else self.rounding
            return ROUNDINGS[rounding](positions).clip(0, size - 1).astype(np.int64), None
        squeeze = min(scale or out / size, 1) if self.antialias and out else 1
        reach = ceil((1 if self.mode == "linear" else 2) / squeeze)
        check_available(out * reach * TABLE_BYTES)
        sources = np.floor(positions) + np.arange(1 - reach, reach + 1)
        weights = interpolation_weights(np, self.mode, (sources - positions) * squeeze, self.cubic_a)
        if self.exclude_outside:
            weights[(sources < 0) | (sources >= size)] = 0
        if self.exclude_outside or squeeze < 1:
            totals = weights.sum(1, keepdims=True)
            weights /= np.where(totals == 0, inf, totals)
        return sources.clip(0, size - 1).astype(np.int64), weights


def interpolation_weights(xp: Any, mode: str, offsets: Array, a: float = -0.75) -> Array:
    """The "linear" or "cubic" weights of pixels at these offsets from a sample."""
    if mode == "linear":
        return xp.maximum(1 - xp.abs(offsets), 0)
    d = xp.minimum(xp.abs(offsets), 2)
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


class CropAndResize(Op):
    """A resize of a region that may reach outside the input, where the result is `fill`."""

    resize: Resize
    fill: float = 0.0

    static_inputs = Resize.static_inputs

    def infer(self, *specs: Any) -> Spec:
        return self.resize.infer(*specs)

    def reference(self, xp: Any, x: Array, *operands: Array) -> Array:
        y = self.resize.reference(xp, x, *operands)
        for axis, stretch in enumerate(self.resize.stretches(*Spec.all_of(x, *operands)) if y.size else ()):
            positions = xp.asarray(self.resize.positions(stretch))
            outside = (positions < 0) | (positions > stretch.size - 1)
            y = xp.where(along(outside, axis, y.ndim), xp.asarray(self.fill).astype(y.dtype), y)
        return y
