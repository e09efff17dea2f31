"""Lowers operators that have no kernel of their own to a few that do."""

from math import prod
from typing import Any

from .. import ops
from ..ops import Binary, Spec, Unary
from .builder import Builder
from .elementwise import ARITHMETIC, combine, lower_arithmetic
from .layout import plain, reshaped
from .lowering import lowering_for, lowers
from .masks import COMPARISONS, compare
from .movement import transposed
from .tensors import Placed


def _apply(builder: Builder, op: ops.Op, *inputs: Any) -> Any:
    """None if an input is, or if the kernels cannot take these."""
    entry = lowering_for(op)
    return entry[0](builder, op, op.infer(*inputs), *inputs) if entry and all(inputs) else None


@lowers(Binary)
def lower_binary(builder: Builder, op: Binary, result: Spec, a: Placed, b: Placed) -> Placed | None:
    if op.kind in COMPARISONS:
        return compare(builder, op.kind, result, a, b)
    if op.kind == "pow":
        return _power(builder, a, b.item()) if b.value is not None and b.size == 1 and a.shape == result.shape else None
    return lower_arithmetic(builder, op, result, a, b) if op.kind in ARITHMETIC else None


def _power(builder: Builder, x: Placed | None, exponent: float) -> Placed | None:
    if x is None:
        return None
    if exponent in (-4, -3, -2, -1, -0.5):
        return _apply(builder, Unary("reciprocal"), _power(builder, x, -exponent))
    if exponent in (1, 2, 3, 4):
        y: Placed | None = x
        for _ in range(int(exponent) - 1):
            y = y and combine(builder, "mul", [y, x], x.shape)
        return y
    if exponent == 0.5:
        return _apply(builder, Unary("sqrt"), x)
    if not abs(exponent) <= 4 or exponent == 0:  # the logarithm's error grows with the exponent
        return None
    logarithm = _apply(builder, Unary("log"), x)
    return _apply(builder, Unary("exp"), _apply(builder, Unary("affine", exponent), logarithm))


@lowers(ops.LocalResponseNorm)
def lower_local_response_norm(builder: Builder, op: ops.LocalResponseNorm, result: Spec, x: Placed) -> Placed | None:
    x.exclusive = False  # it is read twice
    if (squares := _power(builder, x, 2)) is None:
        return None
    flat = reshaped(builder, squares, (*x.shape[:2], prod(x.shape[2:])))
    if (means := _apply(builder, op.pooling, transposed(builder, flat, (0, 2, 1)))) is None:
        return None
    factors = _power(builder, _apply(builder, Unary("affine", op.alpha, op.bias), means), -op.beta)
    factors = factors and reshaped(builder, transposed(builder, factors, (0, 2, 1)), x.shape)
    return _apply(builder, Binary("mul"), x, factors)


@lowers(ops.Tile)
def lower_tile(builder: Builder, op: ops.Tile, result: Spec, x: Placed, repeats: Placed) -> Placed:
    for axis, count in reversed(list(enumerate(repeats.ints()))):
        if count > 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            source = plain(builder, x)
            strides = (*source.strides[:axis], 0, *source.strides[axis:])
            x = reshaped(builder, source.view((*before, count, size, *after), strides), (*before, count * size, *after))
    return x


@lowers(ops.Einsum)
def lower_einsum(builder: Builder, op: ops.Einsum, result: Spec, *operands: Placed) -> Placed | None:
    """Two operands, in which every axis is shared or kept, make a stack of matrix products."""
    terms, arrow, kept = op.equation.partition("->")
    if len(operands) != 2 or not arrow or "." in op.equation:
        return None
    left, right = terms.split(",")
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape))
    stack, rows, columns = (
        [label for label in kept if (label in left, label in right) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )
    summed = [label for label in left if label in right and label not in kept]
    matrices = []
    for x, term, groups in zip(operands, (left, right), ((stack, rows, summed), (stack, summed, columns))):
        order = [label for group in groups for label in group]
        if sorted(order) != sorted(set(term)) or x.shape != tuple(map(sizes.get, term)) or len(order) != len(term):
            return None
        shape = tuple(prod(sizes[label] for label in group) for group in groups[not stack :])
        matrices.append(reshaped(builder, transposed(builder, x, tuple(map(term.index, order))), shape))
    if (product := _apply(builder, ops.MatMul(), *matrices)) is None:
        return None
    labels = stack + rows + columns
    product = reshaped(builder, product, tuple(sizes[label] for label in labels))
    return transposed(builder, product, tuple(map(labels.index, kept)))
