"""Tensors while a plan is made. Arithmetic on them emits nothing, but builds the body of one fused kernel.

An operator's reference runs on them as it does on arrays, so no formula is written a second time in CUDA.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..ops import Axis, Spec
from ..ops.base import FLOAT32, Shape, broadcast

if TYPE_CHECKING:
    from .builder import Builder

FUNCTIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "true_divide": "{0} / {1}",
    "negative": "-{0}",
    "reciprocal": "1.0f / {0}",
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",  # NaN wins, as in NumPy
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "abs": "fabsf({0})",
    "power": "powf({0}, {1})",
    **{name: f"{name}f({{0}})" for name in ("erf", "exp", "expm1", "log", "log1p", "sqrt", "tanh")},
}


class NotFusable(Exception):
    """A reference needs something that expressions lack."""


class View(NamedTuple):
    """Of a stored tensor: which of its axes each of ours is, with None for a new one, and its other axes' positions."""

    axes: tuple[int | None, ...]
    fixed: tuple[tuple[int, int], ...] = ()


class Tap(NamedTuple):
    """One position in a window over the last two of four axes."""

    axes: tuple[Axis, ...]
    position: tuple[int, ...]
    transposed: bool
    fill: Any  # the value outside the image; in a formula, its place among the numbers


class Read(NamedTuple):
    source: int  # among a kernel's arrays
    view: View
    tap: Tap | None = None


class Formula(NamedTuple):
    """C for one lane, which finds the reads in `x0`, `x1`, ... and the numbers in `a.numbers`."""

    reads: tuple[Read, ...]
    numbers: tuple[float, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]


def _operator(template: str, reflected: bool = False) -> Callable[..., "Expression"]:
    return lambda *operands: combined(template, *(operands[::-1] if reflected else operands))


class Expression(Spec):
    """What a plan's `slot` holds, or a `view` of a `source` that will have one, or a C `template` over `operands`."""

    __array_ufunc__ = None  # an array beside it defers to its operators

    def __init__(self, builder: "Builder", shape: Shape, dtype: np.dtype = FLOAT32, slot: int | None = None) -> None:
        super().__init__(shape, dtype)
        self.builder, self.name = builder, builder.name  # of the node that made it
        self.store_in(slot)

    def store_in(self, slot: int | None) -> None:
        self.slot = slot
        self.source: Expression | None = None
        self.view = View(tuple(range(self.ndim)))
        self.tap: Tap | None = None
        self.template = ""
        self.operands: tuple[Expression | float, ...] = ()
        self.cost = 0  # the operations that it has not yet emitted, were none of them shared
        self.has_taps = False

    def emit(self) -> "Expression":
        """Add the steps that compute it, and give their result."""
        return self.builder.fused([self])[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def astype(self, dtype: np.dtype, copy: bool = True) -> "Expression":
        if dtype != self.dtype:
            raise NotFusable
        return self

    def reshape(self, *shape: int) -> "Expression":
        """It only adds and drops axes of size 1."""
        if shape == self.shape:
            return self
        if [size for size in shape if size > 1] != [size for size in self.shape if size > 1]:
            raise NotFusable
        is_even = all(not isinstance(x, Expression) or x.shape == self.shape for x in self.operands)
        if self.template and is_even and not self.has_taps:
            return combined(
                self.template, *(x.reshape(*shape) if isinstance(x, Expression) else x for x in self.operands)
            )
        long = (axis for axis, size in enumerate(self.shape) if size > 1)
        return self._viewed([next(long) if size > 1 else None for size in shape], {})

    def fixed(self, positions: Mapping[int, int]) -> "Expression":
        """At one position along each of some axes, which are dropped."""
        return self._viewed([axis for axis in range(self.ndim) if axis not in positions], positions)

    def tapped(
        self, axes: tuple[Axis, ...], position: tuple[int, ...], transposed: bool = False, fill: float = 0.0
    ) -> "Expression":
        """What each output of a window over these images sees through one tap."""
        result = self._viewed(range(4), {})
        result.shape = (*self.shape[:2], *(axis.out for axis in axes))
        result.tap, result.has_taps = Tap(axes, position, transposed, fill), True
        return result

    def __iter__(self) -> Iterator["Expression"]:
        return (self.fixed({0: index}) for index in range(self.shape[0]))

    def _viewed(self, axes: Sequence[int | None], positions: Mapping[int, int]) -> "Expression":
        if self.template or self.tap:
            self.builder.slot_of(self)
        result = Expression(self.builder, tuple(1 if axis is None else self.shape[axis] for axis in axes), self.dtype)
        own, fixed = self.view
        fixed += tuple((stored, at) for axis, at in positions.items() if (stored := own[axis]) is not None)
        result.source = self.source or self
        result.view = View(tuple(None if axis is None else own[axis] for axis in axes), fixed)
        return result

    def sum(self, axes: Shape) -> "Expression":
        return self.builder.channel_sums(self, axes)

    def __pow__(self, exponent: float) -> "Expression":
        return self * self if exponent == 2 else combined(FUNCTIONS["power"], self, exponent)

    __add__, __radd__ = _operator(FUNCTIONS["add"]), _operator(FUNCTIONS["add"], True)
    __sub__, __rsub__ = _operator(FUNCTIONS["subtract"]), _operator(FUNCTIONS["subtract"], True)
    __mul__, __rmul__ = _operator(FUNCTIONS["multiply"]), _operator(FUNCTIONS["multiply"], True)
    __truediv__, __rtruediv__ = _operator(FUNCTIONS["true_divide"]), _operator(FUNCTIONS["true_divide"], True)
    __lt__, __le__, __gt__, __ge__ = (_operator(f"{{0}} {sign} {{1}}") for sign in ("<", "<=", ">", ">="))
    __neg__, __invert__, __or__ = _operator(FUNCTIONS["negative"]), _operator("!{0}"), _operator("{0} || {1}")


def combined(template: str, *operands: Any) -> Expression:
    """`operands` are expressions, of which there is at least one, host arrays and numbers."""
    builder = next(x.builder for x in operands if isinstance(x, Expression))
    result = Expression(builder, ())
    result.template = template
    result.operands = tuple(map(partial(_operand, builder), operands))
    tensors = [x for x in result.operands if isinstance(x, Expression)]
    result.shape = reduce(broadcast, (x.shape for x in tensors))
    for x in tensors:
        if x.has_taps and x.shape != result.shape:  # taps follow the kernel's own position, so they cannot broadcast
            builder.slot_of(x)
    result.cost, result.has_taps = 1 + sum(x.cost for x in tensors), any(x.has_taps for x in tensors)
    return result


def _operand(builder: "Builder", x: Any) -> Expression | float:
    if isinstance(x, Expression):
        return x
    return builder.constant(x.astype(FLOAT32, copy=False)) if np.ndim(x) else float(x)


class Symbolic:
    """The array module of expressions. What involves none of them is computed at once, on the host."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(*operands: Any) -> Any:
            if name not in FUNCTIONS:
                raise NotFusable
            if any(isinstance(x, Expression) for x in operands):
                return combined(FUNCTIONS[name], *operands)
            if not hasattr(np, name):
                raise NotFusable
            return getattr(np, name)(*operands)

        return function


def formula_of(results: Sequence[Expression]) -> tuple[Formula, list[Expression]]:
    """With the tensors that it reads."""
    sources: dict[Expression, int] = {}
    reads: dict[Read, int] = {}
    numbers: list[float] = []
    fills: dict[str, int] = {}
    lines: list[str] = []
    names: dict[Expression, str] = {}

    def number(x: float) -> int:
        numbers.append(x)
        return len(numbers) - 1

    def name_of(x: Expression | float) -> str:
        if not isinstance(x, Expression):
            return f"a.numbers[{number(x)}]"
        if not x.template:
            if (tap := x.tap) and (fill := str(tap.fill)) not in fills:
                fills[fill] = number(tap.fill)
            tap = tap and tap._replace(fill=fills[fill])
            read = Read(sources.setdefault(x.source or x, len(sources)), x.view, tap)
            return f"x{reads.setdefault(read, len(reads))}.at[lane]"
        if x not in names:
            text = x.template.format(*map(name_of, x.operands))
            names[x] = f"t{len(lines)}"
            lines.append(f"const float {names[x]} = {text};")
        return names[x]

    ends = tuple(map(name_of, results))
    return Formula(tuple(reads), tuple(numbers), tuple(lines), ends), list(sources)
