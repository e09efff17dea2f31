"""PyTorch's functions, applied to our tensors. They have the same names and arguments, so little is spelled out."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as torch_functional

from ..engine import ops
from ..engine.errors import UnsupportedError
from ..engine.ops.base import normalize_axis
from ..nn import functional as F
from ..tensors import Tensor, apply, as_tensor, functions
from ..tensors.dtypes import int64

RANDOM = re.compile(
    r"^rand|rrelu|bernoulli|^normal_?$|uniform|multinomial|poisson|exponential|cauchy|geometric|dropout"
)

# These would read or change the autograd state of our tensors, which is not PyTorch's.
REFUSED = {"backward", "grad", "grad_fn", "is_leaf", "requires_grad_", "retain_grad"}
REFUSED |= {"stride", "storage_offset", "is_contiguous"}  # nor are their strides

ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "bmm": "matmul",
    "mm": "matmul",
    "swapaxes": "transpose",
    "reshape_as": "view_as",
    "__rdiv__": "__rtruediv__",
    **{name: f"__{name}__" for name in ("lt", "le", "gt", "ge", "ne")},
}


def _any_layout(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Layouts are the engine's choice."""
    return lambda *arguments, memory_format=None, **keywords: method(*arguments, **keywords)


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, dim=None, _stacklevel=3, dtype=None: function(input.to(dtype), dim)


def _new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *arguments, dtype=None: make(*arguments, dtype=x.dtype if dtype is None else dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    scores = (query * (1 / math.sqrt(query.size(-1)) if scale is None else scale)).matmul(key.transpose(-2, -1))
    if is_causal:
        scores = functions.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -math.inf)
    elif attn_mask is not None:  # where it hides a whole row, PyTorch gives zeros and a softmax does not
        raise UnsupportedError("attention with a mask is not supported")
    return F.dropout(scores.softmax(-1), dropout_p).matmul(value)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = normalize_axis(dim, x.ndim)
    return x.view(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _indexed(x: Tensor, index: Any) -> Tensor:
    """Positions may be a buffer, as in a table of relative positions."""
    return apply(ops.Gather(0), x, index) if isinstance(index, Tensor) and index.dtype == int64 else x[index]


METHODS: dict[str, Callable[..., Any]] = {
    **{name: _any_layout(getattr(Tensor, name)) for name in ("contiguous", "clone", "to")},
    "clamp_min": lambda x, min: x.clamp(min=min),
    "clamp_max": lambda x, max: x.clamp(max=max),
    "__getitem__": _indexed,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x.add(tensor1 * tensor2, alpha=value),
    "index_select": lambda x, dim, index: apply(ops.Gather(dim), x, index.flatten().long()),
    "unflatten": _unflatten,
    "new_empty": _new(functions.zeros),
    "new_zeros": _new(functions.zeros),
    "new_ones": _new(functions.ones),
    "new_full": _new(functions.full),
    "is_floating_point": lambda x: x.dtype.kind == "f",
}

LAYERS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch_functional, name): getattr(F, name) for name in F.__all__ if hasattr(torch_functional, name)},
    torch_functional.softmax: _softmax(F.softmax),
    torch_functional.log_softmax: _softmax(F.log_softmax),
    torch_functional.scaled_dot_product_attention: _attention,
    torch._C._nn.pad: F.pad,  # what Dynamo makes of functional.pad
}


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", repr(target))


def counterpart(target: Any) -> Callable[..., Any]:
    """Our function for one of PyTorch's or Python's, or for a method or its name."""
    if target in LAYERS:
        return LAYERS[target]
    name = name_of(target)
    if hasattr(operator, name) and target is getattr(operator, name):
        return target
    if target is getattr:
        return attribute
    ours = ALIASES.get(name, name)
    is_function = target is getattr(torch, name, None)
    if is_function and ours in ("cat", "stack", "where", "zeros", "ones", "full", "arange", "zeros_like", "ones_like"):
        return getattr(functions, ours)
    if (
        is_function
        or isinstance(target, str)
        or getattr(target, "__qualname__", "").startswith(("TensorBase.", "Tensor."))
    ):
        method = METHODS.get(ours) or getattr(Tensor, ours, None)
        if callable(method) and ours not in REFUSED:
            return lambda input, *arguments, **keywords: method(as_tensor(input), *arguments, **keywords)
    raise UnsupportedError(f"blockdnn has no counterpart of PyTorch's {name}")


def attribute(x: Any, name: str) -> Any:
    if name == "mT":
        return x.transpose(-2, -1)
    if name not in ("T", "data", "shape", "ndim", "values", "indices"):
        raise UnsupportedError(f"blockdnn has no counterpart of PyTorch's Tensor.{name}")
    return getattr(x, name)


def map_nested(function: Callable[[Any], Any], data: Any) -> Any:
    """`data` with `function` applied to whatever its lists, tuples, dictionaries and slices hold."""
    if isinstance(data, dict):
        return {key: map_nested(function, item) for key, item in data.items()}
    if isinstance(data, slice):
        return slice(*map_nested(function, (data.start, data.stop, data.step)))
    if not isinstance(data, list | tuple):
        return function(data)
    items = [map_nested(function, item) for item in data]
    if isinstance(data, list):
        return items
    return type(data)(*items) if hasattr(data, "_fields") else tuple(items)


def leaves(data: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, data)
    return found
