"""One walk over a net that offers each node to rules, and the questions that rules ask about its inputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ops
from ...ir import Net, Node, Value
from ...ops.base import FLOAT32
from ...ops.outline import Outline, outline

# Takes the rewriter, a node's operator and its inputs. Gives the value that replaces the node's result, or None.
Rule = Callable[..., Value | None]

MAX_RULE_DEPTH = 32  # nodes that one rewrite follows back; the rest of a longer chain stays as it is


class Rewriter:
    """Rules see the nodes before theirs already rewritten, so a long idiom can be taken in steps."""

    def __init__(self, rules: Mapping[type[ops.Op], Sequence[Rule]]) -> None:
        self.rules = rules
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.outlines: dict[Value, Outline] = {}
        self.uses: Counter[Value | None] = Counter()
        self._shared: dict[tuple[ops.Op, Value], Value] = {}
        self._depth = 0  # of rules that emit nodes, to which rules apply in turn

    def rewrite(self, net: Net) -> Net:
        self.outlines.update((port.value, Outline.declared(port.dtype, port.shape)) for port in net.inputs)
        self.uses.update([value for node in net.nodes for value in node.inputs] + [port.value for port in net.outputs])
        replaced: dict[Any, Value] = {}
        for node in net.nodes:
            self.current, inputs = node, tuple(replaced.get(value, value) for value in node.inputs)
            if result := self._apply_rules(node.op, inputs):
                replaced[node.outputs[0]] = result
                self.uses[result] += self.uses[node.outputs[0]]
            else:
                self._append(node if inputs == node.inputs else replace(node, inputs=inputs))
        outputs = tuple(replace(port, value=replaced.get(port.value, port.value)) for port in net.outputs)
        return replace(net, nodes=tuple(self.nodes), outputs=outputs)

    def emit(self, op: ops.Op, *inputs: Value | None) -> Value:
        """Add a node, which is itself offered to the rules."""
        if result := self._apply_rules(op, inputs):
            return result
        result = Value(self.current.outputs[0].name)
        self._append(Node(op, inputs, (result,), self.current.name))
        return result

    def emit_once(self, op: ops.Op, x: Value) -> Value:
        """The same, but equal requests share a node."""
        if (op, x) not in self._shared:
            self._shared[op, x] = self.emit(op, x)
        return self._shared[op, x]

    def source(self, value: Value | None, op_type: type[ops.Op], kind: str | None = None) -> Any:
        """The node that makes `value`, if it has this type and kind of operator."""
        node = self.producers.get(value) if value else None
        return node if node and type(node.op) is op_type and kind in (None, getattr(node.op, "kind", None)) else None

    def operands(self, value: Value | None, kind: str) -> tuple[Any, Any]:
        """The inputs of the Binary of this kind that makes `value`, or two Nones."""
        node = self.source(value, ops.Binary, kind)
        return node.inputs if node else (None, None)

    def outline(self, value: Value) -> Outline:
        return Outline.of(value.storage.array) if value.storage else self.outlines.get(value, Outline())

    def scalar(self, value: Value | None, partner: Value) -> float | None:
        """The number in a float32 constant that leaves the shape of `partner` alone when they broadcast."""
        array = contents(value)
        if array is None or array.size != 1 or array.dtype != FLOAT32 or self.outline(partner).dtype != FLOAT32:
            return None
        number = array.item()
        return number if array.ndim <= (self.outline(partner).rank or 0) and number == number else None

    def _apply_rules(self, op: ops.Op, inputs: Sequence[Value | None]) -> Value | None:
        if self._depth == MAX_RULE_DEPTH:
            return None
        self._depth += 1
        try:
            return next(filter(None, (rule(self, op, *inputs) for rule in self.rules.get(type(op), ()))), None)
        finally:
            self._depth -= 1

    def _append(self, node: Node) -> None:
        known = [self.outline(value) if value else None for value in node.inputs]
        self.outlines.update(zip(node.outputs, outline(node.op, known, len(node.outputs))))
        self.producers.update(dict.fromkeys(node.outputs, node))
        self.nodes.append(node)


def contents(value: Value | None) -> Any:
    """A constant's array, or None."""
    return value.storage.array if value and value.storage else None


def static_specs(values: Sequence[Value | None]) -> list[Any] | None:
    """The specs of operands that are all constant or left out."""
    return ops.Spec.all_of(*map(contents, values)) if all(not value or value.storage for value in values) else None


def filled_with(value: Value | None, number: float) -> bool:
    """Whether an optional operand is left out, or a constant of this number alone."""
    return value is None or (value.storage is not None and bool(np.all(value.storage.array == number)))


def either_order(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    yield from ((a, b), (b, a))
