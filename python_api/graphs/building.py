"""The recording side of `Graph`."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from ..engine.errors import ArgumentError, DTypeError, ShapeError, StateError
from ..engine.ir import Port
from ..engine.ops import Op, Spec
from ..engine.options import Options
from ..engine.storage import Storage
from ..names import UniqueNames
from ..tensors import Tensor, apply_all, as_tensor
from ..tensors.dispatch import Trace, recording, state
from .operators import make_operator
from .topology import GraphNode, Topology
from .trace import GraphTrace


class Buildable:
    """One thread at a time records into a graph."""

    options: Options
    net: Any
    _recorder: GraphTrace | None = None  # None for a graph that was loaded, compiled or unpickled
    _outer: list[Trace | None]  # while it is entered, what the thread recorded into before

    def _changed(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        trace, outer = self._open_recorder(), state.trace
        if self._outer:
            raise StateError(f"the graph {trace.name!r} is being recorded already")
        if isinstance(outer, GraphTrace) and outer is not trace and not trace.names:
            trace.nest_in(outer)
        self._outer.append(outer)
        state.trace = trace
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        state.trace, trace = self._outer.pop(), self._recorder
        if kind is None and trace and trace.parent:
            trace.merge()

    def _open_recorder(self) -> GraphTrace:
        if self._recorder is None:
            raise StateError("only a graph that was made by bd.Graph() in this process can be added to")
        if self._recorder.is_merged:
            raise StateError(f"the graph {self._recorder.name!r} has been merged; add to its root instead")
        return self._recorder

    @property
    def eager(self) -> bool:
        return self._recorder is not None and self._recorder.evaluates

    @property
    def root(self) -> Any:
        """The outermost graph that this one is nested in, or else itself."""
        return list(self._recorder.lineage())[-1].graph if self._recorder else self

    @property
    def nodes(self) -> list[GraphNode]:
        return list(self._topology().nodes)

    def get_node(self, name: str, recursive: bool = False) -> GraphNode:
        """With `recursive`, the graphs that this one is nested in are searched too."""
        outer = [trace.topology for trace in self._recorder.lineage()] if recursive and self._recorder else []
        for topology in (self._topology(), *outer):
            if name in topology.by_name:
                return topology.by_name[name]
        raise ArgumentError(f"the graph has no node {name!r}")

    @cached_property
    def _topologies(self) -> dict[Any, Topology]:
        return {}

    def _topology(self) -> Topology:
        if self._recorder:
            return self._recorder.topology
        if (net := self.net) not in self._topologies:
            self._topologies = {net: Topology(net.nodes)}
        return self._topologies[net]

    def add_node(
        self, op: Any, inputs: Any, name: str | None = None, *, after: Any = (), output: Any = None, **attributes: Any
    ) -> Any:
        """The result of any operator, or a tuple of several.

        after: nodes, or their names, that must run whenever this one does.
        output: a variable for each result, or None, to which the graph writes it whenever the node has run.
        """
        trace, targets = self._open_recorder(), _targets(output)
        if name is not None and not (name and isinstance(name, str)):
            raise ArgumentError(f"a node's name must be a string that is not empty, got {name!r}")
        awaited = [self._own_node(node) for node in listed(after)]
        operator = make_operator(op, attributes)
        with recording(trace):
            operands = [x if x is None else x._input() for x in _tensors(operator, inputs)]
            results = trace.record(operator, operands, name, awaited, lambda specs: _check_targets(targets, specs))
        for variable, y in zip(targets, results):
            if variable is not None:
                trace.writes.append((variable._operand, y.value))
                trace.updates[variable._operand] = y
        return unpacked([Tensor._wrap(y) for y in results])

    def _own_node(self, node: Any) -> GraphNode:
        found = self.get_node(node.name if isinstance(node, GraphNode) else node, recursive=True)
        if isinstance(node, GraphNode) and found is not node:
            raise ArgumentError(f"the node {node.name!r} belongs to another graph")
        return found

    def output(self, *tensors: Any, **named: Any) -> None:
        """Add outputs: tensors, or lists or mappings of them. Those without a name are output, output_1 and so on."""
        trace, names = self._open_recorder(), UniqueNames()
        for port in (*trace.inputs, *trace.outputs):
            names.add(port.name)
        pairs: list[tuple[str | None, Any]] = []
        for item in (*tensors, named):
            pairs += item.items() if isinstance(item, Mapping) else ((None, x) for x in listed(item))
        ports = []
        for name, x in pairs:
            if not isinstance(x, Tensor):
                raise DTypeError(f"an output must be a tensor, got {type(x).__name__}")
            if name is not None and name in names:
                raise ArgumentError(f"the graph already has an input or output {name!r}")
            with recording(trace):
                y = trace.traced(x._input())
            ports.append(Port(names.add("output" if name is None else str(name)), y.value, y.spec.dtype, y.spec.shape))
        trace.outputs += ports
        self._changed()


def run_node(op: Any, inputs: Any, output: Any, attributes: dict[str, Any]) -> Any:
    """`add_node` outside any graph."""
    operator, targets = make_operator(op, attributes), _targets(output)
    results = apply_all(operator, *_tensors(operator, inputs))
    _check_targets(targets, results)
    for variable, y in zip(targets, results):
        if variable is not None:
            variable.detach().copy_(y.detach())
    return unpacked(results)


def listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def unpacked(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _tensors(op: Op, inputs: Any) -> list[Tensor | None]:
    given = listed(inputs)
    method, leading = (op.reference, [None]) if op.data_dependent else (op.infer, [])  # None for the array module
    try:
        inspect.signature(method).bind(*leading, *given)
    except TypeError as error:
        raise ArgumentError(f"{op.label} cannot take {len(given)} inputs: {error}") from None
    return [None if x is None else as_tensor(x) for x in given]


def _targets(output: Any) -> list[Any]:
    targets = [] if output is None else listed(output)
    if not all(x is None or isinstance(getattr(x, "_operand", None), Storage) for x in targets):
        raise DTypeError("a node can write only to a bd.Variable, a parameter or a buffer")
    return targets


def _check_targets(targets: Sequence[Any], results: Sequence[Any]) -> None:
    if targets and len(targets) != len(results):
        raise ArgumentError(f"the operator has {len(results)} results, but {len(targets)} outputs were given")
    for variable, y in zip(targets, results):
        if variable is not None:
            check_update(variable, y)


def check_update(variable: Tensor, new: Spec) -> None:
    shape = variable._shape
    if new.dtype != variable.dtype:
        raise DTypeError(f"a {variable.dtype} variable cannot take {new.dtype} values")
    if len(new.shape) != len(shape) or any(size not in (None, own) for size, own in zip(new.shape, shape)):
        raise ShapeError(f"a variable of shape {shape} cannot take values of shape {new.shape}")
