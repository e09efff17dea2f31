"""The QDQ net in which a chosen set of layers is int8."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..engine import ops
from ..engine.ir import Net, Node, Value, constant
from ..engine.ops.base import FLOAT32, along
from .families import Family
from .naming import rename_equalized
from .network import Network, bias_of, input_of, is_sum, weight_of
from .ranges import Grid
from .weights import Filters


@dataclass
class Recipe:
    """How each layer would be quantised. None of it depends on which others are."""

    network: Network
    divisors: dict[Family, np.ndarray] = field(default_factory=dict)
    grids: dict[Value, Grid] = field(default_factory=dict)
    filters: dict[Node, Filters] = field(default_factory=dict)

    def assemble(self, chosen: Collection[Node]) -> Net:
        return _Assembly(self, set(chosen)).net()


class _Assembly:
    def __init__(self, recipe: Recipe, chosen: set[Node]) -> None:
        self.recipe, self.network, self.chosen = recipe, recipe.network, chosen
        self.nodes: list[Node] = []
        self.dequantized: dict[Value, Value] = {}
        used = [pair for pair in recipe.divisors.items() if not chosen.isdisjoint(pair[0].readers)]
        self.written = {layer: 1 / divisors for family, divisors in used for layer in family.writers}
        self.multiplied = {x: 1 / divisors for family, divisors in used for x in family.products}
        self.read = {layer: divisors for family, divisors in used for layer in family.readers}
        self.equalized = {x: divisors for family, divisors in used for x in (*family.members, *family.products)}

    def net(self) -> Net:
        for port in self.network.net.inputs:
            self._quantize(port.value)
        for node in self.network.net.nodes:
            if node in self.chosen:
                node = self._int8_layer(node)
            elif node in self.written or node in self.read:
                node = self._float_layer(node)
            elif is_sum(node):
                node = replace(node, inputs=tuple(map(self._summand, node.inputs)))
            self._append(node)
            for y in node.outputs:
                self._quantize(y)
        divisors = {x: self._per_channel(array, x, "divisors") for x, array in self.equalized.items()}
        return rename_equalized(replace(self.network.net, nodes=tuple(self.nodes)), divisors)

    def _per_channel(self, array: np.ndarray, x: Value, suffix: str) -> Value:
        return _floats(along(array, 1, len(self.network.shapes[x])), f"{x.name}.{suffix}")

    def _append(self, node: Node) -> None:
        if (y := node.outputs[0]) in self.multiplied:
            unscaled = Value(f"{y.name}.unscaled")
            self.nodes.append(replace(node, outputs=(unscaled,), name=f"{node.name}.unscaled"))
            factors = self._per_channel(self.multiplied[y], y, "factors")
            node = Node(ops.Binary("mul"), (unscaled, factors), (y,), node.name)
        self.nodes.append(node)

    def _emit(self, op: ops.Op, name: str, *inputs: Value) -> Value:
        self.nodes.append(Node(op, inputs, (result := Value(name),), name))
        return result

    def _int8_readers(self, x: Value) -> list[Node]:
        return [node for node in self.network.readers[x] if node in self.chosen]

    def _quantize(self, x: Value) -> None:
        if self._int8_readers(x):
            grid = [
                constant(np.array(part), f"{x.name}.{name}") for name, part in self.recipe.grids[x]._asdict().items()
            ]
            prefix = f"{x.name}.equalized" if x in self.equalized else x.name
            steps = self._emit(ops.Quantize(), f"{prefix}.quantized", x, *grid)
            self.dequantized[x] = self._emit(ops.Dequantize(), f"{prefix}.dequantized", steps, *grid)

    def _summand(self, x: Any) -> Value:
        shared = x in self.dequantized and self.network.adds_dequantized(x, self._int8_readers(x))
        return self.dequantized[x] if shared else x

    def _int8_layer(self, layer: Any) -> Node:
        filters, factors, name = self.recipe.filters[layer], self.written.get(layer, 1), layer.inputs[1].name
        weight = self._emit(
            ops.Dequantize(axis=0),
            f"{name}.dequantized",
            constant(filters.steps, name),
            _floats(filters.scales * factors, f"{name}.scale"),
            constant(np.zeros(len(filters.steps), np.int8), f"{name}.zero"),
        )
        bias = _floats(filters.bias * factors, f"{layer.name}.bias")
        return replace(layer, inputs=(self.dequantized[input_of(layer)], weight, bias))

    def _float_layer(self, layer: Any) -> Node:
        weight, bias, factors = weight_of(layer), bias_of(layer), self.written.get(layer, np.ones(1))
        if layer in self.read:
            by_group = self.read[layer].reshape(-1, weight.shape[1])
            by_filter = by_group.repeat(len(weight) // len(by_group), 0)
            weight = weight * by_filter.reshape(by_filter.shape + (1,) * (weight.ndim - 2))
        weight = _floats(weight * along(factors, 0, weight.ndim), layer.inputs[1].name)
        biases = () if bias is None else (_floats(bias * factors, layer.inputs[2].name),)
        return replace(layer, inputs=(input_of(layer), weight, *biases))


def _floats(array: np.ndarray, name: str) -> Value:
    return constant(array.astype(FLOAT32), name)
