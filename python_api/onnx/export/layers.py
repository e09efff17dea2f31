"""Global and adaptive pooling, normalisation and sampling."""

from ...engine import ops
from ...engine.ir import Net, Port, Value
from ...engine.ops.base import INT64
from .speller import Input, Speller, Standard, spells


@spells(ops.GlobalPool)
def _global_pool(onnx: Speller, op: ops.GlobalPool, x: Value) -> Value:
    return onnx(f"Global{op.kind.title()}Pool", x)


@spells(ops.AdaptivePool)
def _adaptive_pool(onnx: Speller, op: ops.AdaptivePool, x: Value) -> Value:
    """ONNX has no such operator, so it is a function of the model, which holds for every image size."""
    body, image = Speller(), Value("x")
    body.outlines[image], y = onnx.outline(x), image
    for axis, cells in enumerate(op.sizes, 2):
        y = _pool_cells(body, op, image, y, axis, cells) if cells else y
    sizes = tuple(size or 0 for size in op.sizes)
    name = "_".join(["AdaptivePool", op.kind, *map(str, sizes), onnx.outline(x).dtype.name])
    net = Net((Port("x", image),), (Port("y", y),), tuple(body.nodes))
    return onnx.add(Standard(name, {"kind": op.kind, "sizes": sizes}, net), 1, x)[0]


def _pool_cells(onnx: Speller, op: ops.AdaptivePool, image: Value, x: Value, axis: int, cells: int) -> Value:
    """Gather each cell's pixels along a new axis, repeating the last to equal length, and reduce that."""
    size = onnx("Gather", onnx("Shape", image), onnx.ints(axis))
    column, count = (cells, 1) + (1,) * (len(op.sizes) + 1 - axis), onnx.ints(cells)
    scaled = onnx("Mul", onnx.ints([[cell] for cell in range(cells)]), size)
    first = onnx("Div", scaled, count)
    last = onnx("Div", onnx("Add", scaled, onnx("Sub", size, onnx.ints(1))), count)
    lengths = onnx("Add", onnx("Sub", last, first), onnx.ints(1))
    steps = onnx("Range", onnx.ints(0), onnx("ReduceMax", lengths, keepdims=0), onnx.ints(1))
    pixels = onnx("Gather", x, onnx("Min", onnx("Add", first, steps), last), axis=axis)
    if op.kind == "max":
        return onnx("ReduceMax", pixels, onnx.ints([axis + 1]), keepdims=0)
    inside = onnx("Reshape", onnx("Less", steps, lengths), onnx.ints((cells, -1, *column[2:])))
    divisors = onnx.cast(onnx("Reshape", lengths, onnx.ints(column)), onnx.outline(image).dtype)
    shares = onnx("Where", inside, onnx("Div", pixels, divisors), onnx.number(0, image))
    return onnx("ReduceSum", shares, onnx.ints([axis + 1]), keepdims=0)


@spells(ops.BatchNorm)
def _batch_norm(onnx: Speller, op: ops.BatchNorm, *inputs: Value) -> Value:
    return onnx("BatchNormalization", *inputs, epsilon=float(op.epsilon))


@spells(ops.ChannelMoments)
def _channel_moments(onnx: Speller, op: ops.ChannelMoments, x: Value) -> tuple[Value, Value]:
    runs, axes = onnx("Reshape", x, onnx.ints([0, 0, -1])), onnx.ints([0, 2])
    centred = onnx("Sub", runs, mean := onnx("ReduceMean", runs, axes))
    return onnx("Squeeze", mean, axes), onnx("ReduceMean", onnx("Mul", centred, centred), axes, keepdims=0)


@spells(ops.GroupNorm)
def _group_norm(onnx: Speller, op: ops.GroupNorm, x: Value, scale: Input = None, bias: Input = None) -> Value:
    operands = x, scale or onnx.filled(1, x, 1, 2), bias or onnx.filled(0, x, 1, 2)
    return onnx(f"{op.label}alization", *operands, num_groups=op.groups, epsilon=float(op.epsilon))


@spells(ops.LayerNorm)
def _layer_norm(onnx: Speller, op: ops.LayerNorm, x: Value, scale: Input = None, bias: Input = None) -> Value:
    scale = scale or (onnx.filled(1, bias, 0) if bias else onnx.filled(1, x, op.axis))
    return onnx("LayerNormalization", x, scale, bias, axis=op.axis, epsilon=float(op.epsilon))


@spells(ops.Softmax)
def _softmax(onnx: Speller, op: ops.Softmax, x: Value) -> Value:
    return onnx(op.label, x, axis=op.axis)


@spells(ops.RoiAlign)
def _roi_align(onnx: Speller, op: ops.RoiAlign, x: Value, regions: Value, images: Value) -> Value:
    return onnx(
        "RoiAlign",
        x,
        regions,
        onnx.cast(images, INT64),
        coordinate_transformation_mode="half_pixel" if op.half_pixel else "output_half_pixel",
        mode=op.mode,
        output_height=op.sizes[0],
        output_width=op.sizes[1],
        sampling_ratio=op.samples,
        spatial_scale=float(op.scale),
    )
