"""Shape inference with open axes, whose size is None in a `Spec`.

Each operator's own rule is asked twice, with different sizes standing in. What differs between the answers is open.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine import ops
from ..engine.errors import ArgumentError, ShapeError, UnsupportedError
from ..engine.evaluate import infer
from ..engine.ops import Spec
from ..engine.ops.base import INT64
from ..engine.ops.outline import SAME_CHANNELS, Outline, outline
from ..tensors.sizes import SizesSpec

STAND_INS = (840, 1680)  # larger than windows, and multiples of the usual strides and groups

# Operators that fit the stand-ins if they fit any size, provided that axis 1 is fixed.
PER_CHANNEL = (ops.Conv, ops.ConvTranspose, ops.BatchNorm, ops.GroupNorm, *SAME_CHANNELS)
JOINING = (ops.Binary, ops.Where, ops.Concat)


def infer_open(op: ops.Op, inputs: Sequence[Any]) -> tuple[Spec, ...]:
    """It raises only if no sizes of the open axes would fit."""
    if op.data_dependent or isinstance(op, ops.If):
        return _data_dependent(op, inputs)
    unknown = [x for index, x in enumerate(inputs) if x and index in op.static_inputs and x.value is None]
    if not unknown and not any(x and None in x.shape for x in inputs):
        return infer(op, inputs)
    if isinstance(op, ops.Reshape) and isinstance(inputs[1], SizesSpec):
        return (_spec([size if size and size > 0 else None for size in inputs[1].entries], inputs[0].dtype),)
    if _relates_open_sizes(op, inputs):
        return _outlined(op, inputs)
    try:
        trials = [infer(op, _stand_ins(op, inputs, size)) for size in STAND_INS]
    except (ShapeError, ArgumentError) as error:
        if _fits_no_size(op, inputs):
            raise type(error)(_hide_probe_sizes(op, inputs, str(error))) from None
        return _outlined(op, inputs)
    results = tuple(map(_agreed, *trials))
    if isinstance(op, ops.Slice):
        return (_sliced(results[0], bool(unknown), *inputs),)
    if not all(isinstance(x, SizesSpec) for x in unknown):
        return tuple(_spec([None] * len(y.shape), y.dtype) for y in results)
    return results


def _hide_probe_sizes(op: ops.Op, inputs: Sequence[Any], message: str) -> str:
    """Replace by "?" the numbers of an error message that differ when the probe size does."""
    messages = []
    for size in STAND_INS:
        try:
            infer(op, _stand_ins(op, inputs, size))
        except (ShapeError, ArgumentError) as error:
            messages.append(re.split(r"(\d+)", str(error)))
    if len(messages) < 2 or messages[0][::2] != messages[1][::2]:
        return re.sub(rf"\b{STAND_INS[0]}\b", "?", message)
    return "".join(first if first == second else "?" for first, second in zip(*messages))


def _relates_open_sizes(op: ops.Op, inputs: Sequence[Any]) -> bool:
    """Whether the result depends on a difference or ratio of them, in which equal stand-ins would cancel."""
    if isinstance(op, ops.Conv | ops.ConvTranspose):
        return None in inputs[1].shape
    return isinstance(op, ops.Resize) and op.aspect != "stretch"


def _spec(shape: Any, dtype: Any) -> Spec:
    return Spec(tuple(shape), dtype)


def _stand_ins(op: ops.Op, inputs: Sequence[Any], size: int) -> list[Spec | None]:
    specs: list[Spec | None] = []
    for index, x in enumerate(inputs):
        if x is None:
            specs.append(None)
        elif index in op.static_inputs and isinstance(x, SizesSpec):
            specs.append(Spec.of(np.array([size if entry is None else entry for entry in x.entries], INT64)))
        elif index in op.static_inputs and x.value is None:
            if None in x.shape:
                raise ShapeError("a list of sizes must have a fixed length")
            specs.append(Spec.of(np.ones(x.shape, x.dtype)))
        else:
            axes = enumerate(x.shape, -len(x.shape))
            shape = tuple(_partner(op, inputs, axis) or size if side is None else side for axis, side in axes)
            specs.append(Spec(shape, x.dtype, x.value))
    return specs


def _partner(op: ops.Op, inputs: Sequence[Any], axis: int) -> int | None:
    """The size that another operand demands of an open axis, which is counted from the end."""
    joined = isinstance(op, ops.Concat)
    if not isinstance(op, JOINING) or (isinstance(op, ops.Concat) and op.axis in (axis, axis + len(inputs[0].shape))):
        return None
    sides = (x.shape[axis] for x in inputs if len(x.shape) >= -axis)
    return next((side for side in sides if side is not None and (joined or side != 1)), None)


def _fits_no_size(op: ops.Op, inputs: Sequence[Any]) -> bool:
    x, *others = inputs
    if isinstance(op, (*JOINING, ops.Softmax, ops.Transpose)):
        return True
    if any(other and None in other.shape for other in others):
        return False
    return (
        None not in x.shape[-1:]
        if isinstance(op, ops.Linear)
        else isinstance(op, PER_CHANNEL) and None not in x.shape[1:2]
    )


def _agreed(a: Spec, b: Spec) -> Spec:
    spec = _spec([m if m == n else None for m, n in zip(a.shape, b.shape)], a.dtype)
    if a.value is not None and np.array_equal(a.value, b.value):  # type: ignore[arg-type]
        spec.value = a.value
    return spec


def _sliced(y: Spec, bounds_unknown: bool, x: Spec, starts: Spec, ends: Spec, axes: Any = None, *_: Any) -> Spec:
    """A slice is clipped to its axis, so equal answers prove nothing."""
    rank = len(x.shape)
    listed = [axis % rank for axis in axes.ints()] if axes and axes.value is not None else range(rank)
    sides = enumerate(zip(x.shape, y.shape))
    return _spec(
        [None if old is None or (bounds_unknown and axis in listed) else new for axis, (old, new) in sides], y.dtype
    )


def _outlined(op: ops.Op, inputs: Sequence[Any]) -> tuple[Spec, ...]:
    count = op.parts if isinstance(op, ops.Split) else 2 if isinstance(op, ops.TopK | ops.MaxPoolWithIndices) else 1
    results = outline(op, [x and Outline(x.dtype, x.shape, x.value) for x in inputs], count)
    if any(y.shape is None for y in results):
        raise UnsupportedError(f"the number of axes that {op.label} gives cannot be told while its input has open axes")
    return tuple(_spec(y.shape, y.dtype) for y in results)


def _data_dependent(op: ops.Op, inputs: Sequence[Any]) -> tuple[Spec, ...]:
    x = inputs[0]
    match op:
        case ops.NonZero():
            return (_spec([len(x.shape), None], INT64),)
        case ops.NonMaxSuppression():
            return (_spec([None, 3], INT64),)
        case ops.Compress(axis=axis):
            shape = [None] if axis is None else list(x.shape)
            shape[ops.base.normalize_axis(axis or 0, len(shape))] = None
            return (_spec(shape, x.dtype),)
        case ops.If(then_net=branch) if all(port.shape is not None for port in branch.outputs):
            return tuple(_spec([None] * len(port.shape or ()), port.dtype) for port in branch.outputs)
    raise UnsupportedError(f"the shapes that {op.label} gives depend on its data")
