"""Freezing and folding of constants, and removal of what no output needs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..errors import Error
from ..evaluate import evaluate, located
from ..ir import Net, Value, constant
from ..ops import If


def fold_constants(net: Net, arrays: Mapping[Value, np.ndarray] | None = None, spared: tuple[type, ...] = ()) -> Net:
    """`net` on private copies of its storages, which hold `arrays`, with every node of constants evaluated."""
    if arrays is None:
        arrays = {value: value.storage.array for value in net.constants() if value.storage}
    known = {value: constant(array, value.name) for value, array in arrays.items()}
    nodes = []
    for node in net.nodes:
        inputs = tuple(value and known.get(value, value) for value in node.inputs)
        if isinstance(node.op, If):
            nodes.append(replace(node, op=If(*map(_fold_branch, (node.op.then_net, node.op.else_net))), inputs=inputs))
            continue
        if isinstance(node.op, spared) or any(value and value.storage is None for value in inputs):
            nodes.append(replace(node, inputs=inputs))
            continue
        try:
            results = evaluate(node.op, [value.storage.array if value and value.storage else None for value in inputs])
        except Error as error:
            raise located(error, node) from None
        known.update({value: constant(array, value.name) for value, array in zip(node.outputs, results)})
    outputs = tuple(replace(port, value=known.get(port.value, port.value)) for port in net.outputs)
    return replace(net, nodes=tuple(nodes), outputs=outputs)


def _fold_branch(net: Net) -> Net:
    return prune(fold_constants(net))


def prune(net: Net) -> Net:
    needed: set[Value | None] = {port.value for port in net.outputs}
    nodes = []
    for node in reversed(net.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return replace(net, nodes=tuple(reversed(nodes)))
