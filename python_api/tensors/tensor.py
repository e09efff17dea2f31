"""`Tensor`: arithmetic and reductions, on top of its data and shaping methods."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from ..engine import ops
from ..engine.errors import ArgumentError, UnsupportedError
from ..engine.resident import placed
from ..engine.storage import Storage, View
from .data import TensorData
from .dispatch import Operand, built_once, dispatch, state, to_constant
from .dtypes import as_dtype, bool_, common_dtype, device_name, float32, int32, int64, to_array, to_values
from .fusion import fused
from .gradients import TensorGradients
from .random import draw, generator
from .shaping import integer, integers
from .sizes import OpenSize, Size, listed_sizes
from .tape import Edge, Tracked, Transfer

Axes = int | Sequence[int] | None
Method = TypeVar("Method", bound=Callable[..., Any])

NUMBER_OR_NONE: tuple[Any, ...] = (float, int, type(None), np.number)
NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}

unary_op, binary_op, _reduce_op = map(built_once, (ops.Unary, ops.Binary, ops.Reduce))


class Ranked(NamedTuple):
    values: "Tensor"
    indices: "Tensor"


def _unary(kind: str, of_floats: bool = True) -> Callable[[Any], "Tensor"]:
    return lambda self: apply(unary_op(kind), as_floats(self) if of_floats else self)


def _make_rounding_method(kind: str) -> Callable[[Any], "Tensor"]:
    return lambda self: apply(unary_op(kind), self) if self.dtype.kind == "f" else self.clone()


def _is_size(x: Any) -> bool:
    return type(x) is Size or (isinstance(x, tuple) and type(x).__module__ == "torch")


def _may_need_gradient(x: "Tensor") -> bool:
    return bool(x._edge or (state.trace and state.trace.training))


def _power_flat_at_zero(x: "Tensor", exponent: float) -> "Tensor":
    """`x ** exponent`. Where x is 0 its gradient is 0, as in PyTorch's norms, instead of infinite."""
    if not _may_need_gradient(x) or not 0 < exponent < 1:
        return x.sqrt() if exponent == 0.5 else x**exponent
    is_zero = x == 0
    return (x.masked_fill(is_zero, 1.0) ** exponent).masked_fill(is_zero, 0.0)


def _binary(kind: str) -> Callable[[Any, Any], "Tensor"]:
    return lambda self, other: binary(kind, self, other)


def _reflected(kind: str) -> Callable[[Any, Any], "Tensor"]:
    return lambda self, other: binary(kind, other, self)


def _power(x: "Tensor", exponent: Any) -> "Tensor":
    """Only a constant exponent has kernels. A backward pass takes it as data, so the commonest are spelled out."""
    if state.trace is not None or x.dtype != float32 or type(exponent) not in (int, float):
        return binary("pow", x, exponent)
    if exponent in (0.5, 2):
        return x.square() if exponent == 2 else x.sqrt()
    return binary("pow", x, _constant(exponent) if x.numel() > 1024 else exponent)


@lru_cache(32)
def _constant(number: float) -> "Tensor":
    return Tensor._wrap(Storage(to_array(number, float32)))


def _in_place(method: Callable[..., "Tensor"]) -> Callable[..., "Tensor"]:
    def change(self: "Tensor", *arguments: Any, **keywords: Any) -> "Tensor":
        source = self.clone() if type(self._operand) is Storage else self  # a plan for this version would run once
        return self._become(method(source, *arguments, **keywords))

    return change


def _reduction(method: Method) -> Method:
    """As in PyTorch, it takes NumPy's keywords too."""

    @wraps(method)
    def reduce(*arguments: Any, **keywords: Any) -> Any:
        return method(*arguments, **{NUMPY_KEYWORDS.get(name, name): value for name, value in keywords.items()})

    return cast(Method, reduce)


class Tensor(TensorGradients):
    """An array with PyTorch's methods. `Tensor(2, 3)` is zeros of that shape, and `Tensor(data)` a float32 copy."""

    __slots__ = ()

    def __init__(self, *data: Any) -> None:
        data = data[0] if len(data) == 1 and _is_size(data[0]) and data[0] else data
        sizes_given = all(isinstance(size, int) for size in data)
        values = np.zeros(data or 0, float32) if sizes_given else to_values(data[0], float32, copy=True)
        self._hold(self._adopt(values)._operand)

    @staticmethod
    def _wrap(operand: Operand | View) -> "Tensor":
        return object.__new__(Tensor)._hold(operand)

    @property
    def data(self) -> "Tensor":
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        """As in PyTorch, this tensor then shares the elements, shape and device of a tensor. An array is copied."""
        if self._is_traced():
            self.detach()._become(as_tensor(values).detach().to(self.dtype).clone())
        elif not isinstance(values, Tensor):
            self._rebind(self._of(values, copy=True).to(self))
        else:
            self._rebind(values.detach().to(self.dtype) if self._edge else values)

    def to(self, target: Any = None, dtype: Any = None, *, device: Any = None, non_blocking: bool = False) -> "Tensor":
        """`target` is a type, a device, or a tensor whose type and device to take."""
        if target is self.dtype and dtype is device is None:
            return self
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif not isinstance(target, np.dtype) and str(target).startswith(("cpu", "cuda", "mps")):
            device = target
        elif target is not None:
            dtype = target
        x = self if dtype is None or (dtype := as_dtype(dtype)) == self.dtype else apply(ops.Cast(dtype), self)
        return x if device is None else x._on(device_name(device))

    def _on(self, device: str) -> "Tensor":
        """A graph that is being recorded places its own transfers."""
        if state.trace is not None or device == self.device:
            return self
        values = placed(self._values(), device)
        if self._edge is not None and state.gradients:
            return self._wrap(Tracked(values, Edge(Transfer(self._edge, self.device))))
        return self._wrap(values)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        """A DataLoader's tensor that meets one of ours, as in `labels.view_as(predicted)`, gives one of ours."""
        name = getattr(function, "__name__", "_")
        changes_it = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__set"))
        is_batch = arguments and hasattr(arguments[0], "is_floating_point") and not arguments[0].requires_grad
        if changes_it or not is_batch or not hasattr(cls, name):
            return NotImplemented
        return getattr(as_tensor(arguments[0]), name)(*arguments[1:], **(keywords or {}))

    def cpu(self) -> "Tensor":
        return self._on("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "Tensor":
        return self.to(device=f"cuda:{device or 0}" if isinstance(device, int | None) else device)

    __add__, __radd__, __iadd__ = _binary("add"), _reflected("add"), _in_place(_binary("add"))
    __sub__, __rsub__, __isub__ = _binary("sub"), _reflected("sub"), _in_place(_binary("sub"))
    __mul__, __rmul__, __imul__ = _binary("mul"), _reflected("mul"), _in_place(_binary("mul"))
    __truediv__, __rtruediv__, __itruediv__ = _binary("div"), _reflected("div"), _in_place(_binary("div"))
    __pow__, __rpow__, __ipow__ = _power, _reflected("pow"), _in_place(_power)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __mod__, __and__, __or__, __invert__ = _binary("mod"), _binary("and"), _binary("or"), _unary("not", False)
    __neg__ = neg = _unary("neg", False)
    __abs__ = abs = _unary("abs", False)
    __hash__ = object.__hash__
    mul, div, pow, eq = __mul__, __truediv__, __pow__, _binary("equal")
    maximum, minimum = _binary("max"), _binary("min")
    exp, log, sqrt, sin, cos = _unary("exp"), _unary("log"), _unary("sqrt"), _unary("sin"), _unary("cos")
    log1p, expm1, sign = _unary("log1p"), _unary("expm1"), _unary("sign", False)
    sigmoid, tanh, erf = _unary("sigmoid"), _unary("tanh"), _unary("erf")
    floor, ceil, round = _make_rounding_method("floor"), _make_rounding_method("ceil"), _make_rounding_method("round")

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ~self.eq(other)

    def add(self, other: Any, *, alpha: float = 1) -> "Tensor":
        return self + _scale(other, alpha)

    def sub(self, other: Any, *, alpha: float = 1) -> "Tensor":
        return self - _scale(other, alpha)

    def square(self) -> "Tensor":
        return self * self

    def rsqrt(self) -> "Tensor":
        return 1 / self.sqrt()

    def clamp(self, min: Any = None, max: Any = None) -> "Tensor":
        """A bound is a number, or a tensor that broadcasts and gets the gradient of the elements that it replaces."""
        if not isinstance(min, NUMBER_OR_NONE) or not isinstance(max, NUMBER_OR_NONE):
            y = self
            for comparison, bound in (("less", min), ("greater", max)):
                if bound is not None:
                    y, bound = promoted(y, bound)
                    y = apply(ops.Where(), binary(comparison, y, bound) | (bound != bound), bound, y)
            return y
        x = as_floats(self) if isinstance(min, float | np.floating) or isinstance(max, float | np.floating) else self
        kind = ops.Clamp if _may_need_gradient(x) else unary_op
        return apply(kind("clip", -math.inf if min is None else min, math.inf if max is None else max), x)

    def relu(self) -> "Tensor":
        return apply(ops.RELU, self)

    def matmul(self, other: Any) -> "Tensor":
        return apply(ops.MatMul(), *promoted(self, other))

    __matmul__ = matmul
    add_, sub_, mul_, div_ = _in_place(add), _in_place(sub), __imul__, __itruediv__
    clamp_, relu_, sigmoid_, tanh_ = _in_place(clamp), _in_place(relu), _in_place(sigmoid), _in_place(tanh)

    def copy_(self, source: Any) -> Self:
        values, is_fill = self._broadcast_values(self.shape, source)
        return self._become(values.clone(), is_fill)

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Self:
        values, (a, b) = generator().random(self.shape, float32), to_constant((a, b))
        values *= b - a
        values += a
        return self._become(self._wrap(values))

    def bernoulli_(self, p: float = 0.5) -> Self:
        return self._become((self._wrap(draw(ops.Random("uniform"), self.shape, self.device)) < p).to(self.dtype))

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        values, (mean, std) = ops.Random.normal_numbers(generator(), self._shape), to_constant((mean, std))
        values *= std
        values += mean
        return self._become(self._wrap(values))

    def _reduce(self, kind: str, dim: Axes, keepdim: bool) -> "Tensor":
        axes = () if dim is None else (np.array(integers([dim]), int64),)
        return apply(_reduce_op(kind, bool(keepdim)), self, *axes)

    @_reduction
    def sum(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return (self if self.dtype == float32 else self.to(int64))._reduce("sum", dim, keepdim)

    @_reduction
    def mean(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return as_floats(self)._reduce("mean", dim, keepdim)

    @_reduction
    @fused
    def var(
        self, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, *, correction: int | None = None
    ) -> "Tensor":
        if isinstance(dim, bool):  # PyTorch's overload var(unbiased)
            return self.var(None, dim, keepdim, correction=correction)
        variance = (self - self.mean(dim, keepdim=True)).square().mean(dim, keepdim)
        if not (lost := int(unbiased) if correction is None else correction):
            return variance
        count = self.numel() if dim is None else math.prod(map(self.size, integers([dim])))
        if isinstance(count, OpenSize):
            return variance * count / (count - lost)
        return variance * (count / (count - lost) if count > lost else math.inf)

    def std(self, *arguments: Any, **keywords: Any) -> "Tensor":
        return _power_flat_at_zero(self.var(*arguments, **keywords), 0.5)

    def norm(self, p: float | str | None = 2, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        x, order = as_floats(self), 2 if p is None or (isinstance(p, str) and p == "fro") else to_constant(p)
        if isinstance(order, str):
            raise UnsupportedError(f"p must be a number or 'fro', got {p!r}")
        if order in (1, 2):
            return x._reduce(f"l{int(order)}", dim, keepdim)
        if math.isinf(order):
            return x.abs()._reduce("max" if order > 0 else "min", dim, keepdim)
        if order == 0:
            return (x != 0).float().sum(dim, keepdim)
        return _power_flat_at_zero(_power_flat_at_zero(x.abs(), order).sum(dim, keepdim), 1 / order)

    def logsumexp(self, dim: Axes, keepdim: bool = False) -> "Tensor":
        return as_floats(self)._reduce("log_sum_exp", dim, keepdim)

    def gather(self, dim: int, index: Any) -> "Tensor":
        return apply(ops.GatherElements(integer(dim)), self, as_tensor(index))

    @_reduction
    def amax(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self._reduce("max", dim, keepdim)

    @_reduction
    def amin(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self._reduce("min", dim, keepdim)

    @_reduction
    def all(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self.to(bool_).amin(dim, keepdim)

    @_reduction
    def any(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self.to(bool_).amax(dim, keepdim)

    def _position_of(self, kind: str, dim: int | None, keepdim: bool) -> "Tensor":
        if dim is None:
            return self.flatten()._position_of(kind, 0, False).view((1,) * self.ndim if keepdim else ())
        return apply(ops.ArgReduce(kind, integer(dim), bool(keepdim)), self)

    @_reduction
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> "Tensor":
        return self._position_of("max", dim, keepdim)

    @_reduction
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> "Tensor":
        return self._position_of("min", dim, keepdim)

    def _extreme(self, kind: str, dim: Any, keepdim: bool) -> Any:
        if isinstance(dim, Tensor):
            return binary(kind, self, dim)
        if dim is None:
            return self._reduce(kind, dim, keepdim)
        positions = self._position_of(kind, dim, keepdim)
        if not _may_need_gradient(self):
            return Ranked(self._reduce(kind, dim, keepdim), positions)
        values = self.gather(dim, positions if keepdim else positions.unsqueeze(dim))  # of equals, one has a gradient
        return Ranked(values if keepdim else values.squeeze(dim), positions)

    @_reduction
    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """The largest element; along an axis, values and indices; with a tensor, the elementwise maximum."""
        return self._extreme("max", dim, keepdim)

    @_reduction
    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._extreme("min", dim, keepdim)

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
        return Ranked(*apply_all(ops.TopK(integer(dim), largest), self, to_array([k], int64, what="k")))

    def sort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
        """Always stable."""
        return self.topk(self.size(dim), dim, largest=descending)

    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> "Tensor":
        return self.sort(dim, descending).indices

    def cumsum(self, dim: int) -> "Tensor":
        return apply(ops.CumSum(), self if self.dtype == float32 else self.to(int64), np.array(integer(dim), int64))

    def roll(self, shifts: int | Sequence[int], dims: Axes = None) -> "Tensor":
        if dims is None:
            return self.flatten().roll(shifts, 0).view(self.shape)
        if len(steps := integers([shifts])) != len(axes := integers([dims])):
            raise ArgumentError(f"expected a shift for each of the axes {axes}, got {steps}")
        x = self.clone()
        for shift, axis in zip(steps, axes):
            if size := x.size(axis):
                x = apply(ops.Concat(axis), *x.split([size - shift % size, shift % size], axis)[::-1])
        return x

    def new_full(self, size: Sequence[int], fill_value: float, **keywords: Any) -> "Tensor":
        from .functions import full  # which is built on this class

        return full(size, fill_value, **{"dtype": self.dtype, "device": self.device, **keywords})

    def new_zeros(self, *size: Any, **keywords: Any) -> "Tensor":
        return self.new_full(listed_sizes(size), 0, **keywords)

    def new_ones(self, *size: Any, **keywords: Any) -> "Tensor":
        return self.new_full(listed_sizes(size), 1, **keywords)

    def softmax(self, dim: int) -> "Tensor":
        return apply(ops.Softmax(integer(dim)), as_floats(self))

    def log_softmax(self, dim: int) -> "Tensor":
        return apply(ops.Softmax(integer(dim), log=True), as_floats(self))

    def masked_fill(self, mask: Any, value: Any) -> "Tensor":
        return apply(ops.Where(), as_tensor(mask).to(bool_), as_tensor(value).to(self.dtype), self)

    def type_as(self, other: Any) -> "Tensor":
        return self.to(as_tensor(other).dtype)

    def long(self) -> "Tensor":
        return self.to(int64)

    # These come last, since they hide the built-ins from annotations.

    def type(self, dtype: Any) -> "Tensor":
        return self.to(as_dtype(dtype))

    def bool(self) -> "Tensor":
        return self.to(bool_)

    def int(self) -> "Tensor":
        return self.to(int32)

    def float(self) -> "Tensor":
        return as_floats(self)


def _scale(x: Any, alpha: Any) -> Any:
    return x if type(alpha) in (int, float) and alpha == 1 else as_tensor(x) * alpha


def _operands(inputs: Sequence[Any]) -> list[Any]:
    if state.trace is None:
        return [
            (x._input() if x._edge or type(x._operand) is View else x._operand) if isinstance(x, TensorData) else x
            for x in inputs
        ]
    return [x._input() if isinstance(x, TensorData) else x for x in inputs]


def apply(op: ops.Op, *inputs: Tensor | np.ndarray | None) -> Tensor:
    """The result of `op`. Arrays are for its static inputs, and None for one that is left out."""
    return Tensor._wrap(dispatch(op, _operands(inputs))[0])


def apply_all(op: ops.Op, *inputs: Tensor | np.ndarray | None) -> list[Tensor]:
    return [Tensor._wrap(result) for result in dispatch(op, _operands(inputs))]


def as_tensor(data: Any) -> Tensor:
    """A tensor as it is, or a tensor over an array-like, which is copied only if need be and never changed."""
    return data if isinstance(data, Tensor) else Tensor._of(data)


def as_floats(data: Any) -> Tensor:
    if not isinstance(data, Tensor):
        return Tensor._of(data, float32)
    return data if data.dtype is float32 else data.to(float32)


def promoted(*values: Any) -> list[Tensor]:
    """Tensors of one type. As in PyTorch, a Python integer takes the type of the integers beside it."""
    tensors = [x if type(x) is int else as_floats(x) if type(x) is float else as_tensor(x) for x in values]
    dtype = common_dtype(*[x.dtype for x in tensors if isinstance(x, Tensor)] or [int64])
    if dtype == bool_ and int in map(type, values):
        dtype = int64
    return [x.to(dtype) if isinstance(x, Tensor) else Tensor._of(x, dtype) for x in tensors]


def binary(kind: str, a: Any, b: Any) -> Tensor:
    if kind == "div" or float32 is getattr(a, "dtype", None):
        return apply(binary_op(kind), as_floats(a), as_floats(b))
    return apply(binary_op(kind), *promoted(a, b))
