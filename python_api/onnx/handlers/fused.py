"""The fused operators that ONNX Runtime's optimisers write, as their parts. The planner fuses those again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import INT64
from . import arithmetic, layers, legacy, norms
from .quantized import INT32
from .registry import HANDLERS, Floats, Input, Ints, contributed, experimental
from .site import Site

# The attributes of each activation, in the order of FusedConv's `activation_params`.
ACTIVATION_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _get_activation(name: str) -> tuple[Callable[..., Value], tuple[str, ...]]:
    """Return the handler function of a fused activation and the names of its attributes."""
    if not name:
        return lambda site, x: x, ()
    if name not in ACTIVATION_PARAMETERS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return HANDLERS[name].function if name in HANDLERS else getattr(legacy, name), ACTIVATION_PARAMETERS[name]


@contributed
def FusedConv(
    site: Site,
    x: Value,
    weight: Value,
    bias: Input = None,
    residual: Input = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    activate, names = _get_activation(activation)
    if len(activation_params) < len(names):
        raise ModelError(f"activation {activation!r} needs {len(names)} activation_params, got {activation_params}")
    y = layers.Conv(
        site,
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return activate(site, site.add_optional(y, residual), **dict(zip(names, activation_params)))


@contributed
def FusedGemm(
    site: Site,
    a: Value,
    b: Value,
    c: Input = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    activate, names = _get_activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = arithmetic.Gemm(site, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activate(site, y, **{name: given[name] for name in names if given.get(name) is not None})


@contributed
def FusedMatMul(
    site: Site,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = _transpose_operand(site, a, transA, transBatchA), _transpose_operand(site, b, transB, transBatchB)
    y = site.emit(ops.MatMul(), a, b)
    return y if alpha == 1 else site.binary("mul", y, alpha)


contributed(FusedMatMul, "TransposeMatMul")  # its former name


def _transpose_operand(site: Site, x: Value, swaps_matrix_axes: int, moves_first_axis: int) -> Value:
    """`moves_first_axis` makes axis 0 the row axis, before the row and column axes are swapped."""
    if not (swaps_matrix_axes or moves_first_axis) or site.outline(x).rank in (0, 1):
        return x
    if site.outline(x).rank is None and not moves_first_axis:
        return site.emit(ops.Einsum("...ij->...ji"), x)
    *leading, last = range(site.rank(x))
    *batch, rows = [*leading[1:], 0] if moves_first_axis else leading
    return site.transpose(x, *batch, *((last, rows) if swaps_matrix_axes else (rows, last)))


@contributed
def Gelu(site: Site, x: Value) -> Value:
    return site.unary("gelu", x)


@contributed
def BiasGelu(site: Site, x: Value, bias: Value) -> Value:
    return site.unary("gelu", site.binary("add", x, bias))


@contributed
def FastGelu(site: Site, x: Value, bias: Input = None) -> Value:
    return site.unary("gelu_tanh", site.add_optional(x, bias))


@contributed
def QuickGelu(site: Site, x: Value, *, alpha: float = 1.702) -> Value:
    return arithmetic.Swish(site, x, alpha=alpha)


@contributed
def SkipLayerNormalization(
    site: Site, x: Value, skip: Value, scale: Value, shift: Input = None, bias: Input = None, *, epsilon: float = 1e-12
) -> Value | tuple[Value, ...]:
    """Gives the result, the mean, the inverse standard deviation and the sum that was normalised."""
    total = site.binary("add", site.add_optional(x, bias), skip)
    results = norms.LayerNormalization(site, total, scale, shift, epsilon=epsilon)
    return results if isinstance(results, Value) else (*results, total)


@experimental
def SimplifiedLayerNormalization(
    site: Site, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return norms.RMSNormalization(site, x, scale, axis=axis, epsilon=epsilon)


@contributed
def SkipSimplifiedLayerNormalization(
    site: Site, x: Value, skip: Value, scale: Value, bias: Input = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    if any(site.outputs[1:3]):
        raise UnsupportedError("the outputs mean and inv_std_var are not supported")
    total = site.binary("add", site.add_optional(x, bias), skip)
    return norms.RMSNormalization(site, total, scale, epsilon=epsilon), None, None, total


@contributed
def EmbedLayerNormalization(
    site: Site,
    token_ids: Value,
    segment_ids: Input = None,
    token_table: Input = None,
    position_table: Input = None,
    segment_table: Input = None,
    scale: Input = None,
    shift: Input = None,
    mask: Input = None,
    position_ids: Input = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """`token_ids` is [N, length]. Gives the result, each sequence's unmasked length and the sum of the embeddings."""
    if not (token_table and position_table and scale):
        raise ModelError("word_embedding, position_embedding and gamma must be given")
    if bool(segment_ids) != bool(segment_table):
        raise ModelError("segment_ids and segment_embedding must be given together")
    position_ids = position_ids or site.make_range(site.get_size(token_ids, 1))
    total = site.emit(ops.Gather(), token_table, token_ids)
    for table, indices in ((position_table, position_ids), (segment_table, segment_ids)):
        total = site.add_optional(total, table and site.emit(ops.Gather(), table, indices))
    y: Any = norms.LayerNormalization(replace(site, outputs=[""]), total, scale, shift, epsilon=epsilon)
    if mask:
        is_token = site.cast(site.binary("equal", mask, 1), INT64)
        lengths = site.cast(site.reduce("sum", is_token, [1]), INT32)
    else:
        lengths = site.emit(ops.Expand(), site.constant(np.zeros((), INT32)), site.emit(ops.ShapeOf(0, 1), token_ids))
    return y, site.reshape(lengths, [-1]), total
