"""Padding."""

from typing import Any

import numpy as np

from ..errors import ShapeError
from .base import ANY_TYPE, Array, Spec, check_choice, check_scalar, check_types, checked_shape, normalize_axes
from .tables import Tabulated, Taps, apply_tables
from .window import check_extents


class Pad(Tabulated):
    """x, pads (all the leading widths, then all the trailing), and an optional fill value and axes.

    Negative widths crop, and do so first.
    """

    mode: str = "constant"

    static_inputs = (1, 3)

    def __post_init__(self) -> None:
        check_choice("the padding mode", self.mode, ("constant", "reflect", "edge", "wrap"))

    def widths(self, x: Spec, pads: Spec, value: Spec | None = None, axes: Spec | None = None) -> list[tuple[int, int]]:
        """Before and after, for each axis."""
        rank, sides = len(x.shape), pads.ints()
        chosen = normalize_axes(axes.ints(), rank) if axes else range(rank)
        if len(sides) != 2 * len(chosen):
            raise ShapeError(f"expected {2 * len(chosen)} padding widths for shape {x.shape}, got {sides}")
        widths = dict(zip(chosen, zip(sides, sides[len(chosen) :])))
        return [widths.get(axis, (0, 0)) for axis in range(rank)]

    def sources(self, size: int, before: int, after: int) -> np.ndarray:
        """The input position of each output along one axis; -1 stands for the fill value."""
        positions = np.arange(-before, size + after)
        first, count = max(-before, 0), _kept(size, before, after)
        if self.mode == "constant" or not positions.size:
            return np.where((positions >= 0) & (positions < size), positions, -1)
        if self.mode == "edge" or count == 1:
            return positions.clip(first, first + count - 1)
        if self.mode == "wrap":
            return first + (positions - first) % count
        return first + count - 1 - abs((positions - first) % (2 * count - 2) - (count - 1))

    def taps(self, x: Spec, *operands: Any) -> list[Taps | None]:
        sides = zip(x.shape, self.widths(x, *operands))
        return [(self.sources(size, *width)[:, None], None) if any(width) else None for size, width in sides]

    def infer(self, x: Spec, pads: Spec, value: Spec | None = None, axes: Spec | None = None) -> Spec:
        check_types(ANY_TYPE, x, value)
        if value:
            check_scalar(value)
        widths = self.widths(x, pads, value, axes)
        for size, (before, after) in zip(x.shape, widths):
            kept = _kept(size, before, after)
            if size + before + after < 0 or (kept < 1 and self.mode != "constant" and max(before, after) > 0):
                raise ShapeError(f"widths {widths} leave nothing of shape {x.shape} to pad")
        check_extents("padding widths", tuple(abs(side) for width in widths for side in width), 0)
        return Spec(checked_shape(size + sum(width) for size, width in zip(x.shape, widths)), x.dtype)

    def reference(self, xp: Any, x: Array, pads: Array, value: Array = None, axes: Array = None) -> Array:
        specs = Spec.all_of(x, pads, value, axes)
        fill, shape = 0 if value is None else value.reshape(()), self.infer(*specs).shape
        if not x.size or 0 in shape:
            return xp.full(shape, fill, x.dtype)
        return apply_tables(xp, x, self.taps(*specs), fill)


def _kept(size: int, before: int, after: int) -> int:
    return size + min(before, 0) + min(after, 0)
