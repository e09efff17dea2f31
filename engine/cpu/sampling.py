"""Lowers the sampling of images at a grid."""

from ..ops import GridSample, Spec
from .builder import Builder
from .isa import LANES, kernels
from .layout import blocked, packed
from .lowering import lowers
from .tensors import Blocked, Placed
from .tiling import TASK_FLOATS, even_share


@lowers(GridSample)
def lower_grid_sample(builder: Builder, op: GridSample, result: Spec, x: Placed, grid: Placed) -> Placed | None:
    if len(x.shape) != 4 or op.mode == "cubic" or op.padding == "reflection":
        return None
    source, points, target = blocked(builder, x, 1), packed(builder, grid), Blocked(result.shape, 1)
    parameters = {
        "source": builder.tensor(source),
        "target": builder.tensor(target),
        "grid": builder.slot(points),
        "images": x.shape[0],
        "blocks": target.blocks,
        "height": x.shape[2],
        "width": x.shape[3],
        "points": target.pixels // x.shape[0],
        "task_points": even_share(target.pixels, TASK_FLOATS // ((target.blocks + 4) * LANES), 64),
        "nearest": op.mode == "nearest",
        "aligns_corners": op.align_corners,
        "repeats_border": op.padding == "border",
    }
    builder.emit(kernels.grid_sampling(parameters), target, "grid sample", 8 * target.size)
    return target
