"""Operators that work element by element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError, DTypeError
from .base import ANY_TYPE, BOOL, NUMBERS, Array, Gradients, Op, Spec, Term, broadcast, check_choice, check_types
from .slopes import DERIVATIVES, PARTIALS


class Function(NamedTuple):
    compute: Callable[..., Array]
    types: str = "f"  # the NumPy kinds it takes
    boolean: bool = False  # whether it gives booleans instead of the input's type


def _clip(xp: Any, x: Array, low: float, high: float) -> Array:
    if x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    return xp.minimum(xp.maximum(x, low), high)


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _erf(xp: Any, x: Array) -> Array:
    if xp is not np:
        return xp.erf(x).astype(x.dtype, copy=False)
    # A generator lets signal handlers and other threads run, which np.vectorize does not.
    return np.fromiter((math.erf(value) for value in x.flat), x.dtype, x.size).reshape(x.shape)


def _elu(xp: Any, x: Array, alpha: float) -> Array:
    return xp.where(x > 0, x, alpha * xp.expm1(x))


def _gelu_tanh(xp: Any, x: Array) -> Array:
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _numpy_unary(name: str, types: str = "f", boolean: bool = False) -> Function:
    return Function(lambda xp, x, a, b: getattr(xp, name)(x), types, boolean)


# Each takes the array module, x, alpha and beta.
UNARY = {
    "clip": Function(_clip, NUMBERS),
    "affine": Function(lambda xp, x, a, b: a * x + b),
    "leaky_relu": Function(lambda xp, x, a, b: xp.where(x < 0, a * x, x)),
    "thresholded_relu": Function(lambda xp, x, a, b: xp.where(x > a, x, 0)),
    "elu": Function(lambda xp, x, a, b: _elu(xp, x, a)),
    "selu": Function(lambda xp, x, a, b: b * _elu(xp, x, a)),
    "celu": Function(lambda xp, x, a, b: xp.where(x > 0, x, a * xp.expm1(x / a))),
    "shrink": Function(lambda xp, x, a, b: xp.where(x < -a, x + b, xp.where(x > a, x - b, 0))),
    "sigmoid": Function(lambda xp, x, a, b: _sigmoid(xp, x)),
    "silu": Function(lambda xp, x, a, b: x * _sigmoid(xp, x)),
    "hard_sigmoid": Function(lambda xp, x, a, b: _clip(xp, a * x + b, 0, 1)),
    "hard_swish": Function(lambda xp, x, a, b: x * _clip(xp, a * x + b, 0, 1)),
    "gelu": Function(lambda xp, x, a, b: 0.5 * x * (1 + _erf(xp, x * math.sqrt(0.5)))),
    "gelu_tanh": Function(lambda xp, x, a, b: _gelu_tanh(xp, x)),
    "erf": Function(lambda xp, x, a, b: _erf(xp, x)),
    "mish": Function(lambda xp, x, a, b: x * xp.tanh(xp.logaddexp(x, 0))),
    "softplus": Function(lambda xp, x, a, b: xp.logaddexp(x, 0)),
    "softsign": Function(lambda xp, x, a, b: x / (1 + xp.abs(x))),
    "scaled_tanh": Function(lambda xp, x, a, b: a * xp.tanh(b * x)),
    **{name: _numpy_unary(name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "reciprocal", "floor", "ceil")},
    **{name: _numpy_unary(name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": _numpy_unary(f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "round": _numpy_unary("rint"),
    "abs": _numpy_unary("abs", NUMBERS),
    "neg": _numpy_unary("negative", NUMBERS),
    "sign": _numpy_unary("sign", NUMBERS),
    "not": _numpy_unary("logical_not", "b"),
    "bitwise_not": _numpy_unary("invert", "iu"),
    "is_nan": _numpy_unary("isnan", boolean=True),
    # alpha and beta say whether negative and positive infinity count
    "is_inf": Function(lambda xp, x, a, b: xp.isinf(x) & xp.where(x < 0, bool(a), bool(b)), boolean=True),
}


def _divide(xp: Any, a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - xp.fmod(a, b)) // b


def _modulo(xp: Any, a: Array, b: Array) -> Array:
    if xp is np or a.dtype.kind != "f":
        return xp.mod(a, b)
    rest = xp.fmod(a, b)  # CuPy's mod divides, which loses large quotients and infinite divisors
    return xp.copysign(xp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest), b)


def _power(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return xp.power(a, b.astype(a.dtype))
    exact = b.dtype.kind != "f" and not (b < 0).any()
    return xp.power(a, b.astype(a.dtype if exact else np.float64)).astype(a.dtype)


def _numpy_binary(name: str, types: str = NUMBERS, boolean: bool = False) -> Function:
    return Function(lambda xp, a, b: getattr(xp, name)(a, b), types, boolean)


BINARY = {
    "add": _numpy_binary("add"),
    "sub": _numpy_binary("subtract"),
    "mul": _numpy_binary("multiply"),
    "div": Function(_divide, NUMBERS),
    "max": _numpy_binary("maximum"),
    "min": _numpy_binary("minimum"),
    "pow": Function(_power, NUMBERS),
    "prelu": Function(lambda xp, x, slope: xp.where(x < 0, slope * x, x), NUMBERS),
    "mod": Function(_modulo, NUMBERS),
    "fmod": _numpy_binary("fmod"),
    "equal": _numpy_binary("equal", ANY_TYPE, boolean=True),
    **{name: _numpy_binary(name, boolean=True) for name in ("less", "less_equal", "greater", "greater_equal")},
    **{name: _numpy_binary(f"logical_{name}", "b") for name in ("and", "or", "xor")},
    **{name: _numpy_binary(name, "iu") for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: _numpy_binary(name, "iu") for name in ("left_shift", "right_shift")},
}


def camel_case(kind: str) -> str:
    return kind.title().replace("_", "")


class Unary(Op):
    """A function of `UNARY`. For "clip", alpha and beta are the lower and upper bound."""

    kind: str
    alpha: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        check_choice("the function", self.kind, UNARY)
        for name in ("alpha", "beta"):  # a NumPy scalar would widen the result
            object.__setattr__(self, name, float(getattr(self, name)))
        if math.isnan(self.alpha) or math.isnan(self.beta):
            raise ArgumentError(f"the parameters of {self.kind} must be numbers, got {self.alpha} and {self.beta}")

    def infer(self, x: Spec) -> Spec:
        function = UNARY[self.kind]
        check_types(function.types, x)
        return Spec(x.shape, BOOL if function.boolean else x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        return UNARY[self.kind].compute(xp, x, self.alpha, self.beta)

    @property
    def label(self) -> str:
        return "Relu" if self == RELU else camel_case(self.kind)

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        from .backward import FROM_RESULT, SLOPES, UnaryGradient  # which is built on this module

        if self.kind in SLOPES:
            return (dy.apply(UnaryGradient(self), y if self.kind in FROM_RESULT else x),)
        return (dy * DERIVATIVES[self.kind](x, y, self.alpha, self.beta),)


RELU = Unary("clip", 0, math.inf)


class Binary(Op):
    """A function of `BINARY`, with broadcasting. The operands share a type, except that an exponent may have any."""

    kind: str

    def __post_init__(self) -> None:
        check_choice("the function", self.kind, BINARY)

    def infer(self, a: Spec, b: Spec) -> Spec:
        function = BINARY[self.kind]
        check_types(function.types, a, None if self.kind == "pow" else b)
        return Spec(broadcast(a.shape, b.shape), BOOL if function.boolean else a.dtype)

    def reference(self, xp: Any, a: Array, b: Array) -> Array:
        return BINARY[self.kind].compute(xp, a, b)

    @property
    def label(self) -> str:
        return camel_case(self.kind)

    def gradient(self, dy: Term, y: Term, a: Term, b: Term) -> Gradients:
        da, db = PARTIALS[self.kind](dy, a, b if b.dtype == a.dtype else b.apply(Cast(a.dtype)))
        return da.summed_to(a.shape), db.summed_to(b.shape)


class Cast(Op):
    dtype: np.dtype

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.dtype.kind not in ANY_TYPE:
            raise DTypeError(f"cannot cast to {self.dtype}")

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, self.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        return x.astype(self.dtype, copy=False)

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        return (dy if x.dtype == self.dtype else dy.apply(Cast(x.dtype)),)


class Where(Op):
    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        check_types("b", condition)
        check_types(ANY_TYPE, a, b)
        return Spec(broadcast(broadcast(a.shape, b.shape), condition.shape), a.dtype)

    def reference(self, xp: Any, condition: Array, a: Array, b: Array) -> Array:
        return xp.where(condition, a, b)

    def gradient(self, dy: Term, y: Term, condition: Term, a: Term, b: Term) -> Gradients:
        return None, dy.where(condition).summed_to(a.shape), dy.like(0).where(condition, dy).summed_to(b.shape)
