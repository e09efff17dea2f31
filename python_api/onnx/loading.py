"""`load`: an ONNX file as a `Graph`."""

import io
import os
from typing import Any

from ..engine.ir import Net
from ..graph import Graph

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
PRECISION_KEY = "blockdnn.precision"  # in the metadata of a file that was dumped with precision="half"


def load(source: Any, **options: Any) -> Graph:
    """Read an ONNX model from a path, bytes, a binary file or a ModelProto. The graph keeps none of them."""
    from .importer import import_model  # with protobuf, which `import blockdnn` does without

    return make_graph(import_model(read_source(source)), options)


def read_source(source: Any) -> Source:
    """Return the bytes of a ModelProto or a binary file, and any other `source` unchanged."""
    if hasattr(source, "SerializeToString"):
        return source.SerializeToString()
    return source.read() if isinstance(source, io.BufferedIOBase) else source


def make_graph(net: Net, options: dict[str, Any]) -> Graph:
    asked = {"precision": "half"} if net.metadata.get(PRECISION_KEY) == "half" else {}
    return Graph.from_net(net, **asked | options)
