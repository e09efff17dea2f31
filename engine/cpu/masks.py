"""Lowers comparisons, choices and casts. Between kernels a mask is floats, 1 or 0; booleans are made on demand."""

from dataclasses import dataclass

from ..ops import Cast, Spec, Where
from ..ops.base import BOOL, FLOAT32
from .builder import Builder, Deferred
from .elementwise import combine
from .layout import NATIVE_CASTS, copy
from .lowering import lowers
from .tensors import Placed, Plain

COMPARISONS = ("less", "less_equal", "equal", "greater", "greater_equal")


@dataclass
class _Booleans(Deferred):
    mask: Placed
    tensor: Plain  # a view of it has another shape or order than the mask

    def emit(self, builder: Builder, target: Plain) -> None:
        copy(builder, self.mask, target)


def compare(builder: Builder, kind: str, result: Spec, a: Placed, b: Placed) -> Placed | None:
    operands = [b, a] if kind.startswith("greater") else [a, b]
    if (mask := combine(builder, kind.replace("greater", "less"), operands, result.shape)) is None:
        return None
    mask.exclusive, target = False, Plain.new(result.shape, BOOL)
    return builder.defer(_Booleans(mask, target), target)


def _as_floats(builder: Builder, x: Placed) -> Placed:
    if isinstance(work := x.buffer.deferred, _Booleans) and work.tensor is x:
        return work.mask
    copy(builder, x, target := Plain.new(x.shape))
    return target


@lowers(Where, any_dtype=True)
def lower_where(builder: Builder, op: Where, result: Spec, condition: Placed, a: Placed, b: Placed) -> Placed | None:
    if result.dtype != FLOAT32:
        return None
    return combine(builder, "where", [_as_floats(builder, condition), a, b], result.shape)


@lowers(Cast, any_dtype=True)
def lower_cast(builder: Builder, op: Cast, result: Spec, x: Placed) -> Placed | None:
    if x.dtype == op.dtype:
        return x
    return _as_floats(builder, x) if op.dtype == FLOAT32 and (x.dtype, FLOAT32) in NATIVE_CASTS else None
