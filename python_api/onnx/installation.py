"""Redirects `import onnxruntime`, and reaches the real package behind the redirection."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ..engine.locks import ForkSafeLock

PACKAGE = "onnxruntime"


class RealPackage:
    """An installed ONNX Runtime. As a finder on `sys.meta_path`, it supplies the submodules that blockdnn lacks."""

    def __init__(self, spec: ModuleSpec, module: ModuleType | None) -> None:
        self._spec, self._module, self._lock = spec, module, ForkSafeLock()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, *parts = name.split(".")
        if root != PACKAGE or not parts:
            return None
        directories = [str(Path(base, *parts[:-1])) for base in self._spec.submodule_search_locations or ()]
        return PathFinder.find_spec(name, directories)

    def load_module(self) -> Any:
        """Return the top-level module. Its native library is not loaded before the first call."""
        with self._lock:
            if self._module is None:
                self._module = importlib.util.module_from_spec(self._spec)  # its own imports look attributes up in it
                try:
                    self._execute_module(self._module)
                except BaseException:
                    self._module = None
                    raise
            return self._module

    def _execute_module(self, module: ModuleType) -> None:
        # The package imports its own `capi` by absolute name, so the replacement is withdrawn meanwhile.
        assert self._spec.loader is not None
        withdrawn = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(f"{PACKAGE}.capi")}
        try:
            self._spec.loader.exec_module(module)
            module.disable_telemetry_events()
            vars(module)["capi"] = sys.modules[f"{PACKAGE}.capi"]
        finally:
            sys.modules.update(withdrawn)
            vars(sys.modules[PACKAGE])["capi"] = withdrawn[f"{PACKAGE}.capi"]


real_package: RealPackage | None = None  # None before `install`, or if ONNX Runtime is not installed
allows_fallback = False


def redirect_imports(modules: Mapping[str, ModuleType], fallback: bool) -> None:
    """`modules` maps `onnxruntime` and its submodules to their replacements."""
    global real_package, allows_fallback
    if (imported := sys.modules.get(PACKAGE)) is not modules[PACKAGE]:
        if imported is not None:
            warnings.warn("onnxruntime was imported before install(); code that imported it keeps it", stacklevel=3)
        is_blocked = imported is None and PACKAGE in sys.modules
        spec = None if is_blocked else getattr(imported, "__spec__", None) or PathFinder.find_spec(PACKAGE)
        if spec and spec.origin:  # a directory without `__init__.py` has no origin
            real_package = RealPackage(spec, imported)
            sys.meta_path.insert(0, real_package)
    allows_fallback = fallback
    sys.modules.update(modules)


def get_real_attribute(package: str, name: str, *, modules: tuple[str, ...] = ()) -> Any:
    """Return a submodule of the real `package`, or an attribute of it or of its submodules `modules`."""
    if real_package and not name.startswith("_"):
        if real_package.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        parent = real_package.load_module()
        for part in package.split(".")[1:]:
            parent = getattr(parent, part)
        for module in (parent, *(getattr(parent, each) for each in modules)):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"blockdnn's replacement for {package} has no attribute {name!r}")
