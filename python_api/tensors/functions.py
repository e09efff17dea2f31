"""The functions that PyTorch has at its top level: making tensors, joining them, and methods as functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..engine import ops
from ..engine.devices import current_device
from ..engine.errors import ArgumentError
from ..engine.memory import check_available
from ..engine.ops.base import checked_shape
from .dispatch import Traced, to_constant
from .dtypes import as_dtype, bool_, device_name, float32, to_array, to_values
from .random import draw, generator
from .shaping import integer, integers
from .sizes import is_open, listed_sizes, size_operand
from .tensor import Tensor, apply, as_tensor, promoted


def tensor(data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A copy of any array-like. Floats become float32, and what is on a GPU stays there unless `device` is given."""
    if isinstance(data, Tensor):
        x = data.detach().to(dtype).clone()
    elif isinstance(values := to_values(data, copy=dtype is None), np.ndarray):
        x = Tensor._adopt(values if dtype is None else values.astype(as_dtype(dtype)))
    else:
        x = Tensor._of(values).to(dtype)
    return _placed(x, x.device if device is None and x.is_cuda else device, requires_grad)


def _target(device: Any) -> str:
    return str(current_device()) if device is None else device_name(device)


def _placed(x: Tensor, device: Any, requires_grad: bool = False) -> Tensor:
    return x._on(_target(device)).requires_grad_(requires_grad)


def _drawn(kind: str, size: Sequence[Any], device: Any, requires_grad: bool) -> Tensor:
    return _placed(Tensor._adopt(draw(ops.Random(kind), _shape(size), _target(device))), device, requires_grad)


def _shape(size: Sequence[Any]) -> tuple[int, ...]:
    shape = checked_shape(integers(size))
    check_available(ops.Spec(shape, float32).nbytes)
    return shape


def _given_shape(size: Sequence[Any]) -> Any:
    return size[0] if len(size) == 1 and isinstance(size[0], Tensor) else listed_sizes(size)


def full(
    size: Sequence[int], fill_value: float, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """In a graph that records, `size` may have open sizes or be a symbolic tensor."""
    value = to_array(fill_value if isinstance(fill_value, np.generic | np.ndarray) else to_constant(fill_value))
    if is_open(size) or (isinstance(size, Tensor) and isinstance(size._operand, Traced) and size.ndim == 1):
        shape = size if isinstance(size, Tensor) else size_operand(size)
        return apply(ops.Expand(), tensor(value, dtype, device), shape)
    array = np.zeros(_shape([size]), value.dtype if dtype is None else as_dtype(dtype))
    if any(value.tobytes()):  # zeros cost nothing until they are written
        array[...] = value
    return _placed(Tensor._adopt(array), device, requires_grad)


def zeros(*size: Any, **keywords: Any) -> Tensor:
    return full(_given_shape(size), 0.0, **keywords)


def ones(*size: Any, **keywords: Any) -> Tensor:
    return full(_given_shape(size), 1.0, **keywords)


def full_like(input: Any, fill_value: float, *, dtype: Any = None, **keywords: Any) -> Tensor:
    x = as_tensor(input)
    keywords.setdefault("device", x.device)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, **keywords)


def zeros_like(input: Any, **keywords: Any) -> Tensor:
    return full_like(input, 0.0, **keywords)


def ones_like(input: Any, **keywords: Any) -> Tensor:
    return full_like(input, 1.0, **keywords)


def arange(*bounds: float, dtype: Any = None, device: Any = None) -> Tensor:
    return tensor(np.arange(*to_constant(bounds)), dtype, device)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    return tensor(np.linspace(to_constant(start), to_constant(end), _shape([steps])[0]), dtype, device)


def eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    return tensor(np.eye(*_shape([n, n if m is None else m]), dtype=float32), dtype, device)


def rand(*size: Any, device: Any = None, requires_grad: bool = False) -> Tensor:
    return _drawn("uniform", size, device, requires_grad)


def randn(*size: Any, device: Any = None, requires_grad: bool = False) -> Tensor:
    return _drawn("normal", size, device, requires_grad)


def rand_like(input: Any) -> Tensor:
    return rand(input.shape, device=as_tensor(input).device)


def randn_like(input: Any) -> Tensor:
    return randn(input.shape, device=as_tensor(input).device)


def randint(low: int, high: Any, size: Sequence[int] | None = None, *, device: Any = None) -> Tensor:
    """Also `randint(high, size)`."""
    low, high, size = (0, low, high) if size is None else (low, high, size)
    return _placed(Tensor._adopt(generator().integers(low, high, _shape([size]))), device)


def randperm(n: int, *, device: Any = None) -> Tensor:
    return _placed(Tensor._adopt(generator().permutation(_shape([n])[0])), device)


def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    if not len(tensors):
        raise ArgumentError("expected at least one tensor to join")
    return apply(ops.Concat(integer(dim)), *promoted(*tensors))


def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    return cat([as_tensor(x).unsqueeze(dim) for x in tensors], dim)


def where(condition: Any, input: Any, other: Any) -> Tensor:
    return apply(ops.Where(), as_tensor(condition).to(bool_), *promoted(input, other))


def einsum(equation: str, *operands: Any) -> Tensor:
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    return apply(ops.Einsum(equation.replace(" ", "")), *promoted(*tensors))


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


def isnan(input: Any) -> Tensor:
    x = as_tensor(input)
    return ~x.eq(x)


def equal(input: Any, other: Any) -> bool:
    return np.array_equal(as_tensor(input).numpy(), as_tensor(other).numpy())


def allclose(input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return np.allclose(as_tensor(input).numpy(), as_tensor(other).numpy(), rtol, atol, equal_nan)


def _function(method: Any) -> Callable[..., Any]:
    return lambda input, *arguments, **keywords: method(as_tensor(input), *arguments, **keywords)


empty, from_numpy = zeros, as_tensor
reshape, flatten, permute, transpose = map(
    _function, (Tensor.reshape, Tensor.flatten, Tensor.permute, Tensor.transpose)
)
squeeze, unsqueeze, split, chunk = map(_function, (Tensor.squeeze, Tensor.unsqueeze, Tensor.split, Tensor.chunk))
add, mul, matmul, clamp = map(_function, (Tensor.add, Tensor.mul, Tensor.matmul, Tensor.clamp))
abs, exp, log, sqrt, rsqrt = map(_function, (Tensor.abs, Tensor.exp, Tensor.log, Tensor.sqrt, Tensor.rsqrt))
relu, sigmoid, tanh, softmax = map(_function, (Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.softmax))
sum, mean, var, std = map(_function, (Tensor.sum, Tensor.mean, Tensor.var, Tensor.std))
max, min, maximum, minimum = map(_function, (Tensor.max, Tensor.min, Tensor.maximum, Tensor.minimum))
argmax, topk, gather, norm = map(_function, (Tensor.argmax, Tensor.topk, Tensor.gather, Tensor.norm))
sub, div, pow, eq = map(_function, (Tensor.sub, Tensor.div, Tensor.pow, Tensor.eq))
sort, argsort, cumsum, roll = map(_function, (Tensor.sort, Tensor.argsort, Tensor.cumsum, Tensor.roll))
argmin, log_softmax, sin, cos = map(_function, (Tensor.argmin, Tensor.log_softmax, Tensor.sin, Tensor.cos))
flip = _function(Tensor.flip)
mm, bmm, clip, concat = matmul, matmul, clamp, cat
