"""What an operator is: attributes, their validation, a shape rule, a plain reference and a gradient."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import Field, dataclass, fields
from math import prod
from operator import attrgetter
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from ..errors import ArgumentError, DTypeError, ShapeError, UnsupportedError

Array = Any  # an array of the module passed as `xp`
Shape = tuple[int, ...]
Term = Any  # an engine.terms.Term, which is built on the operators
Gradients = Sequence[Term | None]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT64 = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

NUMBERS = "fiu"  # NumPy kinds, for `check_types`
ANY_TYPE = "fiub"

MOST_AXES = 32
MOST_ELEMENTS = 2**48


class Spec:
    """What is known of a tensor when a shape is planned. `value` is set if it does not depend on input data."""

    __slots__ = ("dtype", "shape", "value")

    def __init__(self, shape: Shape, dtype: np.dtype, value: np.ndarray | None = None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value

    @classmethod
    def of(cls, array: np.ndarray) -> "Spec":
        return cls(array.shape, array.dtype, array)

    @classmethod
    def all_of(cls, *arrays: np.ndarray | None) -> list[Any]:
        return [None if array is None else cls.of(array) for array in arrays]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def ints(self) -> list[int]:
        """The contents of one of an operator's `static_inputs`, flattened."""
        assert self.value is not None
        if self.dtype.kind not in "iu":
            raise DTypeError(f"sizes, axes and positions must be integers, got {self.dtype}")
        return self.value.ravel().tolist()

    def floats(self) -> list[float]:
        assert self.value is not None
        return self.value.ravel().tolist()

    def item(self) -> Any:
        """The one number in a static input."""
        assert self.value is not None
        check_scalar(self)
        return self.value.item()

    def integer(self) -> int:
        check_scalar(self)
        return self.ints()[0]


@dataclass_transform(frozen_default=True)
class Op:
    """An operator. Subclasses become hashable dataclasses, check their attributes in `__post_init__`, and never change.

    `infer` and `reference` take the node's inputs in order, with None for an optional one that is left out, and
    return one result or a tuple of them.
    """

    # Inputs whose contents decide the result's shape. `infer` always finds their `Spec.value` set.
    static_inputs: ClassVar[tuple[int, ...]] = ()
    # True if only running the operator tells the result's shape. `infer` is then never called.
    data_dependent: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Field]]
    _identity: ClassVar[attrgetter]

    def __init_subclass__(cls) -> None:
        # Only `__init__` is generated: compiling the other methods for each operator would be a third of the import.
        dataclass(cls, repr=False, eq=False)
        cls._identity = attrgetter("__class__", *(field.name for field in fields(cls)))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity(self) == self._identity(other)

    def __hash__(self) -> int:
        return hash(self._identity(self))

    def __repr__(self) -> str:
        attributes = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))
        return f"{type(self).__name__}({', '.join(attributes)})"

    def infer(self, *inputs: Any, **_: Any) -> Spec | tuple[Spec, ...]:
        """The results' specs. Raises for every input that does not fit: native kernels check nothing again."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **_: Any) -> Array:
        """The results, from the array module `xp` and the input arrays, which passed `infer` and stay unchanged.

        It works in the inputs' precision and calls no BLAS, whose threads are not ours to limit.
        """
        raise NotImplementedError

    def gradient(self, *terms: Any, **_: Any) -> Gradients:
        """From the result's gradient, the result and the inputs, the gradients of the leading inputs.

        With several results, the first two are tuples. What nobody needs is pruned, and what is read must be saved.
        """
        raise UnsupportedError("this operator has no gradient")

    @property
    def label(self) -> str:
        """The name that messages and profiles use."""
        return type(self).__name__


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) < len(normalized):
        raise ShapeError(f"axes {normalized} name an axis twice")
    return normalized


def checked_shape(sizes: Iterable[int]) -> Shape:
    """A shape that was computed from a model's numbers."""
    shape = tuple(sizes)
    if len(shape) > MOST_AXES:
        raise ShapeError(f"a tensor may have at most {MOST_AXES} axes, got {len(shape)}")
    if min(shape, default=0) < 0 or prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ShapeError(f"no tensor can have shape {shape}")
    return shape


def broadcast(a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    shape = []
    for m, n in zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b):
        if m != n and m != 1 and n != 1:
            raise ShapeError(f"shapes {a} and {b} do not broadcast")
        shape.append(n if m == 1 else m)
    return tuple(shape)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_types(kinds: str, first: Spec, *others: Spec | None) -> None:
    """The operands share one dtype, whose NumPy kind is among `kinds`."""
    if first.dtype.kind not in kinds:
        names = {"f": "floats", "i": "integers", "b": "booleans"}
        raise DTypeError(f"expected {' or '.join(names[kind] for kind in kinds if kind in names)}, got {first.dtype}")
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise DTypeError(f"operands must share one type, got {first.dtype} and {other.dtype}")


def check_least_rank(x: Spec, least: int) -> None:
    if len(x.shape) < least:
        raise ShapeError(f"expected an input with at least {least} axes, got shape {x.shape}")


def check_shape(name: str, operand: Spec | None, shape: Shape) -> None:
    if operand is not None and operand.shape != shape:
        raise ShapeError(f"expected {name} of shape {shape}, got {operand.shape}")


def check_scalar(operand: Spec) -> None:
    if prod(operand.shape) != 1:
        raise ShapeError(f"expected a single number, got shape {operand.shape}")


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector`, shaped to broadcast along `axis` of a tensor with `rank` axes."""
    return vector.reshape(vector.size, *(1,) * (rank - axis - 1))
