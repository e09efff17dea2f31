"""ONNX Runtime's exception classes. An error from a session derives from these and from its blockdnn class."""

from functools import cache
from typing import Any

from ..engine.errors import ArgumentError, DeviceError, DTypeError, Error, FileError, ModelError, UnsupportedError


class Fail(Error): ...


class InvalidArgument(Error): ...


class NoSuchFile(Error): ...


class NoModel(Error): ...


class EngineError(Error): ...


class RuntimeException(Error): ...


class InvalidProtobuf(Error): ...


class ModelLoaded(Error): ...


class NotImplemented(Error): ...


class InvalidGraph(Error): ...


class EPFail(Error): ...


STATUS_CLASSES = {
    status.__name__: status
    for status in (
        *(Fail, InvalidArgument, NoSuchFile, NoModel, EngineError, RuntimeException),
        *(InvalidProtobuf, ModelLoaded, NotImplemented, InvalidGraph, EPFail),
    )
}

Statuses = tuple[type[Exception], ...]

# Where ONNX Runtime's class depends on the operator or the check that fails, the error has all the candidates.
LOAD_STATUSES: dict[type[Exception], Statuses] = {
    FileError: (NoSuchFile, Fail),
    ModelError: (InvalidProtobuf, InvalidGraph, InvalidArgument, Fail),
    UnsupportedError: (NotImplemented, InvalidGraph, Fail),
    ArgumentError: (InvalidArgument, Fail),
    DeviceError: (EPFail, Fail),
    Exception: (Fail, InvalidGraph),
}
RUN_STATUSES: dict[type[Exception], Statuses] = {
    UnsupportedError: (NotImplemented, Fail),
    DTypeError: (InvalidArgument,),
    DeviceError: (EPFail, Fail),
    ValueError: (Fail, InvalidArgument, RuntimeException),
    Exception: (Fail, RuntimeException),
}


def convert_error(error: Error, table: dict[type[Exception], Statuses]) -> Error:
    """Return a copy of `error` that also has the classes of the first matching row of `table`."""
    if isinstance(error, tuple(STATUS_CLASSES.values())):
        return error
    return add_statuses(error, next(statuses for kind, statuses in table.items() if isinstance(error, kind)))


def add_statuses(error: Error, statuses: Statuses) -> Error:
    """Return a copy of `error` that is also an instance of each of `statuses`."""
    base, present = getattr(error, "_components", (type(error), ()))
    missing = tuple(status for status in statuses if not isinstance(error, status))
    converted = make_error(base, present + missing, *error.args)
    vars(converted).update(vars(error))  # its notes
    return converted.with_traceback(error.__traceback__)


def make_error(base: type[Error], statuses: Statuses, *args: Any) -> Error:
    return _combine_classes(base, statuses)(*args)  # type: ignore[arg-type]  # classes are hashable


@cache
def _combine_classes(base: type[Error], statuses: Statuses) -> type[Error]:
    def reduce_error(error: Error) -> tuple[Any, ...]:
        return make_error, (base, statuses, *error.args)

    bases = statuses if base is Error else (base, *statuses)
    namespace = {"__module__": base.__module__, "__reduce__": reduce_error, "_components": (base, statuses)}
    return type(base.__name__, bases, namespace)
