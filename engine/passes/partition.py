"""Separates what can be planned from input shapes from what must wait for data, such as the tail of a detector."""

from collections.abc import Iterable
from dataclasses import replace

from ..ir import Net, Node, Port, Value
from ..ops import If, ShapeOf, SizeOf


def partition(net: Net) -> tuple[Net, Net | None]:
    """The plannable part, and the rest if there is one. The outputs of the first are the inputs of the second."""
    late, _ = _late_nodes(net, ())
    if not late:
        return net, None
    made_late = {value for node in late for value in node.outputs}
    read = [value for node in late for value in node.inputs] + [port.value for port in net.outputs]
    handed = dict.fromkeys(value for value in read if value and value not in made_late and value.storage is None)
    ports, waiting = tuple(Port(value.name, value) for value in handed), set(late)
    early = tuple(node for node in net.nodes if node not in waiting)
    return replace(net, nodes=early, outputs=ports), replace(net, inputs=ports, nodes=tuple(late))


def _late_nodes(net: Net, known_inputs: Iterable[Value]) -> tuple[list[Node], list[bool]]:
    """The nodes whose shapes depend on data, and for each output whether planning tells its contents."""
    known: set[Value | None] = {None, *known_inputs, *net.constants()}
    late_values: set[Value | None] = set()
    late = []
    for node in net.nodes:
        op = node.op
        operands_known = [value in known for value in node.inputs]
        waits = op.data_dependent or not late_values.isdisjoint(node.inputs)
        waits = waits or not all(is_known for index, is_known in enumerate(operands_known) if index in op.static_inputs)
        results_known = [all(operands_known) or isinstance(op, ShapeOf | SizeOf)] * len(node.outputs)
        if isinstance(op, If) and not waits:
            branches = [
                _late_nodes(
                    branch, (port.value for port, is_known in zip(branch.inputs, operands_known[1:]) if is_known)
                )
                for branch in (op.then_net, op.else_net)
            ]
            waits = any(nodes for nodes, _ in branches)
            results_known = [a and b for a, b in zip(branches[0][1], branches[1][1])]
        if waits:
            late.append(node)
            late_values.update(node.outputs)
        else:
            known.update(value for value, is_known in zip(node.outputs, results_known) if is_known)
    return late, [port.value in known for port in net.outputs]
