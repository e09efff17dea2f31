"""Whether a convolution runs as Winograd, with which tile, and how that is cut into tasks."""

from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..ops import Axis
from .builder import Builder
from .filters import FLOATS, Filter, short_words
from .isa import L2_BYTES, LANES, SMALL_CACHES, TILE_ROWS, VECTOR_BYTES, blocks_of, ceil_div, kernels, strip_width
from .tensors import Plain
from .tiling import balanced_share, even_share, share_of_blocks, wanted_tasks

PAIRS = {(3, 1): (1, 2, 3), (5, 1): (3,), (7, 1): (3,), (3, 2): (1,)}  # the transforms, by kernel size and stride
MOST_TASK_TILES = 108
MOST_TRANSFORMED_BYTES = 40 << 20  # per layer; larger weights are transformed on the fly
LEAST_TASK_TILES = TILE_ROWS if LANES == 16 else 56  # smaller vectors need more rows to repay a call

# Costs are in vector multiply-adds.
FETCH_COST = 1.25 * LANES  # of one vector of weights from memory, which overlaps with arithmetic
ON_THE_FLY_COST = 7  # of making one
# The largest tile has four times the rounding error of the next, and errors grow with depth. So it is kept for
# heavy layers, of which a network has few, and must win by a margin there. Its points also overflow small caches.
LARGEST_TILE_PENALTY, LARGEST_TILE_LEAST_PRODUCTS = 1.25 if SMALL_CACHES else 1.06, 5 * 10**8


class Tile(NamedTuple):
    size: int  # outputs along each axis
    points: int
    weight_points: int  # at stride 2, several points share their weights

    @classmethod
    def of(cls, axis: Axis, pairs: int) -> "Tile":
        size = 2 * pairs + 2 + axis.stride - axis.kernel
        return cls(size, ((size - 1) * axis.stride + axis.kernel) ** 2, (size + axis.kernel - 1) ** 2)


def tile_count(y: Axis, x: Axis, pairs: int) -> int:
    size = Tile.of(y, pairs).size
    rows, columns = (
        a.out // (size * a.dilation) * a.dilation + min(a.out % (size * a.dilation), a.dilation) for a in (y, x)
    )
    return rows * columns


@lru_cache(1024)
def choose_pairs(
    y: Axis, x: Axis, images: int, channels: int, blocks: int, direct_cost: float = 1.0, shorts: bool = False
) -> int:
    """The transform of least cost, or 0 for none, from the shape alone."""
    if y.kernel != x.kernel or y.stride != x.stride or (y.stride > 1 and y.dilation * x.dilation > 1):
        return 0
    if min(y.after, x.after) < 0:  # a tile would read cropped inputs, whose error the guard cannot see
        return 0
    pixels, taps, vectors = images * y.out * x.out, y.kernel * x.kernel, channels * blocks
    costs = {0: direct_cost * taps * (max(pixels, FETCH_COST) * vectors + 2.0 * pixels * blocks_of(channels))}
    for pairs in PAIRS.get((y.kernel, y.stride), ()):
        (_, points, weight_points), tiles = Tile.of(y, pairs), images * tile_count(y, x, pairs)
        products = max(1.05 * tiles * points, FETCH_COST * weight_points) * (direct_cost if shorts else 1)
        if _on_the_fly(weight_points * vectors // (1 + shorts), tiles):
            products = 1.05 * tiles * points + ON_THE_FLY_COST * ceil_div(tiles, MOST_TASK_TILES) * weight_points
        costs[pairs] = products * vectors + points * tiles * (9 + pairs) * (blocks_of(channels) + blocks)
    if 3 in costs and shorts:
        costs[3] = inf  # it would magnify their rounding too much
    elif 3 in costs and y.kernel == 3:
        is_heavy = y.out * x.out * taps * vectors * LANES >= LARGEST_TILE_LEAST_PRODUCTS
        costs[3] *= LARGEST_TILE_PENALTY if is_heavy else inf
    return min(costs, key=costs.__getitem__)


def has_integer_weights(weights: np.ndarray) -> bool:
    """Return whether they are small integers, not all zero, as in a mask or a box filter. Such sums must be exact.

    The kernels make the same test on weights that arrive with the call, but then compute both algorithms.
    """
    if not float(weights.flat[0]).is_integer():
        return False
    return bool(0 < np.abs(weights).max() <= kernels.max_integer_weight and (weights == np.rint(weights)).all())


def _on_the_fly(vectors: int, tiles: int) -> bool:
    """With many tiles it costs so little that even moderate weights are not worth keeping."""
    return vectors * VECTOR_BYTES > MOST_TRANSFORMED_BYTES // (1 if tiles < 200 else 4)


def prepare(builder: Builder, f: Filter, images: int, pairs: int, dot: int) -> tuple[Plain | None, dict[str, Any], str]:
    """The packed weights, if they are transformed on the fly; the kernel's own parameters; and a label."""
    assert f.weights is not None
    channels, groups, tile = f.weights.channels, f.weights.groups, Tile.of(f.y, pairs)
    rows = short_words(channels) + 1 if dot else channels  # shorts come with their factors
    tiles, vectors = images * tile_count(f.y, f.x, pairs), f.blocks * tile.weight_points * rows
    packing, sources = f.packing(builder)
    packed = transformed = None
    # Weights that arrive with the call would be written out only to be read by one task.
    read_once = f.weights.source.buffer.array is None and tiles <= MOST_TASK_TILES
    if on_the_fly := not f.halves and _on_the_fly(vectors * (8 if read_once else 1), tiles):
        packed, sources, dot = f.packed_weights(builder), dict.fromkeys(sources), FLOATS
    else:
        transform = packing | {"pairs": pairs, "kernel": f.y.kernel, "stride": f.y.stride, "dot": dot}
        float_count = groups * (vectors + f.blocks) * LANES  # each block also has a vector of flags
        transformed = builder.prepare("winograd_weights", transform, float_count, **sources)
    tasks = wanted_tasks(builder.lanes, f.flops(images) // 3)
    parameters = {
        **_tiling(tile.points, tiles, channels, f.blocks, groups, on_the_fly, bool(f.halves), tasks, builder.lanes),
        "pairs": pairs,
        "dot": dot,
        "transformed": builder.slot(transformed),
        "packing": packing | {name: builder.slot(source) for name, source in sources.items()} | {"target": 0},
    }
    label = f"winograd F({tile.size},{f.y.kernel})" + " stride 2" * (f.y.stride == 2)
    return packed, parameters, label + " on the fly" * on_the_fly + " int16" * bool(dot)


@lru_cache(1024)
def _tiling(
    points: int,
    tiles: int,
    channels: int,
    blocks: int,
    groups: int,
    on_the_fly: bool,
    narrow: bool,
    tasks: int,
    lanes: int,
) -> dict:
    pass_blocks = (
        (2 if tiles < 20 and LANES < 16 else 4) if on_the_fly else even_share(blocks, 64 // LANES, strip_width(blocks))
    )
    held = blocks_of(channels) + pass_blocks
    if not on_the_fly and blocks <= held:  # in one pass, the sums can take the place of the inputs
        pass_blocks, held = blocks, max(blocks_of(channels), blocks)
    tile_bytes = points * held * VECTOR_BYTES
    most = MOST_TASK_TILES
    if not on_the_fly:
        most = min(max(L2_BYTES // 4 // tile_bytes, LEAST_TASK_TILES, channels // 2), most)
    lanes = min(lanes, tasks)
    # The narrow product takes all of its blocks at once. Others do if the tiles hide the fetching of all weights.
    if narrow or tiles * groups >= lanes * max(LEAST_TASK_TILES, 24):
        about = min(most, ceil_div(tiles * groups, lanes))
        task_tiles, task_blocks = (
            balanced_share(tiles, about, lanes, groups, TILE_ROWS if tiles > 8 * most else 1),
            blocks,
        )
    else:
        # Rather than strips too narrow for a register tile, which also repeat the input transform, fewer tiles.
        filling = ceil_div(tiles * blocks * groups, lanes * strip_width(blocks))
        task_tiles = even_share(tiles, min(most, max(filling, 16)))
        task_blocks = share_of_blocks(blocks, ceil_div(tiles, task_tiles) * groups, tasks, lanes)
    return {
        "task_tiles": task_tiles,
        "task_blocks": task_blocks,
        "pass_blocks": min(pass_blocks, task_blocks),
        "pass_channels": (512 if tiles < 20 and LANES < 16 else 1024) // LANES,
    }
