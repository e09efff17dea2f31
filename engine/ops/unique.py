"""The distinct elements or slices of a tensor."""

from typing import Any

import numpy as np

from .base import INT64, Array, Op, normalize_axis


class Unique(Op):
    """Gives the distinct slices along `axis`, their first indices, each slice's index among them, and their counts.

    Without an axis, x is flattened. Unless `is_sorted`, they are in order of first occurrence.
    """

    axis: int | None = None
    is_sorted: bool = True

    data_dependent = True

    def reference(self, xp: Any, x: Array) -> tuple[Array, ...]:
        x, axis = (x.ravel(), 0) if self.axis is None else (x, normalize_axis(self.axis, x.ndim))
        on_host = x if xp is np else x.get()
        _, firsts, inverse, counts = np.unique(on_host, True, True, True, axis if x.ndim > 1 else None)
        if not self.is_sorted:
            order = np.argsort(firsts)
            firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
        indices = [xp.asarray(array.ravel().astype(INT64)) for array in (firsts, inverse, counts)]
        return x.take(indices[0], axis), *indices
