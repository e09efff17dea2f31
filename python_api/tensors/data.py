"""What a tensor holds, and how it is read."""

import math
import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..engine import ops, storage
from ..engine.arrays import copy_if_borrowed, mark_borrowed
from ..engine.devices import Device, current_device
from ..engine.eager import Blocked, unblock
from ..engine.errors import ArgumentError, DTypeError, ShapeError, StateError, UnsupportedError
from ..engine.resident import DLPACK_CUDA, DeviceArray, device_of, placed
from ..engine.storage import Storage, View
from ..engine.strides import Layout, contiguous_layout
from .dispatch import Operand, Traced, leaked, state
from .dtypes import to_values
from .sizes import OpenSize, Size
from .tape import Edge, Tracked
from .torch_gradients import make_torch_edge, needs_gradient

if TYPE_CHECKING:
    from .tensor import Tensor

OWNED_MIN_BYTES = 64 << 10  # a smaller new tensor is cheaper to copy on its first write than to give a `Memory`


class TensorData:
    __slots__ = ("__weakref__", "_edge", "_grad", "_operand", "_recipe", "_shape", "_view", "dtype")
    __array_priority__ = 1000  # `array + tensor` gives a tensor

    dtype: np.dtype
    _recipe: Any  # only of a pending tensor

    def _hold(self, operand: Any) -> Self:
        self._edge: Edge | None = None
        self._grad: Any = None
        if (kind := type(operand)) is Tracked:
            operand, self._edge = operand
            kind = type(operand)
        self._operand: Any = operand
        self._view: Any = None  # its `Family` or, if it is traced, its `TracedView`
        if kind is View:
            self._shape: tuple[int, ...] = operand.layout.shape
            self.dtype = operand.memory.values.dtype
        else:
            described = operand.values if kind is Storage else operand.spec if kind is Traced else operand
            self._shape, self.dtype = described.shape, described.dtype
        return self

    @staticmethod
    def _wrap(operand: Operand | View) -> "Tensor":
        raise NotImplementedError

    @classmethod
    def _of(cls, data: Any, dtype: np.dtype | None = None, copy: bool = False) -> "Tensor":
        """A new tensor from an array-like. In a trace it is a constant. A copy has no gradient."""
        if type(data) is OpenSize:
            return cls._wrap(data.vector).view(()).to(dtype)
        array = to_values(data, dtype, copy)
        edge = None
        if not copy and array is data:
            mark_borrowed(array)
        elif not copy and type(data) not in (float, int, list, np.ndarray):
            mark_borrowed(array)
            edge = make_torch_edge(data) if needs_gradient(data) and array.dtype.kind == "f" else None
        if state.trace is not None:
            return cls._wrap(state.trace.traced(array))
        return cls._wrap(array if edge is None else Tracked(array, edge))

    @classmethod
    def _adopt(cls, array: Any) -> "Tensor":
        """A new tensor that takes over a packed array, to which nothing else refers."""
        if state.trace is not None:
            return cls._wrap(state.trace.traced(array))
        is_writable = type(array) is np.ndarray and array.nbytes >= OWNED_MIN_BYTES and array.flags.writeable
        return cls._wrap(View.from_values(array, is_owned=True) if is_writable else array)

    def _set_edge(self, edge: Edge | None) -> None:
        self._edge = edge
        if isinstance(self._operand, View):
            self._operand.version = edge.version if edge else None

    def _get_view(self) -> View:
        """The operand, which from now on is a view that others can share."""
        if not isinstance(self._operand, View):
            with storage.lock:
                if type(self._operand) is Traced:
                    raise leaked()
                if not isinstance(self._operand, View):
                    self._operand = View.from_values(self._operand)
                    self._set_edge(self._edge)
        return self._operand

    def _get_layout(self) -> Layout:
        operand = self._operand
        return operand.layout if isinstance(operand, View) and operand.memory else contiguous_layout(self._shape)

    def _pin(self) -> None:
        """Move the values to a `Storage`, through which graphs and packed weights see later changes."""
        if not isinstance(operand := self._operand, Storage | Traced):
            self._operand = Storage(copy_if_borrowed(operand))
            self._set_edge(self._edge)

    def _values(self) -> Any:
        """The present values, as a program takes them. No later write changes them."""
        return self._operand.values if isinstance(self._operand, View) else self._operand

    def _peek_values(self) -> Any:
        """An array of the memory's kind and device, without taking a snapshot."""
        if not isinstance(operand := self._operand, View):
            return operand
        return operand.values if operand.memory is None else operand.memory.values

    def _move(self, device: str) -> None:
        """Take the values, with their aliases and their gradient, to `device` in place."""
        if self.device != device and isinstance(self._operand, View):
            storage.move(self._operand, device)
        elif self.device != device:
            self._operand = placed(self._operand, device)
        if self._grad is not None:
            self._grad._move(device)

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0". A tensor of a graph that is being recorded reports the current device."""
        return str(current_device()) if type(self._operand) is Traced else device_of(self._peek_values())

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    def _input(self) -> Operand:
        """The operand to compute with. A trace keeps following a tensor that it did not make."""
        if (trace := state.trace) is None:
            operand = self._operand.values if type(self._operand) is View else self._operand
            return Tracked(operand, self._edge) if self._edge and state.gradients else operand
        self._pin()
        if type(operand := self._operand) is Storage:
            trace.tensors[operand] = self
        traced = trace.traced(operand)
        return traced if state.gradients else trace.detach(traced)

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self._operand, Traced):
            return Size(self._operand.trace.shape_of(self._operand))
        return Size(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[ops.base.normalize_axis(dim, self.ndim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self._shape:
            raise DTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def numpy(self) -> np.ndarray:
        """The values on the host: a fresh array or, for a parameter or buffer, a read-only one."""
        if isinstance(operand := self._operand, Traced) and (known := operand.trace.value_of(operand)) is not None:
            return known.copy()
        if state.trace is not None:
            raise StateError(
                "a compiled module cannot read or branch on a tensor's values, since they change from call to call; "
                "use bd.where, or call the module itself"
            )
        if type(operand) is Storage:
            return operand.array.view()
        if type(values := self._values()) is not np.ndarray:
            return unblock(values) if type(values) is Blocked else array_of(values)
        if not getattr(operand, "is_read_only", False):
            return values.copy()
        values = values.view()
        values.flags.writeable = False
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False and not getattr(self._operand, "is_read_only", False):
            raise ArgumentError("a tensor's values cannot be had without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_function__(self, function: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """`np.sum` and the like get the values. Otherwise they call our methods, with NumPy's arguments."""
        if arguments and arguments[0] is self and function not in (np.ndim, np.shape):
            arguments = (self.numpy(), *arguments[1:])
        return np.empty(0).__array_function__(function, (np.ndarray,), arguments, keywords)

    def __dlpack__(self, **keywords: Any) -> Any:
        # DLPack does not name its consumer. NumPy and CuPy have no gradients, so only PyTorch's would go missing.
        is_for_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        if is_for_torch and type(self._operand) is not Storage and needs_gradient(self):
            raise UnsupportedError(
                "PyTorch cannot pass a gradient back to a blockdnn tensor with requires_grad=True; "
                'convert tensor.detach(), or use torch.compile(module, backend="blockdnn")'
            )
        if type(values := self._values()) is DeviceArray:
            with values.gpu.active():
                return values.cupy().__dlpack__(**keywords)
        return np.require(self.numpy(), requirements="W").__dlpack__(**keywords)  # consumers ignore "read-only"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CUDA, Device(self.device).index) if type(self._peek_values()) is DeviceArray else (1, 0)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if set(self._shape) - {1}:
            raise ShapeError(f"expected a tensor with one element, got shape {self._shape}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind == "f" or set(self._shape) - {1}:
            raise DTypeError(f"only one integer can be an index, got {self.dtype} of shape {self._shape}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        if isinstance(self._operand, Traced):
            return f"{prefix}traced, shape={self._shape}, dtype={self.dtype})"
        values = np.array2string(array_of(self._values()), precision=4, separator=", ", prefix=prefix)
        return f"{prefix}{values}, device={self.device!r})" if self.is_cuda else f"{prefix}{values})"

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """Aliases that are pickled together stay aliases, but a slice of a plain tensor takes only its own elements."""
        operand = self._operand
        if type(operand) is View and not (operand.memory.has_storage or operand.layout.size >= operand.memory.size):
            operand = operand.values
        if not isinstance(operand, View | DeviceArray):
            operand = self.numpy()
        return operand, getattr(self, "__dict__", {})

    def __setstate__(self, saved: tuple[Any, dict[str, Any]]) -> None:
        self._hold(saved[0])
        for name, value in saved[1].items():
            setattr(self, name, value)


def array_of(operand: Any) -> np.ndarray:
    if isinstance(operand, Traced):
        raise leaked()
    return operand if isinstance(operand, np.ndarray) else operand.numpy()
