"""Layers that exporters take apart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

import numpy as np

from ... import ops
from ...errors import Error
from ...ir import Value, constant
from ...ops.base import FLOAT32
from .rewriter import Rewriter, contents, either_order, filled_with, static_specs


def linear(rewriter: Rewriter, op: ops.MatMul, x: Value, matrix: Value) -> Value | None:
    if (array := contents(matrix)) is None or array.ndim != 2:
        return None
    return rewriter.emit(ops.Linear(), x, constant(np.ascontiguousarray(array.T), matrix.name))


def layer_norm(rewriter: Rewriter, op: ops.Binary, centred: Value, deviation: Value) -> Value | None:
    """(x - mean) / sqrt(mean((x - mean) ** 2) + epsilon) over the last axis."""
    root = rewriter.source(deviation, ops.Unary, "sqrt") if op.kind == "div" else None
    if not root or not (x := _centred_from(rewriter, centred)):
        return None
    for variance, addend in either_order(*rewriter.operands(root.inputs[0], "add")):
        a, b = rewriter.operands(_last_axis_mean_of(rewriter, variance), "mul")
        epsilon = rewriter.scalar(addend, x)
        if _centred_from(rewriter, a) is x is _centred_from(rewriter, b) and epsilon is not None and 0 <= epsilon < inf:
            return rewriter.emit(ops.LayerNorm(-1, epsilon), x)
    return None


def _centred_from(rewriter: Rewriter, value: Value | None) -> Value | None:
    x, mean = rewriter.operands(value, "sub")
    return x if _last_axis_mean_of(rewriter, mean) is x else None


def _last_axis_mean_of(rewriter: Rewriter, value: Value | None) -> Value | None:
    node = rewriter.source(value, ops.Reduce, "mean")
    if not node or not node.op.keepdims or len(node.inputs) < 2 or (axes := contents(node.inputs[1])) is None:
        return None
    rank = rewriter.outline(node.inputs[0]).rank or 0
    return node.inputs[0] if axes.ravel().tolist() in ([-1], [rank - 1]) else None


def group_norm(rewriter: Rewriter, op: ops.Reshape, normalized: Value, shape: Value) -> Value | None:
    """An instance norm of x reshaped to [N, groups, -1], reshaped back."""
    norm = rewriter.source(normalized, ops.GroupNorm)
    if not norm or norm.op.groups or not all(map(filled_with, norm.inputs[1:], (1, 0))):
        return None
    grouping = rewriter.source(norm.inputs[0], ops.Reshape)
    if not grouping or (sizes := contents(grouping.inputs[1])) is None or sizes.shape != (3,):
        return None
    x, (batch, groups, rest) = grouping.inputs[0], sizes.tolist()
    known, measured = rewriter.outline(x), rewriter.source(shape, ops.ShapeOf)
    if measured:
        restored = measured.op == ops.ShapeOf() and measured.inputs[0] is x
    else:
        restored = shape.storage is not None and tuple(contents(shape).flat) == known.shape
    keeps_batch = batch == known.size(0) or (batch == 0 and not grouping.op.allow_zero)
    channels = known.size(1)
    if not (restored and keeps_batch and rest == -1 and channels and type(groups) is int and groups > 0):
        return None
    if channels % groups or any(operand and contents(operand).shape != (groups,) for operand in norm.inputs[1:]):
        return None
    return rewriter.emit(replace(norm.op, groups=groups), x)


def trailing_affine(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    """A scale after a normalisation, or a bias after that or after a Linear, as the layer's own operand."""
    for y, operand in either_order(a, b) if op.kind in ("mul", "add") else ():
        node, array, known = rewriter.producers.get(y), contents(operand), rewriter.outline(y)
        if not node or array is None or array.dtype != known.dtype or rewriter.uses[y] > 1:
            continue
        if not isinstance(node.op, ops.Linear | ops.GroupNorm) and not _over_last_axis(node.op):
            continue
        slot, inputs = 1 if op.kind == "mul" else 2, [*node.inputs, None, None][:3]
        if isinstance(node.op, ops.Linear) and inputs[1]:
            size, trailing = rewriter.outline(inputs[1]).size(0), 0
        else:
            axis = 1 if isinstance(node.op, ops.GroupNorm) else -1
            size, trailing = known.size(axis), (known.rank or 2) - 2 if axis == 1 else 0
        shape = (1,) * (array.ndim - trailing - 1) + (size,) + (1,) * trailing
        if not any(inputs[slot:]) and array.shape == shape and array.ndim <= (known.rank or 1):
            inputs[slot] = constant(array.reshape(-1), operand.name)
            return rewriter.emit(node.op, *inputs)
    return None


def _over_last_axis(op: ops.Op) -> bool:
    return isinstance(op, ops.LayerNorm) and op.axis == -1


def leading_pad(rewriter: Rewriter, op: ops.Conv | ops.AveragePool, padded: Value, *rest: Value | None) -> Value | None:
    """Zeros around the image, as the window's own padding."""
    pad, window = rewriter.source(padded, ops.Pad), op.window
    if not pad or pad.op.mode != "constant" or window.padding_mode != "explicit" or window.ceil_mode:
        return None
    rank = len(op.kernel) + 2 if isinstance(op, ops.AveragePool) else rest[0] and rewriter.outline(rest[0]).rank
    widths = constant_widths(pad.op, pad.inputs[1:], rank) if rank else None
    if (
        not widths
        or widths[:2] != [(0, 0)] * 2
        or min(map(min, widths)) < 0
        or not filled_with([*pad.inputs, None][2], 0)
    ):
        return None
    try:
        op = replace(op, window=window.further_padded(widths[2:]))
    except Error:  # left for planning to report
        return None
    if isinstance(op, ops.AveragePool):
        fits = all(max(sides) < side for sides, side in zip(op.window.pads, op.kernel))
        if not fits or (any(map(any, window.pads)) and not op.count_include_pad):
            return None
        op = replace(op, count_include_pad=True)
    return rewriter.emit(op, pad.inputs[0], *rest)


def constant_widths(op: ops.Pad, operands: Sequence[Value | None], rank: int) -> list[tuple[int, int]] | None:
    """The widths of a Pad whose operands after the first are constant and sound."""
    if specs := static_specs(operands):
        with suppress(Error):
            return op.widths(ops.Spec((1,) * rank, FLOAT32), *specs)
    return None
