"""ONNX models: `load`, and a stand-in for the `onnxruntime` module."""

import sys
from importlib.machinery import PathFinder
from typing import Any

from . import backend, capi, installation
from .binding import IOBinding, OrtValue
from .loading import load
from .providers import get_all_providers, get_available_providers, get_device, preload_dlls
from .session import InferenceSession, ModelMetadata, NodeArg
from .settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)

__version__ = "1.20.0"  # of the ONNX Runtime interface, for code that checks it

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "load",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def install(*, fallback: bool = True) -> None:
    """From now on, `import onnxruntime` in this process gives this module.

    If ONNX Runtime is installed, its tools stay importable and, with `fallback`, it runs the models that blockdnn
    refuses.
    """
    modules = {"onnxruntime": sys.modules[__name__], "onnxruntime.backend": backend, "onnxruntime.capi": capi}
    installation.redirect_imports(modules | {f"onnxruntime.capi.{name}": capi for name in capi.SUBMODULES}, fallback)


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    from importlib.metadata import version  # slow to import

    return f"blockdnn {version('blockdnn')}, with the interface of ONNX Runtime {__version__}"


def __getattr__(name: str) -> Any:
    if PathFinder.find_spec(f"{__name__}.{name}", __path__):  # a submodule of this package, not yet imported
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return installation.get_real_attribute("onnxruntime", name)
