"""Random activations, elementwise arithmetic and reductions."""

from onnx import TensorProto

from .builder import GraphBuilder
from .common import require


class ArithmeticGenerator(GraphBuilder):
    def add_activation(self, x):
        kind = self.random.choice(
            ["Relu"] * 10
            + ["Clip"] * 3
            + ["PRelu"] * 2
            + [
                "Sigmoid",
                "Sigmoid",
                "Tanh",
                "LeakyRelu",
                "HardSigmoid",
                "HardSwish",
                "Elu",
                "Selu",
                "Celu",
                "Softplus",
                "Softsign",
                "Mish",
                "Gelu",
                "Erf",
                "Abs",
                "Neg",
                "Sin",
                "Identity",
                "Dropout",
            ]
        )
        if kind == "Clip":
            bounds = self.random.choice([(0, 6), (0, 1), (-1, 0.5), (0, None), (None, 0.3), (0.2, None)])
            return self.emit("Clip", [x, *(None if bound is None else self.create_constant(bound) for bound in bounds)])
        if kind == "PRelu":
            return self.emit("PRelu", [x, self.create_normal(self.choose_constant_shape(x))])
        attributes = (
            {"alpha": self.random.choice([0.1, 0.5, 1.5])}
            if kind in ("LeakyRelu", "Elu", "HardSigmoid", "Celu")
            else {}
        )
        return self.emit(kind, [x], **attributes)

    def add_decomposed_activation(self, x):
        kind, constant = (
            self.random.choice(["silu", "hard swish", "hard sigmoid", "gelu", "mish", "residual"]),
            self.create_constant,
        )
        if kind == "gelu":
            gate = self.emit("Add", [self.emit("Erf", [self.emit("Div", [x, constant(2**0.5)])]), constant(1)])
            return self.emit("Mul", [self.emit("Mul", [x, gate]), constant(0.5)])
        if kind == "mish":
            return self.emit("Mul", [x, self.emit("Tanh", [self.emit("Softplus", [x])])])
        if kind.startswith("hard"):
            gate = self.emit(
                "Clip", [self.emit("Add", [x, constant(self.random.choice([3, 3, 1]))]), constant(0), constant(6)]
            )
            return self.emit("Div", [self.emit("Mul", [x, gate]) if kind == "hard swish" else gate, constant(6)])
        product = self.emit("Mul", [x, self.emit(self.random.choice(["Sigmoid", "HardSigmoid"]), [x])])
        return self.emit("Add", [x, product]) if kind == "residual" else product

    def add_constant_arithmetic(self, x):
        op_type, shape = (
            self.random.choice(["Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min"]),
            self.choose_constant_shape(x),
        )
        if self.random.random() < 0.05 and x.rank < 5:
            shape = (1,) * (x.rank + 1 - len(shape)) + shape
        if op_type == "Div":
            return self.emit_broadcast("Div", x, self.create_positive(shape))
        return self.emit_broadcast(op_type, *self.random.sample([x, self.create_normal(shape)], 2))

    def add_binary(self, x):
        def can_broadcast(y):
            return all(a == b or 1 in (a, b) for s, t in zip(x.shapes, y.shapes) for a, b in zip(s[::-1], t[::-1]))

        candidates = [y for y in self.values if can_broadcast(y) and (y is not x or self.random.random() < 0.15)]
        require(candidates)
        op_type = self.random.choice(["Add"] * 8 + ["Mul"] * 4 + ["Sub", "Sub", "Max", "Min", "Sum", "Mean", "Where"])
        operands = self.random.sample([x, self.random.choice(candidates)], 2)
        if op_type == "Where":  # the condition reads a graph input, so rounding cannot change it
            source = self.random.choice(self.inputs)
            return self.emit_broadcast(
                "Where", self.emit("Greater", [source, self.create_constant(0)], reusable=False), *operands
            )
        return self.emit_broadcast(
            op_type, *operands, *([self.random.choice(candidates)] if op_type in ("Sum", "Mean") else [])
        )

    def add_power(self, x):
        kind = self.random.choice(["Pow", "Exp", "Log", "Sqrt", "Reciprocal", "Cast"])
        if kind == "Cast":
            return self.emit(
                "Cast", [self.emit("Cast", [x], reusable=False, to=TensorProto.DOUBLE)], to=TensorProto.FLOAT
            )
        if kind == "Pow":
            return self.emit("Pow", [x, self.create_constant(self.random.choice([1, 2, 3]))])
        return self.emit(kind, [self.emit("Add", [self.emit("Sigmoid", [x]), self.create_constant(0.5)])])

    def add_reduce(self, x):
        require(x.rank)
        op_type = self.random.choice(
            ["ReduceMean"] * 4
            + ["ReduceSum", "ReduceMax", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp", "CumSum"]
        )
        if op_type == "CumSum":
            return self.emit(
                "CumSum",
                [x, self.create_integers(self.choose_axis(x))],
                reverse=self.random.randint(0, 1),
                exclusive=self.random.randint(0, 1),
            )
        axes = self.random.choice(
            [
                [self.choose_axis(x)],
                list(range(2, x.rank)),
                [1, 2][: x.rank - 1],
                self.random.sample(range(x.rank), self.random.randint(1, x.rank)),
            ]
        )
        require(axes)
        return self.emit_reduce(op_type, x, axes, self.random.choice([1, 1, 0]))
