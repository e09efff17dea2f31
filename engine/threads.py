"""How many threads a call may use, and Python tasks on the compute pool."""

import contextlib
import numbers
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import threadpoolctl

from .._native import blockdnn_runtime as runtime
from . import limits
from .errors import ArgumentError, DTypeError, UnsupportedError
from .locks import ForkSafeLock

T = TypeVar("T")


class Limit(NamedTuple):
    threads: int
    source: str


_lock = ForkSafeLock()
_chosen: Limit | None = None  # by set_num_threads
_limit: Limit | None = None  # the process's; None until first needed
_pinned: list[int] = []  # ids of workers
# (thread, count). A context variable keeps asyncio tasks apart; the id keeps out threads that inherit the context.
_scoped: ContextVar[tuple[int, int] | None] = ContextVar("blockdnn_threads", default=None)


def get_num_threads() -> int:
    """The most threads that a call from this thread uses, this one included."""
    scoped = _scoped.get()
    if scoped and scoped[0] == threading.get_ident():
        return scoped[1]
    return (_limit or process_limit()).threads


def thread_limit_source() -> str:
    """What decided `get_num_threads()`."""
    scoped = _scoped.get()
    return "threads()" if scoped and scoped[0] == threading.get_ident() else process_limit().source


def set_num_threads(count: int, *, pin: bool = False) -> None:
    """Set the limit for the whole process. With `pin`, each worker stays on a physical core of its own."""
    global _chosen
    limit = Limit(_checked(count, "the number of threads"), "set_num_threads()")
    with _lock:
        _pin_workers(limit.threads - 1 if pin else 0)
        _chosen = _apply(limit)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Set the limit for the calling thread alone, inside a `with` block."""
    token = _scoped.set((threading.get_ident(), _checked(count, "the number of threads")))
    try:
        process_limit()  # sizes the pool that such threads share
        yield
    finally:
        _scoped.reset(token)


def process_limit() -> Limit:
    """The limit outside `threads` blocks."""
    with _lock:
        return _limit or _apply(_default_limit())


def _apply(limit: Limit) -> Limit:
    global _limit
    runtime.set_pool_threads(limit.threads)
    _limit = limit
    return limit


def _default_limit() -> Limit:
    for name in ("BLOCKDNN_NUM_THREADS", "OMP_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            # OpenMP allows a list, with a count for each level of nesting.
            first = text.partition(",")[0].strip() if name == "OMP_NUM_THREADS" else text
            return Limit(_checked(int(first) if re.fullmatch("[0-9]{1,9}", first) else text, name), name)
    found = [
        Limit(len(limits.physical_cores()), "physical cores"),
        Limit(runtime.MAX_THREADS, "the largest pool"),
    ]
    if (allowed := len(limits.allowed_cpus())) < (os.cpu_count() or 1):
        found.insert(0, Limit(allowed, "affinity mask"))
    if quota := limits.cpu_quota():
        found.append(Limit(max(int(quota), 1), "cgroup quota"))  # rounded down: a throttled thread stalls the rest
    return min(found, key=lambda limit: limit.threads)


def _checked(count: Any, name: str) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= int(count) <= runtime.MAX_THREADS:
        raise ArgumentError(f"{name} must be a whole number from 1 to {runtime.MAX_THREADS}, got {count!r}")
    return int(count)


def _pin_workers(count: int) -> None:
    """Pin the first `count` workers and free the others. The first core is left to the caller."""
    cores = limits.physical_cores()[1:] if count else []
    if count and not hasattr(os, "sched_setaffinity"):
        raise UnsupportedError("this operating system cannot pin threads to cores")
    if count > len(cores):
        raise ArgumentError(f"cannot pin {count + 1} threads to {len(cores) + 1} physical cores")
    while _pinned:
        os.sched_setaffinity(_pinned.pop(), limits.allowed_cpus())
    for core, worker in zip(cores, runtime.start_workers(count)):
        os.sched_setaffinity(worker, [core])
        _pinned.append(worker)


def _reset_in_child() -> None:
    """A child finds its own default, since servers often give each one its own CPUs or environment."""
    global _limit
    _pinned.clear()
    if _limit and _limit is not _chosen and _limit.source != "threadpoolctl":
        _limit = None


os.register_at_fork(after_in_child=_reset_in_child)


class _PoolController(threadpoolctl.LibController):
    user_api = internal_api = "blockdnn"
    filename_prefixes = ("blockdnn_runtime",)
    check_symbols = ("blockdnn_thread_pool",)

    def get_num_threads(self) -> int:
        return process_limit().threads

    def set_num_threads(self, num_threads: int) -> None:
        count = min(max(num_threads, 1), runtime.MAX_THREADS)
        with _lock:
            if count != process_limit().threads:
                # threadpoolctl restores a limit by setting it again.
                usual = _chosen or _default_limit()
                _apply(usual if usual.threads == count else Limit(count, "threadpoolctl"))

    def get_version(self) -> str:
        from importlib.metadata import version  # slow to import

        return version("blockdnn")


threadpoolctl.register(_PoolController)


class ComputePool:
    """The threads that run the kernels."""

    def invoke_and_wait(self, callables: Iterable[Callable[[], T]]) -> list[T]:
        """Call each on the compute threads, this one included, and return the results in order.

        The tasks divide the caller's thread limit among them. Once one raises, no more are started, and the
        exception of the earliest that failed reaches the caller when the running ones have ended.
        """
        waiting = deque(enumerate(callables))
        for index, task in waiting:
            if not callable(task):
                raise DTypeError(f"task {index} must be callable, got {type(task).__name__}")
        results: list[Any] = [None] * len(waiting)
        errors: dict[int, BaseException] = {}
        limit = get_num_threads()
        lanes = max(min(limit, len(waiting)), 1)

        def drain() -> None:
            index = -1
            try:
                with threads(limit // lanes):
                    while not errors and (entry := _take(waiting)):
                        index, task = entry
                        results[index] = task()
            except BaseException as error:
                errors[index] = error

        runtime.call_on_lanes(drain, lanes)
        if errors:
            raise errors[min(errors)]
        return results


def _take(queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


class Engine:
    """The process's thread pools."""

    dnn_computing = ComputePool()
