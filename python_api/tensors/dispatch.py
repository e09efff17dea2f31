"""The one way in which tensors and layers use an operator: it runs at once, or becomes a node of a trace."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..engine import eager
from ..engine.devices import scope
from ..engine.errors import ArgumentError, StateError, UnsupportedError
from ..engine.evaluate import infer
from ..engine.ir import Node, Value
from ..engine.ops import Detach, Op, Spec
from ..engine.storage import Storage
from ..names import UniqueNames
from .tape import Tracked, record

T = TypeVar("T")


class Traced(NamedTuple):
    """A value of the graph being recorded. `spec.value` is set only for a constant."""

    trace: "Trace"
    value: Value
    spec: Spec


Operand = eager.Operand | Traced | Tracked


class Trace:
    """The nodes that one call of a module records."""

    training = False  # if so, it also records detaching, random numbers and changes to buffers
    inference = False  # if so, every module behaves as in eval mode, whichever mode it is in
    builds_layers = False  # if so, a layer that is made meanwhile is initialised at once, unrecorded

    def __init__(self, module_names: Mapping[int, str], storage_names: Mapping[Storage, str]) -> None:
        self.nodes: list[Node] = []
        self.read_shape = False  # if so, Python code may do something else for other shapes
        self.modules: dict[int, Any] = {}  # those that were called, by id
        self.attributes: dict[tuple[int, str], Any] = {}  # the modules whose attributes were read, by id and name
        self.parameters: dict[Storage, Traced] = {}
        self.tensors: dict[Storage, Any] = {}  # a tensor over each of `parameters`
        self.updates: dict[Storage, Traced] = {}
        self.keys: list[Value] = []  # inputs that need a fresh random key in each call
        self.views: dict[Storage, Any] = {}  # the `TracedView` of each of `tensors` that has views
        self.undetermined: set[Value] = set()  # changed in place for some dynamic sizes, and not for others
        self._detached: set[Value] = set()
        self._module_names, self._storage_names = module_names, storage_names
        self._scope = ""
        self._outer_device = scope.device
        self.names = UniqueNames()

    @contextmanager
    def inside(self, module: Any) -> Iterator[None]:
        """Name the nodes of this block after `module`."""
        self.modules[id(module)] = module
        outer, self._scope = self._scope, self._module_names.get(id(module), self._scope)
        try:
            yield
        finally:
            self._scope = outer

    def unique_name(self, name: str) -> str:
        return self.names.add(name)

    def node_name(self, op: Op) -> str:
        return self.unique_name(self._scope or op.label.lower())

    def storage_name(self, storage: Storage) -> str:
        return self._storage_names.get(storage, "constant")

    def owns(self, x: Traced) -> bool:
        return x.trace is self

    def infer(self, op: Op, inputs: Sequence[Spec | None]) -> tuple[Spec, ...]:
        return infer(op, inputs)

    def shape_of(self, x: Traced) -> tuple[Any, ...]:
        self.read_shape = True
        return x.spec.shape

    def value_of(self, x: Traced) -> np.ndarray | None:
        return x.spec.value

    def traced(self, operand: Operand) -> Traced:
        if isinstance(operand, Traced):
            if not self.owns(operand):
                raise leaked()
            if operand.value in self.undetermined:
                raise StateError(
                    "a tensor is read after an in-place change that reaches it only if reshape() gave a view, "
                    "which depends on dynamic sizes; use clone() or view(), or declare static sizes"
                )
            return operand
        if not isinstance(operand, Storage):
            array = np.array(operand) if isinstance(operand, np.ndarray) else eager.as_array(operand)
            return Traced(self, Value(self.unique_name("constant"), Storage(array)), Spec.of(array))
        if operand not in self.parameters:
            self.check_no_alias(operand, self.updates)
            value = Value(self.unique_name(self.storage_name(operand)), operand)
            self.parameters[operand] = Traced(self, value, Spec(operand.values.shape, operand.values.dtype))
        return self.updates.get(operand) or self.parameters[operand]

    def check_no_alias(self, storage: Storage, others: Iterable[Storage]) -> None:
        """In a graph they are separate values, so a write to one would not reach the reads of the other."""
        for other in others if storage.memory else ():
            if other is not storage and other.memory is storage.memory and other.layout.may_overlap(storage.layout):
                raise StateError(
                    f"a graph cannot change one of two tensors that share memory, {self.storage_name(storage)!r} and "
                    f"{self.storage_name(other)!r}, and also use the other; take the view inside forward"
                )

    def new_key(self) -> Traced:
        self.keys.append(Value(self.unique_name("key")))
        return Traced(self, self.keys[-1], Spec((), np.dtype(np.int64)))

    def has_gradient(self, x: Traced) -> bool:
        return self.training and x.spec.dtype.kind == "f" and x.spec.value is None and x.value not in self._detached

    def detach(self, x: Traced) -> Traced:
        return self.record(Detach(), [x])[0] if self.has_gradient(x) else x

    def record(self, op: Op, operands: Sequence[Operand | None]) -> list[Traced]:
        inputs = [None if operand is None else self.traced(operand) for operand in operands]
        specs = self.infer(op, [x and x.spec for x in inputs])
        name = self.node_name(op)
        outputs = tuple(Value(f"{name}:{index}") for index in range(len(specs)))
        device = None if scope.device is None or scope.device is self._outer_device else str(scope.device)
        self.nodes.append(Node(op, tuple(x and x.value for x in inputs), outputs, name, device))
        if isinstance(op, Detach) or not any(x and self.has_gradient(x) for x in inputs):
            self._detached.update(outputs)
        return [Traced(self, value, spec) for value, spec in zip(outputs, specs)]


class _State(threading.local):
    trace: Trace | None = None
    gradients = True


state = _State()


@contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    """Send this thread's operators to `trace`, or with None run them at once."""
    outer, state.trace = state.trace, trace
    try:
        yield
    finally:
        state.trace = outer


def unrecorded(initialize: Callable[..., None]) -> Callable[..., None]:
    """For the constructor of a layer or a parameter."""

    @wraps(initialize)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        if state.trace is None or not state.trace.builds_layers:
            return initialize(*arguments, **keywords)
        with recording(None):
            return initialize(*arguments, **keywords)

    return wrapper


def dispatch(op: Op, operands: list[Any]) -> Sequence[Operand]:
    """Run or record `op`. Parameters come as their `Storage`, and an input that is left out as None."""
    if (trace := state.trace) is not None:
        return trace.record(op, operands)
    for x in operands:
        if isinstance(x, tuple):  # Traced or Tracked
            if Traced in map(type, operands):
                raise leaked()
            return record(op, operands)
    return eager.apply(op, operands)


def detached(operand: Operand) -> Operand:
    if isinstance(operand, Traced):
        return operand.trace.detach(operand)
    return operand.operand if isinstance(operand, Tracked) else operand


def leaked() -> StateError:
    return StateError(
        "this tensor was made while a module was being compiled or another graph recorded, and holds no values; "
        "return it instead, or use it inside that graph"
    )


def refuse_while_tracing(action: str) -> None:
    if state.trace is not None:
        raise StateError(f"{action} cannot be compiled; call the module itself")


def refuse_outside_training(action: str) -> None:
    if state.trace is not None and not state.trace.training:
        raise StateError(
            f"{action} can be compiled only in training mode. If a layer in training mode does this, "
            "call eval() or train() on the whole module"
        )


def to_constant(value: Any) -> Any:
    """An argument that an operator holds as Python numbers: a tensor or array gives its present values."""
    if type(value) in (int, float, bool, str) or value is None:
        return value
    if getattr(value, "requires_grad", False) and state.gradients:
        raise UnsupportedError(
            f"expected a number, got a tensor of shape {tuple(value.shape)} with requires_grad=True, "
            "to which this argument cannot give a gradient; pass tensor.detach()"
        )
    if hasattr(value, "tolist"):
        return value.item() if math.prod(value.shape) == 1 else to_constant(value.tolist())
    return tuple(map(to_constant, value)) if isinstance(value, tuple) or not isinstance(value, Hashable) else value


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else hasattr(value, "requires_grad")


def built_once(build: Callable[..., T]) -> Callable[..., T]:
    """Cache a function from a layer's arguments to its operator, so that a call does not validate them again."""

    @lru_cache(1024, typed=True)
    def cached(*arguments: Any) -> T:
        if _holds_tensor(arguments):
            raise TypeError("a tensor hashes by its identity, which a write does not change")
        return build(*arguments)

    @wraps(build)
    def lookup(*arguments: Any) -> T:
        try:
            return cached(*arguments)
        except TypeError:
            pass  # perhaps a list or a tensor among the arguments
        try:
            return cached(*map(to_constant, arguments))
        except TypeError as error:
            raise ArgumentError(f"an argument has the wrong type: {error}") from None

    return lookup
