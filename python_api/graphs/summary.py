"""What each node of a graph, or each step of its plan, does."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..engine import ops
from ..engine.cpu.plan import Plan
from ..engine.errors import Error, UnsupportedError
from ..engine.evaluate import evaluate, located
from ..engine.ir import Net, Node, Value
from ..engine.ops import Spec
from ..engine.ops.outline import Outline, Sizes, outline
from ..text import table
from .inference import infer_open
from .topology import Topology

MOST_EVALUATED = 1024  # elements; enough for arithmetic on shapes


class Row(NamedTuple):
    name: str
    operator: str
    parents: tuple[str, ...]
    children: tuple[str, ...]
    shapes: tuple[Sizes | None, ...]  # of its results; None is an open axis, or a shape of which nothing is known
    dtype: np.dtype | None
    layout: str
    parameters: int  # the floats in its weights; a shared weight counts at its first use
    operations: int | None  # of convolutions and matrix products, two for each multiply-add; None with open axes


def describe_nodes(net: Net, topology: Topology | None = None) -> list[Row]:
    known: dict[Any, Any] = {port.value: Outline.declared(port.dtype, port.shape) for port in net.inputs}
    known.update((value, Outline.of(value.storage.array)) for value in net.constants() if value.storage)
    counted: set[Value] = set()
    rows = []
    for entry in (topology or Topology(net.nodes)).nodes:
        node = entry.node
        inputs = [known.get(value) for value in node.inputs]
        known.update(zip(node.outputs, results := _outlines(node, inputs)))
        weights = {x for index, x in enumerate(node.inputs) if x and x.storage and index not in node.op.static_inputs}
        parameters = sum(known[x].value.size for x in weights - counted if known[x].dtype.kind == "f" and known[x].rank)
        counted |= weights
        parents, children = (tuple(other.name for other in side) for side in (entry.parents, entry.children))
        shapes, operations = tuple(y.shape for y in results), _operations(node.op, inputs, results[0])
        rows.append(
            Row(node.name, node.op.label, parents, children, shapes, results[0].dtype, "plain", parameters, operations)
        )
    return rows


def describe_steps(plan: Plan, nodes: Sequence[Row]) -> list[Row]:
    """A step has the name of a node that it stands for, and counts that node's parameters."""
    parameters = {row.name: row.parameters for row in nodes if row.parameters}
    children: list[list[str]] = [[] for _ in plan.steps]
    for step in plan.steps:
        for source in dict.fromkeys(step.sources):
            children[source].append(step.name)
    last = {step.name: step for step in plan.steps} | {step.name: step for step in plan.steps if step.flops}
    return [
        Row(
            step.name,
            step.algorithm,
            tuple(plan.steps[source].name for source in dict.fromkeys(step.sources)),
            tuple(readers),
            (step.shape,),
            step.dtype,
            step.layout,
            parameters.get(step.name, 0) if last[step.name] is step else 0,
            step.flops,
        )
        for step, readers in zip(plan.steps, children)
    ]


def as_text(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> tuple[object, ...]:
        neighbours, dtype = (", ".join(row.parents), ", ".join(row.children)), "?" if row.dtype is None else row.dtype
        amounts = _amount(row.parameters), _amount(row.operations)
        return row.name, row.operator, *neighbours, shapes_text(row), dtype, row.layout, *amounts

    operations = [row.operations for row in rows]
    totals = sum(row.parameters for row in rows), None if None in operations else sum(filter(None, operations))
    return table([Row._fields, *map(cells, rows), ("total", *[""] * 6, *map(_amount, totals))], text_columns=7)


def shapes_text(row: Row) -> str:
    return " ".join("?" if shape is None else str(list(shape)).replace("None", "?") for shape in row.shapes)


def _amount(count: int | None) -> str:
    return "?" if count is None else f"{count:,}" if count else ""


def _outlines(node: Node, inputs: Sequence[Any]) -> list[Outline]:
    if all(x is None or (x.shape is not None and x.dtype is not None) for x in inputs):
        try:
            with suppress(UnsupportedError):
                specs = infer_open(node.op, [x and Spec(x.shape, x.dtype, x.value) for x in inputs])
                small = all(None not in y.shape and prod(y.shape) <= MOST_EVALUATED for y in specs)
                if small and all(x is None or (x.value is not None and x.value.size <= MOST_EVALUATED) for x in inputs):
                    return list(map(Outline.of, evaluate(node.op, [x and x.value for x in inputs])))
                return [Outline(y.dtype, y.shape, y.value) for y in specs]
        except Error as error:
            raise located(error, node) from None
    return outline(node.op, inputs, len(node.outputs))


def _operations(op: ops.Op, inputs: Sequence[Any], y: Outline) -> int | None:
    if not isinstance(op, ops.Conv | ops.ConvTranspose | ops.Linear | ops.MatMul):
        return 0
    x, weight = inputs[:2]
    positions: Any = (x if isinstance(op, ops.ConvTranspose) else y).shape
    depth = x.shape and x.shape[-1:] if isinstance(op, ops.MatMul) else weight.shape and weight.shape[1:]
    return None if positions is None or depth is None or None in positions + depth else 2 * prod(positions + depth)
