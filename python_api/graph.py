"""`Graph`: a network that initialises its primitives on the first forward."""

from collections.abc import KeysView, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from . import cuda
from .engine import devices, streams
from .engine.arrays import packed_array
from .engine.cache import RecentlyUsed
from .engine.devices import Device, usable
from .engine.errors import ArgumentError, ShapeError, UnsupportedError
from .engine.ir import Net, Port
from .engine.ops.base import FLOAT32
from .engine.options import Options
from .engine.passes.ports import channels_last
from .engine.program import Program, StepTime
from .engine.resident import gpu_among, off_gpu
from .engine.storage import Storage
from .graphs.building import Buildable, listed, unpacked
from .graphs.effects import Effects, StatefulProgram, make_program
from .graphs.inspection import Inspectable, selected
from .graphs.merged_constants import separate_merged_constants
from .graphs.trace import GraphTrace
from .tensors import Tensor
from .tensors.dtypes import gpu_values
from .tensors.torch_gradients import needs_gradient
from .trainable import Trainable, copies_beside
from .trainer import Trainer

UINT8 = np.dtype(np.uint8)


class Graph(Buildable, Inspectable, Trainable):
    """Arrays in, fresh NumPy arrays out, or CuPy's for inputs on a GPU. Any number of threads may call it at once."""

    options: Options
    _selections: RecentlyUsed[Program]  # for calls that ask for some of the outputs

    def __init__(self, name: str = "graph", *, eager: bool = False, **options: Any) -> None:
        """An empty graph that records what runs inside `with graph:`. With `eager`, it also evaluates that."""
        if not isinstance(name, str):
            raise ArgumentError(f"a graph's name must be a string, got {type(name).__name__}")
        self.options = Options.from_keywords(options)
        self._recorder, self._outer = GraphTrace(self, name, eager), []
        self._selections = RecentlyUsed(4)

    @classmethod
    def from_net(cls, net: Net, effects: Effects | None = None, /, **options: Any) -> Self:
        graph = cls.__new__(cls)
        graph.options = Options.from_keywords(options)
        channels_last(net.inputs, graph.options.input_formats, "input_formats")
        channels_last(net.outputs, graph.options.output_formats, "output_formats")
        graph._program = graph._new_program(separate_merged_constants(net), effects)
        graph._selections = RecentlyUsed(4)
        return graph

    @cached_property
    def _program(self) -> Program:
        """Of what has been recorded so far."""
        assert self._recorder is not None
        return self._new_program(self._recorder.net(), self._recorder.effects())

    def _new_program(self, net: Net, effects: Effects | None = None) -> Program:
        program = make_program(net, self.options, effects) if effects else Program(net, self.options)
        if self._timing:
            program.reset_times()
        return program

    def _changed(self) -> None:
        for derived in ("_program", "_members", "_trainer", "_eval_trainer"):
            self.__dict__.pop(derived, None)

    def _known_tensors(self) -> Mapping[Storage, Tensor]:
        return self._recorder.tensors if self._recorder else {}

    @property
    def alignment(self) -> int:
        return self.options.alignment

    def to(self, device: Any) -> Self:
        """Run every node on `device` from now on, and move the parameters there."""
        device = usable(device if isinstance(device, Device) else str(device))
        self.options = self.options.moved_to(device)
        self._selections = RecentlyUsed(4)
        self._trainer = self._eval_trainer = self._last = None
        self._moved(str(device))
        return self

    def _moved(self, device: str) -> None:
        if self._recorder is not None:
            self._recorder.forget_devices()
            self.__dict__.pop("_program", None)
        else:
            effects = self._program.effects if isinstance(self._program, StatefulProgram) else None
            self._program = self._new_program(self._program.net.without_devices(), effects)
        if "_members" in self.__dict__:  # if nobody has asked for them, training moves them when it starts
            self._members.to(device)

    @property
    def net(self) -> Net:
        return self._program.net

    @property
    def input_names(self) -> list[str]:
        return list(self._input_keys())

    def _input_keys(self) -> KeysView[str]:
        return self._program.input_names

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.net.outputs]

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own key-value pairs, such as class names."""
        return dict(self.net.metadata)

    def __call__(self, *inputs: Any) -> Any:
        """The output, or a tuple of several."""
        if self.training or _any_needs_gradient(inputs):
            return unpacked([y for _, y in self._differentiate(inputs, None, partial(_number_outputs, self, inputs))])
        arrays = self._arrays(inputs)
        program = self._program_for(arrays)
        try:
            outputs = program.run(arrays)
        except ShapeError:
            if (unbatched := _run_unbatched(program, arrays)) is None:
                raise
            outputs = unbatched
        return unpacked(_delivered(arrays, outputs) if devices.gpu_in_use else outputs)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Inputs and outputs by name. `outputs` may name intermediates; only what they need is computed."""
        names = self._input_keys()
        if not (type(inputs) is dict or isinstance(inputs, Mapping)) or inputs.keys() != names:
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ArgumentError(f"expected a mapping with the inputs {self.input_names}, got {given}")
        ordered = [*map(inputs.__getitem__, names)]
        if self.training or _any_needs_gradient(ordered):
            return dict(self._differentiate(ordered, outputs, partial(self.run, inputs, outputs)))
        arrays = self._arrays(ordered)
        program = self._program_for(arrays)
        if outputs is not None:
            program = self._selection(program, (outputs,) if isinstance(outputs, str) else tuple(outputs))
        results = _delivered(arrays, program.run(arrays)) if devices.gpu_in_use else program.run(arrays)
        return dict(zip(program.output_names, results))

    def submit(self, *inputs: Any) -> Future:
        """Call the graph in the background, on a copy of the inputs. Blocks while the queue is full."""
        if _any_needs_gradient(inputs):
            raise UnsupportedError("submit cannot give an input its gradient; call the graph, or detach() the input")
        arrays = [array.copy() for array in self._arrays(inputs)]
        if devices.gpu_in_use and (device := gpu_among(arrays)):
            cuda.synchronize(device)  # the call runs on another thread's stream
        return streams.submit(lambda: self(*arrays))

    def release(self) -> None:
        """Free primitives and scratch memory. The next call builds them again."""
        self._selections = RecentlyUsed(4)
        self._last = None
        for program in self._all_programs():
            program.release()

    def reset_times(self) -> None:
        """Start timing each step, from zero."""
        self._timing = True
        for program in self._all_programs():
            program.reset_times()

    def get_times(self) -> list[StepTime]:
        """The steps that have run since `reset_times`, in order; each input shape has its own."""
        return [step for program in self._all_programs() for step in program.get_times()]

    def __getstate__(self) -> dict[str, Any]:
        transient: dict[str, Any] = {"_selections": RecentlyUsed(4), "_trainer": None, "_last": None, "_topologies": {}}
        if any(x.requires_grad for x in self._known_tensors().values()):  # only the recorder can tell which they are
            transient["_members"] = self._members
        transient["_eval_trainer"] = None
        return self.__dict__ | transient | {"_program": self._program, "_recorder": None, "_outer": []}

    def _program_for(self, arrays: Sequence[np.ndarray]) -> Program:
        return self._program

    def _trainer_for(self, arrays: Sequence[np.ndarray]) -> Trainer:
        if isinstance(self._program, StatefulProgram) and self._program.effects.writes:
            raise UnsupportedError("a graph that writes variables cannot record gradients; use bd.grad inside it")
        return super()._trainer_for(arrays)

    def _programs(self) -> list[Program]:
        return [self._program]

    def _all_programs(self) -> list[Any]:
        return [*self._programs(), *(trainer.program for trainer in self._trainers())]

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        ports = self._program.net.inputs
        if len(inputs) != len(ports):
            raise ArgumentError(f"expected the inputs {self.input_names}, got {len(inputs)} arrays")
        return list(map(input_array, inputs, ports))

    def _selection(self, program: Program, names: tuple[str, ...]) -> Program:
        if names == tuple(port.name for port in program.net.outputs):
            return program
        if selection := self._selections.get((program, names)):
            return selection
        net, options = selected(program.net, program.options, names)
        if not isinstance(program, StatefulProgram):
            return self._selections.put((program, names), Program(net, options))
        trace, effects = self._recorder, program.effects
        effects = trace.effects(trace.needed([port.value for port in net.outputs])) if trace else effects
        return self._selections.put((program, names), make_program(net, options, effects))


def _any_needs_gradient(inputs: Sequence[Any]) -> bool:
    for x in inputs:  # noqa: SIM110 - a generator would slow every call
        if type(x) is not np.ndarray and needs_gradient(x):
            return True
    return False


def _number_outputs(graph: Graph, inputs: Sequence[Any]) -> dict[int, Any]:
    return dict(enumerate(listed(graph(*inputs))))


def _delivered(inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return copies_beside(inputs, results) if gpu_among(inputs) else off_gpu(results)


def _run_unbatched(program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """As PyTorch's layers do, take one image where a batch is declared. None if `arrays` are not such images."""
    ports = program.net.inputs
    lacking = [x.ndim == 3 and len(port.shape or ()) == 4 for port, x in zip(ports, arrays)]
    if not any(lacking):
        return None
    try:
        outputs = program.run([x[None] if lacks else x for x, lacks in zip(arrays, lacking)])
    except ShapeError:
        return None
    return [y[0, ...] if y.shape[:1] == (1,) else y for y in outputs]


def input_array(data: Any, port: Port) -> Any:
    dtype = port.dtype
    if type(data) is np.ndarray:
        if data.dtype is UINT8 and dtype == FLOAT32:
            dtype = UINT8  # the kernels widen it as they read
        if data.dtype is dtype and data.flags.carray:
            return data
    elif (values := gpu_values(data, dtype, f"input {port.name!r}")) is not None:
        return values
    return packed_array(data, dtype, f"input {port.name!r}")
