"""What Dynamo's example values tell about the nodes of its graph, and whether we can run a node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from ..engine import ops
from ..engine.cpu.lowering import lowering_for
from ..engine.errors import UnsupportedError
from ..engine.ir import Value
from ..engine.ops.base import FLOAT32
from ..tensors import Tensor
from ..tensors.dispatch import Traced, recording
from ..tensors.modes import enable_grad
from ..tracing import TrainingTrace
from .calls import counterpart, leaves, map_nested
from .memory import Order

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
HEAVY = (ops.Conv, ops.ConvTranspose, ops.Linear, ops.MatMul)


class Effects(NamedTuple):
    heavy: bool  # whether the node can gain more than entering our layout costs
    in_place: bool = False  # whether its result is its first argument, changed
    statistics: Sequence[Node] = ()  # the inputs of the graph that it changes besides


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [x for x in leaves(example(node)) if isinstance(x, torch.Tensor)]


def is_numbers(node: Node) -> bool:
    return all(isinstance(x, (int, float, *SYMBOLS)) for x in leaves(example(node)))


def storages(*nodes: Node) -> set[int]:
    return {x.untyped_storage()._cdata for node in nodes for x in tensors_of(node) if x.layout is torch.strided}


def is_weight(node: Node) -> bool:
    """Whether it is a parameter or buffer of a fixed shape, without gaps in memory."""
    if node.op != "placeholder" or not (node.meta.get("tensor_dict") or {}).get("_dynamo_static_input_type"):
        return False
    x, order = example(node), memory_order(node)
    return (
        all(type(size) is int for size in x.shape) and _concrete(x).permute(order or [*range(x.ndim)]).is_contiguous()
    )


def memory_order(node: Node) -> Order:
    """The order in which PyTorch would lay out the axes of the node's tensor."""
    x = _concrete(example(node))
    return None if x.is_contiguous() else tuple(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))


def _hint(x: Any) -> Any:
    """The example of a symbolic number. Reading it in any other way would make Dynamo specialise."""
    if isinstance(x, SYMBOLS) and (x := x.node.hint) is None:
        raise UnsupportedError("a size depends on the data")
    return x


def _concrete(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided([*map(_hint, x.shape)], [*map(_hint, x.stride())], device="meta")


def _shape(x: torch.Tensor) -> tuple[int, ...]:
    if type(x) is not FakeTensor or (x.dtype, x.device.type, x.layout) != (torch.float32, "cpu", torch.strided):
        raise UnsupportedError(f"a {x.dtype} tensor on {x.device} is not a plain float32 one on the CPU")
    return tuple(map(_hint, x.shape))


def apply_node(node: Node, values: dict[Node, Any]) -> Any:
    arguments, keywords = map_nested(lambda x: values[x] if isinstance(x, Node) else x, (node.args, node.kwargs))
    return counterpart(node.target)(*arguments, **keywords)


def _is_native(op: ops.Op, trains: bool) -> bool:
    """Volumes have kernels for neither transposed convolutions nor gradients."""
    on_volumes = len(window.strides) > 2 if (window := getattr(op, "window", None)) else False
    return lowering_for(op) is not None and not (on_volumes and (trains or isinstance(op, ops.ConvTranspose)))


def try_node(node: Node) -> Effects:
    """Trace the node alone. Raises unless it gives what PyTorch's examples say."""
    if node.op not in ("call_function", "call_method"):
        raise UnsupportedError("it is not a function or a method")
    trace = TrainingTrace({}, {})

    def stand_in(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return Tensor._wrap(Traced(trace, Value(""), ops.Spec(_shape(x), FLOAT32))).detach().clone()
        return _hint(x)

    if not all(tensors_of(source) or is_numbers(source) for source in (node, *node.all_input_nodes)):
        raise UnsupportedError("it takes or gives something other than tensors and numbers")
    with recording(trace), enable_grad():
        values = {source: map_nested(stand_in, example(source)) for source in node.all_input_nodes}
        before = {source: x._operand for source, x in values.items() if isinstance(x, Tensor)}
        result = apply_node(node, values)
    expected = [(_shape(x), FLOAT32) if isinstance(x, torch.Tensor) else _hint(x) for x in leaves(example(node))]
    if [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves(result)] != expected:
        raise UnsupportedError("the results differ in shape or type")
    if trace.keys:
        raise UnsupportedError("random numbers come from PyTorch's generator")
    trains = any(x.requires_grad for x in tensors_of(node))
    if slow := [step.op.label for step in trace.nodes if not _is_native(step.op, trains)]:
        raise UnsupportedError(f"{slow[0]} has no native kernel")

    heavy = any(isinstance(step.op, HEAVY) for step in trace.nodes)
    changed = [source for source, operand in before.items() if values[source]._operand is not operand]
    if changed == [node.args[0]] and result is values[changed[0]]:
        return Effects(heavy, in_place=True)
    if all(source.op == "placeholder" for source in changed):
        return Effects(heavy, statistics=changed)
    raise UnsupportedError("it changes a computed tensor")
