"""The gradients of one weighted layer, for programs that drive the backward pass themselves."""

import weakref
from collections.abc import Callable
from typing import Any

from ..engine import eager
from ..engine.arrays import copy_if_borrowed
from ..engine.autodiff import gradient_net
from ..engine.errors import ShapeError, StateError
from ..engine.ir import Net, Port, Value
from ..engine.ops import Spec
from ..engine.training import Computation
from ..tensors import Tensor
from ..tensors.dispatch import Trace, Traced, recording
from ..tensors.dtypes import float32, to_values
from ..tensors.modes import enable_grad

Function = Callable[..., Tensor]  # of the input, the weight and any bias


class LastCall:
    """What a layer's latest call in training mode leaves for `backward`. Copies of the layer start without it."""

    def __init__(self) -> None:
        self.input: Any = None
        self._derived: tuple[Any, tuple[int, ...], Computation] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LastCall, ()

    def keep(self, x: Tensor, weight: Tensor, arguments: tuple[Any, ...]) -> None:
        self.input, self._arguments = copy_if_borrowed(x._values()), arguments
        self._weight = weakref.ref(weight._values())

    def gradients(self, function: Function, revision: object, parameters: list[Tensor], dy: Any) -> tuple[Tensor, ...]:
        inputs = [self.input, *(parameter._values() for parameter in parameters)]
        if inputs[1] is not self._weight():
            raise StateError("the weights were changed after the forward pass; call the layer again")
        key = self.input.shape, self._arguments, revision
        if self._derived is None or self._derived[0] != key:
            self._derived = key, *self._derive(function, [Spec(x.shape, x.dtype) for x in inputs])
        _, shape, computation = self._derived
        if (gradient := to_values(dy, float32, copy=True)).shape != shape:
            raise ShapeError(f"expected a gradient of shape {shape}, got {gradient.shape}")
        return tuple(map(Tensor._wrap, computation([*inputs, gradient])))

    def _derive(self, function: Function, specs: list[Spec]) -> tuple[tuple[int, ...], Computation]:
        trace, ports = Trace({}, {}), tuple(Port("", Value("")) for _ in specs)
        x, weight, *bias = (Tensor._wrap(Traced(trace, port.value, spec)) for port, spec in zip(ports, specs))
        with recording(trace), enable_grad():
            y = function(x, weight, bias[0] if bias else None, *self._arguments)
        net = Net(ports, (Port("", y._operand.value),), tuple(trace.nodes))
        return y._shape, Computation(gradient_net(net, specs, [True] * len(specs)), eager.DEFAULT_OPTIONS)
