"""ONNX Runtime's option classes and process-wide settings. An option that cannot change a result may have no effect."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from enum import IntEnum
from numbers import Integral
from typing import Any

import numpy as np

from ..engine.errors import ArgumentError, UnsupportedError
from ..tensors.random import manual_seed
from .binding import OrtValue
from .exceptions import make_error

DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
DENORMAL_KEY = "session.set_denormal_as_zero"

# For sessions that run on ONNX Runtime.
random_seed: int | None = None
default_log_severity = 2


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    __slots__ = ()

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Fields that an older pickle lacks get their defaults."""
        defaults = RunOptions() if isinstance(self, RunOptions) else SessionOptions()
        values = {each.name: getattr(defaults, each.name) for each in fields(defaults)}
        for name, value in (values | (state[0] or {}) | state[1]).items():
            setattr(self, name, value)


@dataclass(slots=True)
class RunOptions(_Options):
    """`terminate` is checked when a run starts and when it ends."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict)
    terminate: bool = False

    def add_active_adapter(self, adapter: Any) -> None:
        raise UnsupportedError("LoRA adapters are not supported; feed the adapter's parameters as inputs")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


@dataclass(slots=True)
class SessionOptions(_Options):
    """`intra_op_num_threads` caps the threads of that session alone; 0 or less leaves the process's limit."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict)
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)  # keys are in lower case
    _initializers: dict[str, np.ndarray] = field(default_factory=dict)
    _external_initializers: dict[str, np.ndarray] = field(default_factory=dict)
    _external_files: dict[str, bytes] = field(default_factory=dict)
    _custom_op_libraries: list[str] = field(default_factory=list)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = _validate_override(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = _validate_override(denotation, size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the model's initialiser `name`, if it has one. A session copies `value` when it is created."""
        _add_tensor(self._initializers, name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supply initialisers that the model marks as external data, so that their files are not read."""
        if len(names) != len(values):
            raise ArgumentError(f"names and values must have equal lengths, got {len(names)} and {len(values)}")
        for name, value in zip(names, values):
            _add_tensor(self._external_initializers, name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[name] = memoryview(buffer).cast("B")[:length].tobytes()

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """The library is loaded only by a session that runs on ONNX Runtime."""
        self._custom_op_libraries.append(os.fspath(path))


def copy_options(options: SessionOptions | None) -> SessionOptions:
    """Return a validated copy that shares only the initialisers' arrays."""
    if not isinstance(options, SessionOptions | None):
        kind = type(options)
        raise ArgumentError(f"sess_options must be blockdnn's SessionOptions, got {kind.__module__}.{kind.__name__}")
    copied = copy(options) or SessionOptions()
    for each in fields(copied):
        setattr(copied, each.name, copy(getattr(copied, each.name)))
    if not isinstance(copied.intra_op_num_threads, Integral):
        raise ArgumentError(f"intra_op_num_threads must be an integer, got {copied.intra_op_num_threads!r}")
    return copied


def check_supported(options: SessionOptions) -> None:
    """Refuse the options that would change results and are not implemented."""
    if options._entries.get(DENORMAL_KEY, "0") != "0":
        raise UnsupportedError(
            f"the configuration entry {DENORMAL_KEY}={options._entries[DENORMAL_KEY]} is not supported"
        )
    if options._external_files:
        raise UnsupportedError(
            "add_external_initializers_from_files_in_memory is not supported; use add_external_initializers"
        )


def _validate_override(name: str, size: int) -> int:
    if not name or not isinstance(size, Integral) or size < 1:
        raise ArgumentError(f"a dimension override needs a name and a positive integer size, got {name!r} and {size!r}")
    return int(size)


def _add_tensor(tensors: dict[str, np.ndarray], name: str, value: OrtValue) -> None:
    if not isinstance(value, OrtValue):
        raise ArgumentError(f"initialiser {name!r} must be an OrtValue, got {type(value).__name__}")
    if name in tensors:
        raise make_error(ArgumentError, (RuntimeError,), f"initialiser {name!r} has already been added")
    tensors[name] = value.numpy()


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise make_error(ArgumentError, (RuntimeError,), f"there is no configuration entry {key!r}")
    return entries[key]


def set_seed(seed: int) -> None:
    """Seed blockdnn's generator, and that of the sessions that will run on ONNX Runtime."""
    global random_seed
    manual_seed(seed)
    random_seed = seed


def set_default_logger_severity(level: int) -> None:
    """It applies to the sessions that will run on ONNX Runtime."""
    global default_log_severity
    default_log_severity = level


def set_default_logger_verbosity(level: int) -> None:
    """blockdnn has no verbose log."""


def disable_telemetry_events() -> None:
    """blockdnn sends none, and disables those of ONNX Runtime when it loads it."""


enable_telemetry_events = disable_telemetry_events
