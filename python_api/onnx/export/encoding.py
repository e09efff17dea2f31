"""A net as a ModelProto whose large initialisers are not filled in yet."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...engine import storage
from ...engine.errors import ArgumentError
from ...engine.ir import Dimension, Net, Node, Port, Value
from ...engine.passes.constants import prune
from ...names import UniqueNames
from ...raw_data import raw_bytes
from ..proto import Message
from ..structure import OWN_DOMAIN
from . import arithmetic, layers, recurrent, resize, tensors, uncommon, windows  # noqa: F401  (they register their rules)
from .speller import Speller, Standard

OPSET, IR_VERSION = 21, 10
LARGEST_INLINE = 256  # bytes; shape inference must be able to read sizes and axes

Weights = list[tuple[Message, np.ndarray]]  # initialisers with their contents


def encode(net: Net) -> tuple[Message, Weights]:
    speller = Speller()
    spelled, encoder = speller.spell(prune(net)), _Encoder()
    model = onnx.ModelProto(
        ir_version=IR_VERSION,
        producer_name="blockdnn",
        producer_version=version("blockdnn"),
        domain=str(net.origin.get("domain", "")),
        doc_string=str(net.origin.get("description", "")),
        model_version=int(net.origin.get("version", 0)),
    )
    helper.set_model_props(model, dict(net.metadata))
    graph = model.graph
    graph.name, graph.doc_string = net.name or "graph", str(net.origin.get("graph_description", ""))
    encoder.add_ports(spelled, graph.node)
    graph.input.extend(_info(port.name, port.dtype, port.shape) for port in spelled.inputs)
    for port in spelled.outputs:
        known = speller.outline(port.value)
        graph.output.append(_info(port.name, known.dtype, known.shape if port.shape is None else port.shape))
    model.opset_import.add(domain="", version=OPSET)
    if encoder.functions:
        model.opset_import.add(domain=OWN_DOMAIN, version=1)
        model.functions.extend(encoder.functions.values())
    weights = _add_initializers(graph, encoder.constants)
    _complete_output_shapes(model)
    return model, weights


class _Encoder:
    """The names of one model, branches included, or of one function."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.constants: dict[str, storage.Storage] = {}
        self.functions: dict[str, Message] = {}
        self._value_names, self._node_names = UniqueNames(), UniqueNames()

    def add_ports(self, net: Net, nodes: Any) -> None:
        """Add the nodes of a net whose ports keep their names."""
        for port in net.inputs:
            self.names[port.value] = self._port_name(port)
        distinct = {(port.name, port.value): port for port in net.outputs}.values()  # an output may be listed twice
        outputs = [port for port in distinct if self.names.get(port.value) != port.name]
        self._add_nodes(net, [(port.value, self._port_name(port)) for port in outputs], nodes)

    def _port_name(self, port: Port) -> str:
        if not port.name or self._value_names.add(port.name) != port.name:
            raise ArgumentError(f"each input and output needs a name of its own to be saved, got {port.name!r}")
        return port.name

    def _add_nodes(self, net: Net, results: list[tuple[Value, str]], nodes: Any) -> None:
        made = {value for node in net.nodes for value in node.outputs}
        for value, name in results:
            if value in made:
                self.names.setdefault(value, name)
        nodes.extend(map(self._node, net.nodes))
        for value, name in results:
            if self._name(value) != name:
                nodes.append(helper.make_node("Identity", [self._name(value)], [name]))

    def _name(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value not in self.names:
            self.names[value] = name = self._value_names.add(value.name or "value")
            if value.storage:
                self.constants[name] = value.storage
        return self.names[value]

    def _node(self, node: Node) -> Message:
        op = node.op
        assert isinstance(op, Standard)
        inputs = node.inputs[:1] if op.op_type == "If" else node.inputs
        attributes: dict[str, Any] = {name: self._attribute(value) for name, value in op.attributes.items()}
        if op.body:
            attributes["domain"] = OWN_DOMAIN
            self.functions[op.op_type] = _function(op, op.body)
        names = list(map(self._name, inputs)), list(map(self._name, node.outputs))
        return helper.make_node(op.op_type, *names, self._node_names.add(node.name or op.op_type), **attributes)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        if not isinstance(value, Net):
            return value
        branch = onnx.GraphProto(name=value.name or "branch")
        results = [(port.value, self._value_names.add(port.name or "result")) for port in value.outputs]
        self._add_nodes(value, results, branch.node)
        branch.output.extend(_info(name, port.dtype, None) for port, (_, name) in zip(value.outputs, results))
        return branch


def _function(op: Standard, body: Net) -> Message:
    encoder, nodes = _Encoder(), list[Message]()
    encoder.add_ports(body, nodes)
    constants = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(stored.array))
        for name, stored in encoder.constants.items()
    ]
    inputs, outputs = ([port.name for port in ports] for ports in (body.inputs, body.outputs))
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_function(OWN_DOMAIN, op.op_type, inputs, outputs, constants + nodes, opsets, list(op.attributes))


def _info(name: str, dtype: Any, shape: Sequence[Dimension] | None) -> Message:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or "float32")), shape)


def _add_initializers(graph: Message, constants: dict[str, storage.Storage]) -> Weights:
    weights = []
    for name, array in zip(constants, storage.snapshot(constants.values())[1]):
        tensor = graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        if array.nbytes <= LARGEST_INLINE:
            tensor.raw_data = raw_bytes(array).tobytes()
        else:
            weights.append((tensor, array))
    return weights


def _complete_output_shapes(model: Message) -> None:
    """ONNX's checker demands a shape of each output. One whose very rank depends on the input gets an empty one."""
    if all(info.type.tensor_type.HasField("shape") for info in model.graph.output):
        return
    for info, inferred in zip(model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output):
        if not (tensor := info.type.tensor_type).HasField("shape"):
            tensor.shape.SetInParent()
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in inferred.type.tensor_type.shape.dim)
