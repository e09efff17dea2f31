"""Lets a backward graph compute again what would cost more to keep and read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..ir import Net, Node, Value
from ..ops import BatchNormGradient, TrainingBatchNorm, UnaryGradient
from .constants import prune


def fuse_activation_gradients(backward: Net, forward: Sequence[Node]) -> Net:
    """The gradient of a batch norm reads its input anyway, which also gives the slope of the activation after it."""
    producers: dict[Value | None, Node] = {y: node for node in (*forward, *backward.nodes) for y in node.outputs}
    reads = Counter([x for node in backward.nodes for x in node.inputs] + [port.value for port in backward.outputs])

    def fused(node: Node) -> Node:
        if not isinstance(node.op, BatchNormGradient) or reads[node.inputs[0]] > 1:
            return node
        slope = producers.get(node.inputs[0])
        if not (slope and isinstance(slope.op, UnaryGradient) and slope.op.function.kind in node.op.ACTIVATIONS):
            return node
        norm = producers.get(slope.inputs[1])
        if norm and norm.op == slope.op.function and slope.op.function.kind == "clip":  # which saved its result
            norm = producers.get(norm.inputs[0])
        if not (norm and norm.op == TrainingBatchNorm(node.op.epsilon) and norm.inputs == node.inputs[1:]):
            return node
        return replace(node, op=replace(node.op, activation=slope.op.function), inputs=(slope.inputs[0], *norm.inputs))

    return prune(replace(backward, nodes=tuple(map(fused, backward.nodes))))
