"""Operators run one at a time: for eager layers, and for the part of a graph whose shapes depend on data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import devices
from .cache import RecentlyUsed
from .cpu.lowering import lowering_for
from .cpu.plan import BlockedArray as Blocked
from .cpu.plan import Plan
from .cpu.planner import make_plan
from .errors import Error
from .evaluate import evaluate, infer, located
from .ir import Net, Node, Port, Value, constant
from .ops import Cast, If, Op, Spec
from .ops.base import FLOAT32
from .options import Options
from .resident import DeviceArray, gpu_among, off_gpu
from .storage import Storage
from .threads import get_num_threads

Operand = np.ndarray | Blocked | DeviceArray | Storage

DEFAULT_OPTIONS = Options()
PLANS_PER_STORAGE = 8
BYTES_PER_PLACE = 32 << 10  # in the cache of plans without storage
SMALL = 4096  # elements; below this, planning a shape that may never recur costs more than NumPy takes

_plans_without_storage: RecentlyUsed[Plan] = RecentlyUsed(512)


def apply(op: Op, operands: Sequence[Operand | None], name: str = "", options: Options = DEFAULT_OPTIONS) -> list[Any]:
    """Run `op` where `options` say, or else on the GPU of any operand, or else on the current device."""
    if devices.gpu_in_use or options.device:
        scope = devices.current_device()
        if (device := options.device or gpu_among(map(values_of, operands)) or str(scope)) != "cpu":
            from .cuda.eager import apply as apply_on_gpu  # which is built on this module

            return apply_on_gpu(op, operands, name, options.following(device, scope.engine))
        operands = off_gpu(operands)
    return _on_cpu(op, operands, name, options, True)


def _on_cpu(
    op: Op, operands: Sequence[Operand | None], name: str, options: Options, blocked: bool
) -> list[np.ndarray | Blocked]:
    """On packed arrays. The plan and packed weights last while the storages among the operands do."""
    key: list[Any] = [op, options is DEFAULT_OPTIONS or options, blocked, get_num_threads()]
    inputs: list[Any] = []
    static, owner = op.static_inputs, None
    for index, x in enumerate(operands):
        if type(x) is Blocked and index not in static:
            key += x.shape, x.axis
            inputs.append(x)
        elif type(x) is Storage:
            owner = owner or x
            key.append(id(x.array))  # the plan holds the array, so the id stays its own
        elif x is None:
            key.append(None)
        elif index in static:
            array = as_array(x)
            key.append((array.shape, array.dtype, array.tobytes()))
        else:
            key += x.shape, x.dtype.char  # type: ignore[union-attr]
            inputs.append(x)

    plans = _plans_without_storage
    if owner is not None:
        plans = owner.plans = owner.plans or RecentlyUsed(PLANS_PER_STORAGE)
    if (plan := plans.get(signature := tuple(key))) is None:
        if op.data_dependent or lowering_for(op) is None:
            return _on_reference(Node(op, (), (), name), operands)
        arrays = [x.array if isinstance(x, Storage) else x for x in operands]
        plan = _plan(op, operands, arrays, name, options, blocked)
        if all(id(array) in key for x, array in zip(operands, arrays) if isinstance(x, Storage)):
            plans.put(signature, plan, _places(plan) if owner is None else 1)  # unless a parameter was just written
    return plan.run(inputs)


def _places(plan: Plan) -> int:
    """The tables for pooling or resizing a long signal are as large as the signal."""
    return 1 + sum(part.nbytes for part in plan.constants if isinstance(part, np.ndarray)) // BYTES_PER_PLACE


def as_array(x: Any) -> Any:
    """On the host, in the plain layout."""
    kind = type(x)
    return x.array if kind is Storage else unblock(x) if kind is Blocked else x.numpy() if kind is DeviceArray else x


def values_of(x: Any) -> Any:
    """The present values, wherever they are."""
    return x.values if type(x) is Storage else x


def unblock(x: Blocked) -> np.ndarray:
    if (plan := _plans_without_storage.get(key := (x.shape, x.axis, get_num_threads()))) is None:
        plan = _plans_without_storage.put(key, _plan(_IDENTITY, [x], [x], "", DEFAULT_OPTIONS, False))
    return plan.run((x,))[0]


_IDENTITY = Cast(FLOAT32)


def _on_reference(node: Node, operands: Sequence[Operand | None]) -> list[np.ndarray | Blocked]:
    try:
        results = evaluate(node.op, [as_array(x) for x in operands])
    except Error as error:
        raise located(error, node) from None
    return [np.array(result, order="C") for result in results]


def _plan(
    op: Op, operands: Sequence[Operand | None], arrays: list[Any], name: str, options: Options, blocked: bool
) -> Plan:
    known, data = {}, {}
    for index, (operand, x) in enumerate(zip(operands, arrays)):
        if isinstance(operand, Storage):
            known[index] = x
        elif x is not None and index in op.static_inputs:
            known[index] = np.array(as_array(x))
        elif x is not None:
            data[index] = x
    net = single_node(op, len(operands), known, data, name)
    plan = make_plan(net, list(data.values()), options, get_num_threads(), blocked)
    plan.constants.append(net.nodes[0].inputs)
    return plan


def single_node(op: Op, count: int, known: Mapping[int, np.ndarray], data: Mapping[int, Any], name: str) -> Net:
    """Of the `count` operands, by position, the `known` are constants, `data` are inputs, and the rest are left out."""
    values = {index: constant(x) for index, x in known.items()} | {index: Value("") for index in data}
    specs = {index: Spec.of(x) for index, x in known.items()} | {i: Spec(x.shape, x.dtype) for i, x in data.items()}
    try:
        results = tuple(Value("") for _ in infer(op, list(map(specs.get, range(count)))))
    except Error as error:
        raise located(error, Node(op, (), (), name)) from None
    node = Node(op, tuple(map(values.get, range(count))), results, name)
    return Net(tuple(Port("", values[index]) for index in data), tuple(Port("", y) for y in results), (node,))


def interpret(net: Net, inputs: Sequence[Operand], options: Options, run: Callable | None = None) -> list[Operand]:
    """Run a graph node by node, whatever its shapes depend on: on the CPU, or by `run`, which is like `apply`."""
    known: dict[Value | None, Any] = {None: None, **{value: value.storage for value in net.constants()}}
    known.update(zip((port.value for port in net.inputs), inputs))
    last_reader = {value: node for node in net.nodes for value in node.inputs}
    for kept in (None, *(port.value for port in net.outputs)):
        last_reader.pop(kept, None)
    for node in net.nodes:
        operands = [known[value] for value in node.inputs]
        results: Sequence[Operand]
        if isinstance(node.op, If):
            results = interpret(node.op.branch(Spec.of(as_array(operands[0]))), operands[1:], options, run)
        elif run is not None:
            results = run(node.op, operands, node.name, options)
        elif options.backend == "reference" or all(map(_is_small, operands)):
            results = _on_reference(node, operands)
        else:
            results = _on_cpu(node.op, operands, node.name, options, True)
        known.update(zip(node.outputs, results))
        for value in node.inputs:
            if last_reader.get(value) is node:
                known.pop(value, None)
    return [known[port.value] for port in net.outputs]


def _is_small(x: Operand | None) -> bool:
    return x is None or (not isinstance(x, Blocked) and as_array(x).size < SMALL)
