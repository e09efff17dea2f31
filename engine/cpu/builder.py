"""Collects a plan's steps and gives its buffers their places."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._native.blockdnn_runtime import Routine
from .. import memory
from ..ir import Node
from ..ops import Conv, ConvTranspose
from ..options import Options
from .isa import LANES, ceil_div, kernels
from .plan import HostStep, Output, Plan, StepInfo, View
from .tensors import ABSOLUTE, ARENA, Blocked, Buffer, Placed, Plain
from .tiling import Cut

T = TypeVar("T")
Step = tuple[int, bytes, int, int]  # kernel, parameters, tasks, scratch bytes
BLOCKED = f"blocked by {LANES}"
LEAST_CHAINED_PIXELS = 128  # of a plane
NO_TENSOR = {"slot": 0, "plane": 0}


class Deferred:
    """Work that is held back until its result is read, so that later nodes can fuse into it."""

    name: str

    def emit(self, builder: "Builder", target: Any) -> None:
        raise NotImplementedError


class Addend(Deferred):
    """Work whose result is mostly zeros, so that adding it to a tensor in place costs less than making it."""

    def add_to(self, builder: "Builder", target: Blocked) -> None:
        raise NotImplementedError


class _Derived:
    """A result that was computed from constants. It holds them, which keeps their ids unique, and what it needed."""

    __slots__ = ("__weakref__", "arguments", "result")

    def __init__(self, result: Any, arguments: tuple) -> None:
        self.result, self.arguments = result, arguments


# Shared by all plans of all graphs, for as long as one of them needs the entry.
_derived: "weakref.WeakValueDictionary[tuple, _Derived]" = weakref.WeakValueDictionary()


class _NativeSegment:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.slots: dict[tuple[Buffer, int], int] = {}


class _Chain(NamedTuple):
    place: int  # among the plan's steps
    cut: Cut
    steps: list[Step]
    share: int
    scattered: set[Buffer]  # what its tasks read beyond their own parts


class Builder:
    def __init__(self, options: Options, lanes: int, stay_blocked: bool, results_last: bool = False) -> None:
        self.options, self.lanes, self.stay_blocked = options, lanes, stay_blocked
        self.results_last = results_last  # whether they are kept for a backward pass, in memory that no cache holds
        self.name = ""  # of the node that is being lowered
        self._segments: list[_NativeSegment | tuple[Node, Sequence[Plain | None], Sequence[Plain]]] = []
        self._native = _NativeSegment()
        self._steps: list[StepInfo] = []
        self._touched: list[Placed] = []  # by the step that is being put together
        self._buffers: list[Buffer] = []
        self._targets: dict[Buffer, Placed] = {}  # of deferred work
        self._overwrites: list[tuple[Buffer, Buffer]] = []  # a result, and an operand whose place it may take
        self._constants: list[Any] = []
        self._slabs = memory.Slabs()
        self._chain: _Chain | None = None  # the last step, if the next may join it

    def must_be_direct(self, op: Conv | ConvTranspose) -> bool:
        return "direct" in (op.algorithm, self.options.algorithm)

    def defer(self, work: Deferred, target: T, name: str = "") -> T:
        assert isinstance(target, Placed)
        work.name, target.buffer.deferred, self._targets[target.buffer] = name or self.name, work, target
        return target

    def settle(self, tensor: Placed) -> None:
        """Emit the work that makes `tensor`, if it is still held back."""
        if (work := tensor.buffer.deferred) is not None:
            tensor.buffer.deferred = None
            outer = self._touched, self.name
            self._touched, self.name = [], work.name
            work.emit(self, self._targets.pop(tensor.buffer))
            self._touched, self.name = outer

    def redirect(self, made: Placed, target: Placed) -> None:
        """Emit the work that is held back for `made`, into `target` instead."""
        assert made.buffer.deferred is not None
        made.buffer.deferred.emit(self, target)

    def slot(self, tensor: Placed | None) -> int:
        """How the next step's parameters refer to `tensor`. Emit no other step until that one."""
        if tensor is None:
            return 0
        if tensor.buffer.deferred is not None:
            self.settle(tensor)
        self._touched.append(tensor)
        slots = self._native.slots
        return slots.setdefault((tensor.buffer, tensor.offset), len(slots) + 1)

    def tensor(self, tensor: Placed | None) -> dict[str, int]:
        """Blocked, or the packed source of a stem."""
        if tensor is None:
            return NO_TENSOR
        return {"slot": self.slot(tensor), "plane": tensor.plane if isinstance(tensor, Blocked) else 0}

    def array(self, array: np.ndarray | None) -> int:
        """The slot of a packed constant."""
        if array is None:
            return 0
        self._constants.append(array)
        slots = self._native.slots
        return slots.setdefault((_ADDRESSES, kernels.address(array)), len(slots) + 1)

    def may_overwrite(self, target: Placed, source: Placed, *others: Placed | None) -> None:
        """The next step makes each vector of `target` from the same one of `source`, which is then in cache."""
        if isinstance(target, Blocked):
            alike = isinstance(source, Blocked) and source.axis == target.axis
        else:
            alike = isinstance(source, Plain) and source.is_packed
        fills = (source.shape, source.offset, source.buffer.nbytes) == (target.shape, 0, target.buffer.nbytes)
        if alike and fills and all(other is None or other.buffer is not source.buffer for other in others):
            self._overwrites.append((target.buffer, source.buffer))

    def is_cold(self, target: Placed) -> bool:
        """Whether no cache is likely to hold the memory of `target`, so that it is better written past them."""
        return target.nbytes >= (1 if self.results_last else 16) * memory.MEGABYTE

    def emit(self, step: Step, result: Placed, algorithm: str, flops: int = 0) -> None:
        self._native.steps.append(step)
        self._record(result, algorithm, flops, step[2])

    def start_chain(self, cut: Cut, link: Step, share: int = 1, scattered: Iterable[Placed] = ()) -> None:
        """The step just emitted could also run as `link`, `share` of whose tasks would be taken at a time."""
        self._chain = _Chain(len(self._steps) - 1, cut, [link], share, {x.buffer for x in scattered})

    def start_plane_chain(self, x: Blocked, planes: int, link: Step, share: int) -> None:
        """The same with a task for each plane of `x`, if those are not too small and divide among the lanes."""
        tasks = ceil_div(planes, share)
        if x.blocks * x.pixels >= planes * LEAST_CHAINED_PIXELS and (tasks % self.lanes == 0 or tasks > 4 * self.lanes):
            self.start_chain(Cut.of_planes(planes), link, share)

    def can_join(self, cut: Cut, sources: Iterable[Placed], scattered: Iterable[Placed] = ()) -> bool:
        """Whether the last step is a chain with this cut, which made one of `sources` and none of `scattered`."""
        chain = self._chain
        if chain is None or (chain.place, chain.cut) != (len(self._steps) - 1, cut):
            return False
        made = [any(chain.place in x.buffer.writers for x in tensors) for tensors in (sources, scattered)]
        return made == [True, False] and len(chain.steps) < kernels.most_links

    def join(
        self,
        link: Step,
        result: Placed,
        algorithm: str,
        flops: int = 0,
        scattered: Iterable[Placed] = (),
        inner_link: Step | None = None,
    ) -> None:
        """Instead of `emit`. If a further step joins, `inner_link` takes the place of `link`."""
        chain = self._chain
        assert chain is not None
        chain.scattered.update(x.buffer for x in scattered)
        read = {tensor.buffer for tensor in self._touched}  # what is still needed cannot have been overwritten
        self._overwrites = [
            (target, source)
            for target, source in self._overwrites
            if source not in (chain.scattered if target is result.buffer else read)
        ]
        self._native.steps[-1] = step = kernels.chain([*chain.steps, link], chain.share)
        chain.steps.append(inner_link or link)
        before = self._steps.pop()
        self._record(result, f"{before.algorithm} + {algorithm}", before.flops + flops, step[2])
        sources = tuple(index for index in before.sources + self._steps[-1].sources if index != chain.place)
        self._steps[-1] = self._steps[-1]._replace(sources=sources)

    def host(self, node: Node, inputs: Sequence[Plain | None], outputs: Sequence[Plain]) -> None:
        for tensor in inputs:
            if tensor is not None:
                self.settle(tensor)
        self._end_native_segment()
        self._touched += filter(None, (*inputs, *outputs))
        self._segments.append((node, inputs, outputs))
        self._record(outputs[0], f"{node.op.label} (NumPy)", 0, 1)

    def derive(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, computed once for all plans. Arrays count as equal only if they are identical."""
        return self.shared((function, *arguments), lambda: function(*arguments))

    def shared(self, arguments: tuple, compute: Callable[[], T]) -> T:
        """Like `derive`, for a result that depends on nothing but `arguments`."""
        key = tuple([(id(part),) if type(part) is np.ndarray else part for part in arguments])
        if (entry := _derived.get(key)) is None:
            start, result = len(self._constants), compute()
            entry = _derived[key] = _Derived(result, (arguments, self._constants[start:]))
        self._constants.append(entry)
        return entry.result

    def prepare(self, kernel: str, settings: dict[str, int], floats: int, **sources: Plain | None) -> Plain:
        """The target of a kernel that rearranges weights: made now if they are constants, or else by every call."""
        if not all(source is None or source.buffer.array is not None for source in sources.values()):
            target = Plain.new((floats,))
            slots = {name: self.slot(source) for name, source in sources.items()}
            self.emit(getattr(kernels, kernel)(settings | slots | {"target": self.slot(target)}), target, kernel)
            return target

        def run_now() -> np.ndarray:
            result = self._slabs.take(4 * floats).view(np.float32)
            operands = {name: source for name, source in sources.items() if source} | {"target": Plain.constant(result)}
            slots = dict.fromkeys(sources, 0) | {name: slot for slot, name in enumerate(operands, 1)}
            places = [_place(operand.buffer, operand.offset) for operand in operands.values()]
            routine = Routine([getattr(kernels, kernel)(settings | slots)], [(ABSOLUTE, 0), *places])
            arena = memory.borrow(routine.scratch_bytes * self.lanes)
            routine.run([arena.memory], 0, self.lanes)
            memory.give_back(arena, arena.size)
            return result

        origins = [part for source in sources.values() if source for part in (source.buffer.array, source.offset)]
        return Plain.constant(self.shared((kernel, *settings.values(), *origins), run_now))

    def finish(self, outputs: list[Output]) -> Plan:
        self._end_native_segment()
        scratch_offset = _assign_offsets(_merged(self._buffers, self._overwrites))
        segments: list[tuple[Routine | HostStep, slice]] = []
        start = scratch = 0
        for segment in self._segments:
            if isinstance(segment, _NativeSegment):
                routine = Routine(segment.steps, [(ABSOLUTE, 0), *(_place(*key) for key in segment.slots)])
                scratch = max(scratch, routine.scratch_bytes * min(self.lanes, max(step[2] for step in segment.steps)))
                segments.append((routine, slice(start, start := start + len(segment.steps))))
            else:
                node, inputs, results = segment
                step = HostStep(
                    node, [_host_view(tensor) if tensor else None for tensor in inputs], [*map(_view, results)]
                )
                segments.append((step, slice(start, start := start + 1)))
        arena_bytes, output_bytes = scratch_offset + scratch, sum(output.nbytes for output in outputs)
        if arena_bytes + output_bytes > memory.UNCHECKED_BYTES:
            memory.free_idle()
            memory.check_available(arena_bytes + output_bytes)
        return Plan(
            segments, self._steps, outputs, self.lanes, scratch_offset, arena_bytes, output_bytes, self._constants
        )

    def _record(self, result: Placed, algorithm: str, flops: int, tasks: int) -> None:
        index, nbytes = len(self._steps), 0
        target, target_uses = result.buffer, 0
        sources: tuple[int, ...] = ()
        for tensor in self._touched:
            if (buffer := tensor.buffer) is target:
                target_uses += 1
            elif buffer.writers:
                sources += buffer.writers
            elif buffer.array is None and buffer.base == ARENA:  # a further result
                buffer.written_by(index)
            nbytes += tensor.nbytes
            if buffer.array is not None:
                self._constants.append(buffer.array)
                continue
            if buffer.first < 0:
                buffer.first = index
                self._buffers.append(buffer)
            buffer.last = index
        self._touched = []
        if target_uses > 1:  # in place
            sources, target.writers = sources + target.writers, ()
        target.written_by(index)
        layout = BLOCKED if isinstance(result, Blocked) else "plain"
        self._steps.append(
            StepInfo(self.name, algorithm, flops, nbytes, tasks, result.shape, layout, result.dtype, sources)
        )

    def _end_native_segment(self) -> None:
        if self._native.steps:
            self._segments.append(self._native)
            self._native = _NativeSegment()


_ADDRESSES = Buffer(0, ABSOLUTE)  # all of memory


def _place(buffer: Buffer, offset: int) -> tuple[int, int]:
    """A base, and the bytes from it."""
    root, within = buffer.root()
    return root.base, (root.offset if root.array is None else kernels.address(root.array)) + within + offset


def _view(tensor: Plain) -> View:
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    return View(*_place(tensor.buffer, tensor.offset), tensor.shape, tensor.dtype, strides)


def _host_view(tensor: Plain) -> View | np.ndarray:
    return _view(tensor) if tensor.value is None else tensor.value


def _merged(buffers: list[Buffer], overwrites: list[tuple[Buffer, Buffer]]) -> list[Buffer]:
    """The buffers that need a place of their own, once results have taken those of operands that die with them."""
    concatenated = {part for buffer in buffers if buffer.parent for part in (buffer, buffer.parent)}
    moved = set()
    for target, source in overwrites:
        if (
            target.base == source.base == ARENA
            and source.last == target.first
            and target not in moved
            and concatenated.isdisjoint((target, source))
        ):
            target.parent = source.parent or source
            target.parent.last = target.last
            moved.add(target)
    return [buffer for buffer in buffers if buffer not in moved]


def _assign_offsets(buffers: list[Buffer]) -> int:
    """Put each arena buffer, largest first, at the lowest offset that is free while it lives. Returns the size.

    Each part of a concatenation needs its place only from when it is written.
    """
    families: defaultdict[Buffer, list[tuple[Buffer, int]]] = defaultdict(list)
    for buffer in buffers:
        root, within = buffer.root()
        if root.base == ARENA:
            families[root].append((buffer, within))
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by step
    size = 0
    for root in sorted(families, key=lambda buffer: -buffer.nbytes):
        last = max([buffer.last for buffer, _ in families[root]])
        parts = [
            (within, within + buffer.nbytes, [taken[step] for step in range(buffer.first, last + 1)])
            for buffer, within in families[root]
        ]
        clashes = {(start - high, end - low) for low, high, life in parts for spans in life for start, end in spans}
        offset = 0
        for after, before in sorted(clashes):  # an offset strictly between them would overlap
            if offset <= after:
                break
            offset = max(offset, memory.round_up(before, memory.ALIGNMENT))
        root.offset, size = offset, max(size, offset + root.nbytes)
        for low, high, life in parts:
            for spans in life:
                spans.append((offset + low, offset + high))
    return memory.round_up(size, memory.ALIGNMENT)
