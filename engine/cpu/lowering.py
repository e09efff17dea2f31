"""The table from operators to their native lowerings."""

from collections.abc import Callable
from typing import TypeVar

from ..ops import Op
from .tensors import Placed

# Called as (builder, op, result spec or specs, *inputs). Returns None to leave the node to its NumPy reference.
Lowering = Callable[..., Placed | list[Placed] | None]
L = TypeVar("L", bound=Lowering)

_lowerings: dict[type, tuple[Lowering, bool]] = {}


def lowers(*classes: type[Op], any_dtype: bool = False) -> Callable[[L], L]:
    """Register a lowering. It sees no empty tensor and, unless `any_dtype`, only float32 data."""

    def register(function: L) -> L:
        _lowerings.update(dict.fromkeys(classes, (function, any_dtype)))
        return function

    return register


def lowering_for(op: Op) -> tuple[Lowering, bool] | None:
    for base in type(op).__mro__:
        if base in _lowerings:
            return _lowerings[base]
    return None
