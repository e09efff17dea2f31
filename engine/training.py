"""A graph made trainable: a forward program that keeps what its backward program needs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from . import devices
from .arrays import check_declared_shape
from .autodiff import differentiate
from .cache import RecentlyUsed
from .errors import ShapeError
from .ir import Net, Node, Port, Value
from .ops import Detach, Spec
from .options import Options
from .passes.constants import prune
from .passes.ports import adapt_ports
from .program import Program, StepTime

SHAPES_KEPT = 8


class Computation:
    """A program that copies nothing: an output that is an input, or another output, is that very array."""

    def __init__(self, net: Net, options: Options) -> None:
        places = {port.value: index for index, port in enumerate(net.inputs)}
        computed = {port.value: port for port in net.outputs if port.value not in places}
        places.update((value, index) for index, value in enumerate(computed, len(net.inputs)))
        self._picks = [places[port.value] for port in net.outputs]
        self.program = Program(replace(net, outputs=tuple(computed.values())), options)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = [*inputs, *self.program.run(inputs, stay_blocked=True)] if self.program.net.outputs else inputs
        return [arrays[index] for index in self._picks]


class Passes:
    """Both passes of a graph, for one set of input shapes and of wanted gradients. Arrays may be blocked."""

    def __init__(self, net: Net, specs: Sequence[Spec], wanted: Sequence[bool], options: Options) -> None:
        on_cpu = options.backend == "native" and options.device in (None, "cpu") and not devices.gpu_in_use
        folds_norms = on_cpu and options.fuse and options.algorithm != "direct"
        self._derivative = differentiate(net, specs, wanted, folds_norms)
        self._options, self._inputs = options, len(specs)
        self.saved, self.differentiable = self._derivative.saved, self._derivative.differentiable
        self._parts: dict[range, tuple[list[int], Computation]] = {}

    @cached_property
    def forward_pass(self) -> Computation:
        return Computation(self._derivative.forward, self._options)

    @cached_property
    def backward_pass(self) -> Computation:
        return Computation(self._derivative.backward, self._options)

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and what `backward` needs. Inputs and outputs may be among that, so leave them unchanged."""
        results = self.forward_pass(inputs)
        arrays = [*inputs, *results]
        return results[: len(self.differentiable)], [arrays[index] for index in self.saved]

    def backward(self, saved: Sequence[Any], gradients: Sequence[Any], only: range | None = None) -> list[Any]:
        """From the gradient of each output, with None for zero, to that of each input (or `only` some), or None."""
        seeds = []
        for spec, gradient in zip(self.differentiable, gradients, strict=True):
            if spec is not None:
                if gradient is not None and gradient.shape != spec.shape:
                    raise ShapeError(f"expected a gradient of shape {spec.shape}, got {gradient.shape}")
                seeds.append(np.zeros(spec.shape, spec.dtype) if gradient is None else gradient)
        whole = only is None or len(only) == self._inputs
        reached, computation = (self._derivative.reached, self.backward_pass) if whole else self._part(only)
        found = dict(zip(reached, computation([*saved, *seeds])))
        return [found.get(index) for index in range(self._inputs)]

    def _part(self, only: Any) -> tuple[list[int], Computation]:
        if only not in self._parts:
            net = self._derivative.backward
            ports = {index: port for index, port in zip(self._derivative.reached, net.outputs) if index in only}
            self._parts[only] = list(ports), Computation(replace(net, outputs=tuple(ports.values())), self._options)
        return self._parts[only]


class TrainingProgram:
    """`net` with further inputs and outputs, which follow its own.

    `state`: values that change from call to call, such as parameters. Those with storage cease to be constants.
    `updates`: values that come out without a gradient, such as running statistics.
    """

    def __init__(self, net: Net, options: Options, state: Sequence[Value] = (), updates: Sequence[Value] = ()) -> None:
        net = adapt_ports(net, options.input_formats, options.output_formats)
        stops = tuple(Node(Detach(), (value,), (Value(value.name),), "") for value in updates)
        needed = set(prune(net).nodes)  # the rest goes last: between large steps, tiny ones find every cache cold
        self.net = replace(
            net,
            inputs=net.inputs + tuple(Port(value.name, value) for value in state),
            outputs=net.outputs + tuple(Port("update", node.outputs[0]) for node in stops),
            nodes=(*sorted(net.nodes, key=lambda node: node not in needed), *stops),
        )
        self._options = options.behind_ports()
        self._passes: RecentlyUsed[Passes] = RecentlyUsed(SHAPES_KEPT)
        self._timed: dict[Passes, None] | None = None

    def passes_for(self, inputs: Sequence[Any], wanted: Sequence[bool]) -> Passes:
        key = (*[x.shape for x in inputs], *[x.dtype for x in inputs], *wanted)
        if (passes := self._passes.get(key)) is None:
            for port, x in zip(self.net.inputs, inputs):
                check_declared_shape(port, x.shape)
            specs = [Spec(x.shape, x.dtype) for x in inputs]
            passes = self._passes.put(key, Passes(self.net, specs, wanted, self._options))
        if self._timed is not None and passes not in self._timed:
            self._timed[passes] = None
            for program in _programs(passes):
                program.reset_times()
        return passes

    @property
    def is_timed(self) -> bool:
        return self._timed is not None

    def release(self) -> None:
        self._passes = RecentlyUsed(SHAPES_KEPT)

    def reset_times(self) -> None:
        self._timed = {}

    def get_times(self) -> list[StepTime]:
        return [step for passes in list(self._timed or ()) for part in _programs(passes) for step in part.get_times()]


def _programs(passes: Passes) -> list[Program]:
    return [passes.forward_pass.program, passes.backward_pass.program]
