"""Transposes that cancel.

A channels-last network wraps each convolution in a pair of them. The one back to channels-last moves down
past the operators that do not mind the order of axes, until it meets the next convolution's.
"""

from dataclasses import replace

import numpy as np

from ... import ops
from ...ir import Value, constant
from ...ops.base import INT64
from .layers import constant_widths
from .rewriter import Rewriter, contents

TO_CHANNELS_LAST = ops.Transpose((0, 2, 3, 1))
TO_CHANNELS_FIRST = ops.Transpose((0, 3, 1, 2))


def merge(rewriter: Rewriter, op: ops.Transpose, x: Value) -> Value | None:
    inner = rewriter.source(x, ops.Transpose)
    if not inner or not 0 < len(op.perm) == len(inner.op.perm) == rewriter.outline(inner.inputs[0]).rank:
        return None
    perm = tuple(inner.op.perm[axis] for axis in op.perm)
    return inner.inputs[0] if perm == tuple(sorted(perm)) else rewriter.emit(ops.Transpose(perm), inner.inputs[0])


def sink(rewriter: Rewriter, op: ops.Unary | ops.Binary | ops.Concat, *inputs: Value) -> Value | None:
    sources = [_channels_first(rewriter, value) for value in inputs]
    if not any(sources):
        return None
    if isinstance(op, ops.Concat):
        if not -4 <= op.axis < 4:
            return None
        op = replace(op, axis=TO_CHANNELS_LAST.perm[op.axis])
    else:
        sources = [source or _transposed_constant(value) for source, value in zip(sources, inputs)]
    return rewriter.emit(TO_CHANNELS_LAST, rewriter.emit(op, *sources)) if all(sources) else None


def sink_through_pad(rewriter: Rewriter, op: ops.Pad, x: Value, *operands: Value | None) -> Value | None:
    if not (source := _channels_first(rewriter, x)) or not (widths := constant_widths(op, operands, 4)):
        return None
    pads = np.array([widths[axis][side] for side in (0, 1) for axis in TO_CHANNELS_FIRST.perm], INT64)
    return rewriter.emit(TO_CHANNELS_LAST, rewriter.emit(op, source, constant(pads), *operands[1:2]))


def sink_through_reduce(rewriter: Rewriter, op: ops.Reduce, x: Value, axes: Value | None = None) -> Value | None:
    """A reduction over the image."""
    source, listed = _channels_first(rewriter, x), contents(axes)
    if not source or listed is None or sorted(listed.flat) not in ([1, 2], [-3, -2]):
        return None
    y = rewriter.emit(op, source, constant(np.array([2, 3], INT64)))
    return rewriter.emit(TO_CHANNELS_LAST, y) if op.keepdims else y


def _channels_first(rewriter: Rewriter, value: Value) -> Value | None:
    node = rewriter.source(value, ops.Transpose)
    return node.inputs[0] if node and node.op == TO_CHANNELS_LAST else None


def _transposed_constant(value: Value) -> Value | None:
    if (array := contents(value)) is None or array.ndim > 4:
        return None
    padded = array.reshape((1,) * (4 - array.ndim) + array.shape)
    return constant(np.ascontiguousarray(padded.transpose(TO_CHANNELS_FIRST.perm)), value.name)
