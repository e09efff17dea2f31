"""The derivatives of the elementwise functions that have no gradient operator of their own."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from .base import Term


def _elu(x: Term, alpha: float) -> Term:
    return x.like(1).where(x > 0, alpha * x.unary("exp"))


def _gelu_tanh(x: Term) -> Term:
    gate = (sqrt(2 / pi) * (x + 0.044715 * x * x * x)).unary("tanh")
    return 0.5 * (1 + gate + x * (1 - gate * gate) * sqrt(2 / pi) * (1 + 3 * 0.044715 * x * x))


def _mish(x: Term) -> Term:
    gate = x.unary("softplus").unary("tanh")
    return gate + x * x.unary("sigmoid") * (1 - gate * gate)


# Each takes x, the result y, alpha and beta.
DERIVATIVES: dict[str, Callable[[Term, Term, float, float], Any]] = {
    "affine": lambda x, y, a, b: a,
    "neg": lambda x, y, a, b: -1,
    "abs": lambda x, y, a, b: x.unary("sign"),
    "thresholded_relu": lambda x, y, a, b: x.like(1).where(x > a),
    "shrink": lambda x, y, a, b: x.like(1).where(x.unary("abs") > a),
    "elu": lambda x, y, a, b: _elu(x, a),
    "selu": lambda x, y, a, b: b * _elu(x, a),
    "celu": lambda x, y, a, b: x.like(1).where(x > 0, (x / a).unary("exp")),
    "gelu_tanh": lambda x, y, a, b: _gelu_tanh(x),
    "erf": lambda x, y, a, b: 2 / sqrt(pi) * (-x * x).unary("exp"),
    "mish": lambda x, y, a, b: _mish(x),
    "softplus": lambda x, y, a, b: x.unary("sigmoid"),
    "softsign": lambda x, y, a, b: (1 + x.unary("abs")) ** -2,
    "scaled_tanh": lambda x, y, a, b: a * b * (1 - (b * x).unary("tanh") ** 2),
    "exp": lambda x, y, a, b: y,
    "expm1": lambda x, y, a, b: y + 1,
    "log": lambda x, y, a, b: 1 / x,
    "log1p": lambda x, y, a, b: 1 / (1 + x),
    "sqrt": lambda x, y, a, b: 0.5 / y,
    "reciprocal": lambda x, y, a, b: -y * y,
    "sin": lambda x, y, a, b: x.unary("cos"),
    "cos": lambda x, y, a, b: -x.unary("sin"),
    "tan": lambda x, y, a, b: 1 + y * y,
    "sinh": lambda x, y, a, b: x.unary("cosh"),
    "cosh": lambda x, y, a, b: x.unary("sinh"),
    "asin": lambda x, y, a, b: (1 - x * x) ** -0.5,
    "acos": lambda x, y, a, b: -((1 - x * x) ** -0.5),
    "atan": lambda x, y, a, b: 1 / (1 + x * x),
    "asinh": lambda x, y, a, b: (x * x + 1) ** -0.5,
    "acosh": lambda x, y, a, b: (x * x - 1) ** -0.5,
    "atanh": lambda x, y, a, b: 1 / (1 - x * x),
    **dict.fromkeys(("floor", "ceil", "round", "sign"), lambda x, y, a, b: 0),
}


def _shared(dy: Term, a_loses: Term, tie: Term) -> tuple[Term, Term]:
    da = dy.like(0).where(a_loses, (dy * 0.5).where(tie, dy))
    return da, dy - da


def _power(dy: Term, a: Term, b: Term) -> tuple[Term, Term]:
    if b.value is not None and b.value.size == 1 and b.value.item() == 2:
        by_base = 2 * a
    else:
        by_base = a.like(0).where(b.equals(0), b * a ** (b - 1))
    return dy * by_base, dy * a.like(0).where(a.equals(0), a**b * a.unary("log"))


def _whole(x: Term) -> Term:
    return x.unary("sign") * x.unary("abs").unary("floor")


# Each takes dy, a and b, and gives the gradients of a and b in the shape of dy.
PARTIALS: dict[str, Callable[[Term, Term, Term], tuple[Term, Term]]] = {
    "add": lambda dy, a, b: (dy, dy),
    "sub": lambda dy, a, b: (dy, -dy),
    "mul": lambda dy, a, b: (dy * b, dy * a),
    "div": lambda dy, a, b: (dy / b, -dy * (a / b / b)),
    "max": lambda dy, a, b: _shared(dy, a < b, a.equals(b)),
    "min": lambda dy, a, b: _shared(dy, a > b, a.equals(b)),
    "pow": _power,
    "prelu": lambda dy, x, slope: (dy.where(x > 0, dy * slope), dy.like(0).where(x > 0, dy * x)),
    "mod": lambda dy, a, b: (dy, -dy * (a / b).unary("floor")),
    "fmod": lambda dy, a, b: (dy, -dy * _whole(a / b)),
}
