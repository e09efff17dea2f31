"""The library's exceptions. Each derives from `Error` and from the fitting built-in."""


class Error(Exception):
    """Base of every error that blockdnn raises."""


class ArgumentError(Error, ValueError):
    """An argument, attribute or setting is out of range."""


class ShapeError(Error, ValueError):
    """Shapes do not fit an input or an operator."""


class DTypeError(Error, TypeError):
    """A value is not of a type that can be used."""


class ModelError(Error, ValueError):
    """A model or weights file is damaged, or is something else."""


class FileError(Error, OSError):
    """A file cannot be found, fetched, read or written."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but blockdnn does not implement it."""


class StateError(Error, RuntimeError):
    """The call is not possible in the current mode or scope."""


class DeviceError(Error, RuntimeError):
    """A GPU, or software that it needs, is missing or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """A call needs more memory than the machine, container or GPU has."""
