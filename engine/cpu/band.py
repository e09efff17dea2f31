"""Depthwise convolution, pooling, resizing and transposed convolution, fused with their dense neighbours."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from ..ops.window import pointwise_axis
from .builder import Builder
from .dense import Dense
from .epilogue import Epilogue, WithEpilogue
from .filters import BUNDLE_ROWS, IN_PLACE, Filter
from .isa import L2_BYTES, LANES, TILE_ROWS, VECTOR_BYTES, ceil_div, kernels, strip_width
from .layout import blocked
from .tensors import Blocked, Placed
from .tiling import balanced_share, even_share, share_of_blocks, wanted_tasks

DEPTHWISE, RESAMPLE, SPREAD = (stage.value for stage in kernels.Stage)
PICK, WEIGHTED, MAXIMUM = (blend.value for blend in kernels.Blend)

LEAST_FUSED_PIXELS = 36  # per image; below this a product does better over the whole batch at once
LEAST_BAND_PIXELS = 8 * TILE_ROWS  # what a consumer needs in order to use each weight often enough
STEM_BUNDLES = 2  # of a band, among which its transformed weights are shared
BAND_VECTORS = 128 * max(LANES, 8)  # of the rows at hand; taller bands carry fewer rows over


class Taps(NamedTuple):
    """Along one axis: each output's inputs, int32 [out, count], where -1 is the fill value; and their weights."""

    indices: np.ndarray
    weights: np.ndarray | None = None
    divisors: np.ndarray | None = None  # float32 [out], of the weighted sums


class Resampling(NamedTuple):
    blend: int
    fill: float
    y: Taps
    x: Taps
    label: str


@dataclass
class Band(WithEpilogue):
    stage: int
    filter: Filter
    images: int
    source: Blocked | Dense  # the latter is the producer
    resampling: Resampling | None = None
    consumer: Filter | None = None
    row_sums: Blocked | None = None

    @property
    def epilogue(self) -> Epilogue:
        return (self.consumer or self.filter).epilogue

    def can_take(self, consumer: Filter, lanes: int) -> bool:
        """With a consumer, only rows can be shared out, so there must be enough of them."""
        y, x = self.filter.y, self.filter.x
        if self.consumer or consumer.reading != IN_PLACE or self.filter.epilogue.channels * x.out * 4 > L2_BYTES:
            return False
        rows = max(ceil_div(LEAST_BAND_PIXELS, x.out), y.kernel)
        return y.out * x.out >= LEAST_FUSED_PIXELS and (lanes == 1 or self.images * (y.out // rows) >= lanes)

    def followed_by(self, builder: Builder, made: Blocked, consumer: Filter, target: Blocked) -> Blocked:
        """From now on it makes `target` rather than `made`."""
        consumer.y, consumer.x = pointwise_axis(self.filter.y.out), pointwise_axis(self.filter.x.out)
        self.consumer, made.buffer.deferred = consumer, None
        return builder.defer(self, target)

    def can_sum_rows(self, made: Blocked, images: int) -> bool:
        """Whether a global pooling of `made` can start here, while its rows are in cache."""
        f = self.filter
        own_shape = (self.images, f.epilogue.channels, f.y.out, f.x.out)
        return not self.consumer and images == self.images and made.axis == 1 and made.shape == own_shape

    def emit(self, builder: Builder, target: Blocked) -> None:
        f = self.filter
        if isinstance(self.source, Dense) and self.images > 1 and f.y.size * f.x.size < LEAST_FUSED_PIXELS:
            taps = Blocked((self.images, self.source.filter.blocks * LANES, f.y.size, f.x.size), 1)
            self.source.emit(builder, taps, f.epilogue)  # only a transposed convolution's producer is this small
            self.source = taps
        producer = self.source if isinstance(self.source, Dense) else None
        if producer and producer.filter.bundled:  # so that bundles end where the rows that a band reads do
            producer.filter.lead = (f.y.before + f.y.stride - f.y.span) % BUNDLE_ROWS
        filters = [producer.filter if producer else None, f, self.consumer]
        folded = [f.epilogue if self.stage == SPREAD else None, None, None]
        packed = [part.packed_weights(builder, epilogue) if part else None for part, epilogue in zip(filters, folded)]
        flops = sum(part.flops(self.images) for part in filters if part)
        own = f.parameters(builder, packed[1])
        absent = own | {"weights": 0}
        source = self.source
        operands = {
            "stage": self.stage,
            "producer": producer.filter.parameters(builder, packed[0]) if producer else absent,
            "filter": own,
            "consumer": self.consumer.parameters(builder, packed[2]) if self.consumer else absent,
            "resampling": self._resampling_parameters(builder),
            "source": builder.tensor(source.source if isinstance(source, Dense) else source),
            "target": builder.tensor(target),
            "row_sums": builder.tensor(self.row_sums),
            "images": self.images,
        }
        traffic = self.images * (f.y.size * f.x.size + f.y.out * f.x.out) * f.blocks * LANES
        tiling = self._tiling(wanted_tasks(builder.lanes, flops + 16 * traffic), builder.lanes)
        builder.emit(kernels.band(operands | tiling), target, self._algorithm(), flops)

    def _tiling(self, tasks: int, lanes: int) -> dict[str, int]:
        f, y, x = self.filter, self.filter.y, self.filter.x
        producer = self.source.filter if isinstance(self.source, Dense) else None
        spread = y.kernel * x.kernel if self.stage == SPREAD and producer else 1
        rows_read = y.size / y.out  # per row made
        # Per row made: the vectors that must stay in L2 for the whole band, and those that should stay in L1.
        kept = (f.blocks * x.out if self.consumer else 0) + (
            producer.depth / LANES * x.size * rows_read if producer else 0
        )
        wide = 2 * spread * x.size * rows_read
        rows = int(min(L2_BYTES / 3 / VECTOR_BYTES / (kept + wide), max(BAND_VECTORS / x.out, 8)))
        if producer:
            rows = min(rows, max(int(BAND_VECTORS / wide), ceil_div(2 * LEAST_BAND_PIXELS, x.out)))
        multiple = y.stride if self.stage == SPREAD else 1
        if producer and producer.bundled:
            multiple = BUNDLE_ROWS // gcd(BUNDLE_ROWS, y.stride)
            rows = max(rows, ceil_div(STEM_BUNDLES * BUNDLE_ROWS, y.stride))
        lanes, task_blocks = min(lanes, tasks), f.blocks
        least = max(ceil_div(LEAST_BAND_PIXELS, x.out), y.kernel if producer else 1)
        if self.consumer or (producer and producer.halves) or self.images * (y.out // least) >= 2 * lanes:
            rows = min(rows, max(ceil_div(y.out * self.images, tasks), least))
            rows = balanced_share(y.out, rows, lanes, self.images, multiple)
        else:  # too few rows to go round, so the lanes share out channels
            rows = even_share(y.out, max(rows, 1024 // x.out), multiple)
            task_blocks = share_of_blocks(f.blocks, self.images, tasks, lanes)
        pass_blocks = 1 if spread > 1 else strip_width(task_blocks)
        return {"task_rows": rows, "task_blocks": task_blocks, "pass_blocks": pass_blocks}

    def _resampling_parameters(self, builder: Builder) -> dict[str, Any]:
        if (r := self.resampling) is None:
            return _NO_RESAMPLING
        y, x = (dict(zip(Taps._fields, map(builder.array, taps)), count=taps.indices.shape[1]) for taps in (r.y, r.x))
        return {"blend": r.blend, "fill": r.fill, "y": y, "x": x}

    def _algorithm(self) -> str:
        size = f"{self.filter.y.kernel}x{self.filter.x.kernel}"
        parts = [self.resampling.label if self.resampling else f"{'transposed' if self.stage else 'depthwise'} {size}"]
        if isinstance(self.source, Dense) and self.stage != SPREAD:
            parts.insert(0, self.source.filter.label)
        return " + ".join([*parts, self.consumer.label] if self.consumer else parts)


_NO_TAPS = {"count": 0, "indices": 0, "weights": 0, "divisors": 0}
_NO_RESAMPLING = {"blend": PICK, "fill": 0.0, "y": _NO_TAPS, "x": _NO_TAPS}


def band_source(builder: Builder, x: Placed, height: int, width: int) -> Blocked | Dense:
    """The convolution that makes `x`, if a band can run it as its producer; or else `x` itself."""
    work = x.open_work
    if isinstance(work, Dense) and isinstance(x, Blocked) and x.axis == 1 and height * width >= LEAST_FUSED_PIXELS:
        f, weights = work.filter, work.filter.weights
        assert weights is not None
        few_rows_fit = width * f.depth * 4 <= L2_BYTES // 4
        if weights.groups == 1 and few_rows_fit and not work.winograd_pairs:
            if f.reading == IN_PLACE:  # only its pixel count matters, so any geometry will do
                f.y, f.x, work.images = pointwise_axis(height), pointwise_axis(width), x.pixels // (height * width)
            if (f.y.out, f.x.out) == (height, width) and (f.planar or f.reading == IN_PLACE):
                builder.settle(work.source)
                return work
    source = blocked(builder, x, 1)
    builder.settle(source)
    return source
