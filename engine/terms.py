"""Symbolic tensors of known shape, in which operators write their gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import ops
from .errors import Error, UnsupportedError
from .evaluate import evaluate, infer, located
from .ir import Node, Value, constant
from .ops.base import INT64, Shape

MOST_FOLDED = 4096  # bytes; contents matter only where they decide a shape


def _binary(kind: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return a.apply(ops.Binary(kind), b)

    return method


class Term(ops.Spec):
    """A value of the graph that `formula` is building. Two terms of one symbol have separate gradients."""

    __slots__ = ("formula", "symbol")

    def __init__(self, formula: "Formula", symbol: Value, spec: ops.Spec) -> None:
        super().__init__(spec.shape, spec.dtype, spec.value)
        self.formula, self.symbol = formula, symbol

    def apply(self, op: ops.Op, *operands: Any) -> Any:
        """The result, or a tuple of several. An operand is a term, None, an array or a sequence of integers."""
        results = self.formula.apply(op, [self, *operands])
        return results[0] if len(results) == 1 else results

    def like(self, number: Any) -> "Term":
        return number if isinstance(number, Term) else self.formula.constant(np.array(number, self.dtype))

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __pow__, __lt__, __gt__, equals = _binary("pow"), _binary("less"), _binary("greater"), _binary("equal")

    def __neg__(self) -> "Term":
        return self * -1

    def unary(self, kind: str) -> "Term":
        return self.apply(ops.Unary(kind))

    def where(self, condition: "Term", otherwise: Any = 0) -> "Term":
        return condition.apply(ops.Where(), self, self.like(otherwise))

    def reshape(self, *shape: int) -> "Term":
        return self if shape == self.shape else self.apply(ops.Reshape(allow_zero=True), shape)

    def along(self, axis: int, rank: int) -> "Term":
        """A vector, shaped to broadcast along `axis`."""
        return self.reshape(*self.shape, *(1,) * (rank - axis - 1))

    def permute(self, *order: int) -> "Term":
        return self if order == tuple(sorted(order)) else self.apply(ops.Transpose(order))

    def expand(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self.apply(ops.Expand(), shape)

    def full(self, number: float, shape: Shape | None = None) -> "Term":
        return self.like(number).expand(self.shape if shape is None else shape)

    def sum(self, axes: Iterable[int], keepdims: bool = True) -> "Term":
        return self.apply(ops.Reduce("sum", keepdims), listed) if (listed := tuple(axes)) else self

    def summed_to(self, shape: Shape) -> "Term":
        """Undo a broadcast from `shape`."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.sum(axis for axis, size in enumerate(padded) if size != self.shape[axis]).reshape(*shape)

    def through(self, function: Callable[..., "Term"], *inputs: Any) -> list["Term | None"]:
        """The gradients of `inputs`, if this term is the gradient of `function(*inputs)`."""
        formula, own = self.formula, [x and x.alias() for x in inputs]
        first = len(formula.steps)
        return formula.gradients({function(*own): self}, own, first)

    def with_gradient(self, op: ops.Op, *inputs: "Term | None") -> "Term":
        """This term, whose gradient goes back as if `op` had made it from `inputs`. No graph keeps that node."""
        formula, result = self.formula, self.alias()
        formula.steps.append(Step(Node(op, (), (), formula.name, formula.device), list(inputs), (result,)))
        return result

    def alias(self) -> "Term":
        return Term(self.formula, self.symbol, self)


class Step(NamedTuple):
    node: Node
    inputs: list[Any]
    outputs: tuple[Term, ...]


class Formula:
    """A graph that grows by one operator at a time."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.name = ""  # of the nodes being added
        self.device: str | None = None

    def input(self, name: str, spec: ops.Spec) -> Term:
        return Term(self, Value(name), spec)

    def constant(self, array: np.ndarray) -> Term:
        return Term(self, constant(array), ops.Spec.of(array))

    def apply(self, op: ops.Op, operands: Sequence[Any]) -> tuple[Term, ...]:
        inputs = [self._term(x, index in op.static_inputs) for index, x in enumerate(operands)]
        if op.data_dependent:
            raise UnsupportedError("a graph whose shapes depend on its data cannot be trained")
        specs = infer(op, inputs)
        if all(x is None or x.value is not None for x in inputs) and all(x.nbytes <= MOST_FOLDED for x in specs):
            specs = tuple(map(ops.Spec.of, evaluate(op, [x and x.value for x in inputs])))
        outputs = tuple(self.input(self.name, spec) for spec in specs)
        node = Node(op, tuple(x and x.symbol for x in inputs), tuple(y.symbol for y in outputs), self.name, self.device)
        self.steps.append(Step(node, inputs, outputs))
        return outputs

    def _term(self, x: Any, static: bool) -> Any:
        if not isinstance(x, Term):
            return None if x is None else self.constant(x if isinstance(x, np.ndarray) else np.array(x, INT64))
        if not static or x.symbol.storage:
            return x
        if x.value is None:
            raise UnsupportedError("a graph whose shapes depend on its data cannot be trained")
        return self.constant(x.value)

    def dependents(self, sources: Iterable[Term | None], first: int = 0) -> set[Term]:
        """The float terms that the steps from `first` on compute from `sources`, and those themselves."""
        found = {x for x in sources if x and x.dtype.kind == "f"}
        for step in self.steps[first:]:
            if not found.isdisjoint(step.inputs):
                found.update(y for y in step.outputs if y.dtype.kind == "f")
        return found

    def gradients(self, seeds: Mapping[Term, Term], sources: Sequence[Term | None], first: int = 0) -> list[Any]:
        """Propagate `seeds`, the gradients of some terms, back through the steps from `first` on."""
        active, totals = self.dependents(sources, first), dict(seeds)
        outer_name, outer_device = self.name, self.device
        for node, inputs, outputs in reversed(self.steps[first:]):
            if not any(y in totals and y in active for y in outputs):
                continue
            self.name = outer_name or f"{node.name or node.op.label} backward"
            self.device = node.device
            dys = tuple(totals.get(y) or y.full(0) for y in outputs)
            try:
                found = node.op.gradient(*((dys[0], outputs[0]) if len(outputs) == 1 else (dys, outputs)), *inputs)
                if not active.isdisjoint(inputs[len(found) :]):
                    raise UnsupportedError(f"only the first {len(found)} of its inputs can have a gradient")
            except Error as error:
                raise located(error, node) from None
            for x, dx in zip(inputs, found):
                if dx is not None and x in active:
                    totals[x] = totals[x] + dx if x in totals else dx
        self.name, self.device = outer_name, outer_device
        return [totals.get(x) if x in active else None for x in sources]
