"""Activations and dropout. With `inplace`, the input tensor becomes the result; an input array never changes."""

from typing import Any

from ...engine import ops
from ...engine.errors import ArgumentError
from ...tensors import Tensor, apply, as_floats
from ...tensors.dispatch import to_constant
from ...tensors.functions import where
from ...tensors.pending import activate_in_place
from ...tensors.random import draw
from ...tensors.tensor import binary, unary_op

SELU = ops.Unary("selu", 1.6732632423543772, 1.0507009873554805)


def _activate(op: ops.Op, input: Any, inplace: bool = False) -> Tensor:
    x = as_floats(input)
    return activate_in_place(op, x) if inplace else apply(op, x)


def relu(input: Any, inplace: bool = False) -> Tensor:
    return _activate(ops.RELU, input, inplace)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ArgumentError(f"min_val {min_val} is above max_val {max_val}")
    return _activate(unary_op("clip", min_val, max_val), input, inplace)


def relu6(input: Any, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate(unary_op("leaky_relu", negative_slope), input, inplace)


def prelu(input: Any, weight: Any) -> Tensor:
    x, slopes = as_floats(input), as_floats(weight)
    return binary("prelu", x, slopes.view(-1, *(1,) * (x.ndim - 2)) if x.ndim else slopes.view(()))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate(unary_op("elu", alpha), input, inplace)


def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate(unary_op("celu", alpha), input, inplace)


def selu(input: Any, inplace: bool = False) -> Tensor:
    return _activate(SELU, input, inplace)


def gelu(input: Any, approximate: str = "none") -> Tensor:
    ops.base.check_choice("approximate", approximate, ("none", "tanh"))
    return _activate(unary_op("gelu" if approximate == "none" else "gelu_tanh"), input)


def silu(input: Any, inplace: bool = False) -> Tensor:
    return _activate(unary_op("silu"), input, inplace)


def mish(input: Any, inplace: bool = False) -> Tensor:
    return _activate(unary_op("mish"), input, inplace)


def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    return _activate(unary_op("hard_sigmoid", 1 / 6, 0.5), input, inplace)


def hardswish(input: Any, inplace: bool = False) -> Tensor:
    return _activate(unary_op("hard_swish", 1 / 6, 0.5), input, inplace)


def sigmoid(input: Any) -> Tensor:
    return as_floats(input).sigmoid()


def tanh(input: Any) -> Tensor:
    return as_floats(input).tanh()


def softsign(input: Any) -> Tensor:
    return _activate(unary_op("softsign"), input)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if not isinstance(beta, Tensor) and beta == 1 and threshold >= 20:  # in float32 it is x from 20 on anyway
        return _activate(unary_op("softplus"), input)
    scaled = as_floats(input) * beta
    return where(scaled > threshold, scaled, softplus(scaled)) / beta


def softmax(input: Any, dim: int | None = None) -> Tensor:
    x = as_floats(input)
    return x.softmax(_softmax_axis(x, dim))


def log_softmax(input: Any, dim: int | None = None) -> Tensor:
    x = as_floats(input)
    return x.log_softmax(_softmax_axis(x, dim))


def _softmax_axis(x: Tensor, dim: int | None) -> int:
    return dim if dim is not None else 0 if x.ndim in (0, 1, 3) else 1


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"the dropout probability must be from 0 to 1, got {p}")


def _drop(x: Tensor, p: float, training: bool, inplace: bool, shared_axes: int) -> Tensor:
    """The last `shared_axes` axes are dropped as a whole."""
    check_probability(p := to_constant(p))
    if not training or p == 0:
        return x
    shape = x.shape[: max(x.ndim - shared_axes, 0)] + (1,) * min(shared_axes, x.ndim)
    y = x * Tensor._wrap(draw(ops.Random("dropout", p), shape, x.device))
    return x._become(y) if inplace else y


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(as_floats(input), p, training, inplace, 0)


def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(as_floats(input), p, training, inplace, 1)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    x = as_floats(input)
    return _drop(x, p, training, inplace, max(x.ndim - 2, 0))  # like PyTorch, it takes three axes as a 1-D batch


def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(as_floats(input), p, training, inplace, 3)
