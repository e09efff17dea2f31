"""Named variables, and functions of symbolic expressions."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ..devices import device
from ..engine import storage
from ..engine.arrays import check_declared_shape
from ..engine.devices import current_device
from ..engine.errors import ArgumentError, DTypeError, StateError
from ..engine.ir import Net, Port, Value
from ..engine.resident import placed
from ..engine.storage import Storage
from ..graph import Graph
from ..names import UniqueNames
from ..onnx.loading import PRECISION_KEY
from ..tensors import Tensor, to_array
from ..tensors.dispatch import Traced, recording, state
from ..tensors.dtypes import as_dtype, float32
from .building import check_update, listed
from .effects import Effects, Gradient, substituted
from .trace import GraphTrace

_variables: dict[str, "Variable"] = {}


class Variable(Tensor):
    """A tensor whose present value every graph that uses it reads. A name puts it in the process's workspace."""

    def __init__(self, value: Any = None, name: str | None = None, *, shape: Any = None, dtype: Any = None) -> None:
        if (value is None) == (shape is None) or isinstance(value, str) or not isinstance(name, str | None):
            raise ArgumentError('a variable takes a value or shape=..., and then a name: Variable([1, 2], "w")')
        dtype = as_dtype(float32 if dtype is None else dtype)
        values = _copied(np.zeros(shape, dtype) if value is None else value, dtype)
        self._hold(Storage(placed(values, str(current_device()))))
        self.name = name
        if name is not None:
            _variables[name] = self


def feed(target: Tensor | str, value: Any, dtype: Any = None, force_cpu: bool = False) -> None:
    """Give a variable or a graph's input a copy of `value`. An unknown name becomes a new variable.

    A variable stays on its device, unless `force_cpu` takes it to the CPU.
    """
    if (x := _find(target)) is None:
        with device("cpu") if force_cpu else nullcontext():
            Variable(value, str(target), dtype=dtype)
        return
    if dtype is not None and not _names_type(dtype, x.dtype):
        raise DTypeError(f"the tensor was declared as {x.dtype}, so it cannot be fed as {dtype}")
    array, operand = _copied(value, x.dtype), x._operand
    if isinstance(operand, Storage):
        if not isinstance(x, Variable):
            check_update(x, array)  # type: ignore[arg-type]
        storage.write({operand: array}, "cpu" if force_cpu else None)
        if x._shape != array.shape:  # its earlier views keep the old values
            x._shape, x._view = array.shape, None
        return
    trace = _trace_of([x]) if isinstance(operand, Traced) else None
    if not trace or not (port := next((port for port in trace.visible_inputs() if port.value is operand.value), None)):
        raise ArgumentError("only a variable, a parameter or an input of a graph can be fed")
    check_declared_shape(port, array.shape)
    storage.write({trace.fed.setdefault(port.value, Storage(array)): array})


def fetch(target: Tensor | str) -> np.ndarray:
    """A copy of the value. That of an expression is computed from what has been fed, and writes no variable."""
    if (x := _find(target)) is None:
        raise ArgumentError(f"neither the default graph nor the workspace has the name {target!r}")
    if isinstance(x._operand, Traced):
        return _function([], [x], {}, {"output_formats": "nchw"}, writes=False)()
    with recording(None):
        return np.array(x.numpy())


def grad(cost: Tensor, wrt: Tensor | Sequence[Tensor]) -> Any:
    """The symbolic gradient of the sum of `cost` by a tensor, or a list of them by several."""
    trace = _trace_of([cost])
    with recording(trace):
        results = trace.record(Gradient(), [_required(x, trace)._input() for x in (cost, *listed(wrt))])
    gradients = list(map(Tensor._wrap, results))
    return gradients if isinstance(wrt, list | tuple) else gradients[0]


def function(inputs: Any = (), outputs: Any = (), updates: Any = (), **options: Any) -> Graph:
    """A graph from `inputs` to `outputs`: tensors or names, and for outputs also a mapping from new names to them.

    `updates` maps variables to the values that they take after each call. Other inputs are read from what was fed.
    """
    return _function(listed(inputs), outputs, updates, options)


def dump(
    outputs: Any, path: Any, optimize: Any = None, *, io_dtype: str | None = None, precision: str = "full"
) -> None:
    """Save what `outputs` need, and the inputs that they read, as ONNX.

    io_dtype: "float16" for float16 inputs, outputs and weights; by default, the graph's option.
    precision: "half" for float16 weights, and a note in the metadata that makes `load` default to that precision.
    """
    trace = _trace_of(outputs.values() if isinstance(outputs, Mapping) else listed(outputs))
    ports = _output_ports(outputs, trace)
    nodes = tuple(node.node for node in trace.needed([port.value for port in ports]))
    read = {value for node in nodes for value in node.inputs} | {port.value for port in ports}
    net = Net(tuple(port for port in trace.visible_inputs() if port.value in read), ports, nodes, trace.name)
    net = replace(net, metadata={PRECISION_KEY: precision} if precision == "half" else {})
    io_dtype = trace.graph.options.io_dtype if io_dtype is None else io_dtype
    Graph.from_net(net, io_dtype=io_dtype, precision=precision, **_formats(trace)).save(path, optimize)


def _function(inputs: list[Any], outputs: Any, updates: Any, options: dict[str, Any], writes: bool = True) -> Graph:
    pairs = list(updates.items() if isinstance(updates, Mapping) else updates)
    ends = outputs.values() if isinstance(outputs, Mapping) else listed(outputs)
    trace = _trace_of([*ends, *(new for _, new in pairs), *inputs])
    results, news = _output_ports(outputs, trace), _updates(pairs, trace)
    declared = {port.value: port for port in trace.visible_inputs()}
    given = {}
    for x in (_traced(x, trace) for x in inputs):
        port = declared.get(x.value) or Port(_name(x.value), x.value, x.spec.dtype, x.spec.shape)
        given[x.value] = replace(port, value=Value(port.name))
    if len(given) < len(inputs):
        raise ArgumentError("an input is listed twice")
    wanted = [port.value for port in results] + list(news.values())
    nodes = trace.needed(wanted, list(given))
    read = {*wanted, *(value for node in nodes for value in node.node.inputs)}
    fed = {value: _fed(value, trace) for value in declared if value in read and value not in given}
    values = fed | {value: port.value for value, port in given.items()}
    net = substituted(Net(tuple(given.values()), results, tuple(node.node for node in nodes), trace.name), values)
    effects = trace.effects(nodes if writes else [])
    news = {variable: values.get(value, value) for variable, value in (effects.writes | news).items()}
    lasting = effects.lasting | {value.storage for value in fed.values() if value.storage}
    return Graph.from_net(net, Effects(news, lasting), **(vars(trace.graph.options) | _formats(trace) | options))


def _formats(trace: GraphTrace) -> dict[str, str]:
    """A list of formats belongs to the graph's own ports."""
    formats = {name: getattr(trace.graph.options, name) for name in ("input_formats", "output_formats")}
    return {name: chosen if isinstance(chosen, str) else "nchw" for name, chosen in formats.items()}


def _fed(value: Value, trace: GraphTrace) -> Value:
    if value not in trace.fed:
        raise StateError(f"the input {value.name!r} is needed, but it is neither given nor fed")
    return Value(value.name, trace.fed[value])


def _updates(pairs: Sequence[tuple[Any, Any]], trace: GraphTrace) -> dict[Storage, Value]:
    news = {}
    for target, expression in pairs:
        variable, new = _required(target, trace), _traced(expression, trace)
        if not isinstance(variable._operand, Storage):
            raise DTypeError("only a bd.Variable, a parameter or a buffer can be updated")
        check_update(variable, new.spec)
        news[variable._operand] = new.value
    return news


def _output_ports(outputs: Any, trace: GraphTrace) -> tuple[Port, ...]:
    declared, names, ports = {port.value: port.name for port in trace.outputs}, UniqueNames(), []
    for name, x in outputs.items() if isinstance(outputs, Mapping) else ((None, x) for x in listed(outputs)):
        y = _traced(x, trace)
        name = names.add(name or (x if isinstance(x, str) else declared.get(y.value) or _name(y.value)))
        ports.append(Port(name, y.value, y.spec.dtype, y.spec.shape))
    return tuple(ports)


def _name(value: Value) -> str:
    return value.name.removesuffix(":0")


def _traced(target: Any, trace: GraphTrace) -> Traced:
    with recording(trace):
        return trace.traced(_required(target, trace)._input())


def _trace_of(targets: Any) -> GraphTrace:
    """The innermost graph that the symbolic ones among `targets` belong to, or else the default graph."""
    operands = (x._operand for x in targets if isinstance(x, Tensor))
    traces = [x.trace.owner for x in operands if isinstance(x, Traced) and isinstance(x.trace, GraphTrace)]
    trace = max(traces, key=lambda trace: len(list(trace.lineage())), default=state.trace)
    if not isinstance(trace, GraphTrace):
        raise StateError("expected symbolic tensors, which are made inside `with bd.Graph():`")
    return trace


def _find(target: Any, trace: Any = None) -> Tensor | None:
    """A name is that of an input, output or node of the graph, or else of a variable."""
    if isinstance(target, Tensor):
        return target
    if not isinstance(target, str):
        raise DTypeError(f"expected a tensor or a name, got {type(target).__name__}")
    trace = trace or state.trace
    for scope in trace.lineage() if isinstance(trace, GraphTrace) else ():
        if x := scope.find(target):
            return Tensor._wrap(x)
    return _variables.get(target)


def _required(target: Any, trace: GraphTrace) -> Tensor:
    if (x := _find(target, trace)) is None:
        raise ArgumentError(f"neither the graph nor the workspace has the name {target!r}")
    return x


def _names_type(name: Any, dtype: np.dtype) -> bool:
    try:
        return as_dtype(name) == dtype
    except NotImplementedError:
        return False


def _copied(value: Any, dtype: np.dtype) -> np.ndarray:
    with recording(None):
        return to_array(value, dtype, copy=True, what="the value")
