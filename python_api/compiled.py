"""`compile`: a module as a `Graph`."""

import inspect
from collections.abc import Hashable, KeysView, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .engine.cache import RecentlyUsed
from .engine.errors import ArgumentError, DTypeError, StateError
from .engine.ir import Net, Port, Value
from .engine.locks import ForkSafeLock
from .engine.ops import Spec
from .engine.ops.base import FLOAT32
from .engine.ops.outline import Outline
from .engine.options import Options
from .engine.passes.ports import TO_NCHW, channels_last
from .engine.program import Program
from .graph import Graph
from .graphs.trace import OpenTrace
from .guards import Guards, observe_attributes
from .nn import Module
from .nn import module as modules
from .tensors.dispatch import Trace
from .tensors.dtypes import to_values
from .tensors.sizes import OpenSizeError
from .tracing import InferenceTrace, Recording, TrainingTrace, record
from .trainer import Trainer

MOST_PROGRAMS = 8  # each may hold packed weights and scratch memory
MOST_INPUT_KINDS = 1024


class CompiledGraph(Graph):
    """A graph that traces its module when it is called, and again only if the last trace may no longer hold."""

    def __init__(self, module: Module, options: Options) -> None:
        self.module, self.options = module, options
        self._tracing_lock = ForkSafeLock()
        self._trainers_by_structure: dict[Hashable, Trainer] = {}  # they outlast a switch to eval mode and back
        self._trained_on: list[np.ndarray] | None = None  # stand-ins for the inputs of the latest call in training
        self._forget_traces()

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (self.module, self.options)

    @property
    def net(self) -> Net:
        """The latest trace."""
        if not self._programs() and self._trained_on is not None:
            self._program_for(self._trained_on)
        if not (programs := self._programs()):
            raise StateError(
                "a compiled module is traced by its first call; call the graph first, "
                "or give save() and summary() the input's shape, as in shapes=(None, 3, 224, 224)"
            )
        return programs[-1].net

    def _input_keys(self) -> KeysView[str]:
        """The parameters of `forward` that have no default."""
        required = [parameter.name for parameter in self._parameters() if parameter.default is parameter.empty]
        return dict.fromkeys(required or [port.name for port in self.net.inputs]).keys()

    @property
    def training(self) -> bool:
        return self.module.training

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return super().train(mode)

    @property
    def _members(self) -> Module:
        return self.module

    def _moved(self, device: str) -> None:
        self.module.to(device)
        self._trainers_by_structure = {}
        self._forget_traces()

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        return [to_values(x) for x in inputs]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)

    def _parameters(self) -> list[inspect.Parameter]:
        parameters = self._signature.parameters.values()
        return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]

    def _inputs_for(self, arrays: Sequence[np.ndarray]) -> dict[str, Spec]:
        """What the module is called with, by name."""
        try:
            self._signature.bind(*arrays)
        except TypeError as error:
            raise ArgumentError(f"{type(self.module).__name__} cannot take {len(arrays)} inputs: {error}") from None
        names = [parameter.name for parameter in self._parameters()][: len(arrays)]
        names += [f"input_{index}" for index in range(len(names), len(arrays))]
        transposed = channels_last(
            tuple(Port(name, Value(name)) for name in names), self.options.input_formats, "input_formats"
        )
        return {
            name: Spec(tuple(x.shape[axis] for axis in TO_NCHW) if last and x.ndim == 4 else x.shape, x.dtype)
            for name, x, last in zip(names, arrays, transposed)
        }

    def _input_ports(self, count: int) -> Sequence[Port]:
        """The types are those of the latest call, or else float32."""
        called = self.net.inputs if self._programs() or self._trained_on is not None else ()
        dtypes = [port.dtype for port in called] if len(called) == count else [FLOAT32] * count
        specs = self._inputs_for([np.zeros((), dtype) for dtype in dtypes])
        return [Port(name, Value(name), spec.dtype) for name, spec in specs.items()]

    def _net_for(self, shapes: Any) -> Net:
        """A trace of its own, which holds for every size of the open axes: all of them, unless `shapes` is given."""
        ports = self.net.inputs if shapes is None else self._inner_ports(self._listed(shapes))
        specs = {port.name: Spec(Outline.declared(port.dtype, port.shape).shape, port.dtype) for port in ports}  # type: ignore[arg-type]
        try:
            with self._tracing_lock:
                net = record(self.module, specs, OpenTrace).net
        except OpenSizeError as error:
            raise OpenSizeError(f"{error}, as in shapes=(None, 3, 224, 224)") from None
        return replace(net, inputs=tuple(replace(new, shape=old.shape) for new, old in zip(net.inputs, ports)))

    def _forget_traces(self) -> None:
        self._by_inputs: dict[Hashable, Program] = {}  # under types with ranks or, if a shape was read, with shapes
        self._trainers_by_inputs: RecentlyUsed[Trainer] = RecentlyUsed(MOST_INPUT_KINDS)
        self._by_structure: dict[Hashable, Program] = {}
        self._revisions: dict[int, tuple[Module, object]] = {}
        self._checked_change: object = None
        self._guards = Guards()
        self._selections = RecentlyUsed(4)

    def _programs(self) -> list[Program]:
        return list(self._by_structure.values())

    def _program_for(self, arrays: Sequence[np.ndarray]) -> Program:
        ranks = tuple([(x.dtype, x.ndim) for x in arrays])
        shapes = tuple([(x.dtype, x.shape) for x in arrays])
        with self._tracing_lock:
            self._check_modules()
            return self._by_inputs.get(ranks) or self._by_inputs.get(shapes) or self._trace(arrays, ranks, shapes)

    def _check_modules(self) -> None:
        if (change := modules.last_change) is not self._checked_change:
            if any(module._revision is not revision for module, revision in self._revisions.values()):
                self._forget_traces()
            self._checked_change = change
        if not self._guards.is_valid():
            self._forget_traces()

    def _record(self, arrays: Sequence[np.ndarray], kind: type[Trace]) -> Recording:
        with observe_attributes():
            recording = record(self.module, self._inputs_for(arrays), kind)
        self._revisions.update((id(module), (module, revision)) for module, revision in recording.revisions)
        self._guards.add_trace(recording.attributes, recording.state.values())
        return recording

    def _trainers(self) -> list[Trainer]:
        return list(self._trainers_by_structure.values())

    def _trainer_for(self, arrays: Sequence[np.ndarray]) -> Trainer:
        shapes = tuple([(x.dtype, x.shape) for x in arrays])
        with self._tracing_lock:
            self._check_modules()
            return self._trainers_by_inputs.get(shapes) or self._trace_training(arrays, shapes)

    def _trace_training(self, arrays: Sequence[np.ndarray], shapes: Hashable) -> Trainer:
        recording, trainers = self._record(arrays, TrainingTrace), self._trainers_by_structure
        trainer = trainers.pop(recording.structure, None)
        trainer = trainer or Trainer(recording.net, self.options, recording.state, recording.updates, recording.keys)
        trainers[recording.structure] = trainer
        if len(trainers) > MOST_PROGRAMS:
            del trainers[next(iter(trainers))]
            self._trainers_by_inputs = RecentlyUsed(MOST_INPUT_KINDS)
        self._trained_on = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in arrays]
        return self._trainers_by_inputs.put(shapes, trainer)

    def _trace(self, arrays: Sequence[np.ndarray], ranks: Hashable, shapes: Hashable) -> Program:
        # In training mode this trace only serves inspection and saving.
        recording = self._record(arrays, InferenceTrace if self.training else Trace)
        # Code that reads a shape often records the same for every shape. Such traces share one program.
        if (program := self._by_structure.pop(recording.structure, None)) is None:
            program = self._new_program(recording.net)
        self._by_structure[recording.structure] = program
        if len(self._by_structure) > MOST_PROGRAMS:
            oldest = self._by_structure.pop(next(iter(self._by_structure)))
            self._by_inputs = {key: kept for key, kept in self._by_inputs.items() if kept is not oldest}
        if len(self._by_inputs) >= MOST_INPUT_KINDS:
            del self._by_inputs[next(iter(self._by_inputs))]
        self._by_inputs[shapes if recording.read_shape else ranks] = program
        return program


def compile(module: Module, **options: Any) -> Graph:
    """A static graph that shares `module`'s parameters. It takes the options of `load`."""
    if not isinstance(module, Module):
        kind = type(module)
        raise DTypeError(f"expected a blockdnn.nn.Module, got {kind.__module__}.{kind.__name__}")
    return CompiledGraph(module, Options.from_keywords(options))
