"""Patches, Fourier transforms, determinants and distinct elements."""

from ...engine import ops
from ...engine.ir import Value
from ...engine.ops.base import INT64
from .speller import Input, Speller, spells


@spells(ops.Col2Im)
def _export_col2im(onnx: Speller, op: ops.Col2Im, x: Value, image: Value, block: Value) -> Value:
    pads = tuple(width for side in zip(*op.window.pads) for width in side)
    return onnx(
        "Col2Im", x, *onnx.sizes(image, block), strides=op.window.strides, dilations=op.window.dilations, pads=pads
    )


@spells(ops.MaxRoiPool)
def _export_max_roi_pool(onnx: Speller, op: ops.MaxRoiPool, x: Value, regions: Value) -> Value:
    return onnx("MaxRoiPool", x, regions, pooled_shape=op.sizes, spatial_scale=float(op.spatial_scale))


@spells(ops.FourierTransform)
def _export_fourier_transform(
    onnx: Speller, op: ops.FourierTransform, x: Value, axis: Value, length: Input = None
) -> Value:
    return onnx(
        "DFT", x, onnx.shaped(length, 0, INT64), onnx.shaped(axis, 0, INT64), inverse=op.inverse, onesided=op.one_sided
    )


@spells(ops.Determinant)
def _export_determinant(onnx: Speller, op: ops.Determinant, x: Value) -> Value:
    return onnx("Det", x)


@spells(ops.Unique)
def _export_unique(onnx: Speller, op: ops.Unique, x: Value) -> tuple[Value, ...]:
    return onnx.many("Unique", 4, x, axis=op.axis, sorted=op.is_sorted)
