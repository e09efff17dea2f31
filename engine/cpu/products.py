"""Lowers linear layers and matrix products."""

from ..ops import Linear, MatMul, Spec
from ..ops.window import pointwise_axis
from .builder import Builder
from .convolution import dense
from .epilogue import Epilogue
from .filters import Filter, Weights
from .isa import TILE_ROWS, ceil_div, kernels
from .layout import blocked, merged_axes, plain
from .lowering import lowers
from .tensors import Blocked, Placed, Plain
from .tiling import even_share, wanted_tasks


@lowers(Linear)
def lower_linear(
    builder: Builder, _: object, result: Spec, x: Placed, weight: Placed, bias: Placed | None = None
) -> Placed:
    source, target = plain(builder, weight), Blocked(result.shape, len(result.shape) - 1)
    weights = Weights(source, 1, source.shape[0], source.shape[1], 1, source.strides[0], source.strides[1], 1)
    f = Filter(
        pointwise_axis(1), pointwise_axis(target.pixels), Epilogue.of_filters(builder, target.channels, bias), weights
    )
    return dense(builder, blocked(builder, x, target.axis), f, 1, target, direct=True)


@lowers(MatMul)
def lower_matmul(builder: Builder, op: MatMul, result: Spec, a: Placed, b: Placed) -> Placed | None:
    if len(b.shape) == 2:
        return lower_linear(builder, op, result, a, plain(builder, b).transposed((1, 0)))
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    left, right, rank = plain(builder, a), plain(builder, b), len(result.shape)
    stack = merged_axes(result.shape[:-2], [side.broadcast_strides(rank)[:-2] for side in (left, right)])
    if len(stack) > 2:
        return None
    (outer, outer_steps), (inner, inner_steps) = [(1, (0, 0))] * (2 - len(stack)) + stack
    (rows, columns), depth, target = result.shape[-2:], a.shape[-1], Plain.new(result.shape)
    flops = 2 * target.size * depth
    row_tasks = ceil_div(wanted_tasks(builder.lanes, flops), outer * inner)
    sides = {
        name: {
            "slot": builder.slot(side),
            "outer_step": outer_steps[index],
            "inner_step": inner_steps[index],
            "row_step": side.strides[-2],
            "column_step": side.strides[-1],
        }
        for index, (name, side) in enumerate((("left", left), ("right", right)))
    }
    sizes = {"outer": outer, "inner": inner, "rows": rows, "depth": depth, "columns": columns}
    task_rows = even_share(rows, min(max(ceil_div(rows, row_tasks), 2 * TILE_ROWS), 96))
    step = kernels.matrix_product(sides | sizes | {"target": builder.slot(target), "task_rows": task_rows})
    builder.emit(step, target, "matrix product", flops)
    return target
