"""Arrays in a GPU's memory, and transfers. This module does not import CuPy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .errors import DeviceError, DTypeError

DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13


class DeviceArray:
    """A CuPy array, with any strides, that is never written. One that a CUDA graph lent lasts as long as `loan`."""

    __slots__ = ("__weakref__", "array", "dtype", "gpu", "loan", "shape")

    def __init__(self, gpu: Any, array: Any, loan: object = None) -> None:
        self.gpu, self.array, self.shape, self.dtype, self.loan = gpu, array, array.shape, array.dtype, loan

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.array.size

    def numpy(self) -> np.ndarray:
        """A fresh array on the host."""
        with self.gpu.active():
            return self.array.get()

    def cupy(self) -> Any:
        """A fresh, C-ordered array."""
        with self.gpu.active():
            return self.array.copy(order="C")

    def copy(self) -> "DeviceArray":
        return self

    def __getitem__(self, index: Any) -> "DeviceArray":
        return DeviceArray(self.gpu, self.array[index], self.loan)

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.numpy(), self.gpu.name)


def _gpu(name: str) -> Any:
    from .cuda.runtime import gpu_named  # which loads CuPy

    return gpu_named(name)


def device_of(x: Any) -> str:
    return x.gpu.name if type(x) is DeviceArray else "cpu"


def gpu_among(arrays: Iterable[Any]) -> str | None:
    """The one GPU that any of `arrays` are on."""
    names = {x.gpu.name for x in arrays if type(x) is DeviceArray}
    if len(names) > 1:
        raise DeviceError(f"the operands are on {' and '.join(sorted(names))}; move them to one with to()")
    return names.pop() if names else None


def placed(x: Any, device: str) -> Any:
    """A plain, blocked or device array on `device`. From GPU to GPU it travels through the host."""
    if device_of(x) == device:
        return x
    host = np.asarray(x) if isinstance(x, np.ndarray | np.generic) else x.numpy()
    if device == "cpu":
        return host
    with (gpu := _gpu(device)).active():
        return DeviceArray(gpu, gpu.upload(host))


def off_gpu(arrays: Iterable[Any]) -> list[Any]:
    return [x.numpy() if type(x) is DeviceArray else x for x in arrays]


def uploaded(gpu: Any, arrays: Sequence[Any]) -> list[DeviceArray]:
    """One that is listed twice is moved once."""
    elsewhere = {id(x): x for x in arrays if type(x) is not DeviceArray or x.gpu is not gpu}
    moved = {key: placed(x, gpu.name) for key, x in elsewhere.items()}
    return [moved.get(id(x), x) for x in arrays]


def is_on_gpu(data: Any) -> bool:
    """Whether `data` is our own device array, or another library's."""
    if type(data) is DeviceArray:
        return True
    locate = getattr(type(data), "__dlpack_device__", None)
    return locate is not None and locate(data)[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED)


def imported(data: Any, dtype: np.dtype | None, what: str) -> DeviceArray:
    """Something that `is_on_gpu`, as `dtype`. Another library's array is copied, since its owner may write it."""
    if is_foreign := type(data) is not DeviceArray:
        with (gpu := _gpu(f"cuda:{data.__dlpack_device__()[1]}")).active():
            try:
                data = DeviceArray(gpu, data if isinstance(data, gpu.xp.ndarray) else gpu.xp.from_dlpack(data))
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise DTypeError(f"{what} cannot be read through DLPack: {error}") from None
    if data.dtype.kind not in "biuf":
        raise DTypeError(f"{what} must hold real numbers, got dtype {data.dtype}")
    dtype = data.dtype if dtype is None else dtype
    if data.dtype == dtype and not is_foreign:
        return data
    with data.gpu.active():
        converted = data.array.astype(dtype)
        if dtype.kind != "f" and dtype != data.dtype and not (converted == data.array).all():
            raise DTypeError(f"{what} must be {dtype}, which cannot hold the {data.dtype} values given")
    return DeviceArray(data.gpu, converted)
