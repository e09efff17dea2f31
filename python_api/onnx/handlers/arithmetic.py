"""Elementwise operators, reductions and matrix products."""

from functools import partial, reduce

import numpy as np

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import FLOAT32, FLOAT64, check_choice
from ...engine.ops.elementwise import camel_case
from ...engine.ops.reduce import REDUCTIONS
from ..tensors import BFLOAT16, FLOAT16, working_dtype
from .registry import Input, Ints, handler, register_kinds
from .site import Site

PLAIN_UNARY = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "reciprocal", "sqrt", "exp", "expm1", "log", "erf", "not"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("sigmoid", "softplus", "softsign", "mish", "bitwise_not"),
)
PLAIN_BINARY = (
    *("add", "sub", "mul", "div", "pow", "equal", "less", "greater", "and", "or", "xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)


def _unary(kind: str, site: Site, x: Value) -> Value:
    return site.unary(kind, x)


def _binary(kind: str, site: Site, a: Value, b: Value) -> Value:
    return site.binary(kind, a, b)


def _chain(kind: str, site: Site, first: Value, *others: Value) -> Value:
    return reduce(partial(site.binary, kind), others, first)


def _reduce(
    kind: str,
    site: Site,
    x: Value,
    given: Input = None,
    *,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    return site.emit(ops.Reduce(kind, bool(keepdims), bool(noop_with_empty_axes)), x, site.operand(given, axes))


def _arg_reduce(
    kind: str, site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    return site.emit(ops.ArgReduce(kind, axis, bool(keepdims), bool(select_last_index), skips_nan=True), x)


register_kinds(_unary, {camel_case(kind): kind for kind in PLAIN_UNARY} | {"IsNaN": "is_nan", "Log1p": "log1p"})
register_kinds(_binary, {camel_case(kind): kind for kind in PLAIN_BINARY})
register_kinds(_binary, {"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal", "PRelu": "prelu"})
register_kinds(_chain, {"Sum": "add", "Max": "max", "Min": "min"})
register_kinds(_reduce, {f"Reduce{camel_case(kind)}": kind for kind in REDUCTIONS})
register_kinds(_arg_reduce, {"ArgMax": "max", "ArgMin": "min"})


@handler
def Relu(site: Site, x: Value) -> Value:
    return site.emit(ops.RELU, x)


@handler
def Clip(
    site: Site, x: Value, low: Input = None, high: Input = None, *, min: float | None = None, max: float | None = None
) -> Value:
    if (dtype := site.dtype(x)).kind == "f":  # a bound that is left out is the largest finite value
        limit = float(np.finfo(dtype).max)
        low = low or site.number(-limit if min is None else min, x)
        high = high or site.number(limit if max is None else max, x)
        if (lowest := site.scalar(low)) is not None and (highest := site.scalar(high)) is not None:
            return site.unary("clip", x, lowest, highest)
    for kind, bound in (("max", low), ("min", high)):
        x = site.binary(kind, x, site.reshape(bound, ())) if bound else x
    return x


@handler
def LeakyRelu(site: Site, x: Value, *, alpha: float = 0.01) -> Value:
    return site.unary("leaky_relu", x, alpha)


@handler
def ThresholdedRelu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return site.unary("thresholded_relu", x, alpha)


@handler
def Elu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return site.unary("elu", x, alpha)


@handler
def Celu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return site.unary("celu", x, alpha)


@handler
def Selu(site: Site, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return site.unary("selu", x, alpha, gamma)


@handler
def Shrink(site: Site, x: Value, *, lambd: float = 0.5, bias: float = 0.0) -> Value:
    return site.unary("shrink", x, lambd, bias)


@handler
def HardSigmoid(site: Site, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return site.unary("hard_sigmoid", x, alpha, beta)


@handler
def HardSwish(site: Site, x: Value) -> Value:
    return site.unary("hard_swish", x, 1 / 6, 0.5)


@handler
def Swish(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return site.unary("silu", x)
    return site.binary("mul", x, site.unary("sigmoid", site.binary("mul", x, alpha)))


@handler
def Gelu(site: Site, x: Value, *, approximate: str = "none") -> Value:
    check_choice("approximate", approximate, ("none", "tanh"))
    return site.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@handler
def SwiGLU(site: Site, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return site.binary("mul", Swish(site, gate, alpha=alpha), x)


@handler
def GeGLU(site: Site, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return site.binary("mul", Gelu(site, gate, approximate=approximate), x)


@handler
def IsInf(site: Site, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return site.unary("is_inf", x, detect_negative, detect_positive)


@handler
def Mod(site: Site, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return site.binary("fmod" if fmod else "mod", a, b)


@handler
def BitShift(site: Site, a: Value, b: Value, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return site.binary(f"{direction.lower()}_shift", a, b)


@handler
def Mean(site: Site, first: Value, *others: Value) -> Value:
    return site.binary("div", _chain("add", site, first, *others), 1 + len(others))


@handler
def Where(site: Site, condition: Value, a: Value, b: Value) -> Value:
    return site.emit(ops.Where(), condition, a, b)


@handler
def Cast(site: Site, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if to == FLOAT16:  # it rounds, though the result is held in float32
        return x if site.is_half(x) else site.cast(site.cast(x, np.dtype(np.float16)), FLOAT32)
    return _convert(site, _round_to_bfloat16(site, x) if to == BFLOAT16 else x, working_dtype(to))


def _convert(site: Site, x: Value, dtype: np.dtype) -> Value:
    """Unlike `site.cast`, it gives a float16 value that becomes float32 a node, after which it is no longer half."""
    return site.emit(ops.Cast(dtype), x) if site.is_half(x) else site.cast(x, dtype)


def _round_to_bfloat16(site: Site, x: Value) -> Value:
    """Veltkamp's splitting in float64, which keeps 53 - 45 significant bits. NumPy has no bfloat16."""
    x = site.cast(site.cast(x, FLOAT32), FLOAT64)
    scaled = site.binary("mul", x, 2.0**45 + 1)
    rounded = site.binary("sub", scaled, site.binary("sub", scaled, x))
    return site.emit(ops.Where(), site.unary("is_nan", rounded), x, rounded)  # which an infinity gives


@handler
def CastLike(site: Site, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return Cast(site, x, to=FLOAT16) if site.is_half(like) else _convert(site, x, site.dtype(like))


@handler
def CumSum(site: Site, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return site.emit(ops.CumSum(bool(exclusive), bool(reverse)), x, axis)


@handler
def MatMul(site: Site, a: Value, b: Value) -> Value:
    return site.emit(ops.MatMul(), a, b)


@handler
def Det(site: Site, x: Value) -> Value:
    return site.emit(ops.Determinant(), x)


@handler
def Einsum(site: Site, first: Value, *others: Value, equation: str) -> Value:
    return site.emit(ops.Einsum(equation.replace(" ", "")), first, *others)


@handler
def Gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Input = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if site.dtype(a).kind != "f" and (alpha % 1 or beta % 1):
        raise UnsupportedError(f"integer matrices need whole factors, got {alpha} and {beta}")
    rank = site.outline(a).rank or 2
    x = site.transpose(a, *range(rank - 2), rank - 1, rank - 2) if transA and rank > 1 else a
    weight = b if transB else site.transpose(b, 1, 0)
    if c and beta != 1:
        c = site.binary("mul", c, beta) if beta else None
    features = site.outline(weight).size(0)
    if c and alpha == 1 and features and site.outline(c).shape == (features,):
        return site.emit(ops.Linear(), x, weight, c)
    y = site.emit(ops.Linear(), x, weight)
    y = y if alpha == 1 else site.binary("mul", y, alpha)
    return site.binary("add", y, c) if c else y
