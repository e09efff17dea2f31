"""Weights as float16, for files of half the size."""

from dataclasses import replace

import numpy as np

from ...engine import ops
from ...engine.ir import Net, Node, Value, constant
from ...engine.ops.base import FLOAT32
from ...engine.passes.idioms.rewriter import contents

WEIGHTED = ops.Conv | ops.ConvTranspose | ops.Linear | ops.MatMul | ops.Recurrent
FLOAT16 = np.dtype(np.float16)
LIMITS = np.finfo(FLOAT16)


def with_half_weights(net: Net) -> Net:
    """Each matrix or filter bank that float16 can hold is stored so, and read through a cast to float32."""
    widened: dict[Value | None, Value] = {}
    nodes = []
    for node in net.nodes:
        if isinstance(node.op, WEIGHTED):
            for value in node.inputs:
                if value and value not in widened and _fits(contents(value)):
                    widened[value] = Value(name := f"{value.name}.float32")
                    half = constant(contents(value).astype(FLOAT16), value.name)
                    nodes.append(Node(ops.Cast(FLOAT32), (half,), (widened[value],), name))
            node = replace(node, inputs=tuple(widened.get(value, value) for value in node.inputs))
        nodes.append(node)
    return replace(net, nodes=tuple(nodes))


def _fits(array: np.ndarray | None) -> bool:
    if array is None or array.dtype != FLOAT32 or array.ndim < 2:
        return False
    return bool(LIMITS.smallest_normal <= np.abs(array).max(initial=0) <= LIMITS.max)
