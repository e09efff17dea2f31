"""ONNX's protobuf classes, without the half second that importing the `onnx` package takes."""

import importlib.util
import sys
from functools import cache
from importlib.machinery import PathFinder
from typing import Any

MODULE = "onnx.onnx_ml_pb2"

Message = Any  # an instance of one of those classes


@cache
def classes() -> Any:
    """The generated module.

    It stays out of `sys.modules`, or a later `import onnx` would not bind it as an attribute of the package.
    Protobuf accepts the same definitions twice.
    """
    if "onnx" in sys.modules:
        return importlib.import_module(MODULE)
    package = importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec(MODULE, package.submodule_search_locations)
    if not spec or not spec.loader:
        raise ModuleNotFoundError("reading ONNX models needs the onnx package", name="onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def text(field: str | bytes) -> str:
    """A string field, which protobuf hands over as bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
