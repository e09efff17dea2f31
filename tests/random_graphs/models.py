"""Random ONNX models, of single operators and of the blocks that the planner fuses."""

import numpy as np
from onnx import TensorProto, helper

from .arithmetic import ArithmeticGenerator
from .builder import Value
from .common import CHANNEL_COUNTS, InvalidCaseError, require
from .movement import MovementGenerator


class GraphGenerator(ArithmeticGenerator, MovementGenerator):
    """Each `add_` method appends one operator or idiom that reads `x`, and returns its result."""

    def generate_model(self):
        choose = self.random.choice
        spatial_rank = choose([2] * 10 + [1, 3])
        max_size = {1: 200, 2: choose([6, 14, 24, 24, 40, 70]), 3: 10}[spatial_rank]
        sizes = [
            (
                choose([1, 1, 1, 2, 3, 5]),
                *(self.random.randint(max(1, max_size // 4), max_size) for _ in range(spatial_rank)),
            )
            for _ in range(3)
        ]
        if self.random.random() < 0.4:  # static spatial axes permit more reshapes and constants
            sizes = [(size[0], *sizes[0][1:]) for size in sizes]
        for _ in range(choose([1, 1, 1, 2, 3])):
            channels = choose((*CHANNEL_COUNTS, 3, 3, 3))
            self.inputs.append(Value(self.create_name("input"), [(size[0], channels, *size[1:]) for size in sizes]))
        self.values += self.inputs
        weights = {method: weight * choose([0, 1, 1, 1, 4]) for method, weight in OPERATOR_WEIGHTS.items()}
        weights[GraphGenerator.add_conv] += 5
        node_count = self.random.randint(3, 25)
        chain_probability = choose([0.4, 0.7, 0.9])
        while len(self.nodes) < node_count:
            lengths = len(self.nodes), len(self.initializers), len(self.values)
            x = self.values[-1] if self.random.random() < chain_probability else choose(self.values)
            try:
                self.random.choices(list(weights), list(weights.values()))[0](self, x)
            except InvalidCaseError:
                del self.nodes[lengths[0] :], self.initializers[lengths[1] :], self.values[lengths[2] :]
        consumed = {name for node in self.nodes for name in node.input}
        outputs = [v.name for v in self.values if v.name not in consumed and self.random.random() < 0.9]
        extra_probability = choose([0, 0, 0.1, 0.3])
        outputs += [v.name for v in self.values if v.name in consumed and self.random.random() < extra_probability]
        outputs = outputs or [self.values[-1].name]
        if self.random.random() < 0.1:
            outputs.append(self.emit("Identity", [Value(choose(outputs), [])], [(1,)]).name)
        if self.random.random() < 0.03:
            outputs.append(choose(outputs))
        self.random.shuffle(outputs)
        declared = {x.name: [x.get_static_size(axis) for axis in range(x.rank)] for x in self.inputs}
        feeds = [
            {x.name: self.numpy_random.standard_normal(x.shapes[index], np.float32) for x in self.inputs}
            for index in range(3)
        ]
        return build_model(self.nodes, self.initializers, declared, outputs), feeds

    def add_channels_last_block(self, x):
        require(x.rank == 4)
        y = self.emit_transpose(x, (0, 2, 3, 1))
        methods = [
            self.add_activation,
            self.add_constant_arithmetic,
            self.add_binary,
            self.add_concat,
            self.add_matmul,
            self.add_norm,
            self.add_pad,
            self.add_reduce,
        ]
        for method in self.random.choices(methods, k=self.random.randint(1, 3)):
            y = method(y)
        return self.emit_transpose(y, (0, 3, 1, 2)) if y.rank == 4 else y

    def add_squeeze_excite(self, x):
        channels = x.require_static_size(1)
        hidden = self.add_activation(self.emit_conv(self.emit_global_pool(x), max(channels // 4, 1), 1))
        gate = self.emit(self.random.choice(["Sigmoid", "HardSigmoid"]), [self.emit_conv(hidden, channels, 1)])
        return self.emit_broadcast("Mul", *self.random.sample([x, gate], 2))

    def add_inverted_residual(self, x):
        channels = x.require_static_size(1)
        width, y = channels * self.random.choice([1, 2, 4]), x
        require(width <= 256)
        steps = [
            lambda y: self.emit_conv(y, width, 1),
            self.add_batch_norm,
            self.add_activation,
            lambda y: self.emit_conv(
                y, y.require_static_size(1), self.random.choice([3, 5]), groups=y.require_static_size(1)
            ),
            self.add_activation,
            self.add_squeeze_excite,
        ]
        for step in steps:
            y = step(y) if self.random.random() < 0.7 else y
        return self.emit_broadcast("Add", *self.random.sample([x, self.emit_conv(y, channels, 1)], 2))

    def add_parallel_branches(self, x):
        channels = x.require_static_size(1)
        groups, total = self.random.choice([1, 1, channels, self.choose_groups(channels)]), None
        for kernel in self.random.choices([0, 1, 3, 3, 5], k=self.random.randint(2, 3)):
            y = (
                self.emit_conv(x, channels, kernel, dilation=self.random.choice([1, 1, 2]), groups=groups)
                if kernel
                else x
            )
            y = self.add_batch_norm(y) if self.random.random() < 0.6 else y
            total = self.emit_broadcast("Add", total, y) if total else y
        return total

    def add_preactivation(self, x):
        return self.emit_conv(
            self.emit("Relu", [self.add_batch_norm(x)]), self.choose_filters(x), self.random.choice([1, 1, 3])
        )


OPERATOR_WEIGHTS = {
    getattr(GraphGenerator, f"add_{name}"): weight
    for name, weight in {
        "conv": 14,
        "conv_transpose": 3,
        "pool": 6,
        "global_pool": 2,
        "batch_norm": 5,
        "norm": 3,
        "activation": 10,
        "decomposed_activation": 2,
        "constant_arithmetic": 7,
        "binary": 14,
        "concat": 8,
        "split": 4,
        "slice": 4,
        "gather": 1,
        "pad": 4,
        "resize": 3,
        "transpose": 3,
        "channels_last_block": 2,
        "reshape": 7,
        "reduce": 3,
        "matmul": 3,
        "squeeze_excite": 2,
        "inverted_residual": 1,
        "parallel_branches": 1,
        "power": 2,
        "preactivation": 2,
    }.items()
}


def build_model(nodes, initializers, input_shapes, output_names):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in input_shapes.items()]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
    graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
