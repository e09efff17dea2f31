"""Lowers transposed convolutions."""

from dataclasses import dataclass
from math import prod

from ..ops import Axis, ConvTranspose, Spec
from ..ops.window import pointwise_axis
from .band import PICK, SPREAD, Band
from .builder import Addend, Builder
from .convolution import as_image, convolve
from .dense import Dense
from .elementwise import add_bias
from .epilogue import Epilogue
from .filters import Filter, Weights, axis_fields
from .isa import LANES, kernels
from .layout import blocked, packed, plain, reshaped
from .lowering import lowers
from .resampling import picking, resample
from .tensors import Blocked, Placed, Plain
from .volumes import spacing, spread_volume


@dataclass
class SpacedOut(Addend):
    """The pixels of `source`, a stride apart among zeros: the gradient of a strided shortcut."""

    source: Blocked
    axes: tuple[Axis, ...]

    def emit(self, builder: Builder, target: Blocked) -> None:
        tables = {place: picking(spacing(axis, -axis.before, axis.out)) for place, axis in enumerate(self.axes, 2)}
        builder.redirect(resample(builder, self.source, tables, PICK, 0.0, "space out"), target)

    def add_to(self, builder: Builder, target: Blocked) -> None:
        y, x = map(axis_fields, as_image(self.axes))
        tensors = {"source": builder.tensor(self.source), "target": builder.tensor(target)}
        sizes = {"y": y, "x": x, "images": self.source.shape[0], "blocks": target.blocks}
        builder.emit(kernels.spaced_sum(tensors | sizes), target, "spaced sum", self.source.size)


@lowers(ConvTranspose)
def lower_conv_transpose(
    builder: Builder, op: ConvTranspose, result: Spec, x: Placed, weight: Placed, bias: Placed | None = None
) -> Placed | None:
    axes = op.axes(x, weight)
    if len(axes) != 3:
        return None if len(axes) > 3 else _spread(builder, op, result, x, axes, weight, bias)

    def planar(images: Placed, kernel: Plain, sides: tuple[Axis, ...], flat: Spec) -> Placed | None:
        return _spread(builder, op, flat, images, sides, kernel, None)

    y = spread_volume(builder, x, axes, plain(builder, weight), result, planar)
    return y and add_bias(builder, y, bias)


def _product(builder: Builder, x: Placed, axes: tuple[Axis, ...], weight: Plain) -> Placed:
    """A 1x1 convolution whose filters are each tap of each filter."""
    channels, filters = weight.shape[0], prod(weight.shape[1:])
    weights, flat = Weights(weight, 1, filters, channels, 1, 1, filters, 1), (x.shape[0], filters, *x.shape[2:])
    sides = as_image(tuple(pointwise_axis(axis.size) for axis in axes))
    return convolve(builder, x, *sides, weights, None, Spec(flat, x.dtype), direct=True)


def _spread(
    builder: Builder,
    op: ConvTranspose,
    result: Spec,
    x: Placed,
    axes: tuple[Axis, ...],
    weight: Placed,
    bias: Placed | None,
) -> Placed | None:
    y_axis, x_axis = as_image(axes)
    source = packed(builder, weight)
    channels, filters, taps = weight.shape[0] // op.groups, weight.shape[1], y_axis.kernel * x_axis.kernel
    if channels == filters == 1 and y_axis.stride * x_axis.stride > 1:
        weights = Weights(source, 1, op.groups, 1, taps, taps, taps, 1)
        builder.settle(x := blocked(builder, x, 1))
        stage = Filter(y_axis, x_axis, Epilogue.of_filters(builder, op.groups, bias), weights)
        return builder.defer(Band(SPREAD, stage, x.shape[0], x), Blocked(result.shape, 1))
    apart = all(
        a.kernel == a.stride and a.dilation == 1 and a.before == a.after == 0 and a.out == a.size * a.stride
        for a in axes
    )
    if apart and op.groups == 1 and 2 * filters <= LANES:
        # So few filters would leave most lanes idle. As a 1x1 convolution, the taps fill them.
        y = _product(builder, x, axes, source)
        y = reshaped(builder, y, (x.shape[0], filters, y_axis.kernel, x_axis.kernel, y_axis.size, x_axis.size))
        return add_bias(
            builder, reshaped(builder, plain(builder, y).transposed((0, 1, 4, 2, 5, 3)), result.shape), bias
        )
    if taps == 1 and op.groups == 1 and y_axis.stride * x_axis.stride > 1:
        # A plain product, whose tiling suits deep weights better than a band's does, and then the spacing.
        builder.settle(y := blocked(builder, _product(builder, x, axes, source), 1))
        return add_bias(builder, builder.defer(SpacedOut(y, axes), Blocked(result.shape, 1)), bias)
    if op.groups > 1 or y_axis.stride == x_axis.stride == 1:
        if any(a.stride > 1 and a.dilation > 16 * a.out for a in axes):
            return None  # the spaced-out input would be vast
        return _convolve_spaced_out(builder, op, result, x, axes, source, bias)

    x = blocked(builder, x, 1)
    builder.settle(x)
    weights = Weights(source, 1, filters, channels, 1, taps, filters * taps, 1, spread=taps)
    stage = Filter(y_axis, x_axis, Epilogue.of_filters(builder, filters, bias))
    inputs = Filter(pointwise_axis(y_axis.size), pointwise_axis(x_axis.size), Epilogue(filters), weights)
    return builder.defer(Band(SPREAD, stage, x.shape[0], Dense(x, inputs, x.shape[0])), Blocked(result.shape, 1))


def _convolve_spaced_out(
    builder: Builder,
    op: ConvTranspose,
    result: Spec,
    x: Placed,
    axes: tuple[Axis, ...],
    weight: Plain,
    bias: Placed | None,
) -> Placed:
    """A transposed convolution as an ordinary one with the mirrored kernel, over the input spaced out by zeros."""
    tables, plain_axes = {}, []
    for dimension, axis in enumerate(axes, 2):
        lead, size = axis.span - 1 - axis.before, axis.out + axis.span - 1
        if axis.stride == 1 and lead >= 0:
            plain_axes.append(Axis(axis.size, axis.out, axis.kernel, 1, axis.dilation, lead, size - lead - axis.size))
            continue
        tables[dimension] = picking(spacing(axis, lead, size))
        plain_axes.append(Axis(size, axis.out, axis.kernel, 1, axis.dilation, 0, 0))
    if tables:
        x = resample(builder, blocked(builder, x, 1), tables, PICK, 0.0, "space out")
    groups, filters, taps = op.groups, weight.shape[1], prod(weight.shape[2:])
    channels = weight.shape[0] // groups
    if channels == filters and groups > 1 and channels > 1:  # narrow groups need one stride over all filters
        swapped = weight.view((groups, filters, channels, taps), (channels * filters * taps, taps, filters * taps, 1))
        weights = Weights(packed(builder, swapped), groups, filters, channels, taps, channels * taps, taps, -1)
    else:
        weights = Weights(weight, groups, filters, channels, taps, taps, filters * taps, -1)
    weights = weights._replace(group_step=channels * filters * taps, origin=taps - 1)
    return convolve(builder, x, *as_image(tuple(plain_axes)), weights, bias, result, builder.must_be_direct(op))
