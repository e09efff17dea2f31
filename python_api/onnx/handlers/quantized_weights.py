"""The operators that ONNX Runtime's dynamic and weight-only quantisers write."""

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import FLOAT32
from ...engine.ops.window import check_extents
from .fused import EmbedLayerNormalization
from .quantized import DequantizeLinear, DynamicQuantizeLinear, MatMulInteger
from .registry import HANDLERS, Floats, Input, Strings, contributed
from .site import Site

UINT8 = np.dtype(np.uint8)


@contributed
def MatMulIntegerToFloat(
    site: Site,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Input = None,
    b_zero: Input = None,
    bias: Input = None,
) -> Value:
    sums = site.cast(MatMulInteger(site, a, b, a_zero, b_zero), FLOAT32)
    return site.add_optional(site.binary("mul", sums, site.binary("mul", a_scale, b_scale)), bias)


@contributed
def DynamicQuantizeMatMul(
    site: Site, a: Value, b: Value, b_scale: Value, b_zero: Input = None, bias: Input = None
) -> Value:
    a, a_scale, a_zero = DynamicQuantizeLinear(site, a)
    return MatMulIntegerToFloat(site, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@contributed
def QEmbedLayerNormalization(
    site: Site,
    token_ids: Value,
    segment_ids: Input = None,
    token_table: Input = None,
    position_table: Input = None,
    segment_table: Input = None,
    scale: Input = None,
    shift: Input = None,
    mask: Input = None,
    *parameters: Input,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    """`parameters` are the scales of the five quantised operands, and then their zero points."""
    quantized = token_table, position_table, segment_table, scale, shift
    if len(parameters) != 2 * len(quantized) or any(x and not given for x, given in zip(quantized * 2, parameters)):
        raise ModelError("expected a scale and a zero point for each embedding, for gamma and for beta")
    operands = [x and site.emit(ops.Dequantize(), x, *parameters[index::5]) for index, x in enumerate(quantized)]
    token_table, position_table, segment_table, scale, shift = operands
    return EmbedLayerNormalization(
        site, token_ids, segment_ids, token_table, position_table, segment_table, scale, shift, mask, epsilon=epsilon
    )


@contributed
def DynamicQuantizeLSTM(
    site: Site,
    x: Value,
    input_weight: Value,
    weight: Value,
    bias: Input = None,
    lengths: Input = None,
    hidden: Input = None,
    cell: Input = None,
    peepholes: Input = None,
    input_weight_scale: Input = None,
    input_weight_zero: Input = None,
    weight_scale: Input = None,
    weight_zero: Input = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """The input is quantised as in ONNX Runtime. The hidden state stays in float32."""
    return HANDLERS["LSTM"].function(
        site,
        DequantizeLinear(site, *DynamicQuantizeLinear(site, x)),
        _dequantize_lstm_weight(site, input_weight, input_weight_scale, input_weight_zero),
        _dequantize_lstm_weight(site, weight, weight_scale, weight_zero),
        bias,
        lengths,
        hidden,
        cell,
        peepholes,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        input_forget=input_forget,
    )


def _dequantize_lstm_weight(site: Site, weight: Value, scale: Input, zero: Input) -> Value:
    """[directions, features, gates] -> [directions, gates, features]. Parameters are per direction or per gate row."""
    if not scale or not zero:
        raise ModelError("W_scale, W_zero_point, R_scale and R_zero_point must be given")
    scale, zero = (site.reshape(site.cast(parameter, FLOAT32), (0, -1, 1)) for parameter in (scale, zero))
    return site.binary("mul", site.binary("sub", site.cast(site.transpose(weight, 0, 2, 1), FLOAT32), zero), scale)


@contributed
def MatMulNBits(
    site: Site,
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Input = None,
    group_indices: Input = None,
    bias: Input = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """`packed` holds N rows of K weights, each padded to whole blocks. Constant folding dequantises them once.

    `accuracy_level` is the least precision that the input may be computed in, so float32 always satisfies it.
    """
    if group_indices or weight_prepacked:
        raise UnsupportedError("g_idx and weight_prepacked are not supported")
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits must be 2, 4 or 8, got {bits}")
    check_extents("K, N and block_size", (K, N, block_size), 1)
    block_count = -(-K // block_size)
    blocks = site.reshape(_unpack_rows(site, packed, N, bits), (N, block_count, block_size))
    if zeros and site.dtype(zeros) == UINT8:
        zeros = _slice_columns(site, _unpack_rows(site, zeros, N, bits), block_count)
    centred = site.binary("sub", blocks, site.reshape(zeros, (N, block_count, 1)) if zeros else 2 ** (bits - 1))
    weight = site.reshape(site.binary("mul", centred, site.reshape(scales, (N, block_count, 1))), (N, -1))
    return site.emit(ops.Linear(), a, _slice_columns(site, weight, K), bias)


def _unpack_rows(site: Site, packed: Value, row_count: int, bits: int) -> Value:
    """Return a float32 matrix of the `bits`-wide fields of each byte, the least significant first."""
    shifts = site.constant(np.arange(0, 8, bits, dtype=UINT8))
    shifted = site.binary("right_shift", site.reshape(packed, (row_count, -1, 1)), shifts)
    return site.cast(site.reshape(site.binary("bitwise_and", shifted, 2**bits - 1), (row_count, -1)), FLOAT32)


def _slice_columns(site: Site, matrix: Value, column_count: int) -> Value:
    return site.emit(ops.Slice(), matrix, site.ints([0]), site.ints([column_count]), site.ints([1]))
