"""Lowers the layers that multiply 8-bit integers. To the kernels they are layers with a quarter of the channels."""

import numpy as np

from ..ops import Axis, Conv, Spec
from ..ops.integers import Grid, IntegerLayer, ToCodes, real_weights
from ..ops.window import pointwise_axis
from . import isa, winograd
from .band import Band
from .builder import Builder
from .codes import Coded, Codes, coded, encode, encode_planar
from .convolution import as_image, lower_conv
from .dense import Dense
from .elementwise import Elementwise, activate
from .epilogue import Epilogue
from .filters import BYTES, BYTES_VNNI, ByteWeights, Filter, Weights
from .isa import ceil_div
from .layout import blocked, packed
from .lowering import lowers
from .tensors import Blocked, Placed, Plain


@lowers(ToCodes)
def lower_to_codes(builder: Builder, op: ToCodes, result: Spec, x: Placed) -> Placed | None:
    if not isinstance(x, Blocked):
        return activate(builder, x, op.grid.rounding)
    target = Blocked(x.shape, x.axis)
    target.buffer.codes = Coded(x, op.grid, _make_codes)
    return builder.defer(target.buffer.codes, target)


def _make_codes(builder: Builder, x: Blocked, grid: Grid) -> Codes:
    """An integer layer writes them itself, and a squeeze-excite product is taken on the way."""
    work = x.open_work
    last = work.filter if isinstance(work, Dense) else work.consumer if isinstance(work, Band) else None
    if work and last and last.bytes:
        last.target = Codes.like(x, grid)
        x.buffer.deferred = None
        builder.defer(work, last.target.words, work.name)
        builder.settle(last.target.words)
        return last.target
    if isinstance(work, Elementwise) and (gated := work.as_gated(x.shape[0])):
        return encode(builder, gated[0].relabelled(x.shape, x.axis), grid, gated[1])
    return encode(builder, x, grid)


def _words(weight: np.ndarray, widened: bool) -> np.ndarray:
    """int8 [filters, channels, ...] as [filters, words, taps]. Widened, each tap becomes two, of shorts."""
    filters, channels = weight.shape[:2]
    spaced = weight.reshape(filters, channels, -1)
    if channels % 4:
        spaced = np.pad(spaced, ((0, 0), (0, -channels % 4), (0, 0)))
    quads = spaced.reshape(filters, ceil_div(channels, 4), 4, -1).swapaxes(2, 3)
    if widened:
        quads = quads[..., [0, 2, 1, 3]].astype(np.int16)
    return np.ascontiguousarray(quads).view(np.float32).reshape(*quads.shape[:2], -1)


@lowers(IntegerLayer, any_dtype=True)
def lower_integer_layer(
    builder: Builder, op: IntegerLayer, result: Spec, x: Placed, weight: Placed, scales: Placed, bias: Placed | None
) -> Placed | None:
    if weight.value is None or scales.value is None:
        return None
    layer, filters = op.layer, weight.shape[0]
    target = Blocked(result.shape, 1 if isinstance(layer, Conv) else len(result.shape) - 1)
    images, axes = (
        (x.shape[0], layer.axes(x, weight)) if isinstance(layer, Conv) else (1, (pointwise_axis(target.pixels),))
    )
    y_axis, x_axis = as_image(axes)
    if isinstance(layer, Conv) and (len(axes) > 2 or _floats_are_faster(builder, x, y_axis, x_axis, target.blocks)):
        real = Plain.constant(builder.derive(real_weights, weight.value, scales.value))
        return lower_conv(builder, layer, result, x, real, bias)

    words = builder.derive(_words, weight.value, not isa.VNNI)
    _, channels, taps = words.shape
    f = Filter(y_axis, x_axis, Epilogue.of_filters(builder, filters, bias))
    f.weights = Weights(Plain.constant(words), 1, filters, channels, taps, channels * taps, taps, 1)
    f.instruction, f.bytes = BYTES_VNNI if isa.VNNI else BYTES, ByteWeights(weight.value, scales.value, op.grid)
    f.epilogue.takes_codes = True

    x = _before_rounding(x, op.grid)
    if isinstance(x, Plain) and target.axis == 1 and channels == 1 and f.suits_stem and isa.VNNI:
        f.planar = True
        return builder.defer(Dense(encode_planar(builder, packed(builder, x), op.grid), f, images), target)
    x = blocked(builder, x, target.axis)
    if (rounded := coded(x)) is None or rounded.grid != op.grid:
        source = encode(builder, x, op.grid)
    elif x.exclusive and isinstance(band := rounded.source.open_work, Band) and band.can_take(f, builder.lanes):
        return band.followed_by(builder, rounded.source, f, target)
    else:
        source = rounded.codes(builder)
    return builder.defer(Dense(source.words, f, images, may_move=False), target)


def _floats_are_faster(builder: Builder, x: Placed, y_axis: Axis, x_axis: Axis, blocks: int) -> bool:
    """Without VNNI they are for a stem, and wherever Winograd suits."""
    if isa.VNNI or builder.options.algorithm == "direct":
        return False
    return x.shape[1] <= 4 or winograd.choose_pairs(y_axis, x_axis, x.shape[0], x.shape[1], blocks, 0.7) > 0


def _before_rounding(x: Placed, grid: Grid) -> Placed:
    """Encoding rounds, so a step that does nothing else can be left out."""
    work = x.buffer.deferred
    if isinstance(work, Elementwise) and work.arithmetic == "unary" and work.activation == grid.rounding:
        return work.operands[0] if work.operands[0].shape == x.shape and not work.addend else x
    return x
