"""The determinant."""

from math import prod
from typing import Any

from ..errors import ShapeError
from .base import Array, Op, Spec, check_types


class Determinant(Op):
    """x [..., M, M] -> [...]."""

    def infer(self, x: Spec) -> Spec:
        check_types("f", x)
        if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"expected square matrices, got shape {x.shape}")
        return Spec(x.shape[:-2], x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        """Gaussian elimination with partial pivoting in float64. `linalg.det` would start BLAS threads."""
        batch = xp.arange(prod(x.shape[:-2]))
        remaining, y = x.astype("float64").reshape(len(batch), *x.shape[-2:]), xp.ones(len(batch))
        for _ in range(x.shape[-1] if x.size else 0):
            pivot_indices = xp.abs(remaining[:, :, 0]).argmax(1)
            pivot_rows = remaining[batch, pivot_indices]
            remaining[batch, pivot_indices] = remaining[:, 0].copy()
            pivots = pivot_rows[:, :1]
            y *= xp.where(pivot_indices == 0, pivots[:, 0], -pivots[:, 0])
            ratios = pivot_rows[:, 1:] / xp.where(pivots == 0, 1, pivots)
            remaining = remaining[:, 1:, 1:] - remaining[:, 1:, :1] * ratios[:, None]
        return y.reshape(x.shape[:-2]).astype(x.dtype)
