"""Tensors whose channels can be rescaled together without changing what the network computes.

A factor enters through a layer's weights or a product after its activation, passes through operators that commute
with it, and leaves through the weights of the layers that read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..engine import ops
from ..engine.ir import Node, Value
from ..engine.passes.idioms.rewriter import contents, either_order
from .network import Network, has_fixed_weights, is_sum, weight_of

POOLS = ops.MaxPool | ops.AveragePool | ops.GlobalPool | ops.AdaptivePool


@dataclass(eq=False)
class Family:
    members: list[Value]
    writers: list[Node] = field(default_factory=list)  # layers whose filters take the factors
    products: list[Value] = field(default_factory=list)  # activations that are multiplied by them
    readers: list[Node] = field(default_factory=list)  # layers whose weights undo them
    scalable: bool = True


def find_families(network: Network, tensors: Iterable[Value]) -> list[Family]:
    """Those that hold any of `tensors`."""
    families, placed = [], set[Value]()
    for x in tensors:
        if x not in placed:
            families.append(family := _family_of(network, x))
            placed.update(family.members)
    return families


def _family_of(network: Network, x: Value) -> Family:
    family, channels = Family([x]), set[int]()
    for value in family.members:  # it grows
        related = []
        node = network.producers.get(value)
        if node and (operands := _commuting_inputs(network, node)):
            related += operands
        elif node and _takes_factors(network, node):
            family.writers.append(node)
            channels.add(len(weight_of(node)))
        elif node and (activation := _activation_to_scale(network, node)):
            family.products.append(activation)
            channels.add(network.shapes[activation][1])
        else:
            family.scalable = False
        for reader in network.readers[value]:
            if value in _commuting_inputs(network, reader):
                related += reader.outputs
            elif _takes_factors(network, reader):
                family.readers.append(reader)
                channels.add(weight_of(reader).shape[1] * getattr(reader.op, "groups", 1))
            elif not isinstance(reader.op, ops.ShapeOf):
                family.scalable = False
        family.members += [other for other in dict.fromkeys(related) if other not in family.members]
    family.scalable &= len(channels) == 1 and network.pinned.isdisjoint(family.members)
    return family


def _takes_factors(network: Network, node: Node) -> bool:
    is_matrix = isinstance(node.op, ops.Linear) and len(network.shapes[node.outputs[0]]) == 2
    return (is_matrix or isinstance(node.op, ops.Conv)) and has_fixed_weights(node)


def _commuting_inputs(network: Network, node: Any) -> list[Value]:
    """The inputs whose positive factors on axis 1 come out as factors of the result."""
    op, x = node.op, node.inputs[0] if node.inputs else None
    if x is None or (rank := len(network.shapes[x])) < 2:
        return []
    if is_sum(node):
        return list(node.inputs) if _alike(network, *node.inputs) else []
    if isinstance(op, ops.Unary):
        commutes = op.kind == "leaky_relu" or (op.kind == "clip" and (op.alpha, op.beta) == (0, inf))
    elif isinstance(op, ops.Reduce):
        axes = contents((*node.inputs, None)[1])
        commutes = op.kind == "mean" and axes is not None and axes.size and (axes % rank).min() >= 2
    elif isinstance(op, ops.Flatten | ops.Reshape | ops.Squeeze):
        commutes = network.shapes[node.outputs[0]] == network.shapes[x][:2] and _is_per_channel(network, x)
    else:
        commutes = isinstance(op, POOLS)
    return [x] if commutes else []


def _activation_to_scale(network: Network, node: Any) -> Value | None:
    """The result of a layer's activation, or the small gate of a squeeze-excite product."""
    if node.op == ops.Binary("mul"):
        for gate, x in either_order(*node.inputs):
            alone = len(network.readers[gate]) == 1 and gate not in network.pinned
            if alone and _alike(network, gate, x) and _is_per_channel(network, gate) and _is_activation(network, gate):
                return gate
    return node.outputs[0] if _is_activation(network, node.outputs[0]) else None


def _is_activation(network: Network, value: Any) -> bool:
    node = network.producers.get(value)
    if not node or not isinstance(node.op, ops.Unary):
        return False
    while node and isinstance(node.op, ops.Unary):
        node = network.producers.get(node.inputs[0])  # type: ignore[arg-type]
    return node is not None and (_takes_factors(network, node) or is_sum(node))


def _is_per_channel(network: Network, value: Value) -> bool:
    return set(network.shapes[value][2:]) == {1}


def _alike(network: Network, a: Value, b: Value) -> bool:
    """Whether they have the same channels on the same axis."""
    first, second = network.shapes[a], network.shapes[b]
    return len(first) == len(second) and first[1:2] == second[1:2]
