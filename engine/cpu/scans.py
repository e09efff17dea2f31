"""Lowers running sums and rankings."""

from math import prod

from ..ops import ArgReduce, CumSum, Spec, TopK
from .builder import Builder
from .isa import LANES, ceil_div, kernels
from .layout import packed, plain
from .lowering import lowers
from .reductions import FIRST_LARGEST, FIRST_LARGEST_NUMBER, in_rows, over_rows
from .tensors import Blocked, Placed, Plain
from .tiling import TASK_FLOATS, even_share

MOST_INNER = 1024  # floats that a task walks side by side
MOST_RANKED = 2048  # beyond this, a heap is slower than NumPy's sort
EXACT_FLOATS = 1 << 24


def _scan(builder: Builder, x: Placed, axis: int, target: Placed, label: str, **modes: bool) -> Placed:
    """`x` is packed, or blocked along another axis."""
    sizes = [1 if isinstance(x, Blocked) and index == x.axis else size for index, size in enumerate(x.shape)]
    planes, lanes = (x.blocks, LANES) if isinstance(x, Blocked) else (1, 1)
    outer, length, inner = prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1 :]) * lanes
    task_inner = even_share(ceil_div(inner, LANES), MOST_INNER // LANES) * LANES
    parameters = {
        **dict.fromkeys(("finds_largest", "skips_nan", "reverse", "exclusive"), False),
        "source": builder.tensor(x),
        "target": builder.tensor(target),
        "planes": planes,
        "outer": outer,
        "length": length,
        "inner": inner,
        "task_rows": even_share(planes * outer, TASK_FLOATS // (length * min(inner, task_inner))),
        "task_inner": task_inner,
    }
    builder.emit(kernels.scan(parameters | modes), target, label, x.size)
    return target


@lowers(CumSum)
def lower_running_sum(builder: Builder, op: CumSum, result: Spec, x: Placed, axis: Placed) -> Placed:
    along = axis.integer() % len(x.shape)
    if isinstance(x, Blocked) and x.axis != along:
        target: Placed = Blocked(x.shape, x.axis)
    else:
        x, target = packed(builder, x), Plain.new(x.shape)
    return _scan(builder, x, along, target, "running sum", reverse=op.reverse, exclusive=op.exclusive)


@lowers(ArgReduce)
def lower_arg_reduce(builder: Builder, op: ArgReduce, result: Spec, x: Placed) -> Placed | None:
    if op.kind != "max" or op.last:
        return None
    axis, target = op.axis % len(x.shape), Plain.new(result.shape, result.dtype)
    has_long_rows = isinstance(x, Blocked) and x.axis == axis and x.channels > 2 * LANES
    if prod(x.shape[axis + 1 :]) >= LANES and x.shape[axis] <= EXACT_FLOATS and not has_long_rows:
        return _scan(builder, packed(builder, x), axis, target, "arg max", finds_largest=True, skips_nan=op.skips_nan)
    reduction = FIRST_LARGEST_NUMBER if op.skips_nan else FIRST_LARGEST
    over_rows(builder, reduction, in_rows(builder, x, axis)[0], target, x.shape[axis], "arg max")
    return target


@lowers(TopK)
def lower_top_k(builder: Builder, op: TopK, results: tuple[Spec, ...], x: Placed, k: Placed) -> list[Placed] | None:
    axis, count = op.axis % len(x.shape), k.integer()
    if count > MOST_RANKED or (length := x.shape[axis]) >= 1 << 32:
        return None
    order = (*range(axis), *range(axis + 1, len(x.shape)), axis)
    rows = packed(builder, plain(builder, x).transposed(order))
    values, positions = (Plain.new((*rows.shape[:-1], count), result.dtype) for result in results)
    parameters = {
        "source": builder.slot(rows),
        "values": builder.slot(values),
        "positions": builder.slot(positions),
        "largest": op.largest,
        "rows": x.size // length,
        "length": length,
        "count": count,
        "task_rows": even_share(x.size // length, TASK_FLOATS // (length + 64 * count)),
    }
    builder.emit(kernels.ranking(parameters), values, "top k", x.size)
    back = tuple(map(order.index, range(len(order))))
    return [values.transposed(back), positions.transposed(back)]
