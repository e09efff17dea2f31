"""Squeeze-and-excitation after a convolution, arranged so that the gate is known before the convolution runs."""

from ... import ops
from ...errors import Error
from ...ir import Value
from ...ops.base import Shape
from .rewriter import Rewriter, contents, either_order

MOST_WEIGHTS = 1 << 14  # so few that reading them once more costs less than a pass over any image


def pooled_first(rewriter: Rewriter, op: ops.GlobalPool, y: Value) -> Value | None:
    """The mean of a widening 1x1 convolution is that convolution of the mean."""
    conv = rewriter.source(y, ops.Conv) if op.kind == "average" else None
    if not conv or (weight := contents(conv.inputs[1])) is None or weight.ndim < 3 or weight.size > MOST_WEIGHTS:
        return None
    if len(weight) < 2 * weight.shape[1] * conv.op.groups or not _is_pointwise(conv.op, weight.shape[2:]):
        return None
    return rewriter.emit(conv.op, rewriter.emit(op, conv.inputs[0]), *conv.inputs[1:])


def _is_pointwise(op: ops.Conv, kernel: Shape) -> bool:
    try:
        return all(axis.is_pointwise for axis in op.window.resolve((2,) * len(kernel), kernel))
    except Error:  # left for planning to report
        return False


def with_shortcut(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    """x + x * gate as x * (gate + 1)."""
    for x, product in either_order(a, b) if op.kind == "add" else ():
        for factor, gate in either_order(*rewriter.operands(product, "mul")):
            is_gate = any(rewriter.source(gate, ops.Unary, kind) for kind in ("sigmoid", "hard_sigmoid"))
            if factor is x and is_gate and rewriter.uses[product] == 1:
                return rewriter.emit(ops.Binary("mul"), x, rewriter.emit(ops.Unary("affine", 1.0, 1.0), gate))
    return None
