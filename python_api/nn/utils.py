"""Gradient clipping."""

import math
from collections.abc import Iterable
from functools import lru_cache

from ..engine import ops
from ..engine.eager import DEFAULT_OPTIONS
from ..engine.errors import StateError
from ..engine.ir import Net, Node, Port, Value
from ..engine.training import Computation
from ..tensors import Tensor, assign
from ..tensors.functions import stack, tensor
from ..tensors.modes import no_grad


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [x.grad for x in ([parameters] if isinstance(parameters, Tensor) else parameters) if x.grad is not None]


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    if not (gradients := _gradients(parameters)):
        return tensor(0.0)
    if (order := float(norm_type)) == 2:
        squares = _sums_of_squares(len(gradients))([gradient._values() for gradient in gradients])
        total = tensor(math.sqrt(sum(Tensor._wrap(square).item() for square in squares)))
    else:
        total = stack([gradient.norm(order) for gradient in gradients]).norm(order)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise StateError(f"the norm of the gradients is {total.item()}, so they cannot be clipped")
    if not (factor := max_norm / (total + 1e-6)) >= 1:
        assign([(gradient, (gradient * factor)._operand) for gradient in gradients])
    return total


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    for gradient in _gradients(parameters):
        gradient.clamp_(-clip_value, clip_value)


@lru_cache(8)
def _sums_of_squares(count: int) -> Computation:
    inputs, outputs, nodes = [], [], []
    for _ in range(count):
        x, squares, total = Value("gradient"), Value("squares"), Value("sum")
        nodes += [Node(ops.Binary("mul"), (x, x), (squares,), ""), Node(ops.Reduce("sum"), (squares,), (total,), "")]
        inputs.append(Port("", x))
        outputs.append(Port("", total))
    return Computation(Net(tuple(inputs), tuple(outputs), tuple(nodes)), DEFAULT_OPTIONS)
