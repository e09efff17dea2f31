"""Turns a graph and its input shapes into a plan, in one walk over the nodes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..cache import RecentlyUsed
from ..errors import Error
from ..evaluate import evaluate, located
from ..ir import Net, Node, Value
from ..memory import LEAST_LEASE
from ..ops import If, Op, ShapeOf, SizeOf, Spec, Unary
from ..ops.base import FLOAT32
from ..options import Options
from . import composites, integers, movement, normalization, products, recurrent, sampling, scans, training, transposed  # noqa: F401  (they register lowerings)
from .builder import Builder
from .elementwise import lower_unary
from .layout import copy, plain
from .lowering import lowering_for
from .plan import BlockedArray, Output, Plan
from .tensors import ARENA, Blocked, Buffer, Placed, Plain


def make_plan(
    net: Net,
    inputs: Sequence[np.ndarray | BlockedArray | Spec],
    options: Options,
    lanes: int,
    stay_blocked: bool = False,
    results_last: bool = False,
) -> Plan:
    """Every static input of every node must follow from constants and shapes."""
    builder = Builder(options, lanes, stay_blocked, results_last)
    placed = [
        Blocked(x.shape, x.axis, Buffer(0, base)) if isinstance(x, BlockedArray) else Plain.new(x.shape, x.dtype, base)
        for base, x in enumerate(inputs, 1)
    ]
    results = _walk(builder, net, placed)
    builder.name = "output"
    return builder.finish([_deliver(builder, x, base) for base, x in enumerate(results, len(inputs) + 1)])


class _Walk(NamedTuple):
    """What all plans of a graph share. Planning changes nothing in a constant."""

    constants: dict[Value | None, Plain | None]
    read_once: set[Value]

    @classmethod
    def of(cls, net: Net) -> "_Walk":
        reads = [value for node in net.nodes if not isinstance(node.op, ShapeOf | SizeOf) for value in node.inputs]
        counts = Counter(reads + [port.value for port in net.outputs])
        constants: dict[Value | None, Plain | None] = {
            value: Plain.constant(value.storage.array) for value in net.constants() if value.storage
        }
        return cls({None: None, **constants}, {value for value, count in counts.items() if value and count == 1})


SMALL = 16  # elements
_small_results: RecentlyUsed[list[Plain]] = RecentlyUsed(256)
_walks: "WeakKeyDictionary[Net, _Walk]" = WeakKeyDictionary()


def _walk(builder: Builder, net: Net, inputs: Sequence[Any]) -> list[Placed]:
    constants, read_once = _walks.get(net) or _walks.setdefault(net, _Walk.of(net))
    known: dict[Value | None, Any] = constants.copy()
    for port, x in zip(net.inputs, inputs):
        known[port.value], x.exclusive = x, False
    options = builder.options
    for node in net.nodes:
        builder.name = node.name or node.op.label
        try:
            results = _lower(builder, node, [*map(known.__getitem__, node.inputs)])
        except Error as error:
            raise located(error, node) from None
        for value, result in zip(node.outputs, results):
            if not options.layout_transform:
                result = plain(builder, result)
                result.twin = None
            if not options.fuse:
                builder.settle(result)
            known[value] = result
            if value not in read_once:
                result.exclusive = False
    return [known[port.value] for port in net.outputs]


def _lower(builder: Builder, node: Node, inputs: list[Any]) -> Sequence[Placed]:
    op = node.op
    # Half of a network's nodes only add to an epilogue. A blocked tensor is float32, which needs no checking.
    if type(op) is Unary and type(x := inputs[0]) is Blocked and (y := lower_unary(builder, op, x, x)):
        return [y]
    if isinstance(op, If):
        return _walk(builder, op.branch(inputs[0]), inputs[1:])
    if (not inputs or inputs[0] is None or inputs[0].value is not None) and all(
        not x or x.value is not None for x in inputs
    ):
        return _evaluated(op, inputs)
    inferred = op.infer(*inputs)
    specs = inferred if isinstance(inferred, tuple) else (inferred,)
    if specs[0].value is not None or (0 in specs[0].shape and all(0 in spec.shape for spec in specs)):
        return [Plain.constant(np.empty(s.shape, s.dtype) if s.value is None else s.value) for s in specs]

    if builder.options.backend == "native" and (entry := lowering_for(op)) and _suits(op, inputs, specs, entry[1]):
        results = entry[0](builder, op, inferred, *inputs)
        if results is not None:
            return results if isinstance(results, list) else [results]
    outputs = [Plain.new(spec.shape, spec.dtype) for spec in specs]
    builder.host(node, [x and plain(builder, x) for x in inputs], outputs)
    return outputs


def _evaluated(op: Op, inputs: list[Any]) -> Sequence[Placed]:
    """Arithmetic on shapes mostly repeats from plan to plan, so small results are remembered by their inputs."""
    arrays = [x and x.value for x in inputs]
    key = None
    if all(array is None or array.size <= SMALL for array in arrays):
        key = op, *[None if array is None else (array.shape, array.dtype, array.tobytes()) for array in arrays]
        if results := _small_results.get(key):
            return results
    results = [Plain.constant(array) for array in evaluate(op, arrays)]
    if key and all(result.size <= SMALL for result in results):
        _small_results.put(key, results)
    return results


def _suits(op: Any, inputs: list[Placed | None], results: tuple[Spec, ...], any_dtype: bool) -> bool:
    for index, x in enumerate(inputs):
        if x is not None and index not in op.static_inputs and (0 in x.shape or not (any_dtype or x.dtype == FLOAT32)):
            return False
    return len(results) == 1 or not any(0 in result.shape for result in results)


def _deliver(builder: Builder, x: Placed, base: int) -> Output:
    """Make `x` the call's output `base`: its own buffer if it fills one, or else a copy."""
    builder.settle(x)
    buffer, stay_blocked = x.buffer, builder.stay_blocked
    free = buffer.base == ARENA and buffer.parent is None and x.offset == 0
    if isinstance(x, Blocked) and stay_blocked and free and len(x.shape) > 1:
        buffer.base = base
        return Output(x.shape, x.dtype, buffer.nbytes, x.axis, buffer.nbytes >= LEAST_LEASE)
    if isinstance(x, Plain) and free and x.is_packed and x.nbytes == buffer.nbytes:
        buffer.base = base
    elif x.size:
        copy(builder, x, Plain.new(x.shape, x.dtype, base))
    return Output(x.shape, x.dtype, x.nbytes, None, stay_blocked and x.nbytes >= LEAST_LEASE)
