"""Where a program runs once a GPU is in play, and the transfers between the parts of a mixed graph."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from . import storage
from .arrays import check_declared_shape
from .devices import current_device
from .errors import UnsupportedError
from .ir import Net, Value, ports_of
from .ops import Spec
from .options import Options
from .passes.constants import prune
from .passes.ports import adapt_ports
from .program import Program, StepTime
from .resident import gpu_among, placed


class Placement:
    """A node runs on its own device if it has one. Other nodes run where the options say, or else on the GPU of
    the inputs or parameters, or else on the current device."""

    def __init__(self, owner: Program) -> None:
        self._owner, self._net, self._options = weakref.proxy(owner), owner.net, owner.options
        net = owner.net
        self._storages = [value.storage for value in net.constants() if value.storage]
        self._named = {node.device for node in net.nodes if node.device}
        self._parameters_on: tuple[int, str | None] = -1, None  # with the epoch at which that was so
        self.programs: dict[Options, Any] = {}

    def program_for(self, inputs: Sequence[Any]) -> Any:
        """None if everything runs on the CPU."""
        scope, options = current_device(), self._options
        home = options.device or gpu_among(inputs) or self._gpu_of_parameters() or str(scope)
        if self._named | {home} == {"cpu"}:
            return None
        options = options.following(home, scope.engine)
        if (program := self.programs.get(options)) is None:
            program = _Mixed(self._net, options) if self._named - {home} else _on_one_device(self._net, options)
            if self._owner.is_timed:
                program.reset_times()
            program = self.programs.setdefault(options, program)
        return program

    def _gpu_of_parameters(self) -> str | None:
        if self._parameters_on[0] != (epoch := storage.epoch):
            self._parameters_on = epoch, gpu_among(stored.values for stored in self._storages)
        return self._parameters_on[1]


def _on_one_device(net: Net, options: Options) -> Program:
    if options.device == "cpu":
        return Program(net, options.moved_to("cpu"))
    from .cuda.program import GpuProgram  # which loads CuPy

    return GpuProgram(net, options)


class _Mixed:
    """Each run of nodes on one device is a program, whose inputs are moved there. Results go to the options' device."""

    def __init__(self, net: Net, options: Options) -> None:
        self._net = net = prune(adapt_ports(net, options.input_formats, options.output_formats, options.io_dtype))
        self._home = str(options.device)
        inner = options.behind_ports()
        runs = [(device, tuple(run)) for device, run in groupby(net.nodes, lambda node: node.device or options.device)]
        needed: set[Value | None] = {port.value for port in net.outputs}
        self._parts: list[Program] = []
        for device, nodes in reversed(runs):
            made = dict.fromkeys(value for node in nodes for value in node.outputs)
            read = dict.fromkeys(x for node in nodes for x in node.inputs if x and x not in made and not x.storage)
            part = Net(ports_of(read), ports_of([value for value in made if value in needed]), nodes, net.name)
            self._parts.insert(0, _on_one_device(part, replace(inner, device=device)))
            needed.update(read)

    def run(self, inputs: Sequence[Any], stay_blocked: bool = False) -> list[Any]:
        known = {port.value: port.value.storage.array for port in self._net.outputs if port.value.storage}
        for port, x in zip(self._net.inputs, inputs):
            check_declared_shape(port, x.shape)
            known[port.value] = x
        made: dict[Value, Any] = {}
        for part in self._parts:
            operands = [placed(known[port.value], str(part.options.device)) for port in part.net.inputs]
            made.update(zip((port.value for port in part.net.outputs), part.run(operands, stay_blocked)))
            known.update(made)
        results = [(placed(known[port.value], self._home), port.value in made) for port in self._net.outputs]
        return [y if is_fresh or stay_blocked else y.copy() for y, is_fresh in results]

    def plan_for(self, specs: Sequence[Spec]) -> Any:
        raise UnsupportedError("a graph with nodes on several devices has no single plan; its first call builds it")

    def release(self) -> None:
        for part in self._parts:
            part.release()

    def reset_times(self) -> None:
        for part in self._parts:
            part.reset_times()

    def get_times(self) -> list[StepTime]:
        return [step for part in self._parts for step in part.get_times()]
