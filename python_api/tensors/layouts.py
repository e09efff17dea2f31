"""The strided layouts that the operators which only rearrange give to their results."""

from functools import lru_cache
from itertools import accumulate

from ..engine import ops
from ..engine.errors import Error, StateError
from ..engine.evaluate import infer, located
from ..engine.ir import Node
from ..engine.strides import Layout
from .dtypes import float32, int64, to_array


@lru_cache(2048)
def infer_layouts(layout: Layout, op: ops.Op, integers: tuple[tuple[int, ...], ...]) -> list[Layout]:
    """Of each result of `op`, whose first input has `layout`. `integers` are its further inputs, flattened."""
    if isinstance(op, ops.Gather):
        return [layout.select([*[slice(None)] * op.axis, *integers[0]])]
    arrays = [to_array(x, int64, what="sizes and positions") for x in integers]
    specs = [ops.Spec(layout.shape, float32), *map(ops.Spec.of, arrays)]
    try:
        shapes = [spec.shape for spec in infer(op, specs)]
    except Error as error:
        raise located(error, Node(op, (), (), "")) from None
    if isinstance(op, ops.Transpose):
        return [layout.permute(op.order(len(layout.shape)))]
    if isinstance(op, ops.Expand):
        return [layout.expand(shapes[0])]
    if isinstance(op, ops.Slice):
        return [layout.select([slice(taken.start, taken.stop, taken.step) for taken in op.ranges(*specs)])]
    if isinstance(op, ops.Split):
        ends, leading = list(accumulate(shape[op.axis] for shape in shapes)), [slice(None)] * op.axis
        return [layout.select([*leading, slice(start, end)]) for start, end in zip([0, *ends], ends)]
    return [layout.reshape(shapes[0])]


def check_no_overlap(layout: Layout) -> None:
    if layout.has_internal_overlap:
        raise StateError(
            f"several elements of this expanded tensor of shape {layout.shape} share one memory location, "
            "so it cannot be changed in place; change a clone()"
        )
