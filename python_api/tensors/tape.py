"""The record of the operators that ran on tensors with gradients, and the walk back along it."""

import heapq
import weakref
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..engine import eager, ops
from ..engine.arrays import copy_if_borrowed
from ..engine.cache import RecentlyUsed
from ..engine.errors import StateError, UnsupportedError
from ..engine.evaluate import infer
from ..engine.ir import Net, Node, Port, Value, constant
from ..engine.resident import placed
from ..engine.storage import Storage, Version
from ..engine.training import Passes

ADD = ops.Binary("add")

_clock = count()
_passes: RecentlyUsed[Passes | str] = RecentlyUsed(2048)  # a string says why there is no gradient


class Entry:
    """One call on the tape. This base passes its one gradient on unchanged."""

    __slots__ = ("guards", "keepers", "order", "sources")

    def __init__(self, sources: Sequence["Edge | None"]) -> None:
        self.sources, self.order = sources, next(_clock)
        self.guards: dict[Version, int] = {}  # of the values it saved, with their counts at that time
        self.keepers: dict[int, weakref.ref] = {}  # by result, the tensor whose `grad` gets its gradient

    def backward(self, gradients: dict[int, Any], retain: bool) -> Sequence[Any]:
        return [gradients[0]]


class Leaf(Entry):
    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        super().__init__(())
        self.keepers[0] = weakref.ref(tensor)


class Transfer(Entry):
    """A move from `device`, to which the gradient returns."""

    __slots__ = ("device",)

    def __init__(self, source: "Edge", device: str) -> None:
        super().__init__([source])
        self.device = device

    def backward(self, gradients: dict[int, Any], retain: bool) -> Sequence[Any]:
        return [placed(gradients[0], self.device)]


class Call(Entry):
    __slots__ = ("label", "passes", "saved")

    def __init__(self, sources: Sequence["Edge | None"], label: str, passes: Passes | str, saved: list[Any]) -> None:
        super().__init__(sources)
        self.label, self.passes = label, passes
        self.saved: list[Any] | None = saved

    def backward(self, gradients: dict[int, Any], retain: bool, only: range | None = None) -> Sequence[Any]:
        if isinstance(self.passes, str):
            raise UnsupportedError(self.passes)
        if (saved := self.saved) is None:
            raise StateError(
                f"{self.label}: an earlier backward freed the values that this one needs; "
                "give that one retain_graph=True, or run the forward pass again"
            )
        if any(version.count != count for version, count in self.guards.items()):
            raise StateError(
                f"{self.label}: a tensor that its gradient needs was changed after the forward pass, "
                "in place or by an optimiser's step"
            )
        if saved and not retain:
            self.saved = None
        seeds = [gradients.get(index) for index in range(len(self.passes.differentiable))]
        return self.passes.backward(saved, seeds, only)


class Edge:
    """Where a tensor's gradient goes: to one result of an entry."""

    __slots__ = ("entry", "index", "version")

    def __init__(self, entry: Entry, index: int = 0) -> None:
        self.entry, self.index, self.version = entry, index, Version()

    def add_alias(self) -> "Edge":
        """The edge of a tensor with the same values and a gradient of its own."""
        return Edge(Entry([self]))


class Tracked(NamedTuple):
    """An operand that needs a gradient."""

    operand: Any
    edge: Edge


def get_versions(edges: Iterable[Edge | None]) -> dict[Version, int]:
    return {edge.version: edge.version.count for edge in edges if edge}


def record(op: ops.Op, operands: Sequence[Any]) -> list[Any]:
    """Run `op` on operands of which some are `Tracked`."""
    plain, inputs, edges = [], [], []
    key: list[Any] = [op]
    for index, x in enumerate(operands):
        x, edge = x if type(x) is Tracked else (x, None)
        array = x.values if type(x) is Storage else x
        plain.append(array if edge is not None and _changes_often(edge) else x)
        if x is None or index in op.static_inputs:
            key.append(x is not None and eager.as_array(x).tobytes())
        else:
            key += array.shape, array.dtype, edge is None
            inputs.append(array)
            edges.append(edge)
    results: list[Any] = eager.apply(op, plain)
    if all(y.dtype.kind != "f" for y in results):
        return results
    passes = _passes.get(signature := tuple(key)) or _passes.put(signature, _derive(op, plain, edges))
    return tracked(op.label, passes, inputs, edges, results, 0 if _tolerates_changes(op) else len(inputs + results))


def tracked(
    label: str, passes: Passes | str, inputs: list[Any], edges: list[Edge | None], results: list[Any], guarded: int
) -> list[Any]:
    """Put a call that has run on the tape. `results` are all that its forward pass gives.

    Of the inputs and results, the first `guarded` must not be changed if they are saved.
    """
    call = Call(edges, label, passes, [])
    made = [Edge(call, index) if y.dtype.kind == "f" else None for index, y in enumerate(results)]
    if not isinstance(passes, str):
        arrays, owners = inputs + results, edges + made
        call.saved = [copy_if_borrowed(arrays[index]) for index in passes.saved]
        call.guards = get_versions([owners[index] for index in passes.saved if index < guarded])
        made = [edge if spec else None for edge, spec in zip(made, passes.differentiable)]
    return [y if edge is None else Tracked(y, edge) for y, edge in zip(results, made)]


def _changes_often(edge: Edge) -> bool:
    """If so, packing the weights in every call is cheaper than planning for each version of them."""
    return type(edge.entry) is not Leaf or getattr(edge.entry.keepers[0](), "_in_training", True)


def _tolerates_changes(op: ops.Op) -> bool:
    """These save a tensor that PyTorch lets a program change. The saved values stay whole in any case."""
    return isinstance(op, ops.Reduce) or (type(op) is ops.Unary and op.kind == "clip" and op != ops.RELU)


def _derive(op: ops.Op, operands: Sequence[Any], edges: Sequence[Edge | None]) -> Passes | str:
    values: list[Value | None] = []
    inputs: dict[Value, ops.Spec] = {}
    specs: list[ops.Spec | None] = []
    for index, x in enumerate(operands):
        x = x.values if isinstance(x, Storage) else x
        if x is None or index in op.static_inputs:
            values.append(None if x is None else constant(x := np.array(eager.as_array(x))))
            specs.append(None if x is None else ops.Spec.of(x))
        else:
            values.append(value := Value(""))
            specs.append(inputs.setdefault(value, ops.Spec(x.shape, x.dtype)))
    if op.data_dependent:
        return f"{op.label}: this operator has no gradient"
    results = tuple(Value("") for _ in infer(op, specs))
    ports = (tuple(Port("", value) for value in ends) for ends in (inputs, results))
    net = Net(next(ports), next(ports), (Node(op, tuple(values), results, ""),))
    try:
        return Passes(net, list(inputs.values()), [edge is not None for edge in edges], eager.DEFAULT_OPTIONS)
    except UnsupportedError as error:
        return str(error)  # a forward pass that no backward follows must still run


def propagate(seeds: Iterable[tuple[Edge, Any]], retain: bool, watched: Sequence[Edge] = ()) -> dict[Entry, dict]:
    """The gradients of the results of every entry that has keepers or no sources, or is watched."""
    totals: dict[Entry, dict[int, Any]] = {}
    latest_first: list[tuple[int, Entry]] = []

    def send(edge: Edge, gradient: Any) -> None:
        if (slots := totals.get(edge.entry)) is None:
            slots = totals[edge.entry] = {}
            heapq.heappush(latest_first, (-edge.entry.order, edge.entry))
        earlier = slots.get(edge.index)
        slots[edge.index] = gradient if earlier is None else eager.apply(ADD, [earlier, gradient])[0]

    for seed in seeds:
        send(*seed)
    asked = {edge.entry for edge in watched}
    earliest = min((entry.order for entry in asked), default=-1)
    while latest_first:
        _, entry = heapq.heappop(latest_first)
        gradients = totals[entry] if entry.keepers or entry in asked or not entry.sources else totals.pop(entry)
        if entry.sources and entry.order > earliest:
            for edge, gradient in zip(entry.sources, entry.backward(gradients, retain)):
                if edge is not None and gradient is not None:
                    send(edge, gradient)
    return totals
