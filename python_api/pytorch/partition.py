"""Cuts Dynamo's graph into segments that we run, and the nodes between them, which stay in PyTorch.

A segment is a pure function, but for running statistics. So that in-place changes elsewhere reach all that they
should, it hands out no views: PyTorch takes them again from their bases.
"""

import logging
import operator
from dataclasses import dataclass, field

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node

from ..engine.options import Options
from .examples import Effects, example, is_numbers, storages, tensors_of, try_node
from .segment import Segment

log = logging.getLogger("blockdnn")


@dataclass
class Run:
    """Consecutive nodes that we can run."""

    nodes: dict[Node, Effects] = field(default_factory=dict)
    touched: set[int] = field(default_factory=set)  # the storages that they read or make
    made: set[int] = field(default_factory=set)


class Partitioner:
    def __init__(self, module: GraphModule, options: Options) -> None:
        self._options, self._graph, self._run = options, Graph(), Run()
        self._nodes = _copy(module.graph).nodes
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._copies: dict[Node, Node] = {}
        given = (node for node in self._nodes if node.op in ("placeholder", "get_attr"))
        self._outer = storages(*(node for node in given if any(x.dtype == torch.float32 for x in tensors_of(node))))

    def partitioned(self) -> Graph:
        for node in self._nodes:
            if (is_numbers(node) and self._commutes(node)) or not self._join(node):
                if not self._commutes(node):
                    self._close()
                self._keep(node)
        return self._graph

    def _commutes(self, node: Node) -> bool:
        """Whether PyTorch may run `node` ahead of the open run, as with a batch counter or a drawing of noise."""
        if node.op in ("placeholder", "get_attr"):
            return True
        if node.op not in ("call_function", "call_method") or any(x in self._run.nodes for x in node.all_input_nodes):
            return False
        if not tensors_of(node) and not is_numbers(node):  # such as a change of the gradient mode
            return False
        return self._run.touched.isdisjoint(self._touched_by(node))

    def _touched_by(self, node: Node) -> set[int]:
        touched = storages(node, *node.all_input_nodes)
        return touched if touched.isdisjoint(self._outer) else touched | self._outer  # any two inputs may overlap

    def _join(self, node: Node) -> bool:
        run, sources = self._run, node.all_input_nodes
        if node.op == "output" or not (is_numbers(node) or any(map(tensors_of, sources))):
            return False
        if any(isinstance(example(x), tuple | list) and x not in run.nodes for x in sources):
            return False
        try:
            effects = try_node(node)
        except Exception as error:  # also TypeError and the like, from arguments that our function lacks
            log.info("%s stays in PyTorch: %s", node.name, error)
            return False
        if effects.in_place:
            if not self._may_replace_target(node):
                return False
            target: Node = node.args[0]  # type: ignore[assignment]
            target.replace_all_uses_with(node, lambda user: self._positions[user] > self._positions[node])
        run.nodes[node] = effects
        run.made |= storages(node) - storages(*sources)
        run.touched |= self._touched_by(node)
        return True

    def _may_replace_target(self, node: Node) -> bool:
        """Whether an in-place node's result can be a new tensor: nothing else sees the memory that it changes."""
        memory, position = storages(node), self._positions[node]
        aliases = (x for x in self._run.nodes if x is not node.args[0] and storages(x) & memory)
        return memory <= self._run.made and all(self._positions[user] <= position for x in aliases for user in x.users)

    def _keep(self, node: Node) -> None:
        self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)

    def _close(self) -> None:
        run, self._run = self._run, Run()
        repeated: list[Node] = []
        outputs: list[Node] = []
        for node in reversed(run.nodes):
            if any(user not in run.nodes or user in repeated for user in node.users):
                is_view = not run.nodes[node].in_place and storages(node) <= storages(*node.all_input_nodes)
                (repeated if is_view else outputs).insert(0, node)
        heavy = any(effects.heavy for effects in run.nodes.values())
        if not heavy or not outputs or not all(isinstance(example(x), torch.Tensor) for x in outputs):
            repeated = list(run.nodes)
        else:
            segment = Segment(run.nodes, outputs, self._options)
            call = self._graph.call_function(segment.run, tuple(self._copies[x] for x in segment.inputs))
            for index, node in enumerate(outputs):
                self._copies[node] = self._graph.call_function(operator.getitem, (call, index))
        for node in repeated:
            self._keep(node)


def _copy(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.find_nodes(op="call_method", target="new_empty"):
        if not node.kwargs and type(x := example(node)) is FakeTensor:  # stochastic depth need not wait for its input
            node.op, node.target = "call_function", torch.empty
            node.args, node.kwargs = node.args[1:], {"dtype": x.dtype, "device": x.device}
    return copy
