"""Nodes with their neighbours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..engine.devices import Device
from ..engine.ir import Node, Value
from ..engine.ops import Op
from ..tensors import Tensor
from ..tensors.dispatch import Traced

CPU = Device()


@dataclass(eq=False)
class GraphNode:
    node: Node
    device: Device = CPU  # the scope that it was made in
    results: tuple[Traced, ...] = ()  # in a graph that was recorded here
    parents: list["GraphNode"] = field(default_factory=list)
    children: list["GraphNode"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor._wrap, self.results))

    def __repr__(self) -> str:
        return f"Node({self.name!r}, {self.op.label})"


class Topology:
    """Where a loaded node became several, its name stands for the last."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[GraphNode] = []
        self.by_name: dict[str, GraphNode] = {}
        self.producers: dict[Value | None, GraphNode] = {}
        for node in nodes:
            self.add(GraphNode(node, parents=self.producers_of(node.inputs)))

    def producers_of(self, values: Sequence[Value | None]) -> list[GraphNode]:
        return list(dict.fromkeys(self.producers[value] for value in values if value in self.producers))

    def add(self, node: GraphNode) -> None:
        """A parent learns of its child once they are in one graph."""
        for parent in node.parents:
            if parent.node.outputs[0] in self.producers:
                parent.children.append(node)
        self._list(node)

    def merge(self, inner: "Topology") -> None:
        for node in inner.nodes:
            for parent in node.parents:
                if parent.node.outputs[0] in self.producers and parent.node.outputs[0] not in inner.producers:
                    parent.children.append(node)
            self._list(node)

    def _list(self, node: GraphNode) -> None:
        self.nodes.append(node)
        self.by_name[node.name] = node
        self.producers.update(dict.fromkeys(node.node.outputs, node))
