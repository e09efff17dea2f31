"""ONNX Runtime's `OrtValue` and `IOBinding`, on CPU memory."""

import ctypes
from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from ..engine.errors import ArgumentError, ShapeError, UnsupportedError
from .exceptions import InvalidArgument, make_error

TYPE_NAMES = {"float32": "float", "float64": "double"}  # ONNX's other names are NumPy's
DLPACK_CPU = 1


def format_tensor_type(dtype: np.dtype | None) -> str:
    return f"tensor({TYPE_NAMES.get(str(dtype), dtype)})"


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f'device_type must be "cpu", got {device_type!r}')


def _parse_element_type(element_type: Any) -> np.dtype:
    """A NumPy type, or the number of one of ONNX's."""
    from onnx.helper import tensor_dtype_to_np_dtype  # slow to import

    if element_type is None:
        raise ArgumentError("element_type must be a NumPy or ONNX type, got None")
    return np.dtype(tensor_dtype_to_np_dtype(int(element_type)) if isinstance(element_type, Integral) else element_type)


class OrtValue:
    """A C-ordered tensor that can be written in place."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """It shares the memory of a C-ordered array."""
        _check_device(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, _parse_element_type(element_type)), device_type, device_id)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> "OrtValue":
        """Reinterpret the memory of `data` as elements of an ONNX type of the same size."""
        if (dtype := _parse_element_type(onnx_element_type)).itemsize != data.itemsize:
            raise ArgumentError(f"onnx_element_type {dtype} and the data's type {data.dtype} must have the same size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        """Share the memory of a C-ordered tensor on the CPU."""
        if not hasattr(data, "__dlpack_device__") or data.__dlpack_device__()[0] != DLPACK_CPU:
            raise UnsupportedError(f"data must be a CPU tensor with __dlpack__, got {type(data).__name__}")
        if not (array := np.from_dlpack(data)).flags.c_contiguous:
            raise ArgumentError(f"data must be C-contiguous, got shape {array.shape} and strides {array.strides}")
        return cls(array)

    @classmethod
    def from_result(cls, result: Any) -> "OrtValue":
        if isinstance(result, list | dict):
            raise UnsupportedError("an OrtValue cannot hold a sequence or a map; use InferenceSession.run")
        return cls(result)

    @classmethod
    def from_address(cls, dtype: np.dtype, shape: Sequence[int], address: int) -> "OrtValue":
        byte_count = prod(shape) * dtype.itemsize
        if not address and byte_count:
            raise ArgumentError(f"buffer_ptr must be the address of {byte_count} bytes, got {address!r}")
        return cls(np.frombuffer(memoryview((ctypes.c_char * byte_count).from_address(address)), dtype).reshape(shape))

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def data_type(self) -> str:
        return format_tensor_type(self.array.dtype)

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def element_type(self) -> int:
        """The number of the ONNX type."""
        from onnx.helper import np_dtype_to_tensor_dtype  # slow to import

        return np_dtype_to_tensor_dtype(self.array.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.array.nbytes

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        return self.array

    def update_inplace(self, data: Any, what: str = "the data") -> None:
        source = data.array if isinstance(data, OrtValue) else data
        if (self.array.shape, self.array.dtype) != (source.shape, source.dtype):
            raise ShapeError(
                f"{what} is {source.dtype} {source.shape}, but was bound as {self.array.dtype} {self.array.shape}"
            )
        self.array[...] = source

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


class IOBinding:
    """Inputs and outputs in the caller's memory, which must outlive the binding."""

    _input_names: frozenset[str] | None = None  # None accepts any name

    def __init__(self, session: Any = None) -> None:
        if session is not None:
            arguments = (*session.get_inputs(), *session.get_overridable_initializers())
            self._input_names = frozenset(argument.name for argument in arguments)
        self.inputs: dict[str, Any] = {}
        self.targets: dict[str, OrtValue | None] = {}  # None leaves the allocation to the run
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._set_input(name, arr_on_cpu)

    def _set_input(self, name: str, value: Any) -> None:
        if self._input_names is not None and name not in self._input_names:
            message = f"there is no input {name!r}; the inputs are {sorted(self._input_names)}"
            raise make_error(ArgumentError, (InvalidArgument, RuntimeError), message)
        self.inputs[name] = value

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._set_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._set_input(name, OrtValue.from_address(_parse_element_type(element_type), shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.targets[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        self.targets[name] = None
        if buffer_ptr:
            dtype = _parse_element_type(element_type)
            self.targets[name] = OrtValue.from_address(dtype, shape or (), buffer_ptr)

    def store_results(self, arrays: Sequence[Any]) -> None:
        """`arrays` are fresh, and in the order of the bound outputs."""
        results = []
        for (name, target), array in zip(self.targets.items(), arrays):
            if isinstance(target, OrtValue):
                target.update_inplace(array, f"output {name!r}")
            results.append(target if isinstance(target, OrtValue) else OrtValue.from_result(array))
        self.results = results

    def get_outputs(self) -> list[OrtValue]:
        return list(self.results)

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.array.copy() for value in self.results]

    def synchronize_inputs(self) -> None:
        """Runs on the CPU are synchronous."""

    synchronize_outputs = synchronize_inputs

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.targets.clear()
        self.results = []
