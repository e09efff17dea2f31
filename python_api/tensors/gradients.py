"""The methods of a tensor that ask for gradients and hold them."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..engine import devices, eager
from ..engine.errors import ArgumentError, DTypeError, ShapeError, StateError
from ..engine.resident import placed
from .dispatch import refuse_while_tracing, state
from .dtypes import float32, to_values
from .shaping import TensorShaping
from .tape import ADD, Edge, Entry, Leaf, propagate
from .torch_gradients import continue_in_torch

if TYPE_CHECKING:
    from .tensor import Tensor


class TensorGradients(TensorShaping):
    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        return self._edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if bool(requires_grad) == self.requires_grad:
            return self
        refuse_while_tracing("changing requires_grad")
        if not self.is_leaf:
            raise StateError("only a leaf tensor can stop requiring a gradient; use detach()")
        if self.dtype != float32:
            raise DTypeError(f"only float tensors can require a gradient, got {self.dtype}")
        self._set_edge(Edge(Leaf(self)) if requires_grad else None)
        if (family := self._view) and family.base() is self:
            family.edge = self._edge
        else:
            self._view = None  # a view becomes a leaf of its own, and still shares the values
        return self

    @property
    def is_leaf(self) -> bool:
        return self._edge is None or type(self._edge.entry) is Leaf

    @property
    def grad_fn(self) -> Entry | None:
        return None if self._edge is None or self.is_leaf else self._edge.entry

    @property
    def grad(self) -> Any:
        return self._grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None and not isinstance(gradient, TensorGradients):
            gradient = self._of(gradient, float32, copy=True)
        if gradient is not None and (gradient._shape, gradient.dtype) != (self._shape, self.dtype):
            raise ShapeError(
                f"expected a float gradient of shape {self._shape}, got {gradient.dtype} {gradient._shape}"
            )
        self._grad = gradient if gradient is None else gradient.to(self.device)

    def retain_grad(self) -> None:
        """Fill `grad` although this tensor is not a leaf."""
        edge = _edge_of(self)
        edge.entry.keepers[edge.index] = weakref.ref(self)

    def backward(self, gradient: Any = None, retain_graph: bool | None = None) -> None:
        """Add to the `grad` of every leaf that this tensor was computed from."""
        totals = propagate([_seed(self, gradient)], bool(retain_graph))
        for entry, gradients in totals.items():
            for index, keeper in entry.keepers.items():
                if (tensor := keeper()) is not None and tensor._edge is not None and index in gradients:
                    tensor._accumulate(gradients[index])
        continue_in_torch(totals, bool(retain_graph))

    def _accumulate(self, gradient: Any) -> None:
        if self._grad is None:
            self._grad = self._wrap(placed(gradient, self.device) if devices.gpu_in_use else gradient)
        else:
            self._grad._assign(eager.apply(ADD, [self._grad._values(), gradient])[0])

    def __getstate__(self) -> Any:
        return super().__getstate__(), self.requires_grad

    def __setstate__(self, saved: Any) -> None:
        super().__setstate__(saved[0])
        self._set_edge(Edge(Leaf(self)) if saved[1] else None)


def grad(
    outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: bool | None = None, *, allow_unused: bool = False
) -> tuple["Tensor | None", ...]:
    """The gradients of `outputs` with respect to `inputs`. No tensor's `grad` changes."""
    if not isinstance(outputs, Sequence):
        outputs, grad_outputs = [outputs], grad_outputs if isinstance(grad_outputs, list | tuple) else [grad_outputs]
    if len(given := [None] * len(outputs) if grad_outputs is None else grad_outputs) != len(outputs):
        raise ArgumentError(f"expected a gradient for each of {len(outputs)} outputs, got {len(given)}")
    edges = list(map(_edge_of, inputs if isinstance(inputs, Sequence) else [inputs]))
    totals = propagate(list(map(_seed, outputs, given)), bool(retain_graph), edges)
    found = [totals.get(edge.entry, {}).get(edge.index) for edge in edges]
    if not allow_unused and any(gradient is None for gradient in found):
        raise StateError("the outputs do not depend on one of the inputs; allow_unused=True gives None for it")
    return tuple(None if gradient is None else outputs[0]._wrap(gradient) for gradient in found)


def _edge_of(tensor: TensorGradients) -> Edge:
    if state.trace is not None:
        raise StateError("a compiled module cannot ask for gradients within its forward pass")
    if (edge := getattr(tensor, "_edge", None)) is None:
        raise StateError(
            "this tensor has no gradient: nothing that it was computed from requires one, "
            "or it was computed under no_grad, or by a graph in eval mode whose inputs require none"
        )
    return edge


def _seed(tensor: TensorGradients, gradient: Any) -> tuple[Edge, np.ndarray]:
    edge = _edge_of(tensor)
    if gradient is None and tensor.numel() != 1:
        raise ShapeError(f"a tensor of shape {tensor._shape} is not one number, so backward needs its gradient")
    if type(array := getattr(gradient, "_operand", None)) is not eager.Blocked:  # which nobody can write
        array = np.ones(tensor._shape, float32) if gradient is None else to_values(gradient, float32, copy=True)
    if array.shape != tensor._shape:
        raise ShapeError(f"expected a gradient of shape {tensor._shape}, got {array.shape}")
    return edge, placed(array, tensor.device)
