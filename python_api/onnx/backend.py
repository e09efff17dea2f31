"""The interface that ONNX's backend test runner drives: `onnx.backend.test.BackendTest(blockdnn.onnx.backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.errors import UnsupportedError
from ..graph import Graph
from .loading import load


class PreparedModel:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, inputs: Any, **_: Any) -> tuple[np.ndarray, ...]:
        """`inputs` is one array, a list of them, or a mapping from names."""
        if isinstance(inputs, Mapping):
            return tuple(map(self.graph.run(inputs).__getitem__, self.graph.output_names))
        results = self.graph(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return results if isinstance(results, tuple) else (results,)


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: Any, device: str = "CPU", **_: Any) -> bool:
    """Only the device counts, so that a model which blockdnn refuses fails its test instead of being skipped."""
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **_: Any) -> PreparedModel:
    """`model` is a ModelProto, a path or bytes."""
    if not supports_device(device):
        raise UnsupportedError(f"the device must be CPU, got {device!r}")
    return PreparedModel(load(model.SerializeToString() if hasattr(model, "SerializeToString") else model))


def run_model(model: Any, inputs: Any, device: str = "CPU", **_: Any) -> tuple[np.ndarray, ...]:
    return prepare(model, device).run(inputs)


run = run_model


def run_node(
    node: Any, inputs: Sequence[np.ndarray], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[np.ndarray, ...]:
    from onnx import helper

    from .importer import NEWEST_OPSET

    feed = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    graph = helper.make_graph(
        [node], "node", ports, [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    )
    opset = helper.make_opsetid("", options.get("opset_version", NEWEST_OPSET))
    return run_model(helper.make_model(graph, opset_imports=[opset]), feed, device)
