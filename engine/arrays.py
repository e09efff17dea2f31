"""Turn what users pass into arrays that kernels can read."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import DTypeError, ShapeError
from .memory import check_available

if TYPE_CHECKING:
    from .ir import Port

_borrowed: dict[int, weakref.ref] = {}  # by the id of the array


def mark_borrowed(array: Any) -> None:
    """Record that the caller may still write the array's memory. A read-only flag does not rule that out."""
    if (key := id(array)) not in _borrowed and type(array) is np.ndarray:
        _borrowed[key] = weakref.ref(array, partial(_borrowed.pop, key))


def is_borrowed(array: Any) -> bool:
    return id(array) in _borrowed


def copy_if_borrowed(array: Any) -> Any:
    """Values that may be kept past the present call."""
    return array.copy() if id(array) in _borrowed else array


def packed_array(data: Any, dtype: np.dtype | None, what: str) -> np.ndarray:
    """`data` as a C-ordered, aligned array of `dtype`, copied only if need be. None keeps its type."""
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DTypeError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{what} must hold real numbers, got {type(data).__name__} with dtype {array.dtype}")
    if dtype is None:
        dtype = array.dtype.newbyteorder("=")
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    check_available(array.size * dtype.itemsize)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise DTypeError(f"{what} must be {dtype}, which cannot hold the {array.dtype} values given")
    return converted


def check_declared_shape(port: "Port", shape: tuple[int, ...]) -> None:
    declared = port.shape
    if declared is None or _fits(declared, shape):
        return
    expected = ", ".join("?" if size is None else str(size) for size in declared)
    message = f"input {port.name!r}: expected shape ({expected}), got {shape}"
    if len(shape) == 4 and _fits(declared, (shape[0], shape[3], shape[1], shape[2])):
        message += '; for channels-last arrays, make the graph with input_formats="nhwc"'
    raise ShapeError(message)


def _fits(declared: tuple[int | str | None, ...], shape: tuple[int, ...]) -> bool:
    return len(declared) == len(shape) and all(a == b or not isinstance(a, int) for a, b in zip(declared, shape))
