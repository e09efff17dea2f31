"""Activations that exporters spell out.

Most are a polynomial in x and one gate, a function of another polynomial in x. Comparing coefficients
finds them in whatever order their sums and products were written.
"""

from collections.abc import Iterator, Mapping
from math import inf, isclose, isfinite, pi, sqrt

from ... import ops
from ...ir import Node, Value
from .rewriter import Rewriter, either_order

Polynomial = dict[tuple[int, int], float]  # (power of x, power of the gate) -> coefficient
ONE, X, GATE, X_GATE = (0, 0), (1, 0), (0, 1), (1, 1)

GATE_DEPTH = 3  # the most nodes between an idiom's result and its gate
POLYNOMIAL_DEPTH = 5
HIGHEST_POWER = 3
TOLERANCE = 1e-5  # exporters round constants, such as 1/6 to 0.166667

# The gate's kind -> its argument, the whole expression, and the operator that they make.
SMOOTH_GATES: dict[str, tuple[Polynomial, Polynomial, str]] = {
    "sigmoid": ({X: 1}, {X_GATE: 1}, "silu"),
    "erf": ({X: sqrt(0.5)}, {X: 0.5, X_GATE: 0.5}, "gelu"),
    "tanh": ({X: sqrt(2 / pi), (3, 0): 0.044715 * sqrt(2 / pi)}, {X: 0.5, X_GATE: 0.5}, "gelu_tanh"),
}
GATES = (*SMOOTH_GATES, "clip", "hard_sigmoid")


def simpler_binary(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    """A square, a PRelu with one slope, or a maximum or minimum with a scalar."""
    if op.kind == "pow" and rewriter.scalar(b, a) == 2:
        return rewriter.emit(ops.Binary("mul"), a, a)
    if op.kind == "prelu" and (slope := rewriter.scalar(b, a)) is not None:
        return rewriter.emit(ops.Unary("leaky_relu", slope), a)
    for x, other in either_order(a, b) if op.kind in ("max", "min") else ():
        if (bound := rewriter.scalar(other, x)) is not None:
            low, high = (bound, inf) if op.kind == "max" else (-inf, bound)
            inner = rewriter.source(x, ops.Unary, "clip")
            if inner and max(low, inner.op.alpha) <= min(high, inner.op.beta):
                x, low, high = inner.inputs[0], max(low, inner.op.alpha), min(high, inner.op.beta)
            return rewriter.emit(ops.Unary("clip", low, high), x)
    return None


def scalar_arithmetic(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    """A run of products and sums with scalars, as one affine map."""
    for x, other in either_order(a, b) if op.kind in ("add", "mul") else ():
        if (number := rewriter.scalar(other, x)) is None:
            continue
        scale, shift = (number, 0.0) if op.kind == "mul" else (1.0, number)
        if (inner := rewriter.source(x, ops.Unary, "affine")) and rewriter.uses[x] == 1 and not inner.op.beta:
            x, scale = inner.inputs[0], scale * inner.op.alpha
        if 1e-30 < abs(scale) < 1e30 and abs(shift) < 1e30:
            return rewriter.emit(ops.Unary("affine", scale, shift), x)
    return None


def gated(rewriter: Rewriter, op: ops.Binary, a: Value, b: Value) -> Value | None:
    """SiLU, GELU, Mish, hard swish and hard sigmoid."""
    if op.kind not in ("mul", "div", "add"):
        return None
    nearby = list(dict.fromkeys([*_terms(rewriter, a, GATE_DEPTH - 1), *_terms(rewriter, b, GATE_DEPTH - 1)]))
    for value in nearby:
        if not (gate := rewriter.source(value, ops.Unary)) or gate.op.kind not in GATES:
            continue
        for x in (*nearby, *reversed(list(_terms(rewriter, gate.inputs[0], 1)))):
            whole = None if x is value else _combine(rewriter, op.kind, a, b, {x: X, value: GATE}, GATE_DEPTH)
            if whole and (activation := _activation(rewriter, gate, x, whole)):
                return rewriter.emit(activation, x)
    return None


def _activation(rewriter: Rewriter, gate: Node, x: Value, whole: Polynomial) -> ops.Unary | None:
    function, argument = gate.op, gate.inputs[0]
    assert isinstance(function, ops.Unary) and argument
    if function.kind == "tanh" and (softplus := rewriter.source(argument, ops.Unary, "softplus")):
        return ops.Unary("mish") if softplus.inputs[0] is x and _close(whole, {X_GATE: 1}) else None
    if not (inner := _expand(rewriter, argument, {x: X}, POLYNOMIAL_DEPTH)):
        return None
    if function.kind in SMOOTH_GATES:
        expected_inner, expected_whole, kind = SMOOTH_GATES[function.kind]
        return ops.Unary(kind) if _close(inner, expected_inner) and _close(whole, expected_whole) else None
    if inner.keys() - {ONE} != {X}:
        return None
    # The gate is height * clip(slope * x + offset, 0, 1).
    if function.kind == "hard_sigmoid":
        height, slope, offset = 1.0, function.alpha * inner[X], function.alpha * inner.get(ONE, 0) + function.beta
    elif function.alpha == 0 < function.beta < inf and inner.get(ONE):  # clip(x, 0, n) / n must stay a division
        height, slope, offset = function.beta, inner[X] / function.beta, inner.get(ONE, 0) / function.beta
    else:
        return None
    for term, kind in ((X_GATE, "hard_swish"), (GATE, "hard_sigmoid")):
        if _close(whole, {term: 1 / height}) and isfinite(slope + offset):
            return ops.Unary(kind, slope, offset)
    return None


def _terms(rewriter: Rewriter, value: Value, depth: int) -> Iterator[Value]:
    """`value`, and what it is computed from by up to `depth` steps of arithmetic."""
    if not value.storage:
        yield value
        if depth and (node := rewriter.source(value, ops.Binary)):
            for operand in node.inputs:
                yield from _terms(rewriter, operand, depth - 1)


def _expand(
    rewriter: Rewriter, value: Value, symbols: Mapping[Value, tuple[int, int]], depth: int
) -> Polynomial | None:
    if value in symbols:
        return {symbols[value]: 1.0}
    node = rewriter.source(value, ops.Binary)
    return _combine(rewriter, node.op.kind, node.inputs[0], node.inputs[1], symbols, depth) if node and depth else None


def _combine(
    rewriter: Rewriter, kind: str, a: Value, b: Value, symbols: Mapping[Value, tuple[int, int]], depth: int
) -> Polynomial | None:
    left, right = (
        _expand(rewriter, value, symbols, depth - 1)
        if (number := rewriter.scalar(value, other)) is None
        else {ONE: number}
        for value, other in either_order(a, b)
    )
    if not left or not right:
        return None
    if kind == "add":
        return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
    if kind == "div" and right.keys() == {ONE} and right[ONE]:
        return _product(left, {ONE: 1 / right[ONE]})
    if kind == "pow" and right == {ONE: 3}:
        return _product(left, _product(left, left) or {})
    return _product(left, right) if kind == "mul" else None


def _product(left: Polynomial, right: Polynomial) -> Polynomial | None:
    result: Polynomial = {}
    for (i, j), p in left.items():
        for (k, m), q in right.items():
            result[i + k, j + m] = result.get((i + k, j + m), 0) + p * q
    return result if result and max(map(sum, result)) <= HIGHEST_POWER else None


def _close(found: Polynomial, expected: Polynomial) -> bool:
    return found.keys() == expected.keys() and all(isclose(found[t], expected[t], rel_tol=TOLERANCE) for t in found)
