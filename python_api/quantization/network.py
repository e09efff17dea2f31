"""The float network in the form that is quantised, and what is known of its structure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ..engine import ops
from ..engine.ir import Net, Node, Value, ports_of
from ..engine.ops.base import FLOAT32, Shape
from ..engine.options import Options
from ..engine.passes.constants import prune
from ..engine.passes.idioms import rewrite_idioms
from ..engine.passes.idioms.rewriter import Rewriter, contents
from ..engine.passes.partition import partition
from ..engine.program import Program
from ..onnx.export.folding import optimized
from .naming import rename_superseded

WEIGHTED = ops.Conv | ops.ConvTranspose | ops.Linear


class Network:
    """A snapshot of the weights, with batch norms and biases folded in and exporters' idioms as single operators."""

    def __init__(self, net: Net) -> None:
        walk = Rewriter({})
        self.net = walk.rewrite(optimized(rename_superseded(rewrite_idioms(optimized(net, True))), True))
        self.producers, self._outline = walk.producers, walk.outline
        self.readers: dict[Any, list[Node]] = defaultdict(list)
        for node in self.net.nodes:
            for value in node.inputs:
                self.readers[value].append(node)
        planned = partition(self.net)[0]
        self.scores = self._scores(port.value for port in planned.outputs)  # where the error is judged
        self._judged = set(with_outputs(self.net, self.scores).nodes)
        self.pinned = {*self.scores, *(port.value for port in self.net.outputs)}  # their values must not change
        self.layers = [node for node in self.net.nodes if isinstance(node.op, WEIGHTED)]
        self.shapes: dict[Any, Shape] = {}  # of every value, once measured

    def measure(self, sample: Sequence[np.ndarray], options: Options) -> None:
        values = [*(port.value for port in self.net.inputs), *self.net.constants(), *self.producers]
        nodes = [Node(ops.ShapeOf(), (value,), (Value(value.name),), "") for value in values]
        net = with_outputs(replace(self.net, nodes=(*self.net.nodes, *nodes)), (node.outputs[0] for node in nodes))
        self.shapes = {value: tuple(shape.tolist()) for value, shape in zip(values, Program(net, options).run(sample))}

    def multiply_adds(self, layer: Node) -> int:
        """Each weight meets every pixel of the result, or of the input if the layer is transposed."""
        side = input_of(layer) if isinstance(layer.op, ops.ConvTranspose) else layer.outputs[0]
        return prod(self.shapes[side]) * prod(self.shapes[layer.inputs[1]][1:])

    def obstacle(self, layer: Any) -> str | None:
        """Why a layer cannot be int8."""
        if isinstance(layer.op, ops.ConvTranspose):
            return "transposed"
        if not has_fixed_weights(layer):
            return "weights are not constant"
        if (weight := weight_of(layer)).dtype != FLOAT32 or not weight.size:
            return "weights are not float32"
        if (bias := bias_of(layer)) is not None and not np.isfinite(bias).all():
            return "bias is not finite"
        if getattr(layer.op, "groups", 1) > 1:
            return "depthwise" if weight.shape[1] == 1 else "grouped"
        return None if layer in self._judged else "shape depends on data"

    def adds_dequantized(self, x: Value, layers: Iterable[Node]) -> bool:
        """Whether residual sums read `x` as these layers do, in int8. That pays unless the layers widen it."""
        narrowing = all(weight_of(layer).shape[0] <= weight_of(layer).shape[1] for layer in layers)
        return narrowing and any(map(is_sum, self.readers[x]))

    def _scores(self, outputs: Iterable[Value]) -> list[Value]:
        """The outputs or, where those are decisions or probabilities, what they are made from."""
        scores, waiting, seen = [], list(outputs), set()
        while waiting:
            value = waiting.pop()
            if value in seen or not (node := self.producers.get(value)) or _is_measure(node):
                continue
            seen.add(value)
            squashed = isinstance(node.op, ops.Softmax) or node.op == ops.Unary("sigmoid")
            if squashed or self._outline(value).dtype != FLOAT32:
                waiting += filter(None, node.inputs)
            else:
                scores.append(value)
        return scores


def with_outputs(net: Net, values: Iterable[Value]) -> Net:
    return prune(replace(net, outputs=ports_of(values)))


def has_fixed_weights(layer: Node) -> bool:
    return all(value is None or value.storage for value in layer.inputs[1:])


def input_of(layer: Any) -> Value:
    return layer.inputs[0]


def weight_of(layer: Node) -> Any:
    return contents(layer.inputs[1])


def bias_of(layer: Node) -> Any:
    return contents((*layer.inputs, None)[2])


def is_sum(node: Node) -> bool:
    return node.op == ops.Binary("add") and not any(value and value.storage for value in node.inputs)


def _is_measure(node: Node) -> bool:
    return isinstance(node.op, ops.ShapeOf | ops.SizeOf)
