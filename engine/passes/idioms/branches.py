"""Parallel convolutions of one input whose results are added, as RepVGG and MobileOne are trained."""

from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...errors import Error
from ...ir import Value, constant
from ...ops.base import FLOAT32, along
from .rewriter import MAX_RULE_DEPTH, Rewriter, contents, either_order


class _Branch(NamedTuple):
    """An affine map of `x`. Without an operator it is one of each channel alone, and `weight` has the factors."""

    x: Value
    op: ops.Conv | None
    weight: np.ndarray
    bias: np.ndarray
    factors: Any = 1.0  # per filter; most branches match no other, so they are not yet in the weights

    def scaled_weight(self) -> np.ndarray:
        return self.weight * along(np.asarray(self.factors), 0, self.weight.ndim)


def merged(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    if op.kind != "add" or not (first := _branch(rewriter, a)) or not (second := _branch(rewriter, b)):
        return None
    for outer, inner in either_order(first, second) if first.x is second.x else ():
        if outer.op and outer.bias.shape == inner.bias.shape and (addend := _within(outer, inner)) is not None:
            weight, bias = (
                constant(array.astype(FLOAT32)) for array in (outer.scaled_weight() + addend, outer.bias + inner.bias)
            )
            return rewriter.emit(outer.op, outer.x, weight, bias)
    return None


def _branch(rewriter: Rewriter, value: Value, depth: int = MAX_RULE_DEPTH) -> _Branch | None:
    node = rewriter.producers.get(value)
    if not depth or not node or rewriter.uses[value] > 1 or not node.inputs or not (x := node.inputs[0]):
        return None
    if node.op == ops.Binary("add"):  # a sum that starts from the number 0
        others = [term for term, zero in either_order(*node.inputs) if rewriter.scalar(zero, term) == 0]
        return _branch(rewriter, others[0], depth - 1) if others else None
    arrays = [contents(operand) for operand in node.inputs[1:] if operand]
    if not arrays or any(array is None or array.dtype != FLOAT32 for array in arrays):
        return None
    if type(node.op) is ops.Conv and arrays[0].ndim > 2:
        bias = arrays[1] if len(arrays) > 1 else np.zeros(len(arrays[0]))
        return _Branch(x, node.op, arrays[0], bias) if bias.shape == arrays[0].shape[:1] else None
    if type(node.op) is not ops.BatchNorm or any(array.shape != (arrays[0].size,) for array in arrays):
        return None
    factor, shift = node.op.as_affine(*arrays)
    if (inner := _branch(rewriter, x, depth - 1)) and inner.op and inner.bias.shape == factor.shape:
        return inner._replace(bias=inner.bias * factor + shift, factors=inner.factors * factor)
    return _Branch(x, None, factor, shift)


def _within(outer: _Branch, inner: _Branch) -> np.ndarray | None:
    """The inner branch as weights of the outer one, if its window lies within that one's at every output."""
    assert outer.op is not None
    filters, channels, *kernel = outer.weight.shape
    op, weight = inner.op, inner.scaled_weight()
    if op is None:
        if filters != channels * outer.op.groups:
            return None
        diagonal = np.eye(channels)[np.arange(filters) % channels] * weight[:, None]
        op, weight = ops.Conv(groups=outer.op.groups), diagonal.reshape(filters, channels, *(1,) * len(kernel))
    windows = outer.op.window, op.window
    alike = (op.groups, weight.shape[1], weight.ndim) == (outer.op.groups, channels, outer.weight.ndim)
    if not alike or any(window.padding_mode != "explicit" or window.ceil_mode for window in windows):
        return None
    try:
        axes = list(zip(kernel, weight.shape[2:], *(window.per_axis(len(kernel)) for window in windows)))
    except Error:  # left for planning to report
        return None
    widths = [(0, 0)] * 2
    for size, own_size, (stride, dilation, pads), (own_stride, own_dilation, own_pads) in axes:
        (before, odd), (after, other_odd) = (divmod(pad - own, dilation) for pad, own in zip(pads, own_pads))
        same_grid = stride == own_stride and (dilation == own_dilation or own_size == 1) and not odd and not other_odd
        if not same_grid or min(before, after) < 0 or before + own_size + after != size:
            return None
        widths.append((before, after))
    return np.pad(weight, widths)
