"""The side of `Graph` that plans ahead, describes and saves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..engine.arrays import check_declared_shape
from ..engine.cpu.plan import Plan
from ..engine.errors import ArgumentError, StateError, UnsupportedError
from ..engine.ir import Dimension, Net, Port, Value
from ..engine.ops import Spec
from ..engine.ops.base import FLOAT32, checked_shape
from ..engine.options import Options
from ..engine.passes.constants import prune
from ..engine.passes.ports import TO_NCHW, adapt_ports, channels_last
from ..engine.program import Program
from .effects import StatefulProgram
from .summary import Row, as_text, describe_nodes, describe_steps
from .topology import Topology

MOST_NODES_SHOWN = 2000

Shapes = list[tuple[Dimension, ...]]


class Inspectable:
    """`shapes` is one shape, a list with one for each input, or a mapping by name; in the caller's format."""

    options: Options
    net: Any
    input_names: Any
    _recorder: Any

    def _program_for(self, arrays: Sequence[np.ndarray]) -> Program:
        raise NotImplementedError

    def _programs(self) -> list[Program]:
        raise NotImplementedError

    def build(self, shapes: Any = None) -> Self:
        """Initialise the primitives for inputs of these shapes, or of the declared ones, ahead of the first call."""
        self._plan(shapes)
        return self

    def summary(self, shapes: Any = None, optimized: bool = False) -> list[Row]:
        """A row for each node or, if `optimized`, for each step that a call runs."""
        if optimized:
            return describe_steps(self._plan(shapes), self.summary(shapes))
        net = self._net_for(shapes)
        recorded = self._recorder and self._recorder.parent is None
        return describe_nodes(net, self._recorder.topology if recorded else None)

    def print_summary(self, shapes: Any = None, optimized: bool = False) -> None:
        print(as_text(self.summary(shapes, optimized)))

    def to_svg(self, shapes: Any = None) -> str:
        from .picture import draw

        net = self._net_for(shapes)
        topology = Topology(net.nodes)
        return draw(topology.nodes, describe_nodes(net, topology))

    def _repr_svg_(self) -> str | None:
        try:
            return self.to_svg() if 0 < len(self.net.nodes) <= MOST_NODES_SHOWN else None
        except StateError:  # a compiled module that has not been traced
            return None

    def to_proto(self, optimize: Any = None, *, shapes: Any = None, outputs: Any = None) -> Any:
        """An ONNX ModelProto. The arguments are those of `save`."""
        from ..onnx import export  # it imports onnx, which is slow

        return export.to_proto(export.prepared(self._saved_net(shapes, outputs), optimize, self.options))

    def save(self, path: Any, optimize: Any = None, *, shapes: Any = None, outputs: Any = None) -> None:
        """Write standard ONNX.

        optimize: any of "constants", "batch_norm" and "bias" to fold into the weights, or True for all.
        shapes: the shapes to declare for the inputs, with None for an open axis.
        outputs: the names of the outputs or intermediates to keep.
        """
        from ..onnx import export

        export.save_binary(export.prepared(self._saved_net(shapes, outputs), optimize, self.options), path)

    def write_graph(self, name: Any, optimize: Any = None, *, shapes: Any = None) -> tuple[Path, Path]:
        """Write `name`_topo.pbtxt, which is ONNX text, and its data `name`_params.pb. Gives both paths."""
        from ..onnx import export

        return export.save_text(export.prepared(self._saved_net(shapes, None), optimize, self.options), name)

    def _saved_net(self, shapes: Any, outputs: Any) -> Net:
        net, options = self._net_for(shapes), self.options
        if outputs is not None:
            net, options = selected(net, options, outputs)
        elif any(isinstance(program, StatefulProgram) and program.effects.writes for program in self._programs()):
            raise UnsupportedError("ONNX cannot write variables; name `outputs` to save the graph without its writes")
        if not net.outputs:
            raise StateError("the graph has no outputs; name them with graph.output(...)")
        return adapt_ports(prune(net), options.input_formats, options.output_formats, options.io_dtype)

    def _net_for(self, shapes: Any) -> Net:
        """The net, declared for `shapes`."""
        if shapes is None:
            return self.net
        ports = self._inner_ports(self._listed(shapes))
        for old, new in zip(self.net.inputs, ports):
            check_declared_shape(old, new.shape)  # type: ignore[arg-type]
        return replace(self.net, inputs=ports)

    def _input_ports(self, count: int) -> Sequence[Port]:
        return self.net.inputs

    def _inner_ports(self, shapes: Shapes) -> tuple[Port, ...]:
        ports = tuple(self._input_ports(len(shapes)))
        if len(shapes) != len(ports):
            raise ArgumentError(f"expected a shape for each of the inputs {self.input_names}, got {len(shapes)}")
        flags = channels_last(ports, self.options.input_formats, "input_formats")
        return tuple(
            replace(port, shape=tuple(shape[axis] for axis in TO_NCHW) if last and len(shape) == 4 else shape)
            for port, shape, last in zip(ports, shapes, flags)
        )

    def _listed(self, shapes: Any) -> Shapes:
        if isinstance(shapes, Mapping):
            if shapes.keys() != set(names := self.input_names):
                raise ArgumentError(f"expected shapes for the inputs {names}, got them for {list(shapes)}")
            shapes = [shapes[name] for name in names]
        elif not isinstance(shapes, list | tuple) or not shapes or not isinstance(shapes[0], list | tuple):
            shapes = [shapes]
        return list(map(declared_shape, shapes))

    def _plan(self, shapes: Any) -> Plan:
        if shapes is None:
            ports = adapt_ports(replace(self.net, nodes=(), outputs=()), self.options.input_formats, "nchw").inputs
            listed: list[Any] = [port.shape for port in ports]
        else:
            ports = self._inner_ports(listed := self._listed(shapes))
        specs = []
        for port, shape in zip(ports, listed):
            if shape is None or not all(isinstance(size, int) for size in shape):
                raise ArgumentError(f"input {port.name!r} has open axes: give its whole shape")
            specs.append(Spec(checked_shape(shape), np.dtype(port.dtype or FLOAT32)))
        stand_ins = [np.broadcast_to(np.zeros((), spec.dtype), spec.shape) for spec in specs]
        return self._program_for(stand_ins).plan_for(specs)


def declared_shape(shape: Any) -> tuple[Dimension, ...]:
    if not isinstance(shape, tuple | list) or not all(
        isinstance(size, str | None) or (isinstance(size, Integral) and int(size) >= -1) for size in shape
    ):
        raise ArgumentError(f"a shape must list sizes, with None for an open axis, got {shape!r}")
    return tuple(size if isinstance(size, str | None) else None if size == -1 else int(size) for size in shape)


def selected(net: Net, options: Options, names: str | Sequence[str]) -> tuple[Net, Options]:
    """With other outputs: its own, or intermediates by the name of the value or of its node."""
    names = [names] if isinstance(names, str) else names
    ports = {port.name: port for port in net.outputs}
    if not ports.keys() >= set(names):
        values: dict[str, Value] = {node.name: node.outputs[0] for node in net.nodes}
        values.update((value.name, value) for node in net.nodes for value in node.outputs)
        if unknown := [name for name in names if name not in ports and name not in values]:
            raise ArgumentError(f"there is no output or node {unknown[0]!r}; the outputs are {list(ports)}")
        ports |= {name: Port(name, values[name]) for name in names if name not in ports}
    if isinstance(formats := options.output_formats, tuple):
        by_name = dict(zip(ports, formats))
        options = replace(options, output_formats=tuple(by_name.get(name, "nchw") for name in names))
    return replace(net, outputs=tuple(ports[name] for name in names)), options
