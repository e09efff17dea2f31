"""`onnxruntime.capi`. This one module also serves as each of `SUBMODULES`."""

import sys
from typing import Any

from .exceptions import STATUS_CLASSES
from .installation import get_real_attribute

SUBMODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")

__path__: list[str] = []
globals().update(STATUS_CLASSES, **dict.fromkeys(SUBMODULES, sys.modules[__name__]))
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in SUBMODULES})


def __getattr__(name: str) -> Any:
    if name in (package := sys.modules[__name__.rpartition(".")[0]]).__all__:
        return getattr(package, name)
    return get_real_attribute("onnxruntime.capi", name, modules=SUBMODULES)
