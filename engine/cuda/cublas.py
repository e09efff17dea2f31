"""Matrix products on cuBLAS. CuPy's own cannot be captured in a CUDA graph, and take no precision per call."""

import ctypes
from ctypes import POINTER, c_float, c_int, c_longlong, c_void_p
from functools import cache
from importlib import import_module
from math import prod
from typing import Any

from ..errors import DeviceError, OutOfMemoryError
from ..ops.base import Array
from .runtime import Gpu, HandlePool

COMPUTE_TYPES = {"full": 68, "half": 74, "tf32": 77}  # CUBLAS_COMPUTE_32F, ..._FAST_16F and ..._FAST_TF32
REAL_32F, DEFAULT_ALGORITHM, ALLOCATION_FAILED = 0, -1, 3
ZERO, ONE = c_float(0), c_float(1)


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"cannot load cuBLAS ({error}); install the CUDA toolkit, or CuPy's extra [ctk]") from None
    matrix, factor = [c_void_p, c_int, c_int, c_longlong], POINTER(c_float)  # address, type, row and batch stride
    library.cublasCreate_v2.argtypes = [POINTER(c_void_p)]
    library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    product: list[Any] = [c_void_p, *[c_int] * 5, factor, *matrix, *matrix, factor, *matrix, *[c_int] * 3]
    library.cublasGemmStridedBatchedEx.argtypes = product
    return library


def _check(status: int) -> None:
    if status == ALLOCATION_FAILED:
        raise OutOfMemoryError("the GPU has too little free memory for cuBLAS")
    if status:
        raise DeviceError(f"cuBLAS failed with status {status}")


def _create_handle() -> c_void_p:
    _check(_library().cublasCreate_v2(ctypes.pointer(handle := c_void_p())))
    return handle


_handles = HandlePool(_create_handle)  # a handle cannot be created during a capture


def multiply(gpu: Gpu, a: Array, b: Array, y: Array, precision: str, accumulate: bool = False) -> None:
    """Set the packed `y` [..., m, n] to a @ b, or add that. Each factor has the leading axes of `y`, or none."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    (a, a_flipped), (b, b_flipped) = _stored(gpu, a), _stored(gpu, b)
    library, handle = _library(), _handles.get_handle(gpu)
    _check(library.cublasSetStream_v2(handle, gpu.stream.ptr))
    # cuBLAS sees every matrix transposed, so the factors change places.
    operands = ONE, *_described(b), *_described(a), ONE if accumulate else ZERO, *_described(y)
    settings = prod(y.shape[:-2]), COMPUTE_TYPES[precision], DEFAULT_ALGORITHM
    _check(library.cublasGemmStridedBatchedEx(handle, b_flipped, a_flipped, n, m, k, *operands, *settings))


def _stored(gpu: Gpu, x: Array) -> tuple[Array, int]:
    """A packed array, and 1 if it holds the transposes of the matrices."""
    if not x.flags.c_contiguous and (flipped := x.swapaxes(-1, -2)).flags.c_contiguous:
        return flipped, 1
    return gpu.packed(x), 0


def _described(x: Array) -> tuple[int, ...]:
    return x.data.ptr, REAL_32F, x.shape[-1], prod(x.shape[-2:]) if x.ndim > 2 else 0
