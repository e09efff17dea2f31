"""Each thread's default graph, and its inputs."""

import threading
from typing import Any, Self

from ..engine.errors import ArgumentError, DTypeError, StateError
from ..engine.ir import Net
from ..graph import Graph
from ..tensors import Tensor, to_array
from ..tensors.dispatch import Trace, recording, state
from ..tensors.dtypes import as_dtype
from .building import run_node
from .inspection import declared_shape
from .trace import GraphTrace


class _Entered(threading.local):
    def __init__(self) -> None:
        self.outer: list[Trace | None] = []


class EagerGraph(Graph):
    """The default outside any other: it runs each operator at once and keeps no nodes, so threads can share it."""

    eager = True
    _entered = _Entered()

    def __enter__(self) -> Self:
        self._entered.outer.append(state.trace)
        state.trace = None
        return self

    def __exit__(self, *_: object) -> None:
        state.trace = self._entered.outer.pop()

    def add_node(
        self, op: Any, inputs: Any, name: str | None = None, *, after: Any = (), output: Any = None, **attributes: Any
    ) -> Any:
        with recording(None):
            return run_node(op, inputs, output, attributes)


class _Default(threading.local):
    graph: Graph | None = None


_default = _Default()


def get_default_graph() -> Graph:
    if isinstance(state.trace, GraphTrace):
        return state.trace.graph
    if state.trace is not None:
        raise StateError("a module that is being compiled has no default graph")
    _default.graph = _default.graph or EagerGraph.from_net(Net((), (), (), "default"))
    return _default.graph


def set_default_graph(graph: Graph | None) -> None:
    """Record this thread's operators into `graph`, or with None run them at once again."""
    if not isinstance(graph, Graph | None):
        raise DTypeError(f"expected a bd.Graph or None, got {type(graph).__name__}")
    state.trace = None if graph is None or isinstance(graph, EagerGraph) else graph._open_recorder()


def input(name: str, shape: Any = None, dtype: Any = None, value: Any = None) -> Tensor:
    """An input of the default graph. None, -1 or a name in `shape` is an open axis; `value` is as if fed."""
    if not isinstance(trace := state.trace, GraphTrace):
        raise StateError("an input needs a graph that records: use `with bd.Graph():` or bd.set_default_graph")
    if not (name and isinstance(name, str)):
        raise ArgumentError(f"an input's name must be a string that is not empty, got {name!r}")
    dtype = as_dtype("float32" if dtype is None else dtype)
    array = None if value is None else to_array(value, dtype, copy=True, what=f"input {name!r}")
    shape = array.shape if shape is None and array is not None else shape
    return Tensor._wrap(trace.add_input(name, declared_shape(shape), dtype, array))
