"""A batch norm's result that is computed when first read, so that changes in place can join its pass over memory.

Only changes in place may join: after them nothing can ask for the values in between, or for their gradient.
"""

from typing import Any, NamedTuple

from ..engine import devices, ops
from ..engine.arrays import copy_if_borrowed
from ..engine.eager import Blocked
from ..engine.evaluate import infer
from ..engine.storage import Version
from .dispatch import recording, state
from .fusion import fused
from .modes import enable_grad
from .tape import get_versions
from .tensor import Tensor, apply

LEAST_BYTES = 64 << 10  # below this, a pass costs less than putting it off


class Recipe(NamedTuple):
    op: ops.Op
    operands: list[Tensor]  # as they were
    gradients: bool  # whether they were being recorded
    versions: dict[Version, int]  # of the operands, as they were
    addend: Tensor | None = None


class Pending(Tensor):
    """Its `_operand` and `_edge` are unset. The first use of either makes it an ordinary tensor."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in ("_operand", "_edge"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(_finished(self, None), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _finished(self, None).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_finished(self, None))

    def __iadd__(self, other: Any) -> Tensor:
        alike = isinstance(other, Tensor) and other._shape == self._shape and type(other._peek_values()) is Blocked
        if not (alike and (recipe := _open_recipe(self)) and recipe.addend is None):
            return Tensor.__iadd__(self, other)
        self._recipe = recipe._replace(addend=_as_it_is(other))
        return self

    def relu_(self) -> Tensor:
        return activate_in_place(ops.RELU, self)


def is_worth_putting_off(x: Tensor) -> bool:
    is_ours = state.trace is None and type(values := x._peek_values()) is Blocked and not devices.gpu_in_use
    return is_ours and values.memory.nbytes >= LEAST_BYTES


def put_off(op: ops.Op, x: Tensor, *vectors: Tensor) -> Tensor:
    """The result of `op`, which is shaped like `x`. Bad operands are refused now."""
    infer(op, [ops.Spec(operand._shape, operand.dtype) for operand in (x, *vectors)])
    y = object.__new__(Pending)
    y._shape, y.dtype, y._view, y._grad = x._shape, x.dtype, None, None
    operands = [_as_it_is(operand) for operand in (x, *vectors)]
    y._recipe = Recipe(op, operands, state.gradients, get_versions([operand._edge for operand in operands]))
    return y


def activate_in_place(op: ops.Op, x: Tensor) -> Tensor:
    return _finished(x, op) if _open_recipe(x) else x._become(apply(op, x))


def _open_recipe(x: Tensor) -> Recipe | None:
    recipe = x._recipe if type(x) is Pending and state.trace is None else None
    return recipe if recipe and recipe.gradients == state.gradients else None


def _as_it_is(x: Tensor) -> Tensor:
    copy = Tensor._wrap(copy_if_borrowed(x._values()))
    copy._edge = x._edge if state.gradients else None
    return copy


def _finished(x: Tensor, activation: ops.Op | None) -> Tensor:
    if (recipe := x._recipe) is not None:  # or else another thread came first
        with recording(None), enable_grad():
            y = _batch_norm(recipe.op, activation, recipe.addend, *recipe.operands)
        if y._edge:
            entry = y._edge.entry
            entry.guards = {version: recipe.versions.get(version, count) for version, count in entry.guards.items()}
            if activation == ops.RELU:  # as in PyTorch, its result must then stay unchanged
                entry.guards |= get_versions([y._edge])
        if x._recipe is not None:
            x._operand, x._edge = y._operand, y._edge
            x.__class__, x._recipe = Tensor, None
    return x


@fused
def _batch_norm(op: ops.Op, activation: ops.Op | None, addend: Tensor | None, *operands: Tensor) -> Tensor:
    y = apply(op, *operands)
    y = y if addend is None else y + addend
    return y if activation is None else apply(activation, y)
