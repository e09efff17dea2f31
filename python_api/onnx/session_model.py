"""Reads a session's model, with the initialisers and dimensions that its options override."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.errors import ArgumentError, UnsupportedError
from ..engine.ir import Dimension, Net
from .files import read_model
from .importer import translate_model
from .loading import Source
from .proto import Message, classes, text
from .settings import DATA_DIRECTORY_KEY, SessionOptions
from .tensors import EXTERNAL, Span, TensorReader, element_type, working_dtype

MIN_OVERRIDABLE_IR_VERSION = 4  # earlier versions list every initialiser as an input
MAX_SHAPE_TENSOR_SIZE = 64  # shape inference reads the values of no larger tensor


class OverridingReader(TensorReader):
    """Takes the tensors that `options` supplies from there, and records each tensor's ONNX element type."""

    def __init__(self, options: SessionOptions, path: Path | None, data_directory: Path | None) -> None:
        super().__init__(path, data_directory)
        self._options = options
        self.type_codes: dict[str, int] = {}

    def read(self, tensor: Message, raw: Span | None = None) -> np.ndarray:
        self.type_codes.setdefault(name := text(tensor.name), tensor.data_type)
        external = self._options._external_initializers
        if name in external and tensor.data_location != EXTERNAL:
            raise ArgumentError(f"add_external_initializers: initialiser {name!r} has no external data to replace")
        if (array := self._options._initializers.get(name, external.get(name))) is None:
            return super().read(tensor, raw)
        dtype, shape = element_type(tensor.data_type).dtype, tuple(tensor.dims)
        if (array.dtype, array.shape) != (dtype, shape):
            raise ArgumentError(f"initialiser {name!r} must be {dtype} {shape}, got {array.dtype} {array.shape}")
        return array.astype(working_dtype(tensor.data_type), order="C")


@dataclass
class OverridableModel:
    """A model with initialisers that are also inputs. Each is a constant unless a call feeds it."""

    serialized: bytes  # without the initialisers
    weights: dict[str, np.ndarray]
    reader: TensorReader
    inputs: dict[str, tuple[np.dtype, list[Dimension]]]  # the declarations of those initialisers

    def translate(self, fed_names: Collection[str]) -> Net:
        constants = {name: array for name, array in self.weights.items() if name not in fed_names}
        return translate_model(classes().ModelProto.FromString(self.serialized), constants, self.reader)


def load_session_model(source: Source, options: SessionOptions) -> tuple[Net, OverridableModel | None, bytes]:
    """Return the net, what is needed to feed its initialisers, and the argument of `infer_output_shapes`."""
    directory = options._entries.get(DATA_DIRECTORY_KEY)
    reader: Any
    model, weights, reader = read_model(
        source, Path(directory) if directory else None, partial(OverridingReader, options)
    )
    graph = model.graph
    weights |= {text(tensor.name): reader.read(tensor) for tensor in graph.initializer}  # of a text model
    del graph.initializer[:]
    if unknown := sorted(options._external_initializers.keys() - weights.keys()):
        raise ArgumentError(f"add_external_initializers: the model has no initialisers {unknown}")
    _override_dimensions(graph, options)
    net = translate_model(model, weights, reader)
    inputs = {
        name: (element_type(reader.type_codes[name]).dtype, _get_shape(info))
        for info in graph.input
        if model.ir_version >= MIN_OVERRIDABLE_IR_VERSION and (name := text(info.name)) in weights
        if _is_input_type(reader.type_codes.get(name, 0))
    }
    overridable = OverridableModel(model.SerializeToString(), weights, reader, inputs) if inputs else None
    if all(port.shape is not None and all(type(size) is int for size in port.shape) for port in net.outputs):
        return net, overridable, b""
    return net, overridable, _make_skeleton(model, weights, reader.type_codes)


def _is_input_type(code: int) -> bool:
    try:
        return bool(code and element_type(code))
    except UnsupportedError:  # such as bfloat16, which only weights may have
        return False


def _override_dimensions(graph: Message, options: SessionOptions) -> None:
    for info in graph.input:
        for axis in info.type.tensor_type.shape.dim:
            by_denotation = options._sizes_by_denotation.get(text(axis.denotation).lower())
            for size in (by_denotation, options._sizes_by_name.get(text(axis.dim_param))):
                if size is not None:
                    if axis.dim_value > 0 and axis.dim_value != size:
                        raise ArgumentError(
                            f"cannot override a dimension of input {text(info.name)!r} with {size}:"
                            f" its size is fixed at {axis.dim_value}"
                        )
                    axis.dim_value = size


def _make_skeleton(model: Message, weights: dict[str, np.ndarray], type_codes: dict[str, int]) -> bytes:
    """Serialise `model` with only the tensor values that can determine a shape. It modifies `model`."""
    graph = model.graph
    for name, array in weights.items():
        tensor = graph.initializer.add(name=name, dims=array.shape, data_type=type_codes.get(name, 0))
        if array.size <= MAX_SHAPE_TENSOR_SIZE and tensor.data_type in (tensor.FLOAT, tensor.INT32, tensor.INT64):
            tensor.raw_data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    _drop_large_tensors(graph)
    for info in (*graph.input, *graph.output, *graph.value_info):
        for axis in info.type.tensor_type.shape.dim:
            if axis.dim_value < 0:
                axis.ClearField("dim_value")
    return model.SerializeToString()


def _drop_large_tensors(graph: Message) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        if prod(tensor.dims) > MAX_SHAPE_TENSOR_SIZE:
            tensor.CopyFrom(type(tensor)(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    for attribute in attributes:
        if attribute.HasField("g"):
            _drop_large_tensors(attribute.g)


def infer_output_shapes(skeleton: bytes) -> dict[str, list[Dimension]]:
    """Merge the declared shapes with ONNX's inference, as ONNX Runtime does. Empty if they contradict each other."""
    from onnx import checker, shape_inference  # slow to import

    try:
        graph = shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return {}
    declared = classes().ModelProto.FromString(skeleton).graph
    names = {size for info in (*declared.input, *declared.output, *declared.value_info) for size in _get_shape(info)}
    return {  # inference invents a name for each unknown size
        text(info.name): [size if isinstance(size, int) or size in names else None for size in _get_shape(info)]
        for info in graph.output
    }


def _get_shape(info: Message) -> list[Dimension]:
    axes = info.type.tensor_type.shape.dim
    return [axis.dim_value if axis.dim_value > 0 else text(axis.dim_param) or None for axis in axes]
