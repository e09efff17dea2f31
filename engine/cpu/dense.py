"""Convolutions and linear layers that run as matrix products."""

from dataclasses import dataclass
from functools import lru_cache

from ..ops import Axis
from . import winograd
from .builder import Builder
from .elementwise import Elementwise
from .epilogue import Epilogue, WithEpilogue
from .filters import BUNDLE_ROWS, BUNDLES, BYTES_VNNI, FLOATS, GATHERED, IN_PLACE, PLAIN_ROWS, Filter
from .isa import L2_BYTES, LANES, SMALL_CACHES, TILE_ROWS, VECTOR_BYTES, blocks_of, ceil_div, kernels
from .tensors import Blocked, Placed
from .tiling import balanced_share, even_share, share_of_blocks, wanted_tasks

NO_SHORTCUT, WINDOWS_IN_PLACE, GATED_WEIGHTS = (shortcut.value for shortcut in kernels.Shortcut)
# Nothing prefetches the weights of a task's first pass, so a pass is kept short.
# With small caches a strip of them must stay in L1, also the wider one of a product that skips zeros.
PASS_DEPTH, RECTIFIED_PASS_DEPTH = (96, 64) if SMALL_CACHES else (256, 256) if LANES == 16 else (512, 512)


@dataclass
class Dense(WithEpilogue):
    source: Placed  # blocked, or packed if the filter is planar
    filter: Filter
    images: int
    winograd_pairs: int = 0  # 0: direct
    winograd_dot: int = FLOATS
    pooled: Blocked | None = None  # a second result: the maxima of 2x2 outputs
    only_pooled: bool = False
    may_move: bool = True  # not if on fewer threads it would be part of a band: the sums must not differ

    @property
    def epilogue(self) -> Epilogue:
        return self.filter.epilogue

    def take_pooling(self, x: Blocked, axes: tuple[Axis, ...], result: Blocked) -> bool:
        """At stride 1, Winograd's tiles have even sides, so each can be max-pooled while it is in L1."""
        f = self.filter
        halving = tuple(Axis(axis.out, axis.out // 2, 2, 2, 1, 0, 0) for axis in (f.y, f.x))
        if not self.winograd_pairs or axes != halving or x.axis != 1 or f.y.dilation * f.x.dilation * f.y.stride > 1:
            return False
        if x.channels != f.epilogue.channels:
            return False  # a view of some of the channels
        self.pooled = result
        self.only_pooled = x.exclusive and not (f.epilogue.residual or f.epilogue.late_residual)
        return True

    def commutes_with_averaging(self, x: Placed, axes: tuple[Axis, ...]) -> bool:
        """An affine 1x1 convolution can follow an unpadded average pooling instead, on fewer pixels."""
        f, e = self.filter, self.filter.epilogue
        is_affine = f.reading == IN_PLACE and not (e.activation or e.residual or e.late_residual)
        unpadded = all(not a.before and (a.out - 1) * a.stride + a.span <= a.size for a in axes)
        return self.may_move and is_affine and unpadded and isinstance(x, Blocked) and x.axis == 1

    def emit(self, builder: Builder, target: Blocked, folded: Epilogue | None = None) -> None:
        """`folded` is a later epilogue whose scale the weights take."""
        f, weights = self.filter, self.filter.weights
        assert weights is not None
        flops = f.flops(self.images)
        if isinstance(work := self.source.open_work, Elementwise) and work.is_preactivation:  # done while gathering
            self.source, f.gate, f.input_shift = work.operands
        if self.winograd_pairs:
            kernel = kernels.winograd
            packed, settings, algorithm = winograd.prepare(
                builder, f, self.images, self.winograd_pairs, self.winograd_dot
            )
        else:
            packed = f.packed_weights(builder, folded)
            kernel, pixels = kernels.convolution, self.images * f.y.out * f.x.out
            tasks = wanted_tasks(builder.lanes, (2 * pixels + 16) * f.packed_depth * f.packed_blocks * LANES)
            settings = _tiling(
                f.reading,
                pixels,
                weights.channels,
                weights.taps,
                f.blocks,
                weights.groups,
                tasks,
                builder.lanes,
                bool(f.instruction),
                bool(f.halves),
                RECTIFIED_PASS_DEPTH if self.source.buffer.rectified else PASS_DEPTH,
            )
            settings = settings | {"shortcut": (shortcut := _shortcut(f, self.source.buffer.rectified))}
            prefers_rows = (f.planar or shortcut == WINDOWS_IN_PLACE) and f.x.out <= 512
            if prefers_rows or f.reading in (PLAIN_ROWS, BUNDLES):
                rows, multiple = max(settings["task_pixels"] // f.x.out, 1), BUNDLE_ROWS if f.bundled else 1
                rows = balanced_share(self.images * f.y.out, rows * multiple, min(builder.lanes, tasks), 1, multiple)
                settings["task_pixels"] = rows * f.x.out
            algorithm = f.label if f.planar else f"direct {f.label}"
        operands = {
            "filter": f.parameters(builder, packed),
            "source": builder.tensor(self.source),
            "target": builder.tensor(None if self.only_pooled else target),
            "pooled": builder.tensor(self.pooled),
            "images": self.images,
            "groups": weights.groups,
        }
        builder.emit(
            kernel(settings | operands), self.pooled or target, algorithm + " + max pool" * bool(self.pooled), flops
        )


def _shortcut(f: Filter, rectified: bool) -> int:
    """Gathering matters only where few filters share its cost. Windows that are read in place cannot skip zeros."""
    if (
        f.reading != GATHERED
        or f.instruction not in (FLOATS, BYTES_VNNI)
        or f.depth * f.blocks * VECTOR_BYTES > L2_BYTES // 3
    ):
        return NO_SHORTCUT
    if f.gate:
        return GATED_WEIGHTS if not f.input_shift and f.y.out * f.x.out >= 4 * f.blocks * LANES else NO_SHORTCUT
    return (
        WINDOWS_IN_PLACE if f.x.stride <= 2 and f.x.out >= 24 and f.blocks <= (4 if rectified else 8) else NO_SHORTCUT
    )


@lru_cache(1024)
def _tiling(
    reading: int,
    pixels: int,
    channels: int,
    taps: int,
    blocks: int,
    groups: int,
    tasks: int,
    lanes: int,
    integers: bool,
    narrow: bool,
    pass_depth: int,
) -> dict[str, int]:
    """A task's inputs stay in L2 while the weights stream past them.

    Integers and the narrow product take their whole depth at once, and the latter all of its blocks.
    """
    budget = L2_BYTES // 4
    pixel_bytes = blocks_of(channels) * taps * VECTOR_BYTES
    most = min(max(budget // pixel_bytes, 16 * TILE_ROWS), 40 * TILE_ROWS)
    if integers or narrow:
        most = min(most, max(2 * budget // pixel_bytes, 3 * TILE_ROWS))
    lanes = min(lanes, tasks)
    # Lanes share out whichever is larger, the inputs or the weights, and each reads all of the other.
    if narrow or (pixels >= blocks * LANES and pixels * groups >= 4 * TILE_ROWS * lanes):
        most = min(most, max(ceil_div(pixels * groups, tasks), 16 * TILE_ROWS), ceil_div(pixels * groups, lanes))
        task_pixels, task_blocks = (
            balanced_share(pixels, most, lanes, groups, TILE_ROWS if pixels > 8 * most else 1),
            blocks,
        )
    else:
        task_pixels = even_share(
            pixels, min(most, max(pixels * blocks * groups // min(2 * lanes, tasks), 2 * TILE_ROWS))
        )
        task_blocks = share_of_blocks(blocks, ceil_div(pixels, task_pixels) * groups, tasks, lanes)
        if integers and task_blocks > 4:  # four blocks of codes share a vector
            task_blocks = min(ceil_div(task_blocks, 4) * 4, blocks)
    pass_channels = channels
    if reading in (IN_PLACE, GATHERED) and not (integers or narrow):
        room = (2 if reading == IN_PLACE else 1) * budget // (task_pixels * taps * VECTOR_BYTES)
        pass_channels = even_share(blocks_of(channels), min(room, pass_depth // (taps * LANES))) * LANES
    return {
        "task_pixels": task_pixels,
        "task_blocks": task_blocks,
        "pass_channels": pass_channels,
    }
