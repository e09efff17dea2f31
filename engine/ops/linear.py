"""Matrix products."""

import re
from math import prod
from typing import Any

from ..errors import ArgumentError, ShapeError
from .base import (
    NUMBERS,
    Array,
    Gradients,
    Op,
    Shape,
    Spec,
    Term,
    broadcast,
    check_least_rank,
    check_shape,
    check_types,
    checked_shape,
)


class Linear(Op):
    """x [..., in], weight [out, in] and an optional bias [out]."""

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        check_types(NUMBERS, x, weight, bias)
        if len(weight.shape) != 2:
            raise ShapeError(f"expected weights with 2 axes, got shape {weight.shape}")
        if x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(f"expected {weight.shape[1]} features on the last axis, got an input of shape {x.shape}")
        check_shape("a bias", bias, weight.shape[:1])
        return Spec((*x.shape[:-1], weight.shape[0]), x.dtype)

    def reference(self, xp: Any, x: Array, weight: Array, bias: Array = None) -> Array:
        y = xp.einsum("...i,oi->...o", x, weight)
        return y if bias is None else y + bias

    def gradient(self, dy: Term, y: Term, x: Term, weight: Term, bias: Term = None) -> Gradients:
        rows = prod(x.shape[:-1])
        dy = dy.reshape(rows, weight.shape[0])
        dw = dy.permute(1, 0).apply(MatMul(), x.reshape(rows, weight.shape[1]))
        return dy.apply(MatMul(), weight).reshape(*x.shape), dw, bias and dy.sum([0], keepdims=False)


class MatMul(Op):
    """As numpy.matmul: leading axes broadcast, and an operand with one axis is a vector."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        check_types(NUMBERS, a, b)
        check_least_rank(a, 1)
        check_least_rank(b, 1)
        if a.shape[-1] != b.shape[-2:][0]:
            raise ShapeError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
        return Spec(broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[-2:][1:], a.dtype)

    def reference(self, xp: Any, a: Array, b: Array) -> Array:
        rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
        return xp.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)

    def gradient(self, dy: Term, y: Term, a: Term, b: Term) -> Gradients:
        left = a if len(a.shape) > 1 else a.reshape(1, *a.shape)
        right = b if len(b.shape) > 1 else b.reshape(*b.shape, 1)
        dy = dy.reshape(*self.infer(left, right).shape)
        da, db = dy.apply(self, _flipped(right)), _flipped(left).apply(self, dy)
        return da.summed_to(left.shape).reshape(*a.shape), db.summed_to(right.shape).reshape(*b.shape)


TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class Einsum(Op):
    equation: str  # without spaces

    def __post_init__(self) -> None:
        terms = self.equation.replace("->", ",", 1).split(",")
        if len(self.equation) > 256 or not all(re.fullmatch(TERM, term) for term in terms):
            raise ArgumentError(f"{self.equation[:256]!r} is not an einsum equation")

    def infer(self, *operands: Spec) -> Spec:
        check_types(NUMBERS, *operands)
        left, arrow, result = self.equation.partition("->")
        terms = left.replace("...", "*").split(",")
        if len(terms) != len(operands):
            raise ShapeError(f"{self.equation!r} needs {len(terms)} operands, got {len(operands)}")
        sizes: dict[str, Shape] = {"*": ()}
        for term, operand in zip(terms, operands):
            rest, own = operand.shape, dict[str, Shape]()
            spare = len(rest) - len(term.replace("*", ""))
            if spare < 0 or (spare and "*" not in term):
                raise ShapeError(f"a term of {self.equation!r} does not fit shape {operand.shape}")
            for label in term:
                count = spare if label == "*" else 1
                if own.setdefault(label, rest[:count]) != rest[:count]:
                    raise ShapeError(f"the diagonal in {self.equation!r} needs equal sizes, got {operand.shape}")
                sizes[label], rest = broadcast(sizes.get(label, ()), rest[:count]), rest[count:]
        labels = result.replace("...", "*") if arrow else sorted(key for key in sizes if left.count(key) < 2)
        if len(set(labels)) < len(labels) or set(labels) - sizes.keys() or (sizes["*"] and "*" not in labels):
            raise ShapeError(f"the result of {self.equation!r} does not fit its operands")
        return Spec(checked_shape(size for label in labels for size in sizes[label]), operands[0].dtype)

    def reference(self, xp: Any, *operands: Array) -> Array:
        return xp.einsum(self.equation, *operands)

    def gradient(self, dy: Term, y: Term, *operands: Term) -> Gradients:
        """Of an equation that names its result, takes no diagonal, and has any ellipsis first in every term."""
        left, arrow, result = self.equation.partition("->")
        terms, gradients = left.split(","), []
        for index, (term, x) in enumerate(zip(terms, operands)):
            labels, others = term.replace("...", "*"), ",".join([result, *terms[:index], *terms[index + 1 :]])
            if not arrow or len(set(labels)) < len(labels) or ("..." in self.equation and labels[:1] != "*"):
                return super().gradient()
            factors = [*operands[:index], *operands[index + 1 :]]
            if set(term) - set(others):  # axes that only this operand has
                others, factors = f"{others},{term}", [*factors, x.full(1)]
            whole = dy.apply(Einsum(f"{others}->{term}"), *factors)
            gradients.append(whole.expand(broadcast(whole.shape, x.shape)).summed_to(x.shape))
        return tuple(gradients)


def _flipped(matrices: Term) -> Term:
    *leading, rows, columns = range(len(matrices.shape))
    return matrices.permute(*leading, columns, rows)
