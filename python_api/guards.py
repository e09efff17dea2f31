"""What a trace read of Python's mutable state, and whether that has changed since.

Assignments to a module's attributes are caught by its revision. Guards cover the rest: the contents of the containers,
arrays and plain objects in the attributes that were read, and the globals and closures of the user's functions.
"""

import dis
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .engine import storage
from .engine.locks import ForkSafeLock
from .nn import Module
from .nn.module import Hook
from .tensors import Tensor, to_array
from .tensors.dispatch import state

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
LIBRARIES = sys.stdlib_module_names | {"blockdnn", "numpy", "torch"}  # whose code keeps no state of a model
MISSING = object()

_observer_lock, _observer_count = ForkSafeLock(), 0


def _observe_attribute(module: Module, name: str) -> Any:
    if (trace := state.trace) is not None:
        trace.attributes[id(module), name] = module
    return object.__getattribute__(module, name)


@contextmanager
def observe_attributes() -> Iterator[None]:
    """Within it, traces list the attributes of modules that they read. Outside, reading one costs nothing extra."""
    global _observer_count
    with _observer_lock:
        _observer_count += 1
        Module.__getattribute__ = _observe_attribute  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _observer_lock:
            _observer_count -= 1
            if not _observer_count:
                del Module.__getattribute__


class Guards:
    def __init__(self) -> None:
        self._attributes: dict[tuple[int, str], Module] = {}
        self._tensors: dict[Tensor, tuple[int, ...]] = {}
        self._checks: list[Callable[[], bool]] = []
        self._epoch = -1  # at which the tensors last had their shapes

    def add_trace(self, attributes: Mapping[tuple[int, str], Module], tensors: Iterable[Tensor]) -> None:
        """The state after a trace counts as unchanged, also where the traced code changed it."""
        self._attributes.update(attributes)
        self._tensors.update((tensor, tensor._shape) for tensor in tensors)
        collector = _Collector()
        for (_, name), module in self._attributes.items():
            if name in module._internal_attributes or name.startswith("__"):
                continue
            if name in vars(module):
                collector.pending.append(vars(module)[name])
            else:
                collector.watch_class(type(module), [name])
        self._checks = collector.collect_checks()

    def is_valid(self) -> bool:
        if self._epoch != (epoch := storage.epoch):
            if any(tensor._shape != shape for tensor, shape in self._tensors.items()):
                return False
            self._epoch = epoch
        return not self._checks or all(check() for check in self._checks)


class _Collector:
    """Walks the objects that are reachable from `pending`, and makes a check for each mutable one."""

    def __init__(self) -> None:
        self.pending: list[Any] = []
        self._checks: dict[Any, Callable[[], bool]] = {}
        self._seen: dict[int, Any] = {}

    def collect_checks(self) -> list[Callable[[], bool]]:
        while self.pending:
            if type(x := self.pending.pop()) not in SCALARS and id(x) not in self._seen:
                self._seen[id(x)] = x
                self._visit(x)
        return list(self._checks.values())

    def watch_class(self, kind: type, names: Iterable[str]) -> None:
        for base in kind.__mro__:
            if not _is_library(base.__module__):
                self._watch_names(vars(base), id(base), names)

    def _watch_names(self, namespace: Mapping[str, Any], key: int, names: Iterable[str]) -> None:
        """Functions, classes and Python modules are followed, but taken not to be replaced."""
        for name in names:
            if (value := namespace.get(name, MISSING)) is MISSING:
                continue
            if isinstance(value, FunctionType | property | staticmethod | classmethod | type | ModuleType):
                self.pending.append(value)
            elif (key, name) not in self._checks:
                self._watch((key, name), partial(_get_entry, namespace, name))

    def _watch(self, key: Any, get_items: Callable[[], list[Any]]) -> None:
        self._checks[key] = partial(_has_items, get_items, items := get_items())
        self.pending += items

    def _visit(self, x: Any) -> None:
        if isinstance(x, Module | Tensor | type | ModuleType | np.generic | logging.Logger):
            return
        if isinstance(x, np.ndarray) or hasattr(type(x), "is_floating_point"):  # or a PyTorch tensor
            self._checks[id(x)] = partial(_has_contents, x, _get_contents(x))
        elif isinstance(x, tuple | frozenset):
            self.pending += x
        elif isinstance(x, list | set | deque | bytearray):
            self._watch(id(x), partial(list, x))
        elif isinstance(x, dict):
            self._watch(id(x), lambda: [*x, *x.values()])
        elif isinstance(x, FunctionType):
            self._visit_function(x)
        elif isinstance(x, MethodType):
            self.pending += x.__func__, x.__self__
        elif isinstance(x, partial):
            self.pending += x.func, x.args, x.keywords
        elif isinstance(x, property | staticmethod | classmethod | Hook):
            self.pending += [getattr(x, name, None) for name in ("fget", "__func__", "function")]
        elif not type(x).__module__.startswith(("blockdnn", "torch")):
            self.pending.append(getattr(x, "__dict__", None))
            slots = [slot for base in type(x).__mro__ for slot in vars(base).get("__slots__", ()) if slot[0] != "_"]
            if slots:
                self._watch(id(x), lambda: [getattr(x, slot, None) for slot in slots])

    def _visit_function(self, function: FunctionType) -> None:
        self.pending.append(getattr(function, "__wrapped__", None))
        if _is_library(function.__globals__.get("__name__")):
            return
        global_names, names = _list_names(function.__code__)
        self._watch_names(function.__globals__, id(function.__globals__), global_names)
        for value in map(function.__globals__.get, global_names):  # such as `config.GAIN`
            if isinstance(value, type):
                self.watch_class(value, names)
            elif isinstance(value, ModuleType) and not _is_library(value.__name__):
                self._watch_names(vars(value), id(vars(value)), names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._watch(id(cell), partial(_get_cell, cell))


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


@lru_cache(1024)
def _list_names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` and its nested functions read, and all their names, attributes included."""
    nested = [_list_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return global_names.union(*(pair[0] for pair in nested)), set(code.co_names).union(*(pair[1] for pair in nested))


def _get_entry(namespace: Mapping[str, Any], name: str) -> list[Any]:
    return [namespace.get(name, MISSING)]


def _get_cell(cell: Any) -> list[Any]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []


def _has_items(get_items: Callable[[], list[Any]], expected: list[Any]) -> bool:
    if len(items := get_items()) != len(expected):
        return False
    return all(map(is_, items, expected)) or all(map(_is_same, items, expected))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)


def _get_contents(x: Any) -> tuple[Any, ...]:
    array = x if isinstance(x, np.ndarray) else to_array(x)
    return array.shape, array.dtype, array.tobytes()


def _has_contents(x: Any, expected: tuple[Any, ...]) -> bool:
    return _get_contents(x) == expected
