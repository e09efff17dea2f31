"""Resizing, written so that ONNX's Resize reads the same pixels as the operator that is saved."""

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value, constant
from ...engine.ops.base import BOOL, FLOAT32, FLOAT64, INT64, Spec
from ...engine.ops.resize import HALFWAY_TOLERANCE, MAX_SMALL_OUTPUT_EXTENT
from .speller import Input, Speller, spells

# The rounding of p that equals each rounding of p + 0.5.
HALF_PIXEL_ROUNDINGS = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
# PyTorch and ONNX agree on these scale factors at every size: no float32 product or quotient changes a floor.
EXACT_SCALE_FACTORS = (1, 2, 3, 4, 8, 16, 32, 64, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
SCALE_MARGIN = 2.0**-22  # relative; exceeds the error of rounding a scale, and its product with a size, to float32


@spells(ops.Resize)
def _export_resize(
    onnx: Speller,
    op: ops.Resize,
    x: Value,
    scales: Input = None,
    sizes: Input = None,
    region: Input = None,
    **attributes: Any,
) -> Value:
    scales, sizes = (None if given and onnx.outline(given).size(0) == 0 else given for given in (scales, sizes))
    if op.convention == "pytorch":
        return _export_interpolate(onnx, op, x, sizes)
    if op.mode == "nearest" or (dtype := onnx.outline(x).dtype).kind == "f":
        return _emit_resize(onnx, op, x, scales, sizes, region, **attributes)
    # ONNX Runtime truncates interpolated integers, where ONNX's reference and the engine round them.
    y = onnx("Round", _emit_resize(onnx, op, onnx.cast(x, FLOAT32), scales, sizes, region, **attributes))
    bounds = (constant(np.array(bound, FLOAT32), onnx.name) for bound in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return onnx.cast(onnx("Clip", y, *bounds), dtype)


@spells(ops.CropAndResize)
def _export_crop_and_resize(onnx: Speller, op: ops.CropAndResize, *inputs: Any) -> Value:
    return _export_resize(onnx, op.resize, *inputs, extrapolation_value=float(op.fill))


def _emit_resize(
    onnx: Speller, op: ops.Resize, x: Value, scales: Any, sizes: Input = None, region: Input = None, **attributes: Any
) -> Value:
    if op.rounding == "by_direction":
        return _emit_resize_by_direction(onnx, op, x, scales)
    if op.coordinates == "tf_half_pixel_for_nn":
        if op.mode != "nearest" or op.rounding not in HALF_PIXEL_ROUNDINGS:
            raise UnsupportedError("ONNX has dropped the coordinate mode tf_half_pixel_for_nn")
        factors = onnx.outline(scales).value if scales else None
        if factors is None or (np.frexp(factors)[0] != 0.5).any():  # only powers of two give exact positions
            return _gather_tf_half_pixel(onnx, op, x, scales, sizes)
        op = replace(op, coordinates="half_pixel", rounding=HALF_PIXEL_ROUNDINGS[op.rounding])
    return onnx(
        "Resize",
        x,
        region,
        onnx.shaped(scales, 1, FLOAT32),
        *onnx.sizes(sizes),
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding,
        cubic_coeff_a=float(op.cubic_a),
        exclude_outside=op.exclude_outside,
        antialias=op.antialias,
        axes=op.axes,
        keep_aspect_ratio_policy=None if op.aspect == "stretch" else op.aspect,
        **attributes,
    )


def _emit_resize_by_direction(onnx: Speller, op: ops.Resize, x: Value, scales: Value) -> Value:
    """The nearest pixel of opset 10, which rounds up along the axes that shrink and down along the others."""
    factors = onnx.outline(scales).value
    if op.mode != "nearest" or (factors is not None and factors.min() >= 1):
        return _emit_resize(onnx, replace(op, rounding="floor"), x, scales)
    one = onnx.number(1, scales)
    shrunk = _emit_resize(onnx, replace(op, rounding="ceil"), x, onnx("Min", scales, one))
    return _emit_resize(onnx, replace(op, rounding="floor"), shrunk, onnx("Max", scales, one))


def _gather_tf_half_pixel(onnx: Speller, op: ops.Resize, x: Value, scales: Any, sizes: Any) -> Value:
    """Compute the indices of the dropped mode in the model, since "half_pixel" breaks near ties differently."""
    if (rank := onnx.outline(x).rank) is None:
        raise UnsupportedError("saving the coordinate mode tf_half_pixel_for_nn requires an input of known rank")
    axes, factors = op.axes or range(rank), onnx.outline(scales).value if scales else None
    inputs = onnx.cast(input_sizes := onnx("Gather", onnx("Shape", x), onnx.ints(axes)), FLOAT32)
    if scales:
        sizes = onnx.cast(onnx("Mul", inputs, scales), INT64)
        is_unchanged = onnx("Equal", onnx("ReduceMax", onnx("Abs", onnx("Sub", sizes, input_sizes))), onnx.ints(0))
        scales = onnx("Where", is_unchanged, _create_constant(onnx, 1, FLOAT32), scales)
    else:
        scales = onnx("Div", onnx.cast(sizes, FLOAT32), inputs)
    half, last_indices = _create_constant(onnx, 0.5, FLOAT32), onnx("Sub", input_sizes, onnx.ints(1))
    for index, axis in enumerate(axes):
        if factors is not None and factors.flat[index] == 1:
            continue
        count, scale, last = (onnx("Gather", vector, onnx.ints(index)) for vector in (sizes, scales, last_indices))
        centres = onnx("Add", onnx.cast(onnx("Range", onnx.ints(0), count, onnx.ints(1)), FLOAT32), half)
        positions = onnx("Div", centres, scale)
        if op.rounding == "round_prefer_floor":
            tie = _create_constant(onnx, 0.5 + HALFWAY_TOLERANCE, FLOAT64)
            positions = onnx("Ceil", onnx("Sub", onnx.cast(positions, FLOAT64), tie))
        x = onnx("Gather", x, onnx("Min", onnx.cast(positions, INT64), last), axis=axis)
    return x


def _export_interpolate(onnx: Speller, op: ops.Resize, x: Value, sizes: Input) -> Value:
    """Write one Resize where that is equivalent, or else PyTorch's arithmetic on the input's shape."""
    standard_op = replace(op, convention="onnx", scale_factors=())
    scales = _create_constant(onnx, op.scale_factors, FLOAT32) if op.scale_factors else None
    if _is_equivalent(onnx, op, standard_op, x, scales, sizes):
        return _emit_resize(onnx, standard_op, x, scales, sizes)
    input_sizes = onnx("Gather", onnx("Shape", x), onnx.ints(op.axes))
    if sizes is None:
        products = onnx("Mul", onnx.cast(input_sizes, FLOAT64), _create_constant(onnx, op.scale_factors, FLOAT64))
        sizes = onnx.cast(products, INT64)
    if op.mode == "nearest":
        return _gather_nearest(onnx, op, x, input_sizes, sizes)
    if op.coordinates == "align_corners":  # which ignores the scale
        return _emit_resize(onnx, standard_op, x, None, sizes)
    return _resize_with_adjusted_scales(onnx, op, x, input_sizes, sizes)


def _is_equivalent(
    onnx: Speller, op: ops.Resize, standard_op: ops.Resize, x: Value, scales: Input, sizes: Input
) -> bool:
    """Return whether `standard_op` gives the result of `op` on every shape that `x` can have."""
    if all(factor in EXACT_SCALE_FACTORS for factor in op.scale_factors) and (scales or op.mode != "nearest"):
        return True
    shape: Any = onnx.outline(x).shape
    if shape is None or any(shape[axis] is None for axis in op.axes) or (sizes and not sizes.storage):
        return False
    image = Spec(tuple(size or 1 for size in shape), FLOAT32)
    operands = Spec.all_of(*(onnx.outline(operand).value if operand else None for operand in (scales, sizes)))
    for expected, actual in zip(op.taps(image, None, operands[1]), standard_op.taps(image, *operands)):
        if expected is None or actual is None:
            if expected is not actual:
                return False
        elif len(expected[0]) != len(actual[0]) or (op.mode == "nearest" and (expected[0] != actual[0]).any()):
            return False
    return True


def _gather_nearest(onnx: Speller, op: ops.Resize, x: Value, input_sizes: Value, output_sizes: Value) -> Value:
    """Compute the indices of `ops.Resize._find_pytorch_indices` in the model."""
    inputs, outputs = onnx.cast(input_sizes, FLOAT32), onnx.cast(output_sizes, FLOAT32)
    if op.scale_factors:
        steps = _create_constant(onnx, [1 / factor for factor in op.scale_factors], FLOAT32)
    else:
        steps = onnx("Div", inputs, outputs)
    is_centred, is_small = op.coordinates == "half_pixel", _create_constant(onnx, False, BOOL)
    if len(op.axes) == 2:
        is_small = onnx("LessOrEqual", onnx("ReduceSum", output_sizes), onnx.ints(MAX_SMALL_OUTPUT_EXTENT))
    for ratio in (1, 2) if op.scale_factors and not is_centred else ():
        has_ratio = onnx("Equal", output_sizes, onnx("Mul", input_sizes, onnx.ints(ratio)))
        steps = onnx("Where", onnx("And", is_small, has_ratio), _create_constant(onnx, 1 / ratio, FLOAT32), steps)
    zero, half = (_create_constant(onnx, value, FLOAT64) for value in (0, 0.5))
    shift, last_indices = onnx("Where", is_small, zero, half), onnx("Sub", input_sizes, onnx.ints(1))
    for index, axis in enumerate(op.axes):
        count, step, last = (onnx("Gather", vector, onnx.ints(index)) for vector in (output_sizes, steps, last_indices))
        indices = onnx("Range", onnx.ints(0), count, onnx.ints(1))
        if is_centred:
            products = onnx("Mul", onnx("Add", onnx.cast(indices, FLOAT64), half), onnx.cast(step, FLOAT64))
            positions = onnx("Add", onnx.cast(onnx("Sub", products, shift), FLOAT32), onnx.cast(shift, FLOAT32))
        else:
            positions = onnx("Mul", onnx.cast(indices, FLOAT32), step)
        x = onnx("Gather", x, onnx("Min", onnx.cast(positions, INT64), last), axis=axis)
    return x


def _resize_with_adjusted_scales(
    onnx: Speller, op: ops.Resize, x: Value, input_sizes: Value, output_sizes: Value
) -> Value:
    """Move each scale by a rounding error, so that ONNX's float32 product has the floor `output_sizes`."""
    standard_op, factors = replace(op, convention="onnx", scale_factors=()), op.scale_factors
    inputs, outputs = onnx.cast(input_sizes, FLOAT64), onnx.cast(output_sizes, FLOAT64)
    one, above, below = (_create_constant(onnx, value, FLOAT64) for value in (1, 1 + SCALE_MARGIN, 1 - SCALE_MARGIN))
    lowest = onnx("Mul", onnx("Div", outputs, inputs), above)
    highest = onnx("Mul", onnx("Div", onnx("Add", outputs, one), inputs), below)
    scales = onnx("Min", onnx("Max", _create_constant(onnx, factors, FLOAT64), lowest), highest)
    is_unscaled = (
        onnx("Equal", input_sizes, output_sizes)
        if op.copies_equal_sizes
        else _create_constant(onnx, [factor == 1 for factor in factors], BOOL)
    )
    scales = onnx("Where", is_unscaled, one, scales)
    if op.copies_equal_sizes or min(factors) < 1 or not 1 < max(factors) < 1.5:
        return _emit_resize(onnx, standard_op, x, scales)
    # ONNX Runtime would copy an image whose size does not change. Repeated edge pixels make it grow.
    axis, width = onnx.ints([op.axes[factors.index(max(factors))]]), ceil(2 / (max(factors) - 1))
    y = _emit_resize(onnx, standard_op, onnx("Pad", x, onnx.ints([0, width]), None, axis, mode="edge"), scales)
    return onnx("Slice", y, onnx.ints([0] * len(factors)), output_sizes, onnx.ints(op.axes))


def _create_constant(onnx: Speller, values: Any, dtype: np.dtype) -> Value:
    return constant(np.array(values, dtype), f"{onnx.name}/constant")
