"""Elementwise operators, reductions and matrix products."""

from math import inf

import numpy as np

from ...engine import ops
from ...engine.ir import Value
from ...engine.ops.base import INT64
from ...engine.ops.elementwise import camel_case
from .speller import Input, Speller, spells

# The attributes that take a function's alpha and beta.
PARAMETERS = {
    **dict.fromkeys(("leaky_relu", "thresholded_relu", "elu", "celu"), ("alpha",)),
    "selu": ("alpha", "gamma"),
    "shrink": ("lambd", "bias"),
    "hard_sigmoid": ("alpha", "beta"),
}
NAMES = {"is_nan": "IsNaN", "less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "prelu": "PRelu"}


@spells(ops.Unary)
def _unary(onnx: Speller, op: ops.Unary, x: Value) -> Value:
    match op.kind:
        case "clip":
            return _clip(onnx, op, x)
        case "affine":
            return onnx("Add", onnx("Mul", x, onnx.number(op.alpha, x)), onnx.number(op.beta, x))
        case "scaled_tanh":
            return onnx("Mul", onnx("Tanh", onnx("Mul", x, onnx.number(op.beta, x))), onnx.number(op.alpha, x))
        case "silu":
            return onnx("Mul", x, onnx("Sigmoid", x))
        case "hard_swish" if (op.alpha, op.beta) != (1 / 6, 0.5):
            return onnx("Mul", x, onnx("HardSigmoid", x, alpha=op.alpha, beta=op.beta))
        case "gelu_tanh":
            return onnx("Gelu", x, approximate="tanh")
        case "expm1":
            return onnx("Sub", onnx("Exp", x), onnx.number(1, x))
        case "log1p":
            return onnx("Log", onnx("Add", x, onnx.number(1, x)))
        case "is_inf":
            return onnx("IsInf", x, detect_negative=bool(op.alpha), detect_positive=bool(op.beta))
    attributes = dict(zip(PARAMETERS.get(op.kind, ()), (op.alpha, op.beta)))
    return onnx(NAMES.get(op.kind) or camel_case(op.kind), x, **attributes)


def _clip(onnx: Speller, op: ops.Unary, x: Value) -> Value:
    low, high = op.alpha, op.beta
    if (dtype := onnx.outline(x).dtype).kind != "f":
        low, high = (min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max) for bound in (low, high))
    elif op == ops.RELU:
        return onnx("Relu", x)
    return onnx("Clip", x, onnx.number(low, x), onnx.number(high, x))  # an omitted bound would be finite


@spells(ops.Binary)
def _binary(onnx: Speller, op: ops.Binary, a: Value, b: Value) -> Value:
    match op.kind:
        case "mod" if onnx.outline(a).dtype.kind == "f":  # ONNX gives floats only the sign of the dividend
            rest, zero = onnx("Mod", a, b, fmod=1), onnx.number(0, a)
            return onnx("Where", onnx("Less", onnx("Mul", rest, onnx("Sign", b)), zero), onnx("Add", rest, b), rest)
        case "mod" | "fmod":
            return onnx("Mod", a, b, fmod=op.kind == "fmod")
        case "left_shift" | "right_shift":
            return onnx("BitShift", a, b, direction=op.kind.removesuffix("_shift").upper())
    return onnx(NAMES.get(op.kind) or op.label, a, b)


@spells(ops.Cast)
def _cast(onnx: Speller, op: ops.Cast, x: Value) -> Value:
    return onnx.cast(x, op.dtype)


@spells(ops.Reduce)
def _reduce(onnx: Speller, op: ops.Reduce, x: Value, axes: Input = None) -> Value:
    return onnx(op.label, x, *onnx.sizes(axes), keepdims=op.keepdims, noop_with_empty_axes=op.noop_with_empty_axes)


@spells(ops.Linear)
def _linear(onnx: Speller, op: ops.Linear, x: Value, weight: Value, bias: Input = None) -> Value:
    known = onnx.outline(x)
    if known.dtype.kind == "f" and known.rank == 2:
        return onnx("Gemm", x, weight, bias, transB=1)
    if known.dtype.kind == "f" and not onnx.is_fixed(weight):  # only constant weights would load as a Linear again
        rows = onnx("Gemm", onnx("Flatten", x, axis=-1), weight, bias, transB=1)
        shape = onnx("Concat", onnx("Shape", x, end=-1), onnx("Shape", weight, end=1), axis=0)
        return onnx("Reshape", rows, shape, allowzero=1)
    y = onnx("MatMul", x, onnx("Transpose", weight, perm=(1, 0)))
    return onnx("Add", y, bias) if bias else y


@spells(ops.CumSum)
def _cumulative_sum(onnx: Speller, op: ops.CumSum, x: Value, axis: Value) -> Value:
    return onnx("CumSum", x, onnx.shaped(axis, 0, INT64), exclusive=op.exclusive, reverse=op.reverse)


@spells(ops.ArgReduce)
def _arg_reduce(onnx: Speller, op: ops.ArgReduce, x: Value) -> Value:
    if not op.skips_nan and onnx.outline(x).dtype.kind == "f":  # ONNX Runtime would skip a NaN
        x = onnx("Where", onnx("Equal", x, x), x, onnx.number(inf if op.kind == "max" else -inf, x))
    return onnx(op.label, x, axis=op.axis, keepdims=op.keepdims, select_last_index=op.last)


@spells(ops.TopK)
def _top_k(onnx: Speller, op: ops.TopK, x: Value, count: Value) -> tuple[Value, ...]:
    return onnx.many("TopK", 2, x, *onnx.sizes(count), axis=op.axis, largest=op.largest)


@spells(ops.Quantize)
def _quantize(onnx: Speller, op: ops.Quantize, x: Value, scale: Value, zero: Input = None) -> Value:
    dtype = None if zero else np.dtype(op.dtype)
    return onnx("QuantizeLinear", x, scale, zero, axis=op.axis, block_size=op.block, output_dtype=dtype)
