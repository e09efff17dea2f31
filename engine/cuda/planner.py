"""Turns a graph and its input shapes into a plan for a GPU, in one walk over the nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ops
from ..errors import Error
from ..evaluate import evaluate, infer, located
from ..ir import Net, Node, SavedPort, Value
from ..ops import Spec
from ..ops.base import FLOAT32, Array
from ..options import Options
from . import cudnn
from .builder import Builder
from .expressions import Expression
from .lowerings import LOWERINGS
from .plan import GpuPlan
from .runtime import Gpu

MOST_FUSED = 64  # operations; it bounds a kernel's arguments
LONGEST_REPEATED = 4096  # elements of a vector that is cheaper to compute for each reader than to launch a kernel for
# Their references only launch kernels.
CAPTURABLE = (
    *(ops.Reshaping, ops.Transpose, ops.Slice, ops.Split, ops.Expand, ops.BlockShuffle),
    *(ops.Cast, ops.Unary, ops.Binary, ops.Where, ops.Quantize, ops.Dequantize),
    *(ops.Reduce, ops.ArgReduce, ops.GlobalPool, ops.Softmax, ops.BatchNorm, ops.GroupNorm, ops.LayerNorm),
)


def with_engine(options: Options) -> Options:
    """`options` with the backend that they mean on a GPU."""
    if options.backend == "native":
        return replace(options, backend="cudnn" if cudnn.is_installed() else "cupy")
    if options.backend == "cudnn":
        cudnn.frontend()
    return options


def make_plan(gpu: Gpu, net: Net, inputs: Sequence[Any], options: Options) -> GpuPlan:
    """Every static input of every node must follow from constants and shapes."""
    builder = Builder(gpu, options, inputs)
    return builder.finish(_walk(builder, net, builder.inputs), [isinstance(x, SavedPort) for x in net.outputs])


def _walk(builder: Builder, net: Net, inputs: Sequence[Any]) -> list[Spec]:
    known: dict[Value | None, Any] = {None: None}
    known.update((value, Spec.of(value.storage.array)) for value in net.constants() if value.storage)
    known.update(zip((port.value for port in net.inputs), inputs))
    readers = Counter([*(x for node in net.nodes for x in node.inputs), *(port.value for port in net.outputs)])
    for node in net.nodes:
        builder.name = node.name or node.op.label
        try:
            results = _lower(builder, node, [known[value] for value in node.inputs])
        except Error as error:
            raise located(error, node) from None
        builder.end_sums()
        for value, y in zip(node.outputs, results):
            if isinstance(y, Expression) and not (builder.options.fuse and _can_wait(y, readers[value])):
                builder.slot_of(y)
            known[value] = y
    return [known[port.value] for port in net.outputs]


def _can_wait(y: Expression, readers: int) -> bool:
    return y.cost <= MOST_FUSED and (readers <= 1 or (y.ndim <= 1 and y.size <= LONGEST_REPEATED))


def _lower(builder: Builder, node: Node, inputs: list[Any]) -> Sequence[Spec]:
    op = node.op
    if isinstance(op, ops.If):
        return _walk(builder, op.branch(inputs[0]), inputs[1:])
    if all(x is None or x.value is not None for x in inputs):
        return list(map(Spec.of, evaluate(op, [x and x.value for x in inputs])))
    specs = infer(op, inputs)
    if specs[0].value is not None or all(0 in spec.shape for spec in specs):
        return [Spec.of(np.empty(y.shape, y.dtype) if y.value is None else y.value) for y in specs]
    data = {index: x for index, x in enumerate(inputs) if x is not None and index not in op.static_inputs}
    lowering = LOWERINGS.get(type(op)) if builder.options.backend != "reference" else None
    if lowering and _suits(op, [*data.values()], specs) and (results := lowering(builder, op, specs[0], *inputs)):
        return results
    gpu, statics = builder.gpu, [x.value if x and index not in data else None for index, x in enumerate(inputs)]
    places = list(data)

    def run(*arrays: Array) -> tuple[Array, ...]:
        operands = statics.copy()
        for index, array in zip(places, arrays):
            operands[index] = array
        try:
            return tuple(y.astype(spec.dtype, copy=False) for y, spec in zip(reference(gpu, op, operands), specs))
        except Error as error:
            raise located(error, node) from None

    checks_exponents = op == ops.Binary("pow") and specs[0].dtype.kind != "f"
    capturable = isinstance(op, CAPTURABLE) and not checks_exponents
    return builder.step("reference", run, [*data.values()], specs, capturable=capturable)


def _suits(op: ops.Op, data: Sequence[Spec], results: Sequence[Spec]) -> bool:
    floats = results if isinstance(op, ops.Gather | ops.Random) else (*data, *results)
    return all(x.dtype == FLOAT32 for x in floats) and not any(0 in x.shape for x in (*data, *results))


def reference(gpu: Gpu, op: ops.Op, operands: Sequence[Array]) -> tuple[Array, ...]:
    """The static inputs among `operands` are on the host."""
    results = op.reference(gpu.xp, *operands)
    return results if isinstance(results, tuple) else (results,)
