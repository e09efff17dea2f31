"""A run of Dynamo's nodes as one call: a traced program or, where tracing fails, PyTorch's own operators."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from ..engine.cache import RecentlyUsed
from ..engine.errors import Error
from ..engine.ops import Spec
from ..engine.ops.base import FLOAT32
from ..engine.options import Options
from ..engine.program import Program
from ..engine.training import Passes, TrainingProgram
from ..nn import Module
from ..tensors import Tensor
from ..tensors.dispatch import Trace
from ..tracing import Recording, TrainingTrace, record
from .autograd import Differentiated, torch_threads
from .calls import name_of
from .examples import Effects, apply_node, example, is_numbers, is_weight, memory_order
from .memory import inverse, packed, unpacked
from .weights import Weights

SHAPES_KEPT = 1024
STRUCTURES_KEPT = 8  # each may hold packed weights

log = logging.getLogger("blockdnn")


class Function(Module):
    def __init__(self, function: Callable[..., Any], parameters: Sequence[Tensor]) -> None:
        self.forward = lambda *inputs: function(*inputs, *parameters)  # type: ignore[method-assign]
        for index, parameter in enumerate(parameters):
            setattr(self, f"weight_{index}", parameter)


class Programs:
    """Programs by what they were traced for, or False where that failed. Traces that are alike share one."""

    def __init__(self, build: Callable[..., Any], options: Options) -> None:
        self._build, self._options = build, options
        self.by_signature: RecentlyUsed[Any] = RecentlyUsed(SHAPES_KEPT)
        self._by_structure: dict[Hashable, Any] = {}

    def add(self, signature: Hashable, trace: Callable[[], Recording]) -> Any:
        try:
            recording = trace()
        except Error as error:
            log.info("a segment stays in PyTorch for these inputs: %s", error)
            return self.by_signature.put(signature, False)
        if recording.structure not in self._by_structure and len(self._by_structure) >= STRUCTURES_KEPT:
            self.by_signature, self._by_structure = RecentlyUsed(SHAPES_KEPT), {}
        program = self._by_structure.setdefault(recording.structure, self._build(recording.net, self._options))
        return self.by_signature.put(signature, program)


class Segment:
    """Its `inputs` are numbers, then tensors, which end with the weights."""

    def __init__(self, nodes: Mapping[Node, Effects], outputs: Sequence[Node], options: Options) -> None:
        self._nodes, self._outputs, self._options = nodes, outputs, options
        sources = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes)
        numbers = [x for x in sources if is_numbers(x)]
        weights = [x for x in sources if is_weight(x)]
        data = [x for x in sources if x not in numbers and x not in weights]
        self.inputs = numbers + data + weights
        self._numbers, self._data = len(numbers), len(data)
        self.input_orders = [memory_order(x) for x in data + weights]
        self.output_orders = [memory_order(x) for x in outputs]
        # The positions of the tensors that a call changes. Their new values follow the outputs.
        changed = {x for effects in nodes.values() for x in effects.statistics}
        self.statistics = [index for index, x in enumerate(data + weights) if x in changed]
        # The graph changes these in place at some point, so a backward pass needs its own copy.
        self.overwritten = {i for i, x in enumerate(data) if not example(x).is_inference() and example(x)._version}
        self._live = Programs(TrainingProgram, options)  # with the weights as inputs
        self._weights = WeakIdKeyDictionary()  # by the first: modules of one class share a compiled graph

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        numbers, tensors = inputs[: self._numbers], inputs[self._numbers :]
        wanted = [x.requires_grad for x in tensors] if torch.is_grad_enabled() else [False] * len(tensors)
        with torch_threads():
            results = None
            if len(tensors) > self._data and not self.statistics and not any(wanted):
                results = self._run_on_snapshot(numbers, tensors[: self._data], tensors[self._data :])
            return results or self._run_live(numbers, tensors, wanted) or self._in_pytorch(*inputs)

    def _run_on_snapshot(self, numbers: tuple, data: Sequence[torch.Tensor], live: Sequence[torch.Tensor]) -> Any:
        if (weights := self._weights.get(live[0])) is None:
            weights = self._weights[live[0]] = Weights(self.input_orders[self._data :])
        if (snapshot := weights.snapshot(live)) is None:
            return None
        programs = snapshot.programs = snapshot.programs or Programs(Program, self._options)
        arrays = list(map(packed, data, self.input_orders))
        if not (program := self._program(programs, numbers, arrays, snapshot.parameters)):
            return None
        return [unpacked(y, order, set()) for y, order in zip(program.run(arrays), self.output_orders)]

    def _run_live(self, numbers: tuple, tensors: Sequence[torch.Tensor], wanted: Sequence[bool]) -> Any:
        arrays = list(map(packed, tensors, self.input_orders))
        if not (program := self._program(self._live, numbers, arrays, ())):
            return None
        try:
            passes: Passes = program.passes_for(arrays, wanted)
        except Error as error:
            log.info("a segment stays in PyTorch for these gradients: %s", error)
            return None
        return Differentiated.apply((self, passes, arrays), *tensors)

    def _program(self, programs: Programs, numbers: tuple, arrays: Sequence[Any], constants: Sequence[Tensor]) -> Any:
        def trace() -> Recording:
            function = Function(lambda *tensors: self._interpret(numbers, tensors), constants)
            specs = {f"input_{index}": Spec(x.shape, FLOAT32) for index, x in enumerate(arrays)}
            return record(function, specs, Trace if constants else TrainingTrace)

        program = programs.by_signature.get(signature := (*numbers, *[x.shape for x in arrays]))
        return programs.add(signature, trace) if program is None else program

    def _interpret(self, numbers: tuple, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From packed inputs to packed outputs."""
        tensors = [x.permute(inverse(order)).clone() if order else x for x, order in zip(tensors, self.input_orders)]
        for index in self.statistics:
            tensors[index] = tensors[index].detach().clone()
        values = dict(zip(self.inputs, (*numbers, *tensors)))
        for node, effects in self._nodes.items():
            if effects.in_place:
                target: Any = node.args[0]
                values[target] = values[target].clone()
            values[node] = apply_node(node, values)
        outputs = [
            values[y].permute(order) if order else values[y] for y, order in zip(self._outputs, self.output_orders)
        ]
        return outputs + [tensors[index].detach() for index in self.statistics]

    @cached_property
    def sources(self) -> list[set[int]]:
        """For each output, the positions of the tensors that its gradient can reach."""
        reached = {x: {index} for index, x in enumerate(self.inputs[self._numbers :])}
        for node in self._nodes:
            stops = name_of(node.target) == "detach" or node.args[1:] == ("data",)
            reached[node] = set() if stops else set().union(*(reached.get(x, ()) for x in node.all_input_nodes))
        return [reached[y] for y in self._outputs]

    @cached_property
    def _in_pytorch(self) -> GraphModule:
        graph = Graph()
        copies = {x: graph.placeholder(f"input_{index}") for index, x in enumerate(self.inputs)}
        for node in self._nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[y] for y in self._outputs])
        return GraphModule(torch.nn.Module(), graph)
