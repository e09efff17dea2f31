"""Element types. Every float is float32; integers and booleans keep their type."""

from typing import Any

import numpy as np

from ..engine.arrays import packed_array
from ..engine.devices import usable
from ..engine.errors import DTypeError, UnsupportedError
from ..engine.resident import DeviceArray, imported, is_on_gpu
from ..engine.storage import View

float32, int64, int32, uint8, bool_ = map(np.dtype, (np.float32, np.int64, np.int32, np.uint8, np.bool_))


def to_array(data: Any, dtype: np.dtype | None = None, copy: bool = False, what: str = "the input") -> np.ndarray:
    """Any array-like as a packed array on the host. With `copy`, it shares no memory with `data`."""
    values = to_values(data, dtype, copy, what)
    return values.numpy() if type(values) is DeviceArray else values


def gpu_values(data: Any, dtype: np.dtype | None, what: str) -> DeviceArray | None:
    """None unless `data` is on a GPU."""
    if (operand := getattr(data, "_operand", None)) is not None:
        data = operand.values if isinstance(operand, View) else operand
    return imported(_plain(data), dtype, what) if is_on_gpu(data) else None


def _plain(data: Any) -> Any:
    if hasattr(data, "is_floating_point"):  # a torch tensor: one with gradients cannot be read, nor can bfloat16
        return data.detach().float() if data.is_floating_point() else data
    return data


def to_values(data: Any, dtype: np.dtype | None = None, copy: bool = False, what: str = "the input") -> Any:
    """As `to_array`, but what is on a GPU stays there."""
    if type(data) in (float, int) and dtype is float32 and abs(data) < 1e38:
        return np.array(data, float32)
    if type(data) is not np.ndarray:
        if (values := gpu_values(data, dtype, what)) is not None:
            return imported(values, float32, what) if values.dtype.kind == "f" else values
        if hasattr(data, "is_floating_point"):
            data = _plain(data).cpu()
    array = packed_array(data, dtype, what)
    if array.dtype.kind == "f" and array.dtype != float32:
        return packed_array(array, float32, what)
    is_fresh = hasattr(data, "_operand") and array.flags.writeable  # as a tensor gives its values
    return array.copy() if copy and not is_fresh else array


def as_dtype(dtype: Any) -> np.dtype:
    """One of ours, NumPy's or PyTorch's types, or its name."""
    try:
        name = "" if isinstance(dtype, np.dtype) else str(dtype)  # NumPy is slow to name its types
        resolved = np.dtype(name.removeprefix("torch.") if name.startswith("torch.") else dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not a type of element") from None
    if resolved != float32 and resolved.kind not in "biu":
        raise UnsupportedError(f"tensors hold float32, integers or booleans, not {resolved}")
    return resolved


def device_name(device: Any) -> str:
    """Of one of our or PyTorch's devices, or of its name, once it is known to be usable."""
    return name if (name := str(device)) == "cpu" else str(usable(name))


def check_parameter_dtype(dtype: Any) -> None:
    if dtype is not None and as_dtype(dtype) != float32:
        raise UnsupportedError(f"parameters are float32, got {dtype}")


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    if dtypes.count(float32) == len(dtypes):
        return float32
    return float32 if (common := np.result_type(*dtypes)).kind == "f" else common
