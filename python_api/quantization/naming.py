"""A name of the source graph fetches the same tensor from the quantised graph, or nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..engine import ops
from ..engine.ir import Net, Node, Value
from ..graphs.effects import substituted


def rename_equalized(net: Net, divisors: Mapping[Value, Value]) -> Net:
    """Rename each tensor that is divided by channel `divisors`, and its producer.

    The old names go to a node that multiplies the divisors back in. No output needs it, so it runs and is saved only
    if it is asked for by name.
    """
    renamed: dict[Any, Value] = {value: Value(f"{value.name}.equalized") for value in divisors}
    nodes = []
    for node in substituted(net, renamed).nodes:
        if (y := node.outputs[0]) in renamed:
            nodes.append(replace(node, outputs=(renamed[y],), name=f"{node.name}.equalized"))
            node = Node(ops.Binary("mul"), (renamed[y], divisors[y]), (y,), node.name)
        nodes.append(node)
    return replace(net, nodes=tuple(nodes))


def rename_superseded(net: Net) -> Net:
    """Rename each value whose name a later one has too.

    A rewrite gives one name to all of its steps. If the last is pruned, such as a transpose that cancels, the name
    would otherwise pass to the step before it.
    """
    values = [value for node in net.nodes for value in node.outputs]
    last_by_name = {value.name: value for value in values}
    renamed: dict[Any, Value] = {x: Value(f"{x.name}.partial") for x in values if last_by_name[x.name] is not x}
    nodes = (replace(node, outputs=tuple(renamed.get(y, y) for y in node.outputs)) for node in net.nodes)
    return substituted(replace(net, nodes=tuple(nodes)), renamed)


def rename_folded(net: Net, source: Net) -> Net:
    """Rename each node whose result is not that of its namesake in `source`, as when a batch norm was folded in."""
    before, after = ({node.name: node.outputs[0].name for node in each.nodes} for each in (source, net))
    folded = {name for name, output_name in after.items() if before.get(name, output_name) != output_name}
    nodes = (replace(node, name=f"{node.name}.folded") if node.name in folded else node for node in net.nodes)
    return replace(net, nodes=tuple(nodes))
