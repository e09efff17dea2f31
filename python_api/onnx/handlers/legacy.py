"""Opset 6, and the experimental operators that ONNX has removed and ONNX Runtime still runs."""

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.window import check_extents
from ..proto import Message
from .registry import Floats, Input, Ints, experimental
from .site import Site

BROADCASTING_OPERATORS = ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor")


def upgrade_opset_6(site: Site, op_type: str, inputs: list[Input], attributes: dict[str, Message]) -> None:
    """Rewrite a node's `inputs` and `attributes` in place into those of opset 7."""

    def pop_integer(name: str, default: int | None = None) -> int | None:
        return attributes.pop(name).i if name in attributes else default

    axis = None  # of the first input, at which the axes of the second begin
    if op_type in BROADCASTING_OPERATORS:
        is_broadcast, axis = pop_integer("broadcast"), pop_integer("axis")
        axis = axis if is_broadcast else None
    elif op_type == "PRelu":  # a vector of slopes runs along the channels
        axis = 1 if len(inputs) == 2 and inputs[1] and site.outline(inputs[1]).rank == 1 else None
    elif op_type == "Gemm":
        pop_integer("broadcast")
    elif op_type in ("RNN", "GRU", "LSTM"):
        pop_integer("output_sequence")
    elif op_type in ("BatchNormalization", "Dropout") and not pop_integer("is_test", 1):
        raise UnsupportedError("is_test=0 is not supported; export the network in evaluation mode")
    if axis is not None and len(inputs) == 2 and inputs[0] and inputs[1] and site.scalar(inputs[1]) is None:
        trailing_count = len(site.axes_from(axis, inputs[0])) - site.rank(inputs[1])
        if trailing_count < 0:
            raise ModelError(f"the second input has too many axes to broadcast from axis {axis}")
        if trailing_count:
            inputs[1] = site.emit(ops.Unsqueeze(), inputs[1], site.ints(range(-trailing_count, 0)))


@experimental
def Affine(site: Site, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return site.unary("affine", x, alpha, beta)


@experimental
def Scale(site: Site, x: Value, *, scale: float = 1.0) -> Value:
    return site.binary("mul", x, scale)


@experimental
def ScaledTanh(site: Site, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return site.unary("scaled_tanh", x, alpha, beta)


@experimental
def ParametricSoftplus(site: Site, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return site.binary("mul", site.unary("softplus", site.binary("mul", x, beta)), alpha)


@experimental
def ImageScaler(site: Site, x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    y = site.binary("mul", x, scale)
    return site.binary("add", y, site.constant(np.array(bias, site.dtype(x)).reshape(-1, 1, 1))) if bias else y


@experimental
def Crop(site: Site, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is (left, top, right, bottom). `scale` is the output's (height, width), and replaces the last two."""
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError(f"expected 4 values in border and 0 or 2 in scale, got {border} and {scale}")
    check_extents("border and scale", border + scale, 0)
    left, top, right, bottom = border
    if not scale:
        return site.emit(ops.Pad(), x, site.ints([0, 0, -top, -left, 0, 0, -bottom, -right]))
    ends = site.ints([top + scale[0], left + scale[1]])
    y = site.emit(ops.Slice(), x, site.ints([top, left]), ends, site.ints([2, 3]))
    return site.reshape(y, (0, 0, *scale))  # raises if the region leaves the image
