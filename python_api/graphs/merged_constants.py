"""Separates the parameters and statistics that an exporter merged because their values were equal.

A file does not tell them from those of a layer that is used twice. Distinct layers have equal values where those are
still a constant initial value, so only uniform tensors are separated, and only between distinct layers.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ..engine.ir import Net, Node, Value, constant
from ..trainer import find_members

COPY_SUFFIX = "/copy_"  # between the original's name and the copy's number


def separate_merged_constants(net: Net) -> Net:
    """`net`, with a constant of its own for each layer and role that shares a uniform parameter or statistic."""
    if net.origin.get("producer", "blockdnn") == "blockdnn":  # what we record or save is shared on purpose
        return net
    use_counts = Counter(value for node in net.nodes for value in node.inputs if value and value.storage)
    if not any(count > 1 and _is_uniform(value) for value, count in use_counts.items()):
        return net
    members = {value for values in find_members(net) for value in values}
    uniform = set(filter(_is_uniform, members))
    copies: dict[Value, dict[Hashable, Value]] = {value: {} for value in uniform}
    producers: dict[Value | None, Node] = {value: node for node in net.nodes for value in node.outputs}
    consumer_counts: Counter[Node | None] = Counter()

    def get_weights(node: Node | None) -> tuple[Value, ...]:
        return tuple(x for x in node.inputs if x in members and x not in uniform) if node else ()

    def get_copy(value: Value, role: Hashable) -> Value:
        assert value.storage is not None
        if role not in (known := copies[value]):
            known[role] = constant(value.storage.array, f"{value.name}{COPY_SUFFIX}{len(known)}") if known else value
        return known[role]

    nodes = []
    for node in net.nodes:
        if not uniform.isdisjoint(node.inputs):
            # Its weights identify a layer. One that has none, such as a new norm, belongs to the layer before it.
            producer = next(filter(None, map(producers.get, node.inputs)), None)
            consumer_counts[producer] += 1
            layer = get_weights(node) or ((before := get_weights(producer)) and (before, consumer_counts[producer]))
            inputs = [get_copy(x, (layer or node, i)) if x in uniform else x for i, x in enumerate(node.inputs)]
            node = replace(node, inputs=tuple(inputs))
        nodes.append(node)
    return replace(net, nodes=tuple(nodes))


def _is_uniform(value: Value) -> bool:
    assert value.storage is not None
    array = value.storage.array
    return array.dtype.kind == "f" and array.size > 0 and array.flat[0] == array.flat[-1] and array.min() == array.max()
