"""Programs that write variables or hold gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..engine import autodiff, ops, storage
from ..engine.arrays import check_declared_shape
from ..engine.cache import RecentlyUsed
from ..engine.cpu.plan import Plan
from ..engine.errors import ShapeError, StateError, UnsupportedError
from ..engine.ir import Net, Port, Value
from ..engine.ops import Spec
from ..engine.ops.base import check_types
from ..engine.options import Options
from ..engine.passes.constants import prune
from ..engine.passes.ports import adapt_ports
from ..engine.program import PLANS_KEPT, Program, StepTime
from ..engine.storage import Storage
from ..engine.terms import Formula, Term


class Gradient(ops.Op):
    """A cost, then tensors -> the gradient of the cost's sum by each. It becomes operators once shapes are known."""

    def infer(self, cost: Spec, *sources: Spec) -> tuple[Spec, ...]:
        check_types("f", cost, *sources)
        return tuple(Spec(x.shape, x.dtype) for x in sources)

    def reference(self, *_: Any) -> Any:
        raise UnsupportedError("bd.grad is for static graphs; elsewhere use backward() or bd.autograd.grad")


class _Expansion(Formula):
    def apply(self, op: ops.Op, operands: Sequence[Any]) -> tuple[Term, ...]:
        if not isinstance(op, Gradient):
            return super().apply(op, operands)
        cost, *sources = operands
        return tuple(dx or x.full(0) for x, dx in zip(sources, self.gradients({cost: cost.full(1)}, sources)))


class Effects(NamedTuple):
    writes: dict[Storage, Value]  # after each call, as one change
    lasting: frozenset[Storage]  # the variables and parameters, which may change between calls


def substituted(net: Net, values: Mapping[Any, Value]) -> Net:
    """`net`, reading the new values wherever it read the old."""
    nodes = tuple(replace(node, inputs=tuple(values.get(x, x) for x in node.inputs)) for node in net.nodes)
    outputs = tuple(replace(port, value=values.get(port.value, port.value)) for port in net.outputs)
    return replace(net, nodes=nodes, outputs=outputs)


def make_program(net: Net, options: Options, effects: Effects) -> Program:
    if effects.writes or not net.outputs or any(isinstance(node.op, Gradient) for node in net.nodes):
        return StatefulProgram(net, options, effects)
    return Program(net, options)


@dataclass
class _Inner:
    """The net with the variables as further inputs, and their new values as further outputs."""

    net: Net
    state: list[Storage]
    sizes: list[Storage]  # variables that decide shapes, and so stay constants
    has_gradients: bool
    programs: RecentlyUsed[Program] = field(default_factory=lambda: RecentlyUsed(PLANS_KEPT))


class StatefulProgram(Program):
    """Its variables are inputs of an inner program, so that a write does not make it plan again."""

    def __init__(self, net: Net, options: Options, effects: Effects) -> None:
        super().__init__(net, options)
        self.effects = effects
        self._inner: _Inner | None = None
        self._timed: list[Program] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StatefulProgram, (self.net, self.options, self.effects)

    def run(self, inputs: Sequence[Any], stay_blocked: bool = False) -> list[Any]:
        if not self.effects.writes:
            program, operands = self._prepared(inputs)
            return program.run(operands)
        with self._lock:  # or concurrent calls would lose each other's writes
            program, operands = self._prepared(inputs)
            results, count = program.run(operands), len(self.net.outputs)
            written = dict(zip(self.effects.writes, results[count:]))
            for old, new in written.items():
                if old.values.shape != new.shape:
                    raise ShapeError(f"a variable of shape {old.values.shape} cannot be updated to shape {new.shape}")
            storage.write(written)
        return results[:count]

    def plan_for(self, specs: Sequence[Spec]) -> Plan:
        program, operands = self._prepared(specs)
        return program.plan_for([Spec(x.shape, x.dtype) for x in operands])

    def release(self) -> None:
        self._inner = None
        super().release()

    def reset_times(self) -> None:
        self._timed = []

    def get_times(self) -> list[StepTime]:
        return [step for program in self._timed or () for step in program.get_times()]

    def _prepared(self, inputs: Sequence[Any]) -> tuple[Program, list[Any]]:
        inner = self._inner = self._inner or self._with_state()
        operands = [*inputs, *storage.snapshot(inner.state, on_host=False)[1]]
        key = (*(x.array.tobytes() for x in inner.sizes), *((x.shape, x.dtype) for x in operands))
        key = key if inner.has_gradients else ()
        if (program := inner.programs.get(key)) is None:
            options = self.options.behind_ports()
            net = _expanded(inner.net, operands) if inner.has_gradients else inner.net
            program = inner.programs.put(key, Program(net, options))
        if self._timed is not None and program not in self._timed:
            program.reset_times()
            self._timed.append(program)
        return program, operands

    def _with_state(self) -> _Inner:
        if not self.net.outputs and not self.effects.writes:
            raise StateError("the graph has no outputs; name them with graph.output(...)")
        net = adapt_ports(self.net, self.options.input_formats, self.options.output_formats, self.options.io_dtype)
        news = tuple(Port(value.name, value) for value in self.effects.writes.values())
        net = prune(replace(net, outputs=net.outputs + news))
        has_gradients = any(isinstance(node.op, Gradient) for node in net.nodes)
        changing = self.effects.lasting if has_gradients else self.effects.writes
        static = {x for node in net.nodes for index, x in enumerate(node.inputs) if index in node.op.static_inputs}
        variables = {value: value.storage for value in net.constants() if value.storage and value.storage in changing}
        state = {value: Value(value.name) for value in variables if value not in static}
        net = replace(substituted(net, state), inputs=net.inputs + tuple(Port(x.name, x) for x in state.values()))
        sizes = [stored for value, stored in variables.items() if value in static]
        return _Inner(net, [variables[value] for value in state], sizes, has_gradients)


def _expanded(net: Net, operands: Sequence[Any]) -> Net:
    formula = _Expansion()
    for port, x in zip(net.inputs, operands):
        check_declared_shape(port, x.shape)
    inputs = [formula.input(port.name, Spec(x.shape, x.dtype)) for port, x in zip(net.inputs, operands)]
    return autodiff._net(formula, 0, inputs, autodiff._replay(formula, net, inputs))
