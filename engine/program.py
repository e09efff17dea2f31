"""A graph made runnable, in three stages: per version of the weights, per input shape and per call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import devices, eager, memory, storage
from .arrays import check_declared_shape
from .cache import RecentlyUsed
from .cpu.plan import Plan
from .cpu.planner import make_plan
from .ir import Net, Value
from .locks import ForkSafeLock
from .ops import Dequantize, Spec
from .options import Options
from .passes.constants import fold_constants, prune
from .passes.idioms import rewrite_idioms
from .passes.integers import use_integers
from .passes.partition import partition
from .passes.ports import adapt_ports
from .resident import gpu_among, off_gpu
from .threads import get_num_threads

if TYPE_CHECKING:
    from .placement import Placement

PLANS_KEPT = 32


class StepTime(NamedTuple):
    name: str
    algorithm: str
    calls: int
    seconds: float  # over all calls
    flops: int  # per call, as a direct algorithm would need
    bytes: int  # per call
    tasks: int


@dataclass
class _Version:
    """All that was derived from one snapshot of the weights."""

    epoch: int
    arrays: list[np.ndarray]
    planned: Net
    rest: Net | None  # the nodes whose shapes depend on data
    plans: RecentlyUsed[Plan] = field(default_factory=lambda: RecentlyUsed(PLANS_KEPT))


class Program:
    def __init__(self, net: Net, options: Options) -> None:
        self.net, self.options = net, options
        self.input_names = dict.fromkeys(port.name for port in net.inputs).keys()  # ordered, and quick to compare
        self.output_names = [port.name for port in net.outputs]
        self._constants = net.constants()
        self._version: _Version | None = None
        self._lock = ForkSafeLock()  # so that concurrent first calls pack the weights once
        self._keeps_arena = options.mem_policy == "keep"
        self._times: dict[tuple, list] | None = None  # by the steps of a plan: calls, then seconds per step
        self._names_gpu = not {options.device, *(node.device for node in net.nodes)} <= {None, "cpu"}

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.net, self.options)

    def run(self, inputs: Sequence[Any], stay_blocked: bool = False) -> list[Any]:
        """`inputs` are packed arrays of the ports' types, uint8 for float32, or blocked. The results are fresh.

        With `stay_blocked` they may be blocked too, and large ones lie in recycled memory.
        Results may stay on a GPU in that case, or if an input is on one.
        """
        if devices.gpu_in_use or self._names_gpu:
            if (elsewhere := self._placement.program_for(inputs)) is not None:
                results = elsewhere.run(inputs, stay_blocked)
                return results if stay_blocked or gpu_among(inputs) else off_gpu(results)
            inputs = off_gpu(inputs)
        version = self._version
        if version is None or version.epoch != storage.epoch:
            version = self._current_version()
        key: list[Any] = [get_num_threads(), stay_blocked]
        for x in inputs:
            key += x.shape, x.dtype if type(x) is np.ndarray else x.axis
        plan = version.plans.get(signature := tuple(key)) or self._plan(version, inputs, signature)
        outputs = plan.run(inputs, self._keeps_arena) if self._times is None else self._run_timed(plan, inputs)
        if version.rest is None:
            return outputs
        return [np.array(eager.as_array(y), order="C") for y in eager.interpret(version.rest, outputs, self.options)]

    def plan_for(self, specs: Sequence[Spec]) -> Plan:
        """Initialise the primitives for inputs like these, without running them."""
        if (devices.gpu_in_use or self._names_gpu) and (elsewhere := self._placement.program_for(())) is not None:
            return elsewhere.plan_for(specs)
        signature = get_num_threads(), False, *(part for spec in specs for part in (spec.shape, spec.dtype))
        return self._plan(self._current_version(), specs, signature)

    def release(self) -> None:
        self._version = None
        memory.free_idle()
        for program in self._placed_programs():
            program.release()

    def reset_times(self) -> None:
        self._times = {}
        for program in self._placed_programs():
            program.reset_times()

    def get_times(self) -> list[StepTime]:
        with self._lock:
            return [
                StepTime(step.name, step.algorithm, calls, seconds, step.flops, step.bytes, step.tasks)
                for steps, (calls, times) in (self._times or {}).items()
                for step, seconds in zip(steps, times.tolist())
            ] + [step for program in self._placed_programs() for step in program.get_times()]

    @property
    def is_timed(self) -> bool:
        return self._times is not None

    @cached_property
    def _placement(self) -> "Placement":
        from .placement import Placement  # which is built on this module

        return Placement(self)

    def _placed_programs(self) -> list[Any]:
        return list(self._placement.programs.values()) if "_placement" in self.__dict__ else []

    def _current_version(self) -> _Version:
        with self._lock:
            epoch, arrays = storage.snapshot(value.storage for value in self._constants if value.storage)
            version = self._version
            if version is not None and all(old is new for old, new in zip(version.arrays, arrays)):
                version.epoch = epoch
                return version
            self._version = version = None  # frees the old packings before new ones are made
            net, values = prune(self.net), dict(zip(self._constants, arrays))
            fuses = self.options.backend != "reference" and self.options.fuse
            net = prune(self._rewritten(net, values)) if fuses else fold_constants(net, values)
            net = adapt_ports(net, self.options.input_formats, self.options.output_formats, self.options.io_dtype)
            self._version = version = _Version(epoch, arrays, *partition(net))
            return version

    def _rewritten(self, net: Net, values: dict[Value, np.ndarray]) -> Net:
        """With these values of its constants, in the form that this device runs best."""
        return rewrite_idioms(use_integers(fold_constants(net, values, (Dequantize,))))

    def _plan(self, version: _Version, inputs: Sequence[Any], signature: tuple) -> Plan:
        for port, x in zip(version.planned.inputs, inputs):
            check_declared_shape(port, x.shape)
        with self._lock:
            plan = version.plans.get(signature)
            return version.plans.put(signature, plan or self._make_plan(version.planned, inputs, signature))

    def _make_plan(self, net: Net, inputs: Sequence[Any], signature: tuple) -> Plan:
        lanes, stay_blocked = signature[:2]
        return make_plan(net, inputs, self.options, lanes, stay_blocked, stay_blocked)  # only training stays blocked

    def _run_timed(self, plan: Plan, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = plan.run(inputs, self._keeps_arena, seconds := np.zeros(len(plan.steps)))
        with self._lock:
            if self._times is not None:
                record = self._times.setdefault(tuple(plan.steps), [0, 0.0])
                record[:] = record[0] + 1, record[1] + seconds
        return outputs
