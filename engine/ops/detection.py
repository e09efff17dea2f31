"""The operators of detectors' heads."""

from math import ceil, inf, isnan
from typing import Any

from ..errors import ArgumentError, ShapeError
from ..memory import check_available
from .base import INT64, Array, Op, Spec, check_choice, check_shape, check_types, checked_shape
from .window import check_extents

MOST_SAMPLES = 2**20  # along one side of a region


class NonMaxSuppression(Op):
    """boxes [N, B, 4], scores [N, classes, B], and optional scalars: most boxes per class, overlap and score limits.

    Gives rows of image, class and box. A box is two opposite corners or, if `centred`, its centre and sizes.
    """

    centred: bool = False

    data_dependent = True

    def reference(
        self, xp: Any, boxes: Array, scores: Array, most: Array = None, overlap: Array = None, floor: Array = None
    ) -> Array:
        check_types("f", boxes, scores)
        if scores.ndim != 3:
            raise ShapeError(f"expected scores with 3 axes, got shape {scores.shape}")
        check_shape("boxes", boxes, (len(scores), scores.shape[2], 4))
        limits = zip(Spec.all_of(most, overlap, floor), (0, 0.0, -inf))
        most, overlap, floor = (default if spec is None else spec.item() for spec, default in limits)
        if not 0 <= overlap <= 1:
            raise ArgumentError(f"the overlap threshold must be from 0 to 1, got {overlap}")
        a, b = boxes[..., :2], boxes[..., 2:]
        low, high = (a - b / 2, a + b / 2) if self.centred else (xp.minimum(a, b), xp.maximum(a, b))
        edges = xp.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1).transpose(0, 2, 1)
        passing, rows = scores > floor, []
        for image, label in xp.argwhere(passing.any(-1)).tolist():
            candidates = xp.flatnonzero(passing[image, label])
            candidates = candidates[xp.argsort(-scores[image, label, candidates], kind="stable")]
            kept = _suppress(xp, edges[image].take(candidates, 1), most, overlap)
            rows += [(image, label, box) for box in candidates[kept].tolist()]
        return xp.array(rows, INT64).reshape(-1, 3)


def _suppress(xp: Any, edges: Array, most: int, overlap: float) -> list[int]:
    """The columns that survive. A column of `edges` holds a box's low corner, high corner and area; best first."""
    alive, kept = xp.ones(edges.shape[1], bool), list[int]()
    while len(kept) < most and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        box, rest = edges[:, best, None], edges[:, best:]
        sides = xp.maximum(xp.minimum(rest[2:4], box[2:4]) - xp.maximum(rest[:2], box[:2]), 0)
        shared = sides[0] * sides[1]
        alive[best:] &= ~(shared / (rest[4] + box[4] - shared) > overlap)
        alive[best] = False
    return kept


class RoiAlign(Op):
    """x [N, C, H, W], regions [R, 4] as x1, y1, x2, y2, and each region's image [R]. Gives [R, C, *sizes]."""

    sizes: tuple[int, int] = (1, 1)
    mode: str = "avg"
    samples: int = 0  # along each side of a cell; 0 means about one per pixel
    scale: float = 1.0
    half_pixel: bool = True

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("avg", "max"))
        check_extents("output sizes", self.sizes, 1)
        check_extents("the sampling ratio", (self.samples,), 0)

    def infer(self, x: Spec, regions: Spec, images: Spec) -> Spec:
        check_types("f", x, regions)
        check_types("iu", images)
        if len(x.shape) != 4 or 0 in x.shape[1:] or len(images.shape) != 1:
            raise ShapeError(f"expected images with 4 axes and a list of indices, got {x.shape} and {images.shape}")
        check_shape("regions", regions, (*images.shape, 4))
        return Spec(checked_shape((*images.shape, x.shape[1], *self.sizes)), x.dtype)

    def reference(self, xp: Any, x: Array, regions: Array, images: Array) -> Array:
        if ((images < 0) | (images >= len(x))).any():
            raise ShapeError(f"a region names an image outside the batch of {len(x)}")
        y = xp.empty((len(regions), *self.sizes, x.shape[1]), x.dtype)
        pixels = xp.ascontiguousarray(x.transpose(0, 2, 3, 1))
        corners = (regions * self.scale - 0.5 * self.half_pixel).tolist()
        for index, (left, top, right, bottom) in enumerate(corners):
            rows, row_weights = self._taps(xp, top, bottom, self.sizes[0], x.shape[2], x.dtype)
            columns, column_weights = self._taps(xp, left, right, self.sizes[1], x.shape[3], x.dtype)
            check_available(rows.size * columns.size * x.shape[1] * x.itemsize * 2)
            taps = pixels[images[index], rows[:, :, None, None], columns]  # [cell, tap, cell, tap, C]
            weights = row_weights[:, :, None, None] * column_weights
            if self.mode == "max":
                y[index] = (taps * weights[..., None]).max((1, 3))
            else:
                y[index] = xp.einsum("hawbc,hawb->hwc", taps, weights) * (4 / (rows.shape[1] * columns.shape[1]))
        return y.transpose(0, 3, 1, 2)

    def _taps(self, xp: Any, start: float, end: float, cells: int, size: int, dtype: Any) -> tuple[Array, Array]:
        """Pixels and weights [cells, 2 * samples] along one axis."""
        length = end - start if self.half_pixel else max(end - start, 1)
        if not max(abs(length), abs(start), self.samples * cells) <= MOST_SAMPLES or isnan(length + start):
            raise ShapeError(f"cannot sample a region from {start} to {end}")
        samples = self.samples or ceil(length / cells)
        if samples < 1:
            return xp.zeros((cells, 2), INT64), xp.zeros((cells, 2), dtype)
        positions = start + (xp.arange(cells * samples).reshape(cells, samples) + 0.5) * (length / cells / samples)
        inside = (positions >= -1) & (positions <= size)
        fraction, low = xp.modf(positions.clip(0, size - 1))
        weights = xp.hstack([(1 - fraction) * inside, fraction * inside])
        return xp.hstack([low, xp.minimum(low + 1, size - 1)]).astype(INT64), weights.astype(dtype)
