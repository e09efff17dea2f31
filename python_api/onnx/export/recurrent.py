"""RNN, GRU and LSTM, joined again with the product that the engine takes out of them."""

import numpy as np

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value, constant
from ..handlers.recurrent import ACTIVATIONS
from .speller import Input, Speller, spells

PARAMETER_COUNTS = {kind: len(defaults) for kind, defaults in ACTIVATIONS.values()}


@spells(ops.Recurrent)
def _recurrent(
    onnx: Speller,
    op: ops.Recurrent,
    projected: Value,
    weight: Value,
    lengths: Input = None,
    hidden: Input = None,
    cell: Input = None,
    peepholes: Input = None,
    reset_bias: Input = None,
) -> tuple[Value, ...]:
    x, input_weight, bias = _projection(onnx, projected)
    shape = onnx("Concat", onnx("Shape", weight, end=2), onnx.ints([-1]), axis=0)
    if onnx.is_fixed(weight) and (width := onnx.outline(weight).size(1)):
        shape = onnx.ints([op.directions, width, -1])
    biases = None
    if bias or reset_bias:
        zeros = onnx.filled(0, weight, 0, 2)
        outer = onnx("Reshape", bias, onnx.ints([op.directions, -1])) if bias else zeros
        inner = [onnx.filled(0, reset_bias, 0)] * 2 + [reset_bias] if reset_bias else [zeros]
        biases = onnx("Concat", outer, *inner, axis=1)
    if unknown := [f.label for f in op.activations if f.kind not in PARAMETER_COUNTS and f != ops.RELU]:
        raise UnsupportedError(f"ONNX's recurrent layers have no activation {unknown[0]}")
    return onnx.many(
        op.label,
        3 if op.kind == "lstm" else 2,
        *(x, onnx("Reshape", input_weight, shape), weight, biases),
        *(lengths and onnx.cast(lengths, np.dtype(np.int32)), hidden, cell, peepholes),
        hidden_size=onnx.outline(weight).size(2),
        direction=op.direction,
        clip=op.clip and float(op.clip),
        activations=tuple(f.label for f in op.activations),
        activation_alpha=tuple(f.alpha for f in op.activations if PARAMETER_COUNTS.get(f.kind, 0) > 0),
        activation_beta=tuple(f.beta for f in op.activations if PARAMETER_COUNTS.get(f.kind, 0) > 1),
        linear_before_reset=op.linear_before_reset or None,
        input_forget=op.couple_gates or None,
    )


def _projection(onnx: Speller, projected: Value) -> tuple[Input, ...]:
    """The input, weights and bias of the Linear that gave `projected`, or else of one that changes nothing."""
    if (node := onnx.sources.get(projected)) and isinstance(node.op, ops.Linear):
        return (*node.inputs, None)[:3]
    known = onnx.outline(projected)
    if (width := known.size(-1)) is None:
        raise UnsupportedError("the width of its input must be known for it to be saved")
    return projected, constant(np.eye(width, dtype=known.dtype), f"{onnx.name}/identity"), None
