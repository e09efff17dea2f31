"""Tensors, and the dispatch that runs or records their operators."""

from . import dispatch
from .dtypes import to_array
from .tensor import Tensor, apply, apply_all, as_floats, as_tensor
from .views import assign

__all__ = ["Tensor", "apply", "apply_all", "as_floats", "as_tensor", "assign", "dispatch", "to_array"]
