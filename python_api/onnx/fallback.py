"""Sessions of the real ONNX Runtime, for the models that blockdnn refuses."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from ..engine.cache import RecentlyUsed
from ..engine.errors import ArgumentError, Error, UnsupportedError
from ..engine.locks import ForkSafeLock
from ..engine.threads import get_num_threads
from . import installation, settings
from .binding import OrtValue
from .exceptions import STATUS_CLASSES, Fail, InvalidArgument, make_error
from .providers import ProviderOptions
from .settings import SessionOptions

MAX_CACHED_SESSIONS = 2  # a session's thread count is fixed, so each limit needs its own
# These stay at ONNX Runtime's defaults: one private pool, no concurrent nodes and no files written.
UNFORWARDED_OPTIONS = (
    *("inter_op_num_threads", "execution_mode", "use_per_session_threads"),
    *("enable_profiling", "optimized_model_filepath"),
)


@dataclass
class Fallback:
    """The arguments of a real session, which is created on demand."""

    source: str | bytes
    options: SessionOptions
    providers: ProviderOptions
    keywords: dict[str, Any]
    _sessions: RecentlyUsed[Any] = field(default_factory=lambda: RecentlyUsed(MAX_CACHED_SESSIONS), init=False)
    _lock: ForkSafeLock = field(default_factory=ForkSafeLock, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fallback, (self.source, self.options, self.providers, self.keywords)

    def activate(self, refusal: Error) -> None:
        """Load the model and log the reason. Raises `refusal` if ONNX Runtime cannot load it either."""
        try:
            self.get_session()
        except (Error, ImportError) as error:
            refusal.add_note(f"ONNX Runtime cannot load the model either: {error}")
            raise refusal from None
        name = self.source if isinstance(self.source, str) else "a model"
        logging.getLogger("blockdnn").warning("running %s on ONNX Runtime: %s", name, " ".join(str(refusal).split()))

    def get_session(self) -> Any:
        """Return a real session within the calling thread's limit."""
        limit = get_num_threads()
        thread_count = cap if 0 < (cap := self.options.intra_op_num_threads) < limit else limit
        with self._lock:
            session = self._sessions.get(thread_count) or self._create_session(thread_count)
            return self._sessions.put(thread_count, session)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        session = self.get_session()
        feed = {name: x.numpy() if isinstance(x, OrtValue) else x for name, x in input_feed.items()}
        with _convert_real_errors():
            return session.run(output_names, feed)

    def write_optimized_model(self) -> None:
        self._create_session(1, os.fspath(self.options.optimized_model_filepath))

    def _create_session(self, thread_count: int, optimized_model_path: str = "") -> Any:
        real = _load_real_module()
        available = real.get_available_providers()
        providers = [(name, options) for name, options in self.providers.items() if name in available]
        with _convert_real_errors():
            if settings.random_seed is not None:
                real.set_seed(settings.random_seed)
            options, values = _convert_options(real, self.options)
            options.intra_op_num_threads, options.optimized_model_filepath = thread_count, optimized_model_path
            session = real.InferenceSession(self.source, options, providers, **self.keywords)
        session.initializer_values = values  # the session borrows their memory
        return session


def _load_real_module() -> Any:
    if installation.real_package is None:  # a session that was unpickled
        raise UnsupportedError("this session runs on ONNX Runtime: install onnxruntime and call install() first")
    return installation.real_package.load_module()


def _convert_options(real: Any, options: SessionOptions) -> tuple[Any, list[Any]]:
    """Return the real options, and the real values that they refer to."""
    converted = real.SessionOptions()
    for name in (each.name for each in fields(SessionOptions)):
        if not name.startswith("_") and name not in UNFORWARDED_OPTIONS:
            value = getattr(options, name)
            setattr(
                converted, name, type(getattr(converted, name))(int(value) if isinstance(value, IntEnum) else value)
            )
    if options.log_severity_level < 0:
        converted.log_severity_level = settings.default_log_severity
    # Spinning workers would compete with blockdnn's pool, and affinities are listed for another thread count.
    for key, value in ({"session.intra_op.allow_spinning": "0"} | options._entries).items():
        if key != "session.intra_op_thread_affinities":
            converted.add_session_config_entry(key, value)
    for name, size in options._sizes_by_name.items():
        converted.add_free_dimension_override_by_name(name, size)
    for denotation, size in options._sizes_by_denotation.items():
        converted.add_free_dimension_override_by_denotation(denotation, size)
    for path in options._custom_op_libraries:
        converted.register_custom_ops_library(path)
    shared, external = (
        {name: real.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
        for arrays in (options._initializers, options._external_initializers)
    )
    for name, value in shared.items():
        converted.add_initializer(name, value)
    if external:
        converted.add_external_initializers(list(external), list(external.values()))
    if files := options._external_files:
        converted.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), list(map(len, files.values()))
        )
    return converted, [*shared.values(), *external.values()]


@contextmanager
def _convert_real_errors() -> Iterator[None]:
    """Raise the classes that clients import from the redirected `onnxruntime.capi`."""
    try:
        yield
    except ValueError as error:
        raise make_error(ArgumentError, (InvalidArgument,), str(error)) from None
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise STATUS_CLASSES.get(type(error).__name__, Fail)(str(error)) from None
