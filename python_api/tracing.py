"""Record one call of a module as a `Net`."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from .engine.errors import DTypeError
from .engine.ir import Net, Port, Value
from .engine.ops import Spec
from .engine.passes.constants import prune
from .engine.storage import Storage
from .nn import Module
from .tensors import Tensor
from .tensors.dispatch import Trace, Traced, recording
from .tensors.modes import enable_grad


class Recording(NamedTuple):
    net: Net
    structure: Hashable  # equal for two recordings that compute the same
    read_shape: bool  # whether other input shapes might have been recorded differently
    revisions: list[tuple[Module, object]]  # the modules it depends on, as they were
    state: dict[Value, Tensor]  # the lasting tensors that it reads
    updates: list[tuple[Tensor, Value]]  # those that it changes, with their new values
    keys: list[Value]  # of its random numbers
    attributes: dict[tuple[int, str], Module]  # those that it read, if they were observed


class TrainingTrace(Trace):
    training = True


class InferenceTrace(Trace):
    inference = True


def record(module: Module, specs: Mapping[str, Spec], kind: type[Trace]) -> Recording:
    """Call `module` on tensors that have the shapes and types of `specs`, but no values."""
    members = [*module.named_parameters(), *module.named_buffers()]
    trace = kind(
        {id(child): path for path, child in module.named_modules()},
        {member._operand: name for name, member in members if isinstance(member._operand, Storage)},
    )
    inputs = [Port(name, Value(trace.unique_name(name)), x.dtype, (None,) * len(x.shape)) for name, x in specs.items()]
    tensors = [Tensor._wrap(Traced(trace, port.value, specs[port.name])) for port in inputs]
    with recording(trace), enable_grad():
        results = _named_results(module(*tensors))
        traced = {name: trace.traced(y._input()) for name, y in results.items()}
    outputs = [Port(name, y.value, y.spec.dtype, (None,) * len(y.spec.shape)) for name, y in traced.items()]
    updates = [(trace.tensors[storage], new.value) for storage, new in trace.updates.items()]
    whole = Net(tuple(inputs), (*outputs, *(Port("", new) for _, new in updates)), tuple(trace.nodes))
    net = Net(whole.inputs, tuple(outputs), prune(whole).nodes, type(module).__name__)
    used = {id(child): child for child in (*module.modules(), *trace.attributes.values())} | trace.modules
    revisions = [(child, child._revision) for child in used.values()]
    state = {trace.parameters[storage].value: tensor for storage, tensor in trace.tensors.items()}
    structure = _structure(net, trace), len(trace.keys), *((id(tensor), value.name) for tensor, value in updates)
    return Recording(net, structure, trace.read_shape, revisions, state, updates, trace.keys, trace.attributes)


def _named_results(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"output": result}
    tensors = _flattened(result, "" if isinstance(result, Mapping) else "output")
    if not tensors:
        raise DTypeError("a compiled module must return at least one tensor")
    return tensors


def _flattened(result: Any, name: str) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {name: result}
    if not isinstance(result, Mapping | tuple | list):
        raise DTypeError(f"a compiled module must return tensors, but its {name} is {type(result).__name__}")
    flat: dict[str, Tensor] = {}
    for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
        flat |= _flattened(item, f"{name}_{key}" if name else str(key))
    return flat


def _structure(net: Net, trace: Trace) -> Hashable:
    def key(value: Value | None) -> Hashable:
        if value is None or value.storage is None:
            return value and value.name
        if value.storage in trace.parameters:
            return value.storage
        return (array := value.storage.array).dtype, array.shape, array.tobytes()

    nodes = tuple((node.op, node.name, node.device, *map(key, node.inputs)) for node in net.nodes)
    return nodes, tuple((port.name, port.dtype, port.shape, key(port.value)) for port in net.inputs + net.outputs)
