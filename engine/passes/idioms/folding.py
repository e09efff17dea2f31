"""Batch norms and biases as a part of the constant weights before them. The CPU does this while it packs weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...ir import Value, constant
from ...ops.base import along
from .rewriter import Rewriter, contents, either_order


def batch_norm(rewriter: Rewriter, op: ops.BatchNorm, x: Value, *operands: Value) -> Value | None:
    if not (layer := _layer(rewriter, x)) or not all(operand.storage for operand in operands):
        return None
    if isinstance(layer.op, ops.Linear) and rewriter.outline(x).rank != 2:
        return None
    return _scaled(rewriter, layer, *op.as_affine(*map(contents, operands)))


def bias(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    for x, other in either_order(a, b) if op.kind == "add" else ():
        if (layer := _layer(rewriter, x)) and (shift := contents(other)) is not None:
            trailing = 0 if isinstance(layer.op, ops.Linear) else contents(layer.inputs[1]).ndim - 2
            per_channel = (1,) * (shift.ndim - trailing - 1) + (shift.size,) + (1,) * trailing
            if shift.shape == per_channel and shift.ndim <= (rewriter.outline(x).rank or 1):
                return _scaled(rewriter, layer, np.ones(shift.size), shift.ravel())
    return None


def _layer(rewriter: Rewriter, value: Value) -> Any:
    """The node with constant weights that makes `value`, unless something else reads that too."""
    node = rewriter.producers.get(value)
    if node and isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Linear) and rewriter.uses[value] == 1:
        return node if all(x is None or x.storage for x in node.inputs[1:]) else None
    return None


def _scaled(rewriter: Rewriter, layer: Any, factor: np.ndarray, shift: np.ndarray) -> Value | None:
    """`layer`, with each output channel multiplied by `factor` and then moved by `shift`."""
    x, weight, bias = (*layer.inputs, None)[:3]
    array, transposed = contents(weight), isinstance(layer.op, ops.ConvTranspose)
    if factor.shape != (array.shape[1] * layer.op.groups if transposed else len(array),) or array.dtype.kind != "f":
        return None
    if transposed:  # its weights are [C, K / groups, *kernel]
        factors = factor.reshape(layer.op.groups, -1).repeat(len(array) // layer.op.groups, 0)
        factors = factors.reshape(factors.shape + (1,) * (array.ndim - 2))
    else:
        factors = along(factor, 0, array.ndim)
    shift = shift + contents(bias) * factor if bias else shift
    folded_weight = constant((array * factors).astype(array.dtype), layer.inputs[1].name)
    folded_bias = constant(shift.astype(array.dtype), bias.name if bias else f"{layer.name}.bias")
    rewriter.current = replace(rewriter.current, name=layer.name)
    return rewriter.emit(layer.op, x, folded_weight, folded_bias)
