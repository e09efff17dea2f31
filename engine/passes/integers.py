"""Finds the layers of a quantised graph that can run on 8-bit integers."""

from dataclasses import replace

import numpy as np

from .. import ops
from ..ir import Net, Value, constant
from ..ops.base import FLOAT32, along
from ..ops.integers import Grid, IntegerLayer, Rounding, ToCodes
from .constants import fold_constants, prune
from .idioms.rewriter import Rewriter, Rule, contents

# These give the same result on codes as on their values.
INDIFFERENT = (ops.MaxPool, ops.Reshaping, ops.Transpose)
MOST_DEPTH = 1 << 16  # products in a sum that cannot overflow


def use_integers(net: Net) -> Net:
    """`net` has its constants folded, but for dequantisation. The result has all folded."""
    if not any(isinstance(node.op, ops.Dequantize) for node in net.nodes):
        return net
    net = prune(Rewriter(RULES).rewrite(net))
    coded = {node.inputs[0] for node in net.nodes if isinstance(node.op, IntegerLayer)}
    nodes = [
        replace(node, op=ToCodes(Grid(node.op.alpha, node.op.beta)))
        if isinstance(node.op, Rounding) and node.outputs[0] in coded
        else node
        for node in net.nodes
    ]
    return fold_constants(replace(net, nodes=tuple(nodes)))


def _grid(rewriter: Rewriter, codes: Value, scale: Value | None, zero: Value | None = None) -> Grid | None:
    """Of 8-bit codes with one constant scale and zero point."""
    dtype, step, offset = rewriter.outline(codes).dtype, contents(scale), contents(zero) if zero else np.zeros(())
    if dtype not in (np.uint8, np.int8) or step is None or offset is None or (zero and offset.dtype != dtype):
        return None
    if step.size != 1 or offset.size != 1 or step.dtype != FLOAT32 or not 1e-20 < step.item() < 1e20:
        return None
    return Grid(step.item(), float(offset.item() + 128 * (dtype == np.int8)))


def _round_trip(rewriter: Rewriter, op: ops.Dequantize, codes: Value, *scaling: Value) -> Value | None:
    """A tensor that is quantised only to be dequantised need never hold integers."""
    node = rewriter.producers.get(codes)
    if not node or not (grid := _grid(rewriter, codes, *scaling)):
        return None
    x = node.inputs[0] if node.inputs else None
    if isinstance(node.op, INDIFFERENT) and x and len(node.outputs) == 1:
        moved = rewriter.emit(node.op, rewriter.emit(op, x, *scaling), *node.inputs[1:])
        return rewriter.emit(grid.rounding, moved)
    if not isinstance(node.op, ops.Quantize) or not x or rewriter.outline(x).dtype != FLOAT32:
        return None
    return rewriter.emit_once(grid.rounding, x) if grid == _grid(rewriter, codes, *node.inputs[1:]) else None


def _integer_weights(rewriter: Rewriter, weight: Value, filter_axis: int) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 with the filters first, and a scale for each."""
    if not (node := rewriter.source(weight, ops.Dequantize)) or any(x and not x.storage for x in node.inputs):
        return None
    codes, scale, zero = map(contents, (*node.inputs, None)[:3])
    if codes.ndim < 2 or codes.dtype not in (np.uint8, np.int8) or scale.dtype != FLOAT32 or node.op.block:
        return None
    filters, axis_names = codes.shape[filter_axis], (filter_axis, filter_axis - codes.ndim)
    for parameter in (scale, zero):
        per_filter = parameter is not None and parameter.size != 1
        if per_filter and (parameter.shape != (filters,) or node.op.axis not in axis_names):
            return None
    codes = np.moveaxis(codes, filter_axis, 0)
    if not 0 < codes.size <= filters * MOST_DEPTH or not np.isfinite(scale).all():
        return None
    if codes.dtype == np.uint8 or (zero is not None and zero.any()):
        codes = codes.astype(np.int16) - (0 if zero is None else along(zero, 0, codes.ndim))
        if codes.min() < -128 or codes.max() > 127:
            return None
    return np.ascontiguousarray(codes, np.int8), np.broadcast_to(scale.reshape(-1), filters).copy()


def _layer(rewriter: Rewriter, op: ops.Op, x: Value, weight: Value, bias: Value | None = None) -> Value | None:
    rounding = rewriter.source(x, Rounding)
    if not rounding or getattr(op, "groups", 1) != 1:
        return None
    if not (weights := _integer_weights(rewriter, weight, int(isinstance(op, ops.MatMul)))):
        return None
    if isinstance(op, ops.MatMul) and weights[0].ndim != 2:
        return None
    layer = IntegerLayer(op if isinstance(op, ops.Conv) else ops.Linear(), Grid(rounding.op.alpha, rounding.op.beta))
    return rewriter.emit(layer, x, *(constant(array, weight.name) for array in weights), bias)


RULES: dict[type[ops.Op], list[Rule]] = {
    ops.Dequantize: [_round_trip],
    ops.Conv: [_layer],
    ops.Linear: [_layer],
    ops.MatMul: [_layer],
}
