"""Gradients that cross between our tape and PyTorch's. A PyTorch tensor exists only once torch has been imported."""

import sys
from collections.abc import Mapping
from typing import Any

from ..engine.eager import as_array
from ..engine.errors import UnsupportedError
from .dispatch import state
from .tape import Edge, Entry


class TorchSource(Entry):
    """A PyTorch tensor that requires a gradient."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        super().__init__(())
        self.tensor = tensor


def needs_gradient(x: Any) -> bool:
    """Whether `x` is one of our tensors or PyTorch's whose gradient would be recorded now."""
    if not (getattr(x, "requires_grad", False) and state.gradients):
        return False
    return hasattr(x, "_edge") or sys.modules["torch"].is_grad_enabled()


def make_torch_edge(tensor: Any) -> Edge | None:
    """For a PyTorch tensor that `needs_gradient`. In a trace for inference it is a constant."""
    if state.trace is None:
        return Edge(TorchSource(tensor))
    if state.trace.training:
        raise UnsupportedError(
            "a compiled forward cannot give a gradient to a PyTorch tensor with requires_grad=True; "
            "pass it as an input, convert it with nn.Parameter(tensor), or detach() it"
        )
    return None


def continue_in_torch(totals: Mapping[Entry, Mapping[int, Any]], retain: bool) -> None:
    """Run PyTorch's backward pass from the tensors that ours has reached."""
    if reached := [(entry.tensor, found[0]) for entry, found in totals.items() if isinstance(entry, TorchSource)]:
        gradients = [tensor.new_tensor(as_array(gradient)) for tensor, gradient in reached]
        sys.modules["torch"].autograd.backward([tensor for tensor, _ in reached], gradients, retain_graph=retain)
