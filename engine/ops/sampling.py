"""Sampling an image at given coordinates."""

from itertools import product
from math import prod
from typing import Any

from ..errors import ShapeError
from .base import INT64, Array, Op, Spec, check_choice, check_least_rank, check_shape, check_types, checked_shape
from .indexing import open_grid
from .resize import interpolation_weights

FAR = 2.0**30  # coordinates are clamped to this, so that they convert to integers


class GridSample(Op):
    """x [N, C, *sizes] and a grid [N, *outs, len(sizes)] of coordinates from -1 to 1, the last axis first."""

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        check_choice("the padding mode", self.padding, ("zeros", "border", "reflection"))

    def infer(self, x: Spec, grid: Spec) -> Spec:
        check_types("f", x, grid)
        rank = len(x.shape)
        if not 3 <= rank <= 5 or len(grid.shape) != rank or 0 in x.shape[2:]:
            raise ShapeError(f"cannot sample an image of shape {x.shape} with a grid of shape {grid.shape}")
        check_shape("a grid", grid, (x.shape[0], *grid.shape[1:-1], rank - 2))
        return Spec(x.shape[:2] + grid.shape[1:-1], x.dtype)

    def reference(self, xp: Any, x: Array, grid: Array) -> Array:
        pixels = xp.moveaxis(x, 1, -1)
        images = open_grid(xp, grid.shape[:-1])[0]
        y = xp.zeros((*grid.shape[:-1], x.shape[1]), x.dtype)
        for taps in product(*(self._taps(xp, grid[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:]))):
            sources, weights = zip(*taps)
            y += pixels[images, *sources] * xp.expand_dims(prod(weights), -1)
        return xp.moveaxis(y, -1, 1)

    def _taps(self, xp: Any, grid: Array, size: int) -> list[tuple[Array, Array]]:
        position = (grid + 1) / 2 * (size - 1) if self.align_corners else ((grid + 1) * size - 1) / 2
        position = xp.nan_to_num(position, nan=-FAR).clip(-FAR, FAR)
        if self.mode == "nearest":
            taps = [(xp.rint(self._folded(xp, position, size)), xp.ones_like(position))]
        else:
            reach = 1 if self.mode == "linear" else 2
            sources = (xp.floor(position) + offset for offset in range(1 - reach, reach + 1))
            taps = [(self._folded(xp, s, size), interpolation_weights(xp, self.mode, s - position)) for s in sources]
        return [(s.clip(0, size - 1).astype(INT64), weight * ((s >= 0) & (s < size))) for s, weight in taps]

    def _folded(self, xp: Any, position: Array, size: int) -> Array:
        """Moved into the image, unless the outside is zero."""
        if self.padding == "reflection" and size > 1:
            low, span = (0, size - 1) if self.align_corners else (-0.5, size)
            position = low + span - xp.abs((position - low) % (2 * span) - span)
        return position if self.padding == "zeros" else position.clip(0, size - 1)


class AffineGrid(Op):
    """Matrices [N, rank, rank + 1] and an image shape (N, C, *sizes). Gives the grid for GridSample."""

    align_corners: bool = False

    static_inputs = (1,)

    def infer(self, matrices: Spec, shape: Spec) -> Spec:
        check_types("f", matrices)
        image = Spec(checked_shape(shape.ints()), matrices.dtype)
        check_least_rank(image, 3)
        batch, _, *sizes = image.shape
        check_shape("matrices", matrices, (batch, len(sizes), len(sizes) + 1))
        return Spec((batch, *sizes, len(sizes)), matrices.dtype)

    def reference(self, xp: Any, matrices: Array, shape: Array) -> Array:
        sizes = shape.ravel().tolist()[2:]
        steps = [xp.linspace(-1, 1, n) * (1 if self.align_corners else (n - 1) / max(n, 1)) for n in sizes]
        points = xp.stack([*xp.meshgrid(*steps, indexing="ij")[::-1], xp.ones(sizes)], -1)
        return xp.einsum("...k,nrk->n...r", points.astype(matrices.dtype), matrices)
