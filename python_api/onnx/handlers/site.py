"""What a handler builds with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Node, Value, constant
from ...engine.ops.base import FLOAT32, INT64, MOST_AXES, normalize_axis
from ...engine.ops.outline import Outline, outline


class HalfOutline(Outline):
    """Of a value that is float16 in the model, and is held in float32."""


@dataclass
class Site:
    """The place of one ONNX node in the net that is being built."""

    name: str
    outputs: Sequence[str]  # the names of those that are wanted
    opset: int
    nodes: list[Node]
    outlines: dict[Value, Outline]

    def emit(self, op: ops.Op, *inputs: Value | None) -> Value:
        return self.emit_many(op, 1, *inputs)[0]

    def emit_many(self, op: ops.Op, count: int, *inputs: Value | None) -> tuple[Value, ...]:
        while inputs[-1] is None:
            inputs = inputs[:-1]
        results = tuple(Value(self._result_name(index)) for index in range(count))
        known = [self.outline(value) if value else None for value in inputs]
        is_half = self._has_half_results(op, inputs)
        for value, described in zip(results, outline(op, known, count)):
            self.outlines[value] = HalfOutline(*described) if is_half and described.dtype == FLOAT32 else described
        self.nodes.append(Node(op, inputs, results, self.name))
        return results

    def is_half(self, value: Value) -> bool:
        return isinstance(self.outlines.get(value), HalfOutline)

    def _has_half_results(self, op: ops.Op, inputs: Sequence[Value | None]) -> bool:
        """Constants do not count: they were widened when they were read."""
        if isinstance(op, ops.Cast):
            return any(x and self.dtype(x) == np.float16 for x in inputs)
        floats = [x for x in inputs if x and not x.storage and self.dtype(x) == FLOAT32]
        return bool(floats) and all(map(self.is_half, floats))

    def unary(self, kind: str, x: Value, alpha: float = 0.0, beta: float = 0.0) -> Value:
        return self.emit(ops.Unary(kind, alpha, beta), x)

    def binary(self, kind: str, a: Value, b: Value | float) -> Value:
        return self.emit(ops.Binary(kind), a, b if isinstance(b, Value) else self.number(b, a))

    def add_optional(self, x: Value, addend: Value | None) -> Value:
        return self.binary("add", x, addend) if addend else x

    def get_size(self, x: Value, axis: int) -> Value:
        """The size of an axis, as an int64 scalar."""
        return self.reshape(self.emit(ops.ShapeOf(axis, axis + 1 or None), x), ())

    def make_range(self, count: Value) -> Value:
        """The int64 vector of 0 to `count` - 1. The reshape records its rank while `count` is unknown."""
        return self.reshape(self.emit(ops.Range(), self.ints(0), count, self.ints(1)), [-1])

    def concat_sizes(self, *parts: Value | Sequence[int]) -> Value:
        return self.emit(ops.Concat(0), *(part if isinstance(part, Value) else self.ints(part) for part in parts))

    def reduce(self, kind: str, x: Value, axes: Sequence[int]) -> Value:
        return self.emit(ops.Reduce(kind), x, self.ints(axes))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit(ops.Reshape(), x, self.ints(shape))

    def reshape_like(self, x: Value, model: Value) -> Value:
        return self.emit(ops.Reshape(allow_zero=True), x, self.emit(ops.ShapeOf(), model))

    def transpose(self, x: Value, *perm: int) -> Value:
        """Of a quantised constant matrix, it transposes the integers, so that a layer still reads a Dequantize."""
        node = self._dequantized_matrix(x) if perm == (1, 0) else None
        if node is None:
            return self.emit(ops.Transpose(perm), x)
        steps = constant(np.ascontiguousarray(node.inputs[0].storage.array.T), node.inputs[0].name)
        return self.emit(ops.Dequantize(1 - node.op.axis % 2), steps, *node.inputs[1:])

    def _dequantized_matrix(self, x: Value) -> Any:
        if x.storage or self.outline(x).rank != 2:
            return None
        node: Any = next((node for node in reversed(self.nodes) if x in node.outputs), None)
        return (
            node
            if node and isinstance(node.op, ops.Dequantize) and not node.op.block and node.inputs[0].storage
            else None
        )

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x if self.dtype(x) == dtype else self.emit(ops.Cast(dtype), x)

    def constant(self, array: np.ndarray) -> Value:
        return constant(array, self._result_name(0))

    def ints(self, numbers: Sequence[int] | int) -> Value:
        return self.constant(np.array(numbers, INT64))

    def number(self, number: float, like: Value) -> Value:
        """A scalar of the same type as `like`."""
        with np.errstate(all="ignore"):
            return self.constant(np.array(number).astype(self.dtype(like)))

    def operand(self, given: Value | None, attribute: Sequence[int] | None) -> Value | None:
        """An input that older opsets give as an attribute."""
        return given if attribute is None else self.ints(attribute)

    def required(self, name: str, given: Value | None, attribute: Sequence[int] | None) -> Value:
        if (value := self.operand(given, attribute)) is None:
            raise ModelError(f"{name} must be given")
        return value

    def outline(self, value: Value) -> Outline:
        return Outline.of(value.storage.array) if value.storage else self.outlines[value]

    def dtype(self, value: Value) -> np.dtype:
        return self.outline(value).dtype

    def scalar(self, value: Value) -> float | None:
        """The number in a constant that holds just one."""
        return value.storage.array.item() if value.storage and value.storage.array.size == 1 else None

    def rank(self, value: Value) -> int:
        if (rank := self.outline(value).rank) is None:
            raise UnsupportedError(f"the number of axes of {value.name!r} must be known when the model is loaded")
        return rank

    def axes_from(self, axis: int, value: Value) -> range:
        """`axis` and all later axes, counted from the end."""
        normalize_axis(axis, MOST_AXES if axis < 0 else self.rank(value))
        return range(axis if axis < 0 else axis - self.rank(value), 0)

    def _result_name(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) and self.outputs[index] else f"{self.name}:{index}"
