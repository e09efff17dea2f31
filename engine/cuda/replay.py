"""Calls that recur, replayed as CUDA graphs.

A graph has fixed addresses, so inputs are copied in and results out. Values saved for a backward pass are too large for
that. They are lent instead: the backward pass reads them in place, and their graph rests until they are dropped.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ..cache import RecentlyUsed
from ..locks import ForkSafeLock
from ..ops.base import Array
from ..resident import DeviceArray
from .layout import dense, is_dense
from .runtime import ALIGNMENT, Gpu

Launch = Callable[[Sequence[Array]], list[Array]]

LEAST_STEPS = 4  # a replay is three launches
LAYOUTS_KEPT = 4  # of the inputs of one plan
COPIED_PER_STEP = 4 << 20  # bytes that are copied in about the time that Python takes for a launch
MEMORY_SHARE = 1 / 4  # of a GPU's, for all its recordings
MOST_COPIES = 120  # in one launch, as in kernels.cu
COPIES = np.dtype([(name, np.int64, MOST_COPIES) for name in ("sources", "targets", "bytes", "ends")])

_recordings: "weakref.WeakKeyDictionary[_Recording, weakref.ref[Replayer]]" = weakref.WeakKeyDictionary()
_recordings_lock = ForkSafeLock()


def _recordings_on(gpu: Gpu) -> "list[tuple[_Recording, Replayer | None]]":
    with _recordings_lock:
        return [(recording, owner()) for recording, owner in _recordings.items() if recording.gpu is gpu]


def give_up_recordings(gpu: Gpu) -> bool:
    """Free their memory, for good. False if there were none."""
    owners = [owner for _, owner in _recordings_on(gpu) if owner and owner.is_enabled]
    for owner in owners:
        owner.give_up()
    return bool(owners)


class Replayer:
    """The recordings of one plan. It holds no reference to the plan, so both are freed without the collector."""

    def __init__(self, gpu: Gpu, steps: int, lent: Sequence[bool], result_bytes: int) -> None:
        """`lent` marks the saved results, and `result_bytes` counts the others."""
        self._gpu, self._lent, self._lends = gpu, lent, any(lent)
        self._input_bytes_allowed = steps * COPIED_PER_STEP - result_bytes
        self._seen: RecentlyUsed[list[_Recording]] = RecentlyUsed(LAYOUTS_KEPT)
        self._lock = ForkSafeLock()
        self.is_enabled = steps >= LEAST_STEPS

    def give_up(self) -> None:
        self.is_enabled, self._seen = False, RecentlyUsed(LAYOUTS_KEPT)

    def run(self, launch: Launch, inputs: Sequence[DeviceArray]) -> list[DeviceArray] | None:
        """None leaves the call to `launch`. Only a second call records, so one that never recurs costs nothing."""
        if not self.is_enabled:
            return None
        arrays = [x.array for x in inputs]
        borrowed = tuple([0 if x.loan is None or self._lends else x.array.data.ptr for x in inputs])
        key = borrowed, tuple([x.strides for x in arrays]), self._lends and self._gpu.stream.ptr
        with self._lock:
            if (found := self._seen.get(key)) is None:
                self._seen.put(key, [])
                return None
            if not found and sum(x.nbytes for x, at in zip(arrays, borrowed) if not at) <= self._input_bytes_allowed:
                found += self._recorded(launch, arrays, borrowed)
            return found[0].replay(arrays) if found and not found[0].is_on_loan else None

    def _recorded(self, launch: Launch, arrays: Sequence[Array], borrowed: Sequence[int]) -> "list[_Recording]":
        gpu = self._gpu
        try:
            recording = _Recording(gpu, launch, arrays, borrowed, self._lent)
        except MemoryError:
            pass
        except RuntimeError as error:
            warnings.warn(f"no CUDA graph could be recorded, so steps are launched singly: {error}", stacklevel=1)
        else:
            if recording.nbytes + sum(other.nbytes for other, _ in _recordings_on(gpu)) <= MEMORY_SHARE * gpu.memory:
                with _recordings_lock:
                    _recordings[recording] = weakref.ref(self)
                return [recording]
        self.give_up()
        return []


class _Loan:
    """Alive as long as any array that was lent with it."""


class _Copier:
    """Copies between dense arrays of these sizes, many in one launch."""

    def __init__(self, gpu: Gpu, like: Sequence[Array]) -> None:
        self._gpu, self._tables = gpu, []
        for first in range(0, len(like), MOST_COPIES):
            table, sizes = np.zeros(1, COPIES), [x.nbytes for x in like[first : first + MOST_COPIES]]
            table["bytes"][0, : len(sizes)] = sizes
            table["ends"] = np.cumsum(-(-table["bytes"] // ALIGNMENT))
            self._tables.append((slice(first, first + len(sizes)), len(sizes), int(table["ends"][0, -1]), table))

    def copy(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        for part, count, pieces, table in self._tables:
            table["sources"][0, :count] = [x.data.ptr for x in sources[part]]
            table["targets"][0, :count] = [y.data.ptr for y in targets[part]]
            if pieces:
                self._gpu.launch("copy_many", pieces, table)


class _Recording:
    """A CUDA graph, with the fixed arrays that it reads and writes. `borrowed` inputs are read where they lie."""

    def __init__(
        self, gpu: Gpu, launch: Launch, inputs: Sequence[Array], borrowed: Sequence[int], lent: Sequence[bool]
    ) -> None:
        self.gpu, self._lent = gpu, lent
        self._inputs = {index: x.copy(order="K") for index, x in enumerate(inputs) if not borrowed[index]}
        self._strided = [index for index in self._inputs if not is_dense(inputs[index])]
        self._dense = [index for index in self._inputs if index not in self._strided]

        def work() -> list[Array]:
            results = launch([self._inputs.get(index, x) for index, x in enumerate(inputs)])
            return [y if is_lent else dense(y) for y, is_lent in zip(results, lent)]

        work()  # makes this thread's handles and compiles kernels, which a capture cannot
        gpu.free_idle()
        self._graph, self._outputs, self._pool = gpu.capture(work)
        self.nbytes = self._pool.total_bytes() + sum(x.nbytes for x in self._inputs.values())
        self._targets = [self._inputs[index] for index in self._dense]
        self._sources = [y for y, is_lent in zip(self._outputs, lent) if not is_lent]
        self._inward, self._outward = _Copier(gpu, self._targets), _Copier(gpu, self._sources)
        self._loan: Callable[[], _Loan | None] = lambda: None
        self._idle = gpu.event()
        self._idle.record(gpu.stream)

    @property
    def is_on_loan(self) -> bool:
        return self._loan() is not None

    def replay(self, inputs: Sequence[Array]) -> list[DeviceArray]:
        gpu, stream = self.gpu, self.gpu.stream
        stream.wait_event(self._idle)  # the last replay may be on another stream
        try:
            self._inward.copy([inputs[index] for index in self._dense], self._targets)
            for index in self._strided:
                gpu.xp.copyto(self._inputs[index], inputs[index])
            self._graph.launch(stream)
            self._outward.copy(self._sources, fresh := list(map(gpu.xp.empty_like, self._sources)))
        finally:
            self._idle.record(stream)
        self._loan, copies = weakref.ref(loan := _Loan()), iter(fresh)
        return [
            DeviceArray(gpu, y, loan) if is_lent else DeviceArray(gpu, next(copies))
            for y, is_lent in zip(self._outputs, self._lent)
        ]
