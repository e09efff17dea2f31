"""Memory for plans: slabs for packed weights, arenas for calls, and leases for results that stay inside."""

import contextlib
import mmap
import os
import weakref
from collections import Counter, deque

import numpy as np

from .errors import OutOfMemoryError
from .limits import available_memory

MEGABYTE = 1 << 20
ALIGNMENT = 64
HUGE_PAGE = 2 * MEGABYTE
UNCHECKED_BYTES = 64 * MEGABYTE  # asking the system what is left costs more than using this much


def check_available(nbytes: int) -> None:
    """Refuse a need that would get the process killed."""
    if nbytes <= UNCHECKED_BYTES or os.environ.get("BLOCKDNN_MEMORY_CHECK") == "0":
        return
    if nbytes > (room := available_memory()):
        raise OutOfMemoryError(f"this needs {nbytes / 1e9:,.2f} GB of memory, but {room / 1e9:,.2f} GB is available")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate(nbytes: int, exact: bool = False) -> np.ndarray:
    """Page-aligned bytes that go back to the system when dropped, on huge pages if there are enough of them.

    Unless `exact`, the last huge page is filled up too.
    """
    check_available(nbytes)
    huge = nbytes >= (HUGE_PAGE if exact else HUGE_PAGE // 2)
    size = round_up(nbytes, HUGE_PAGE) if huge and not exact else max(nbytes, 1)
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE * huge, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise OutOfMemoryError(f"this needs {nbytes / 1e9:,.2f} GB of memory: {error.strerror}") from None
    memory = np.frombuffer(pages, np.uint8)
    if not huge:
        return memory
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # only a hint, which not every system takes
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


class Slabs:
    """Hands out memory that lives about equally long, side by side, so that small pieces share huge pages."""

    FIRST, LATER = MEGABYTE // 2, 32 * MEGABYTE  # pages cost nothing until they are written

    def __init__(self) -> None:
        self._left: np.ndarray | None = None

    def take(self, nbytes: int) -> np.ndarray:
        size = round_up(nbytes, ALIGNMENT)
        if self._left is None or size > len(self._left):
            self._left = allocate(max(size, self.FIRST if self._left is None else self.LATER))
        piece, self._left = self._left[:nbytes], self._left[size:]
        return piece


class Arena:
    """The intermediates and scratch of one call at a time. All graphs draw on one stock of them."""

    __slots__ = ("last_needed", "memory", "patience", "size")

    LARGE = 32 * MEGABYTE  # above this, an arena that has become too big is given up...
    PATIENCE = 16  # ...after this many calls in a row that needed under a quarter of it
    HUGE = 256 * MEGABYTE  # above this, it is kept only if such needs recur
    LONGEST_CYCLE = 256  # calls between needs that still count as recurring, as those of a training step do

    def __init__(self, nbytes: int) -> None:
        self.memory = allocate(nbytes)
        self.size, self.last_needed = len(self.memory), _calls
        self.patience = 0 if nbytes > self.HUGE else self.PATIENCE
        if (cycle := _calls - _given_up) <= self.LONGEST_CYCLE:
            self.patience = self.PATIENCE + 2 * cycle


# Taken in turn, so that each is judged now and then. Its operations are atomic: no lock to inherit in a fork.
_idle: deque[Arena] = deque()
_calls = 0
_given_up = -Arena.LONGEST_CYCLE - 1  # the last call that needed an arena which is now gone


def borrow(nbytes: int) -> Arena:
    try:
        arena = _idle.popleft()
    except IndexError:
        return Arena(nbytes)
    if arena.size >= nbytes:
        return arena
    del arena  # first, so that both never exist at once
    return Arena(nbytes)


def give_back(arena: Arena, used_bytes: int) -> None:
    global _calls, _given_up
    _calls += 1
    if arena.size > Arena.LARGE:
        if used_bytes >= arena.size // 4:
            arena.last_needed = _calls
        if _calls - arena.last_needed >= arena.patience:
            _given_up = arena.last_needed
            return
    _idle.append(arena)


def free_idle() -> None:
    _idle.clear()
    _leases.clear()


LEAST_LEASE = 128 << 10  # smaller blocks are recycled well enough by malloc


def _size_class(nbytes: int) -> int:
    return round_up(nbytes, 1 << max(nbytes.bit_length() - 4, 0))  # at most an eighth more


class _Leases:
    """Recycles the memory of eager results and saved activations, since fresh pages cost more than most layers."""

    PATIENCE = 4096  # leases; a block that has been idle for longer goes back to the system

    def __init__(self) -> None:
        self._idle: dict[int, deque[tuple[int, memoryview]]] = {}  # by size, with the time of return
        self._lent: dict[int, tuple[weakref.ref, memoryview]] = {}  # by the id of the reference to its array
        self._given_up: Counter[int] = Counter()  # how often, by size
        self._most_lent = self._missed = 0  # bytes
        self._clock = 0

    def take(self, nbytes: int) -> np.ndarray:
        size = _size_class(nbytes)
        self._clock += 1
        if self._clock % 64 == 0:
            self._drop_stale()
        if (block := self._take_idle(size)) is None:
            self._make_room(size)
            block = allocate(size, exact=True).data
        # Every view keeps this array alive, since what lies under it is not an array.
        array = np.frombuffer(block, np.uint8)
        reference = weakref.ref(array, self._put_back)
        self._lent[id(reference)] = reference, block
        return array

    def clear(self) -> None:
        self._idle = {}
        self._forget_demand()

    def _forget_demand(self) -> None:
        self._given_up, self._most_lent, self._missed = Counter(), 0, 0

    def idle_bytes(self) -> int:
        return sum(size * len(stack) for size, stack in list(self._idle.items()))

    def _take_idle(self, size: int) -> memoryview | None:
        """Any block under twice the size will do, or varying shapes would each keep a stock of their own."""
        limit = 2 * size
        while size < limit:
            if stack := self._idle.get(size):
                try:
                    return stack.pop()[1]
                except IndexError:  # another thread came first
                    continue
            size = _size_class(size + 1)
        return None

    def _put_back(self, reference: weakref.ref) -> None:
        _, block = self._lent.pop(id(reference))
        if len(block) <= Arena.HUGE:
            self._idle.setdefault(len(block), deque()).append((self._clock, block))

    def _make_room(self, needed: int) -> None:
        """Gives up as much idle memory as a new block takes, so that varying shapes cannot pile it up.

        The stock may outgrow the most that was ever in use by a little, and by up to half if it keeps missing what it
        gave up: a loop then settles on blocks that fit.
        """
        lent = needed + sum(len(block) for _, block in self._lent.copy().values())
        self._most_lent = max(self._most_lent, lent)
        self._missed += needed * (self._given_up[needed] > 1)
        slack = max(UNCHECKED_BYTES + self._most_lent // 16, min(self._missed, self._most_lent // 2))
        if self.idle_bytes() <= self._most_lent - lent + slack:
            return
        idle = sorted((blocks[0][0], size) for size, stack in list(self._idle.items()) if (blocks := list(stack)))
        for _, size in idle:  # longest idle first
            with contextlib.suppress(KeyError, IndexError):
                while needed > 0:
                    self._idle[size].popleft()
                    self._given_up[size] += 1
                    needed -= size

    def _drop_stale(self) -> None:
        for stack in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while stack[0][0] < self._clock - self.PATIENCE:
                    stack.popleft()
                    self._forget_demand()


_leases = _Leases()
lease, idle_lease_bytes = _leases.take, _leases.idle_bytes
