"""A training program, bound to the tensors that it reads and updates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .engine import ops, storage
from .engine.arrays import copy_if_borrowed
from .engine.errors import ShapeError, UnsupportedError
from .engine.ir import Net, Node, Value, constant
from .engine.ops.base import FLOAT32
from .engine.options import Options
from .engine.training import Passes, TrainingProgram
from .tensors import Tensor, assign
from .tensors.random import new_key
from .tensors.tape import Call, Edge, Tracked, get_versions

MOMENTUM = 0.1  # of a loaded graph's running statistics; PyTorch's and ONNX's default
WEIGHTED = (ops.Conv, ops.ConvTranspose, ops.Linear, ops.BatchNorm, ops.GroupNorm, ops.LayerNorm)


class Forward(NamedTuple):
    """What one forward pass leaves behind."""

    passes: Passes
    outputs: list[Any]  # the graph's own, then the updates
    saved: list[Any]
    edges: list[Edge | None]  # of the inputs, then of the state


class Trainer:
    """`state` has the parameters and buffers, `updates` the buffers' new values, and `keys` the random inputs."""

    def __init__(
        self,
        net: Net,
        options: Options,
        state: Mapping[Value, Tensor],
        updates: Sequence[tuple[Tensor, Value]] = (),
        keys: Sequence[Value] = (),
    ) -> None:
        self.net, self.state = net, list(state.values())
        self.program = TrainingProgram(net, options, [*state, *keys], [value for _, value in updates])
        self._device = options.device
        self._updated, self._keys = [tensor for tensor, _ in updates], len(keys)

    def forward(self, arrays: Sequence[np.ndarray], edges: Sequence[Edge | None], recorded: bool) -> Forward:
        """Only if `recorded` does it keep what a backward pass needs. Callers' arrays must be marked as borrowed."""
        if self._device is not None:
            for tensor in self.state:
                tensor._move(self._device)
        _, values = storage.snapshot([tensor._operand for tensor in self.state], on_host=False)
        inputs = [*arrays, *values, *[new_key() for _ in range(self._keys)]]
        edges = [*edges, *[tensor._edge for tensor in self.state], *[None] * self._keys]
        passes = self.program.passes_for(inputs, [recorded and edge is not None for edge in edges])
        for index, array in enumerate(arrays):
            if index in passes.saved:
                inputs[index] = copy_if_borrowed(array)
        outputs, saved = passes.forward(inputs)
        if all(array.size for array in arrays):  # an empty batch has no statistics
            assign(zip(self._updated, outputs[len(self.net.outputs) :]))
        return Forward(passes, outputs, saved, edges)

    def call_of(self, forward: Forward) -> Call:
        call = Call(forward.edges, self.net.name, forward.passes, forward.saved)
        state = range(len(self.net.inputs), len(forward.edges))
        call.guards = get_versions([forward.edges[index] for index in forward.passes.saved if index in state])
        return call

    def tensors(self, forward: Forward) -> list[Tensor]:
        """The graph's outputs, on the tape."""
        call, specs = self.call_of(forward), forward.passes.differentiable
        return [
            Tensor._wrap(y if spec is None else Tracked(y, Edge(call, index)))
            for index, (y, spec) in enumerate(zip(forward.outputs[: len(self.net.outputs)], specs))
        ]


def find_members(net: Net) -> tuple[list[Value], list[Value]]:
    """The constants that are parameters, and those that are running statistics."""
    origins: dict[Value | None, Value] = {value: value for value in net.constants()}  # also through rearrangements
    products: set[Value | None] = set()
    parameters: list[Value | None] = []
    buffers: list[Value | None] = []
    for node in net.nodes:
        op, sources = node.op, [origins.get(value) for value in node.inputs]
        kind = op.kind if isinstance(op, ops.Binary) else None
        if isinstance(op, ops.Reshaping | ops.Transpose | ops.Cast) and sources[0]:
            origins[node.outputs[0]] = sources[0]
        elif isinstance(op, WEIGHTED) or kind == "prelu":
            parameters += sources[1:3]
            buffers += sources[3:]
        elif isinstance(op, ops.MatMul) or (kind == "add" and not products.isdisjoint(node.inputs)):
            parameters += sources
        if isinstance(op, ops.MatMul | ops.Conv | ops.Linear) and any(sources) and not any(node.inputs[2:]):
            products.update(node.outputs)  # a constant that is added to it is its bias
    return _floats(parameters), _floats(buffers)


def _floats(values: Sequence[Value | None]) -> list[Value]:
    return [
        value for value in dict.fromkeys(values) if value and value.storage and value.storage.values.dtype == FLOAT32
    ]


def with_batch_statistics(net: Net, buffers: Sequence[Value]) -> tuple[Net, dict[Value, Value]]:
    """`net` with its batch norms in training mode, and the new value of each running statistic."""
    nodes: list[Node] = []
    updates: dict[Value, Value] = {}
    for node in net.nodes:
        if type(node.op) is not ops.BatchNorm:
            nodes.append(node)
            continue

        def add(op: ops.Op, *inputs: Any, name: str = node.name) -> Value:
            nodes.append(Node(op, inputs, (Value(name),), name))
            return nodes[-1].outputs[0]

        x, scale, bias, *running = node.inputs
        moments = Value(node.name), Value(node.name)
        nodes.append(Node(ops.ChannelMoments(), (x,), moments, node.name))
        nodes.append(replace(node, op=ops.TrainingBatchNorm(node.op.epsilon), inputs=(x, scale, bias, *moments)))
        for old, new in zip(running, (moments[0], add(ops.Binary("mul"), moments[1], add(_Unbiasing(), x)))):
            if old is None or old not in buffers or sum(old in other.inputs for other in net.nodes) > 1:
                raise UnsupportedError(
                    f"{node.name}: a batch norm trains only if its statistics are constants of its own; "
                    "exporters merge equal constants, as in a network that has never been trained"
                )
            shares = (constant(np.array(share, FLOAT32)) for share in (1 - MOMENTUM, MOMENTUM))
            updates[old] = add(ops.Binary("add"), *[add(ops.Binary("mul"), *pair) for pair in zip((old, new), shares)])
    return replace(net, nodes=tuple(nodes)), updates


class _Unbiasing(ops.SizeOf):
    """x [N, C, ...] -> n / (n - 1), for the n values of each channel."""

    def reference(self, xp: Any, x: Any) -> Any:
        if (count := int(np.prod(x.shape[:1] + x.shape[2:]))) == 1:
            raise ShapeError(f"in training, statistics need more than one value for each channel; got shape {x.shape}")
        return xp.array(count / (count - 1), FLOAT32)
