"""The trace behind `with Graph()`: `compile`'s, with open axes, nesting and a view of its nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..engine import eager
from ..engine.arrays import check_declared_shape
from ..engine.devices import Device, current_device
from ..engine.errors import ArgumentError, StateError
from ..engine.ir import Dimension, Net, Port, Value
from ..engine.ops import Op, Spec
from ..engine.ops.outline import Outline
from ..engine.storage import Storage
from ..tensors.dispatch import Operand, Trace, Traced
from ..tensors.sizes import OpenSize
from .effects import Effects
from .inference import infer_open
from .topology import GraphNode, Topology


class OpenTrace(Trace):
    """Its tensors may have open axes, and what it records holds for every size of them."""

    inference = True

    def infer(self, op: Op, inputs: Sequence[Spec | None]) -> tuple[Spec, ...]:
        return infer_open(op, inputs)

    def shape_of(self, x: Traced) -> tuple[Any, ...]:
        return tuple(OpenSize.of(x, axis) if size is None else size for axis, size in enumerate(x.spec.shape))


class GraphTrace(OpenTrace):
    builds_layers = True

    def __init__(self, graph: Any, name: str, evaluates: bool) -> None:
        self._paths: dict[int, str] = {}
        self._member_names: dict[Storage, str] = {}
        super().__init__(self._paths, self._member_names)
        self.graph, self.name, self.evaluates = graph, name, evaluates
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.topology = Topology()
        self.writes: list[tuple[Storage, Value]] = []
        self.fed: dict[Value, Storage] = {}  # the workspace's values of inputs
        self.parent: GraphTrace | None = None
        self.is_merged = False
        self._values: dict[Value, Any] = {}  # if it evaluates
        self._given_names: list[str] = []  # the others were chosen to differ from the enclosing graphs' too
        self._next_name: str | None = None

    def lineage(self) -> Iterator["GraphTrace"]:
        trace: GraphTrace | None = self
        while trace:
            yield trace
            trace = trace.parent

    @property
    def owner(self) -> "GraphTrace":
        """The trace that holds this one's nodes now."""
        return next(trace for trace in self.lineage() if not trace.is_merged)

    def owns(self, x: Traced) -> bool:
        return x.trace is self or (isinstance(x.trace, GraphTrace) and x.trace.owner in self.lineage())

    def nest_in(self, parent: "GraphTrace") -> None:
        if self.evaluates and not parent.evaluates:
            raise StateError("an eager graph cannot be nested in a static one, whose tensors have no values")
        self.parent, self.evaluates = parent, parent.evaluates
        self.parameters, self.tensors, self.updates = parent.parameters, parent.tensors, dict(parent.updates)
        self.fed, self._values, self._detached = parent.fed, parent._values, parent._detached

    def merge(self) -> None:
        parent = self.parent
        assert parent is not None
        if clashes := [name for name in self._given_names if name in parent.names]:
            raise ArgumentError(f"cannot merge {self.name!r} into {parent.name!r}: both have the name {clashes[0]!r}")
        parent._given_names += map(parent.names.add, self._given_names)
        parent.nodes += self.nodes
        parent.inputs += self.inputs
        parent.writes += self.writes
        parent.updates.update(self.updates)
        parent.topology.merge(self.topology)
        self.is_merged = True
        parent.graph._changed()

    def unique_name(self, name: str) -> str:
        if self.parent is None:
            return self.names.add(name)
        while (unique := self.parent.unique_name(name)) in self.names:
            pass
        return self.names.add(unique)

    def node_name(self, op: Op) -> str:
        name, self._next_name = self._next_name, None
        return super().node_name(op) if name is None else self._given(name)

    def _given(self, name: str) -> str:
        self._given_names.append(self.names.add(name))
        return self._given_names[-1]

    @contextmanager
    def inside(self, module: Any) -> Iterator[None]:
        if id(module) not in self._paths:
            prefix = "" if next(module.children(), None) is not None else type(module).__name__.lower()
            for path, child in module.named_modules():
                self._paths.setdefault(id(child), path or prefix)
                self.modules[id(child)] = child  # so that its id stays its own
            for name, member in (*module.named_parameters(), *module.named_buffers()):
                if isinstance(member._operand, Storage):
                    self._member_names.setdefault(member._operand, f"{prefix}.{name}".lstrip("."))
        with super().inside(module):
            yield

    def storage_name(self, storage: Storage) -> str:
        return getattr(self.tensors.get(storage), "name", None) or super().storage_name(storage)

    def has_gradient(self, x: Traced) -> bool:
        return x.spec.dtype.kind == "f" and x.spec.value is None and x.value not in self._detached

    def value_of(self, x: Traced) -> np.ndarray | None:
        if x.spec.value is not None or not self.evaluates:
            return x.spec.value
        return eager.as_array(self._values.get(x.value)) if x.value.storage is None else x.value.storage.array

    def add_input(self, name: str, shape: tuple[Dimension, ...], dtype: np.dtype, value: np.ndarray | None) -> Traced:
        if name in self.names:
            raise ArgumentError(f"the graph already has the name {name!r}")
        port = Port(name, Value(name), dtype, shape)
        if value is not None:
            check_declared_shape(port, value.shape)
            self.fed[port.value] = Storage(value)
            self._values[port.value] = value
        elif self.evaluates:
            raise ArgumentError(f"an eager graph evaluates as it records, so the input {name!r} needs a value")
        self._given(name)
        self.inputs.append(port)
        self.graph._changed()
        return self._symbol(port)

    def record(
        self,
        op: Op,
        operands: Sequence[Operand | None],
        name: str | None = None,
        after: Sequence[GraphNode] = (),
        check: Callable[[Sequence[Spec]], None] | None = None,
    ) -> list[Traced]:
        """`check` sees the results' specs before anything is added."""
        inputs = [None if operand is None else self.traced(operand) for operand in operands]
        if check:
            check(self.infer(op, [x and x.spec for x in inputs]))
        values = self._evaluated(op, inputs) if self.evaluates else ()
        self._next_name = name
        try:
            results = super().record(op, inputs)
        finally:
            self._next_name = None
        node = self.nodes[-1]
        self._values.update(zip(node.outputs, values))
        parents = [parent for trace in self.lineage() for parent in trace.topology.producers_of(node.inputs)]
        self.topology.add(GraphNode(node, current_device(), tuple(results), list(dict.fromkeys([*parents, *after]))))
        self.graph._changed()
        return results

    def _evaluated(self, op: Op, inputs: Sequence[Traced | None]) -> Sequence[Any]:
        return eager.apply(
            op, [x and (x.value.storage or self._values[x.value]) for x in inputs], "", self.graph.options
        )

    def forget_devices(self) -> None:
        """Let every node run where the graph does."""
        for entry in self.topology.nodes:
            entry.node, entry.device = replace(entry.node, device=None), Device(self.graph.options.device)
        self.nodes[:] = [entry.node for entry in self.topology.nodes]

    def net(self) -> Net:
        """A nested graph also has those of the enclosing graphs' nodes and inputs that it needs."""
        if self.parent is None:
            return Net(tuple(self.inputs), tuple(self.outputs), tuple(self.nodes), self.name)
        ends = [port.value for port in self.outputs] + [value for node in self.nodes for value in node.outputs]
        nodes = self.needed(ends)
        read = {*ends, *(value for node in nodes for value in node.node.inputs)}
        outer = [port for port in self.visible_inputs() if port.value in read]
        inputs = tuple(dict.fromkeys(outer + self.inputs))
        return Net(inputs, tuple(self.outputs), tuple(node.node for node in nodes), self.name)

    def find(self, name: str) -> Traced | None:
        """An input, an output or a node's first result."""
        if port := next((port for port in (*self.inputs, *self.outputs) if port.name == name), None):
            return self._symbol(port)
        node = self.topology.by_name.get(name)
        return node.results[0] if node else None

    def _symbol(self, port: Port) -> Traced:
        return Traced(self, port.value, Spec(Outline.declared(port.dtype, port.shape).shape, port.dtype))  # type: ignore[arg-type]

    def visible_inputs(self) -> list[Port]:
        return list(dict.fromkeys(port for trace in reversed(list(self.lineage())) for port in trace.inputs))

    def needed(self, values: Sequence[Value], given: Sequence[Value] = ()) -> list[GraphNode]:
        """In running order, the nodes behind `values`, extra dependencies included, back to the `given` values."""
        nodes = list(dict.fromkeys(node for trace in reversed(list(self.lineage())) for node in trace.topology.nodes))
        wanted, cut, kept = set(values), set(given), []
        awaited: set[GraphNode] = set()
        for node in reversed(nodes):
            if node in awaited or any(value in wanted and value not in cut for value in node.node.outputs):
                kept.append(node)
                wanted.update(filter(None, node.node.inputs))
                awaited.update(
                    parent for parent in node.parents if set(parent.node.outputs).isdisjoint(node.node.inputs)
                )
        return kept[::-1]

    def effects(self, nodes: Sequence[GraphNode] | None = None) -> Effects:
        """Of the whole graph, or of these nodes."""
        writes = self.writes
        if nodes is not None:
            made = {value for node in nodes for value in node.node.outputs}
            writes = [write for trace in reversed(list(self.lineage())) for write in trace.writes if write[1] in made]
        return Effects(dict(writes), frozenset(self.tensors))
