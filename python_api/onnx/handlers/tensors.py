"""Constants, shapes, data movement, indexing and control flow."""

from dataclasses import replace

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Net, Port, Value, constant
from ...engine.ops.base import INT64, check_scalar
from ..tensors import working_dtype
from .registry import Floats, Input, Ints, handler, register
from .site import Site


@handler
def Constant(
    site: Site,
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    choices = [
        (value, None),
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ]
    given = [np.asarray(data, dtype) for data, dtype in choices if data is not None]
    if len(given) != 1:
        raise ModelError(f"expected one value, got {len(given)}")
    return site.constant(given[0])


@handler
def ConstantOfShape(site: Site, shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value
    check_scalar(ops.Spec.of(fill))
    return site.emit(ops.Expand(), site.constant(fill.reshape(())), shape)


@handler
def EyeLike(site: Site, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    matrix = site.transpose(x, 0, 1)  # raises for any other rank
    rows, columns = (site.make_range(site.get_size(matrix, axis)) for axis in (0, 1))
    is_diagonal = site.binary("equal", site.binary("sub", columns, site.reshape(rows, (-1, 1))), k)
    return site.cast(is_diagonal, site.dtype(x) if dtype is None else working_dtype(dtype))


@handler
def Range(site: Site, start: Value, limit: Value, step: Value, *, stash_type: int = 1) -> Value:
    return site.emit(ops.Range(), start, limit, step)


@handler
def Identity(site: Site, x: Value) -> Value:
    """PyTorch writes a parameter that equals another as its Identity. It names folded copies of one "onnx::..."."""
    if x.storage is None or x.storage.array.size < 2 or not site.outputs or site.outputs[0].startswith("onnx::"):
        return x
    return constant(x.storage.array, site.outputs[0])


@handler
def Dropout(
    site: Site, x: Value, rate: Input = None, training: Input = None, *, ratio: float = 0.5, seed: int = 0
) -> Value | tuple[Value, Value]:
    if training and site.scalar(training) != 0 and not (rate and site.scalar(rate) == 0):
        raise UnsupportedError("training mode is not supported; export the network in evaluation mode")
    if len(site.outputs) < 2:
        return x
    kept = site.number(1, x) if site.opset < 10 else site.constant(np.array(True))
    return x, site.emit(ops.Expand(), kept, site.emit(ops.ShapeOf(), x))


@handler
def Shape(site: Site, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return site.emit(ops.ShapeOf(start, end), x)


@handler
def Size(site: Site, x: Value) -> Value:
    return site.emit(ops.SizeOf(), x)


@handler
def Reshape(site: Site, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return site.emit(ops.Reshape(bool(allowzero)), x, shape)


@handler
def Flatten(site: Site, x: Value, *, axis: int = 1) -> Value:
    return site.emit(ops.Flatten(axis), x)


@handler
def Squeeze(site: Site, x: Value, given: Input = None, *, axes: Ints | None = None) -> Value:
    return site.emit(ops.Squeeze(), x, site.operand(given, axes))


@handler
def Unsqueeze(site: Site, x: Value, given: Input = None, *, axes: Ints | None = None) -> Value:
    return site.emit(ops.Unsqueeze(), x, site.required("axes", given, axes))


@handler
def Transpose(site: Site, x: Value, *, perm: Ints = ()) -> Value:
    return site.transpose(x, *perm)


@handler
def Concat(site: Site, first: Value, *others: Value, axis: int) -> Value:
    return site.emit(ops.Concat(axis), first, *others) if others else first


@handler
def Split(
    site: Site,
    x: Value,
    sizes: Input = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Ints | None = None,
) -> tuple[Value, ...]:
    if num_outputs not in (None, parts := len(site.outputs)):
        raise ModelError(f"num_outputs is {num_outputs}, but the node has {parts} outputs")
    return site.emit_many(ops.Split(axis, parts), parts, x, site.operand(sizes, split))


@handler
def Slice(
    site: Site,
    x: Value,
    first: Input = None,
    last: Input = None,
    chosen: Input = None,
    steps: Input = None,
    *,
    starts: Ints | None = None,
    ends: Ints | None = None,
    axes: Ints | None = None,
) -> Value:
    bounds = site.required("starts", first, starts), site.required("ends", last, ends)
    return site.emit(ops.Slice(), x, *bounds, site.operand(chosen, axes), steps)


@handler
def Pad(
    site: Site,
    x: Value,
    widths: Input = None,
    fill: Input = None,
    axes: Input = None,
    *,
    mode: str = "constant",
    pads: Ints | None = None,
    value: float = 0.0,
) -> Value:
    fill = site.number(value, x) if value else fill
    if fill and fill.storage and not fill.storage.array.size:  # how some exporters leave it out
        fill = None
    return site.emit(ops.Pad(mode), x, site.required("pads", widths, pads), fill, axes)


@handler
def Expand(site: Site, x: Value, shape: Value) -> Value:
    return site.emit(ops.Expand(), x, shape)


@handler
def Tile(site: Site, x: Value, repeats: Value) -> Value:
    return site.emit(ops.Tile(), x, repeats)


@handler
def DepthToSpace(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return site.emit(ops.DepthToSpace(blocksize, mode), x)


@handler
def SpaceToDepth(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return site.emit(ops.SpaceToDepth(blocksize, mode), x)


@handler
def Gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return site.emit(ops.Gather(axis), x, indices)


@handler
def GatherElements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return site.emit(ops.GatherElements(axis), x, indices)


@handler
def GatherND(site: Site, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return site.emit(ops.GatherND(batch_dims), x, indices)


@handler
def ScatterElements(
    site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return site.emit(ops.Scatter(axis, reduction), x, indices, updates)


register("Scatter", ScatterElements)  # its name before opset 11


@handler
def ScatterND(site: Site, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return site.emit(ops.Scatter(None, reduction), x, indices, updates)


@handler
def OneHot(site: Site, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    if site.opset < 11:  # a negative index then selected no class, as one beyond the depth does
        indices, beyond = site.cast(indices, INT64), site.reshape(site.cast(depth, INT64), ())
        indices = site.emit(ops.Where(), site.binary("less", indices, 0), beyond, indices)
    return site.emit(ops.OneHot(axis), indices, depth, values)


@handler
def Trilu(site: Site, x: Value, diagonal: Input = None, *, upper: int = 1) -> Value:
    return site.emit(ops.Trilu(bool(upper)), x, diagonal)


@handler
def ReverseSequence(site: Site, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if batch_axis + time_axis != 1:
        raise ModelError(f"the batch and time axes must be 0 and 1 in some order, got {batch_axis} and {time_axis}")
    return site.emit(ops.ReverseSequence(time_axis), x, lengths)


@handler
def NonZero(site: Site, x: Value) -> Value:
    return site.emit(ops.NonZero(), x)


@handler
def Compress(site: Site, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return site.emit(ops.Compress(axis), x, condition)


@handler
def Unique(site: Site, x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    return site.emit_many(ops.Unique(axis, bool(sorted)), 4, x)


@handler
def If(site: Site, condition: Value, *, then_branch: Net, else_branch: Net) -> tuple[Value, ...]:
    captured = list(dict.fromkeys(_captured(then_branch) + _captured(else_branch)))
    ports = tuple(Port(value.name, value, site.dtype(value)) for value in captured)
    op = ops.If(replace(then_branch, inputs=ports), replace(else_branch, inputs=ports))
    return site.emit_many(op, len(then_branch.outputs), condition, *captured)


def _captured(branch: Net) -> list[Value]:
    """What a branch reads from around it, constants aside."""
    own = {value for node in branch.nodes for value in node.outputs}
    read = [value for node in branch.nodes for value in node.inputs] + [port.value for port in branch.outputs]
    return [value for value in read if value and not value.storage and value not in own]
