"""Appends ONNX nodes to a graph, and tracks the shape of each value for three sets of input shapes."""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from .common import CHANNEL_COUNTS, MAX_ELEMENTS, InvalidCaseError, require


@dataclass(eq=False)
class Value:
    name: str
    shapes: list  # one shape for each set of input shapes

    @property
    def rank(self):
        return len(self.shapes[0])

    def get_static_size(self, axis):
        """The size of `axis` if it is equal in all shapes, else None."""
        sizes = {shape[axis] for shape in self.shapes}
        return sizes.pop() if len(sizes) == 1 else None

    def require_static_size(self, axis):
        require(-self.rank <= axis < self.rank and self.get_static_size(axis))
        return self.get_static_size(axis)

    def replace_axis(self, axis, function):
        return [(*shape[:axis], function(shape[axis]), *shape[axis + 1 :]) for shape in self.shapes]


class GraphBuilder:
    def __init__(self, seed):
        self.random, self.numpy_random = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self.values, self.inputs = [], [], [], []
        self.name_count = 0

    def create_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def create_constant(self, array, dtype=np.float32):
        self.initializers.append(numpy_helper.from_array(np.asarray(array, dtype), name := self.create_name("c")))
        return Value(name, [np.shape(array)] * 3)

    def create_integers(self, array):
        return self.create_constant(array, np.int64)

    def create_normal(self, shape, scale=1.0):
        return self.create_constant(self.numpy_random.standard_normal(shape) * scale)

    def create_positive(self, shape):
        return self.create_constant(self.numpy_random.uniform(0.5, 1.5, shape))

    def emit_many(self, op_type, inputs, output_shapes, reusable=True, **attributes):
        for shapes in output_shapes:
            require(all(min(shape, default=1) > 0 and math.prod(shape) <= MAX_ELEMENTS for shape in shapes))
        results = [Value(self.create_name("v"), [tuple(shape) for shape in shapes]) for shapes in output_shapes]
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(
            helper.make_node(op_type, names, [y.name for y in results], f"n_{results[0].name}", **attributes)
        )
        self.values += results if reusable else []
        return results

    def emit(self, op_type, inputs, shapes=None, **attributes):
        return self.emit_many(op_type, inputs, [shapes or inputs[0].shapes], **attributes)[0]

    def emit_broadcast(self, op_type, *operands, **attributes):
        try:
            shapes = [np.broadcast_shapes(*shapes) for shapes in zip(*(x.shapes for x in operands))]
        except ValueError:
            raise InvalidCaseError from None
        return self.emit(op_type, operands, shapes, **attributes)

    def emit_conv(self, x, filters, kernel, stride=1, dilation=1, groups=1, pads=None):
        channels, rank = x.require_static_size(1), x.rank - 2
        require(1 <= rank <= 3)
        kernel, stride, dilation = (
            [item] * rank if isinstance(item, int) else item for item in (kernel, stride, dilation)
        )
        pads = pads or [(k - 1) * d // 2 for k, d in zip(kernel, dilation)] * 2
        shapes = [
            (
                s[0],
                filters,
                *(
                    (s[2 + i] + pads[i] + pads[rank + i] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1
                    for i in range(rank)
                ),
            )
            for s in x.shapes
        ]
        depth = channels // groups * math.prod(kernel)
        require(max(map(math.prod, shapes)) * depth < 3e8)
        operands = [x, self.create_normal((filters, channels // groups, *kernel), depth**-0.5)]
        operands += [self.create_normal(filters, 0.5)] if self.random.random() < 0.7 else []
        if self.random.random() < 0.05:  # weights or bias that are computed in each call
            index, source = self.random.randrange(1, len(operands)), self.random.choice(self.inputs)
            factor = self.emit("Sigmoid", [self.emit_reduce("ReduceMax", source, list(range(source.rank)), 0)])
            operands[index] = self.emit("Mul", [operands[index], factor], reusable=False)
        if self.random.random() < 0.08 and max(dilation) == 1 and all(k >= s for k, s in zip(kernel, stride)):
            shapes = [(s[0], filters, *(-(-size // step) for size, step in zip(s[2:], stride))) for s in x.shapes]
            return self.emit(
                "Conv",
                operands,
                shapes,
                strides=stride,
                group=groups,
                auto_pad=self.random.choice(["SAME_UPPER", "SAME_LOWER"]),
            )
        return self.emit("Conv", operands, shapes, strides=stride, dilations=dilation, group=groups, pads=pads)

    def emit_transpose(self, x, perm):
        return self.emit("Transpose", [x], [tuple(shape[axis] for axis in perm) for shape in x.shapes], perm=list(perm))

    def emit_shape(self, x, **attributes):
        return self.emit("Shape", [x], [(1,)], reusable=False, **attributes)

    def emit_global_pool(self, x, op_type="GlobalAveragePool"):
        require(x.rank >= 3)
        return self.emit(op_type, [x], [shape[:2] + (1,) * (x.rank - 2) for shape in x.shapes])

    def emit_reduce(self, op_type, x, axes, keepdims):
        reduced = {axis % x.rank for axis in axes}
        shapes = [[1 if i in reduced else n for i, n in enumerate(s) if keepdims or i not in reduced] for s in x.shapes]
        return self.emit(op_type, [x, self.create_integers(axes)], shapes, keepdims=keepdims)

    def choose_filters(self, x):
        return self.random.choice([x.require_static_size(1), self.random.choice(CHANNEL_COUNTS)])

    def choose_groups(self, channels):
        return self.random.choice([g for g in range(1, channels + 1) if channels % g == 0])

    def choose_axis(self, x):
        require(x.rank)
        return 1 if x.rank > 1 and self.random.random() < 0.6 else self.random.randrange(x.rank)

    def choose_constant_shape(self, x):
        kind = self.random.choice(["scalar", "channel", "channel", "random"])
        if kind == "scalar" or not x.rank:
            return (1,) * self.random.choice([0, 0, min(1, x.rank), x.rank])
        kept = [1] if kind == "channel" else [axis for axis in range(x.rank) if self.random.random() < 0.5]
        shape = [(x.get_static_size(axis) or 1) if axis in kept else 1 for axis in range(x.rank)]
        return tuple(shape[self.random.randint(0, 1) :])
