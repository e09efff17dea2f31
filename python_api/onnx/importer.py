"""Turn an ONNX model into a `Net`."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.errors import Error, ModelError, UnsupportedError
from ..engine.ir import Dimension, Net, Node, Port, Value, constant
from ..engine.ops.base import FLOAT32
from ..engine.ops.outline import Outline
from .files import read_model
from .handlers.layers import ADAPTIVE_POOL
from .handlers.legacy import upgrade_opset_6
from .handlers.site import Site
from .loading import Source
from .proto import Message, text
from .structure import (
    DEEPEST_NESTING,
    OWN_DOMAIN,
    STANDARD_DOMAINS,
    FunctionKey,
    called_function,
    check_operators,
    handler_of,
    in_running_order,
    node_name,
)
from .tensors import FOUR_BIT_TYPES, TensorReader, element_type

OLDEST_OPSET = 6
NEWEST_OPSET = 29  # a later one may change what an operator computes


def import_model(source: Source, data_directory: Path | None = None) -> Net:
    return translate_model(*read_model(source, data_directory))


def translate_model(model: Message, weights: Mapping[str, np.ndarray], tensors: TensorReader) -> Net:
    graph = model.graph
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    check_operators(graph, functions)
    _clear_placeholder_shapes(graph, weights)
    scope = Scope(tensors, functions, _standard_opset(model.opset_import))
    scope.values.update((name, constant(array, name)) for name, array in weights.items())
    scope.add_initializers(graph)
    inputs = tuple(scope.add_input(info) for info in graph.input if text(info.name) not in scope.values)
    scope.add_nodes(graph.node)
    ports = {name: scope.add_output(info) for name, info in {info.name: info for info in graph.output}.items()}
    outputs = tuple(ports[info.name] for info in graph.output)  # a name may be listed twice
    if not outputs:
        raise ModelError("the graph has no outputs")
    origin: dict[str, str | int] = {
        "producer": text(model.producer_name),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "graph_description": text(graph.doc_string),
        "version": model.model_version,
    }
    metadata = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return Net(inputs, outputs, tuple(scope.nodes), text(graph.name), metadata, origin)


@dataclass
class Scope:
    """The translation of one graph, branch or function body."""

    tensors: TensorReader
    functions: Mapping[FunctionKey, Message]
    opset: int | None
    nodes: list[Node] = field(default_factory=list)
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    outlines: dict[Value, Outline] = field(default_factory=dict)
    arguments: Mapping[str, Message] = field(default_factory=dict)  # the attributes of the enclosing function call
    depth: int = 0

    def add_initializers(self, graph: Message) -> None:
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initialisers are not supported")
        for tensor in graph.initializer:
            self.values[text(tensor.name)] = constant(self.tensors.read(tensor), text(tensor.name))

    def add_input(self, info: Message) -> Port:
        name = text(info.name)
        if not info.type.HasField("tensor_type"):
            raise UnsupportedError(f"input {name!r} is not a tensor; sequences, maps and optionals are not supported")
        port = Port(name, Value(name), element_type(info.type.tensor_type.elem_type).dtype, _declared_shape(info))
        self.outlines[port.value] = Outline.declared(port.dtype, port.shape)
        site = self._site(name, [name])
        self.values[name] = site.cast(port.value, FLOAT32) if port.dtype == np.float16 else port.value
        return port

    def add_output(self, info: Message) -> Port:
        name = text(info.name)
        value, site = self._required(name), self._site(name, [name])
        if (code := info.type.tensor_type.elem_type) and element_type(code).dtype == np.float16:
            value = site.cast(value, np.dtype(np.float16))
        return Port(name, value, site.dtype(value), _declared_shape(info))

    def add_nodes(self, nodes: Sequence[Message]) -> None:
        if self.depth > DEEPEST_NESTING:
            raise ModelError(f"functions and branches are nested more than {DEEPEST_NESTING} deep")
        for node in in_running_order(nodes):
            names = list(map(text, node.output))
            while names and not names[-1]:
                names.pop()
            try:
                results = self._translate(node, names)
                if len(names) > len(results):
                    raise UnsupportedError(f"{len(names)} outputs were asked for, but it gives {len(results)}")
            except Error as error:
                raise type(error)(f"{node_name(node)} ({text(node.op_type)}): {error}") from None
            for name, value in zip(names, results):
                if name in self.values.maps[0]:
                    raise ModelError(f"the value {name!r} is defined twice")
                if name:
                    self.values[name] = value

    def _translate(self, node: Message, outputs: list[str]) -> Sequence[Value | None]:
        inputs = [self._lookup(text(name)) if name else None for name in node.input]
        if node.op_type not in ("DequantizeLinear", "Cast") and (names := self.tensors.four_bit_names & {*node.input}):
            raise UnsupportedError(f"only DequantizeLinear and Cast may read the 4-bit tensor {min(names)!r}")
        attributes = {}
        for attribute in node.attribute:
            if given := self.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                attributes[attribute.name] = given
        if node.domain == OWN_DOMAIN and text(node.op_type).startswith("AdaptivePool_"):
            return ADAPTIVE_POOL(self._site(node_name(node), outputs), inputs, attributes, self._decode)
        if function := self.functions.get(called_function(node)):
            return self._inline(function, inputs, attributes)
        if self.opset is None:
            raise ModelError("the model names no opset: it is truncated or damaged")
        if not (handler := handler_of(node)):
            raise UnsupportedError("the operator is not supported")
        site = self._site(node_name(node), outputs)
        if self.opset == 6 and node.domain in STANDARD_DOMAINS:
            upgrade_opset_6(site, node.op_type, inputs, attributes)
        return handler(site, inputs, attributes, self._decode)

    def _inline(self, function: Message, inputs: list[Value | None], given: dict[str, Message]) -> list[Value | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"expected at most {len(function.input)} inputs, got {len(inputs)}")
        names = list(map(text, function.input))
        body = replace(
            self,
            opset=_standard_opset(function.opset_import) or self.opset,
            values=ChainMap(dict.fromkeys(names) | dict(zip(names, inputs))),
            arguments={default.name: default for default in function.attribute_proto} | given,
            depth=self.depth + 1,
        )
        body.add_nodes(function.node)
        return [body._lookup(text(name)) for name in function.output]

    def _branch(self, graph: Message) -> Net:
        """A net without input ports, whose nodes read the values around it directly."""
        inner = replace(self, nodes=[], values=self.values.new_child(), depth=self.depth + 1)
        inner.add_initializers(graph)
        inner.add_nodes(graph.node)
        results = [inner._required(text(info.name)) for info in graph.output]
        ports = (Port(value.name, value, self._site("", []).dtype(value)) for value in results)
        return Net((), tuple(ports), tuple(inner.nodes), text(graph.name))

    def _decode(self, attribute: Message) -> Any:
        """The contents of an attribute whose type a handler has accepted."""
        match attribute.type:
            case attribute.INT:
                return attribute.i
            case attribute.FLOAT:
                return attribute.f
            case attribute.STRING:
                return text(attribute.s)
            case attribute.INTS:
                return tuple(attribute.ints)
            case attribute.FLOATS:
                return tuple(attribute.floats)
            case attribute.STRINGS:
                return tuple(map(text, attribute.strings))
            case attribute.TENSOR if attribute.t.data_type in FOUR_BIT_TYPES:
                raise UnsupportedError("a 4-bit tensor must be an initialiser, not an attribute")
            case attribute.TENSOR:
                return self.tensors.read(attribute.t)
        return self._branch(attribute.g)

    def _site(self, name: str, outputs: list[str]) -> Site:
        return Site(name, outputs, self.opset or 0, self.nodes, self.outlines)

    def _lookup(self, name: str) -> Value | None:
        try:
            return self.values[name]
        except KeyError:
            raise ModelError(f"the value {name!r} is used, but nothing defines it") from None

    def _required(self, name: str) -> Value:
        if (value := self._lookup(name)) is None:
            raise ModelError(f"the output {name!r} is an optional input that was left out")
        return value


def _standard_opset(imports: Sequence[Message]) -> int | None:
    version = max((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default=None)
    if version is not None and version < OLDEST_OPSET:
        raise UnsupportedError(
            f"opset {version} is older than {OLDEST_OPSET}; upgrade the model with onnx.version_converter"
        )
    if version is not None and version > NEWEST_OPSET:
        raise UnsupportedError(f"opset {version} is newer than {NEWEST_OPSET}; export the model with an earlier opset")
    return version


def _clear_placeholder_shapes(graph: Message, weights: Mapping[str, np.ndarray]) -> None:
    """Hand-written models declare `shape=[]` for an unknown shape. It means a scalar only if some input has an axis."""
    inputs = [info for info in graph.input if text(info.name) not in weights]
    if inputs and not any(info.type.tensor_type.shape.dim for info in inputs):
        for info in (*inputs, *graph.output):
            if _declared_shape(info) == ():
                info.type.tensor_type.ClearField("shape")


def _declared_shape(info: Message) -> tuple[Dimension, ...] | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(axis.dim_value if axis.dim_value > 0 else text(axis.dim_param) or None for axis in tensor.shape.dim)
