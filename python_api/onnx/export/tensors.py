"""Shapes, data movement, indexing and control flow, and the operators that differ from ONNX's only in names."""

from dataclasses import dataclass, field
from typing import Any

from ...engine import ops
from ...engine.errors import UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import INT64
from ...engine.passes.ports import ImageTranspose
from .speller import RULES, Input, Speller, spells


@dataclass
class Renamed:
    op_type: str
    fields: dict[str, str] = field(default_factory=dict)  # attribute -> the operator's field
    sizes: bool = False  # whether the inputs after the first are lists of sizes

    def __call__(self, onnx: Speller, op: ops.Op, x: Value, *others: Input) -> Value:
        attributes = {name: getattr(op, own) for name, own in self.fields.items()}
        return onnx(self.op_type, x, *(onnx.sizes(*others) if self.sizes else others), **attributes)


AXIS = {"axis": "axis"}
RULES.update(
    {
        ops.AffineGrid: Renamed("AffineGrid", {"align_corners": "align_corners"}, sizes=True),
        ops.Compress: Renamed("Compress", AXIS),
        ops.Concat: Renamed("Concat", AXIS),
        ops.DepthToSpace: Renamed("DepthToSpace", {"blocksize": "block", "mode": "mode"}),
        ops.Dequantize: Renamed("DequantizeLinear", AXIS | {"block_size": "block"}),
        ops.Einsum: Renamed("Einsum", {"equation": "equation"}),
        ops.Expand: Renamed("Expand", sizes=True),
        ops.Flatten: Renamed("Flatten", AXIS),
        ops.Gather: Renamed("Gather", AXIS),
        ops.GatherElements: Renamed("GatherElements", AXIS),
        ops.GatherND: Renamed("GatherND", {"batch_dims": "batch_axes"}),
        ops.GridSample: Renamed(
            "GridSample", {"mode": "mode", "padding_mode": "padding", "align_corners": "align_corners"}
        ),
        ops.MatMul: Renamed("MatMul"),
        ops.NonMaxSuppression: Renamed("NonMaxSuppression", {"center_point_box": "centred"}),
        ops.NonZero: Renamed("NonZero"),
        ops.OneHot: Renamed("OneHot", AXIS),
        ops.Reshape: Renamed("Reshape", {"allowzero": "allow_zero"}, sizes=True),
        ops.ShapeOf: Renamed("Shape", {"start": "start", "end": "end"}),
        ops.SizeOf: Renamed("Size"),
        ops.Slice: Renamed("Slice", sizes=True),
        ops.Spectrogram: Renamed("STFT", {"onesided": "one_sided"}),
        ops.Squeeze: Renamed("Squeeze", sizes=True),
        ops.Tile: Renamed("Tile", sizes=True),
        ops.Transpose: Renamed("Transpose", {"perm": "perm"}),
        ops.Trilu: Renamed("Trilu", {"upper": "upper"}),
        ops.Unsqueeze: Renamed("Unsqueeze", sizes=True),
    }
)


@spells(ops.LocalResponseNorm)
def _local_response_norm(onnx: Speller, op: ops.LocalResponseNorm, x: Value) -> Value:
    """ONNX Runtime's LRN takes only 4 axes, an odd size, and a positive alpha and beta."""
    if onnx.outline(x).rank != 4:
        images = onnx("Reshape", x, onnx.ints([0, 0, -1, 1]))
        return onnx("Reshape", _normalize_images(onnx, op, images, x), onnx("Shape", x))
    return _normalize_images(onnx, op, x, x)


def _normalize_images(onnx: Speller, op: ops.LocalResponseNorm, images: Value, like: Value) -> Value:
    if op.size % 2 and op.alpha > 0 and op.beta > 0:
        return onnx("LRN", images, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.bias))
    axis, pads = onnx.ints([1]), ((op.size - 1) // 2, 0, 0, op.size // 2, 0, 0)
    squares = onnx("Unsqueeze", onnx("Mul", images, images), axis)  # the channels become a spatial axis
    means = onnx("AveragePool", squares, kernel_shape=(op.size, 1, 1), pads=pads, count_include_pad=1)
    alpha, beta, bias = (onnx.number(number, like) for number in (op.alpha, op.beta, op.bias))
    return onnx("Div", images, onnx("Pow", onnx("Add", onnx("Mul", onnx("Squeeze", means, axis), alpha), bias), beta))


@spells(ops.Where)
def _export_where(onnx: Speller, op: ops.Where, condition: Value, a: Value, b: Value) -> Value:
    if onnx.outline(a).dtype.kind == "b":  # ONNX Runtime has no such kernel
        return onnx("Or", onnx("And", condition, a), onnx("And", onnx("Not", condition), b))
    return onnx("Where", condition, a, b)


@spells(ImageTranspose)
def _image_transpose(onnx: Speller, op: ImageTranspose, x: Value) -> Value:
    if (rank := onnx.outline(x).rank) is None and not op.required:
        raise UnsupportedError("its number of axes is not known; give the formats as a list, one for each port")
    return onnx("Transpose", x, perm=op.perm) if rank in (4, None) else x


@spells(ops.Detach)
def _detach(onnx: Speller, op: ops.Detach, x: Value) -> Value:
    return x


@spells(ops.Range)
def _range(onnx: Speller, op: ops.Range, *bounds: Value) -> Value:
    return onnx("Range", *(onnx.shaped(bound, 0) for bound in bounds))


@spells(ops.Split)
def _split(onnx: Speller, op: ops.Split, x: Value, sizes: Input = None) -> tuple[Value, ...]:
    return onnx.many("Split", op.parts, x, *onnx.sizes(sizes), axis=op.axis, num_outputs=None if sizes else op.parts)


@spells(ops.Pad)
def _pad(onnx: Speller, op: ops.Pad, x: Value, widths: Value, fill: Input = None, axes: Input = None) -> Value:
    return onnx("Pad", x, *onnx.sizes(widths), onnx.shaped(fill, 0), *onnx.sizes(axes), mode=op.mode)


@spells(ops.SpaceToDepth)
def _space_to_depth(onnx: Speller, op: ops.SpaceToDepth, x: Value) -> Value:
    y = onnx("SpaceToDepth", x, blocksize=op.block)
    if op.mode == "DCR":
        return y
    image = onnx("Shape", y, start=2)  # a channel shuffle makes each block's channels adjacent
    grouped = onnx("Reshape", y, onnx("Concat", onnx.ints([0, op.block**2, -1]), image, axis=0))
    return onnx("Reshape", onnx("Transpose", grouped, perm=(0, 2, 1, 3, 4)), onnx("Shape", y))


@spells(ops.Scatter)
def _scatter(onnx: Speller, op: ops.Scatter, x: Value, indices: Value, updates: Value) -> Value:
    def scatter(target: Value, values: Value, reduction: str) -> Value:
        op_type = "ScatterND" if op.axis is None else "ScatterElements"
        return onnx(op_type, target, onnx.cast(indices, INT64), values, axis=op.axis, reduction=reduction)

    if op.reduction != "mean":
        return scatter(x, updates, op.reduction)
    counts = scatter(onnx.filled(1, x, 0), onnx.filled(1, updates, 0), "add")
    return onnx("Div", scatter(x, updates, "add"), counts)


@spells(ops.ReverseSequence)
def _reverse_sequence(onnx: Speller, op: ops.ReverseSequence, x: Value, lengths: Value) -> Value:
    return onnx("ReverseSequence", x, *onnx.sizes(lengths), time_axis=op.time_axis, batch_axis=1 - op.time_axis)


@spells(ops.If)
def _if(onnx: Speller, op: ops.If, condition: Value, *captured: Value) -> tuple[Value, ...]:
    """The captured values stay among the inputs, so that pruning keeps them, until the node is encoded."""
    branches: dict[str, Any] = {"then_branch": onnx.spell(op.then_net, captured)}
    branches["else_branch"] = onnx.spell(op.else_net, captured)
    return onnx.many("If", len(op.then_net.outputs), condition, *captured, **branches)
