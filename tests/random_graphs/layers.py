"""Random convolutions, poolings, normalisations and matrix products."""

import math

import numpy as np

from .builder import GraphBuilder
from .common import CHANNEL_COUNTS, require


class LayerGenerator(GraphBuilder):
    def add_conv(self, x):
        choose, channels, rank = self.random.choice, x.require_static_size(1), x.rank - 2
        kind = choose(["pointwise"] * 4 + ["dense"] * 3 + ["depthwise"] * 3 + ["general"] * 3)
        if kind == "pointwise":
            return self.emit_conv(x, self.choose_filters(x), 1, choose([1] * 7 + [2]))
        if kind == "dense":
            return self.emit_conv(
                x, self.choose_filters(x), choose([3, 3, 3, 3, 5, 7]), choose([1, 1, 1, 2]), choose([1] * 6 + [2, 3])
            )
        if kind == "depthwise":
            return self.emit_conv(
                x,
                channels * choose([1] * 6 + [2, 3]),
                choose([1, 3, 3, 3, 5, 7]),
                choose([1, 1, 2]),
                choose([1] * 5 + [2]),
                channels,
            )
        groups = choose([1, self.choose_groups(channels)])
        filters = choose([channels, groups * choose([1, 2, 3, 4, 8, 12, 16])])
        if self.random.random() < 0.1:
            patch_size = choose([2, 4, 8])
            return self.emit_conv(x, filters, patch_size, patch_size, 1, groups, [0, 0] * rank)
        kernel, stride, dilation = (
            [choose(options) for _ in range(rank)]
            for options in ([1, 2, 3, 3, 4, 5, 7, 9], [1, 1, 1, 2, 2, 3, 4], [1, 1, 1, 2, 4])
        )
        return self.emit_conv(
            x, filters, kernel, stride, dilation, groups, [self.random.randint(0, 4) for _ in range(2 * rank)]
        )

    def add_conv_transpose(self, x):
        choose, channels, rank = self.random.choice, x.require_static_size(1), x.rank - 2
        require(1 <= rank <= 3)
        groups = choose([1, 1, channels, self.choose_groups(channels)])
        filters = choose([1, 2, 3, 8, 16, 17, channels // groups])
        kernel, stride, dilation = (
            [choose(options) for _ in range(rank)] for options in ([1, 2, 2, 3, 4, 5], [1, 2, 2, 2, 3], [1, 1, 1, 1, 2])
        )
        if self.random.random() < 0.5:
            kernel, stride, dilation = ([sizes[0]] * rank for sizes in (kernel, stride, dilation))
        pads = [self.random.randrange(k) for k in kernel * 2] if self.random.random() < 0.6 else [0, 0] * rank
        extra = [self.random.randrange(s) * choose([0, 1]) for s in stride]
        shapes = [
            (
                s[0],
                groups * filters,
                *(
                    (s[2 + i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 + extra[i] - pads[i] - pads[rank + i]
                    for i in range(rank)
                ),
            )
            for s in x.shapes
        ]
        operands = [x, self.create_normal((channels, filters, *kernel), (2 * channels / groups) ** -0.5)]
        operands += [self.create_normal(groups * filters)] if self.random.random() < 0.7 else []
        return self.emit(
            "ConvTranspose",
            operands,
            shapes,
            strides=stride,
            dilations=dilation,
            group=groups,
            pads=pads,
            output_padding=extra,
        )

    def add_pool(self, x):
        choose, rank = self.random.choice, x.rank - 2
        require(1 <= rank <= 3)
        op_type, style = choose(["MaxPool", "AveragePool"]), choose(["halving", "halving", "same", "general"])
        kernel, stride, pads, ceil_mode = [2] * rank, [2] * rank, [0, 0] * rank, 0
        if style == "same":
            kernel, stride, pads = [3] * rank, [choose([1, 2])] * rank, [1, 1] * rank
        elif style == "general":
            kernel, stride = ([self.random.randint(1, max_size) for _ in range(rank)] for max_size in (5, 3))
            pads, ceil_mode = [self.random.randint(0, k // 2) for k in kernel * 2], choose([0, 0, 1])

        def compute_size(size, i):
            span = size + pads[i] + pads[rank + i] - kernel[i]
            require(span >= 0)
            count = (-(-span // stride[i]) if ceil_mode else span // stride[i]) + 1
            require((count - 1) * stride[i] < size + pads[i])
            return count

        shapes = [(*s[:2], *(compute_size(s[2 + i], i) for i in range(rank))) for s in x.shapes]
        attributes = {"count_include_pad": choose([0, 1 - ceil_mode])} if op_type == "AveragePool" else {}
        return self.emit(
            op_type, [x], shapes, kernel_shape=kernel, strides=stride, pads=pads, ceil_mode=ceil_mode, **attributes
        )

    def add_global_pool(self, x):
        return self.emit_global_pool(x, self.random.choice(["GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"]))

    def add_batch_norm(self, x):
        channels = x.require_static_size(1)
        return self.emit(
            "BatchNormalization", [x, *(self.create_normal(channels) for _ in range(3)), self.create_positive(channels)]
        )

    def add_norm(self, x):
        kind = self.random.choice(
            ["instance", "layer", "decomposed layer", "group", "decomposed group", "lrn", "softmax", "softmax"]
        )
        if kind == "softmax":
            return self.emit(self.random.choice(["Softmax", "LogSoftmax"]), [x], axis=self.choose_axis(x))
        if kind == "layer":
            size = x.require_static_size(-1)
            return self.emit(
                "LayerNormalization", [x, self.create_normal(size), self.create_normal(size)], epsilon=1e-2
            )
        if kind == "decomposed layer":
            require(x.rank)
            centred = self.emit_broadcast("Sub", x, self.emit_reduce("ReduceMean", x, [-1], 1))
            variance = self.emit_reduce("ReduceMean", self.emit("Pow", [centred, self.create_constant(2)]), [-1], 1)
            return self.emit_broadcast(
                "Div", centred, self.emit("Sqrt", [self.emit("Add", [variance, self.create_constant(1e-2)])])
            )
        require(x.rank >= 3)
        channels = x.require_static_size(1)
        if kind == "lrn":
            require(x.rank == 4)
            return self.emit("LRN", [x], size=self.random.choice([3, 5]), alpha=0.1)
        groups = self.choose_groups(channels)
        if kind == "decomposed group":
            grouped = self.emit(
                "Reshape",
                [x, self.create_integers([0, groups, -1])],
                [(s[0], groups, math.prod(s[1:]) // groups) for s in x.shapes],
            )
            normalized = self.emit(
                "InstanceNormalization",
                [grouped, self.create_constant(np.ones(groups)), self.create_constant(np.zeros(groups))],
                epsilon=1e-2,
            )
            return self.emit("Reshape", [normalized, self.emit_shape(x)], x.shapes)
        operands = [x, self.create_normal(channels), self.create_normal(channels)]
        if kind == "group":
            return self.emit("GroupNormalization", operands, num_groups=groups, epsilon=1e-2)
        return self.emit("InstanceNormalization", operands, epsilon=1e-2)

    def add_matmul(self, x):
        require(x.rank >= 2)
        if self.random.random() < 0.25:
            other = self.random.choice(
                [
                    y
                    for y in self.values
                    if y.rank == x.rank and y.replace_axis(x.rank - 2, bool) == x.replace_axis(x.rank - 2, bool)
                ]
            )
            right = self.emit_transpose(other, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
            product = self.emit("MatMul", [x, right], [(*s[:-1], t[-1]) for s, t in zip(x.shapes, right.shapes)])
            return self.emit("Mul", [product, self.create_constant(1 / x.shapes[0][-1])])
        depth, width = x.require_static_size(-1), self.random.choice(CHANNEL_COUNTS)
        require(depth < 20_000)
        shapes = x.replace_axis(x.rank - 1, lambda _: width)
        if x.rank == 2 and self.random.random() < 0.5:
            return self.emit(
                "Gemm",
                [x, self.create_normal((width, depth), depth**-0.5), self.create_normal(width)],
                shapes,
                transB=1,
                alpha=self.random.choice([1.0, 0.5]),
            )
        y = self.emit("MatMul", [x, self.create_normal((depth, width), depth**-0.5)], shapes)
        return self.emit("Add", [y, self.create_normal(width)]) if self.random.random() < 0.5 else y
