"""Respell a net in ONNX's operators. Names are given later, when it is encoded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ...engine import ops
from ...engine.errors import Error, UnsupportedError
from ...engine.evaluate import located
from ...engine.ir import Net, Node, Value, constant
from ...engine.ops.base import INT64
from ...engine.ops.outline import Outline, outline
from ...engine.passes.constants import prune

Input = Value | None  # an optional input
Rule = TypeVar("Rule", bound=Callable[..., Any])

# Each takes the speller, an operator and its inputs, and gives the result or results.
RULES: dict[type[ops.Op], Callable[..., Value | Sequence[Value]]] = {}


class Standard(ops.Op):
    """An ONNX operator or, with a `body`, a function of the model. A `Net` among the attributes is a branch."""

    op_type: str
    attributes: dict[str, Any]
    body: Net | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__


def spells(*types: type[ops.Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, rule))
        return rule

    return register


class Speller:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.name = ""  # of the node that is being spelled
        self.outlines: dict[Value, Outline] = {}
        self.sources: dict[Value, Node] = {}  # the engine's node behind each result
        self._fixed: set[Value] = set()

    def spell(self, net: Net, inputs: Sequence[Value] | None = None) -> Net:
        """`inputs` take the place of the ports of a branch."""
        spelled: dict[Any, Value] = dict(zip((port.value for port in net.inputs), inputs or ()))
        if inputs is None:
            self.outlines.update((port.value, Outline.declared(port.dtype, port.shape)) for port in net.inputs)
        outer, self.nodes = self.nodes, []
        for node in net.nodes:
            operands = tuple(spelled.get(value, value) for value in node.inputs)
            spelled.update(zip(node.outputs, self._spell_node(replace(node, inputs=operands))))
        outputs = tuple(replace(port, value=spelled.get(port.value, port.value)) for port in net.outputs)
        nodes, self.nodes = self.nodes, outer
        return prune(replace(net, nodes=tuple(nodes), outputs=outputs))

    def _spell_node(self, node: Node) -> Sequence[Value]:
        self.name, first = node.name, len(self.nodes)
        try:
            if not (rule := next((RULES[kind] for kind in type(node.op).__mro__ if kind in RULES), None)):
                raise UnsupportedError("ONNX has no such operator, so the graph cannot be saved")
            spelled = rule(self, node.op, *node.inputs)
        except Error as error:
            raise located(error, node) from None
        results = [spelled] if isinstance(spelled, Value) else list(spelled)
        if len(self.nodes) > first and list(self.nodes[-1].outputs) == results:  # the node's own names go to the last
            results = [Value(value.name) for value in node.outputs]
            self.nodes[-1] = replace(self.nodes[-1], outputs=tuple(results), name=node.name)
        known = outline(node.op, [self.outline(x) if x else None for x in node.inputs], len(results))
        for value, described in zip(results, known):
            self.outlines.setdefault(value, described)
            self.sources.setdefault(value, node)
        if all(x is None or self.is_fixed(x) for x in node.inputs):
            self._fixed.update(results)
        return results

    def __call__(self, op_type: str, *inputs: Input, **attributes: Any) -> Value:
        return self.many(op_type, 1, *inputs, **attributes)[0]

    def many(self, op_type: str, count: int, *inputs: Input, **attributes: Any) -> tuple[Value, ...]:
        """Attributes that are None or empty are left out."""
        given = {name: value for name, value in attributes.items() if value is not None and value != ()}
        return self.add(Standard(op_type, given), count, *inputs)

    def add(self, op: Standard, count: int, *inputs: Input) -> tuple[Value, ...]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        name = f"{self.name}/{op.op_type}"
        self.nodes.append(Node(op, inputs, results := tuple(Value(name) for _ in range(count)), name))
        return results

    def outline(self, value: Value) -> Outline:
        return Outline.of(value.storage.array) if value.storage else self.outlines.get(value, Outline())

    def is_fixed(self, value: Value) -> bool:
        """Whether it follows from constants alone."""
        return value.storage is not None or value in self._fixed

    def ints(self, numbers: Any) -> Value:
        return constant(np.array(numbers, INT64), f"{self.name}/sizes")

    def number(self, number: float, like: Value) -> Value:
        return constant(np.array(number, self.outline(like).dtype), f"{self.name}/number")

    def filled(self, number: float, like: Value, start: int, end: int | None = None) -> Value:
        """A tensor of this number, shaped as some axes of `like`."""
        known = self.outline(like)
        if known.shape is None or None in (shape := known.shape[start:end]):
            return self("Expand", self.number(number, like), self("Shape", like, start=start, end=end))
        return constant(np.full(shape, number, known.dtype), f"{self.name}/filled")  # type: ignore[type-var]

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        if (known := self.outline(x).dtype) is not None and known == dtype:
            return x
        if x.storage and known.kind in "iu":  # ONNX's shape inference misreads a Slice whose bounds are Casts
            return constant(x.storage.array.astype(dtype), x.name)
        return self("Cast", x, to=np.dtype(dtype))

    def shaped(self, x: Input, rank: int, dtype: np.dtype | None = None) -> Input:
        """An operand as the scalar or vector that ONNX demands, where the engine takes any shape or integer type."""
        if x is None:
            return None
        known, x = self.outline(x), x if dtype is None else self.cast(x, dtype)
        return x if known.rank in (rank, None) else self("Reshape", x, self.ints([-1] * rank))

    def sizes(self, *operands: Input) -> list[Input]:
        return [self.shaped(x, 1, INT64) for x in operands]
