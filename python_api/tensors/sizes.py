"""Shapes, and the size of an open axis, which a recorded graph knows only when it runs."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from numbers import Integral, Number
from typing import Any, NoReturn

import numpy as np

from ..engine import ops
from ..engine.errors import ArgumentError, StateError
from .dispatch import Operand, Traced, dispatch
from .dtypes import int64, to_array


class Size(tuple):
    """A tensor's shape. As in PyTorch, `Tensor(size)` takes it for a shape and any other tuple for data."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if type(index) is slice else item

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class OpenSizeError(StateError):
    """Code needs the size of an open axis while it is recorded."""


class SizesSpec(ops.Spec):
    """Of a list of sizes, some of which are open."""

    __slots__ = ("entries",)

    def __init__(self, entries: Sequence[int | None]) -> None:
        super().__init__((len(entries),), int64)
        self.entries = tuple(entries)


def _binary(kind: str, a: Any, b: Any) -> Operand:
    if kind == "floor":  # integer division rounds toward zero
        return dispatch(ops.Binary("div"), [_binary("sub", a, _binary("mod", a, b)), b])[0]
    return dispatch(ops.Binary(kind), [a, b])[0]


def _arithmetic(kind: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def combine(a: Any, b: Any) -> Any:
        if isinstance(a, OpenSize | Integral) and isinstance(b, OpenSize | Integral):
            return OpenSize(lambda: _binary(kind, _vector(a), _vector(b)))
        return _refuse() if isinstance(a, Number) or isinstance(b, Number) else NotImplemented

    return combine, lambda a, b: combine(b, a)


def _refuse(*_: Any) -> NoReturn:
    raise OpenSizeError(
        "this needs the size of an open axis as a number, which would fix it for every call; "
        "declare that size in the shape of the graph's input"
    )


class OpenSize:
    """It takes part in integer arithmetic and in shapes, which are recorded, and refuses to be a number."""

    __array_ufunc__ = None
    ndim = 0

    def __init__(self, record: Callable[[], Operand]) -> None:
        self._record = record

    @classmethod
    def of(cls, x: Traced, axis: int) -> "OpenSize":
        return cls(lambda: dispatch(ops.ShapeOf(axis, axis + 1), [x])[0])

    @cached_property
    def vector(self) -> Operand:
        """Of one element. Its nodes are recorded on first use."""
        return self._record()

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __mod__, __rmod__ = _arithmetic("mod")
    __floordiv__, __rfloordiv__ = _arithmetic("floor")
    __index__ = __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = _refuse

    def __neg__(self) -> "OpenSize":
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return _refuse() if isinstance(other, Number | OpenSize) else False

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return "?"


def listed_sizes(values: Sequence[Any]) -> tuple[Any, ...]:
    """Integers and open sizes that were given either one by one or as one sequence."""
    if len(values) == 1 and (isinstance(values[0], Sequence) or getattr(values[0], "ndim", False)):
        values = values[0]
    try:
        return tuple(size if type(size) is OpenSize else operator.index(size) for size in values)
    except TypeError:
        raise ArgumentError(f"expected integers, got {values}") from None


def is_open(values: Any) -> bool:
    return isinstance(values, tuple | list) and OpenSize in map(type, values)


def size_operand(values: Any) -> Any:
    """An array or, with an open size among `values`, the traced list of them."""
    if type(values) in (tuple, list, Size) and set(map(type, values)) <= {int}:
        return _known_sizes(*values)
    if not is_open(values):
        return to_array(values, int64, what="sizes and positions")
    joined: Any = dispatch(ops.Concat(0), list(map(_vector, values)))[0]
    return joined._replace(spec=SizesSpec([None if type(size) is OpenSize else size for size in values]))


@lru_cache(1024)
def _known_sizes(*sizes: int) -> np.ndarray:
    array = to_array(sizes, int64, what="sizes and positions")
    array.flags.writeable = False
    return array


def _vector(size: Any) -> Operand:
    return size.vector if isinstance(size, OpenSize) else np.array([size], int64)
