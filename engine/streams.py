"""Calls that run in the background, within the process's thread limit."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from .threads import get_num_threads, process_limit, threads

T = TypeVar("T")

WAITING_PER_THREAD = 8
IDLE_SECONDS = 5.0  # after which a stream's thread ends


class _Call(NamedTuple):
    function: Callable[[], Any]
    future: Future
    threads: int


class _Streams:
    """Calls start in order, each as soon as its threads fit in the limit beside those of the running ones."""

    def __init__(self) -> None:
        lock = threading.Lock()
        self._startable, self._room = threading.Condition(lock), threading.Condition(lock)
        self._waiting: deque[_Call] = deque()
        self._busy_threads = 0
        self._running = 0
        self._streams: set[threading.Thread] = set()

    def add(self, call: _Call) -> None:
        limit = process_limit().threads
        with self._room:
            # A stream, in a future's callback, must not wait for the room that only streams can make.
            if threading.current_thread() not in self._streams:
                self._room.wait_for(lambda: len(self._waiting) < WAITING_PER_THREAD * limit)
            if len(self._streams) < min(self._running + len(self._waiting) + 1, limit):
                stream = threading.Thread(target=self._serve, name="blockdnn-stream", daemon=True)
                stream.start()
                self._streams.add(stream)
            self._waiting.append(call)
            self._startable.notify()

    def _can_start(self) -> bool:
        if not self._waiting:
            return False
        return not self._running or self._busy_threads + self._waiting[0].threads <= process_limit().threads

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._startable:
            while not self._startable.wait_for(self._can_start, IDLE_SECONDS):
                if not self._waiting:
                    self._streams.remove(threading.current_thread())
                    return False
            call = self._waiting.popleft()
            self._running += 1
            self._busy_threads += call.threads
            self._room.notify()
            self._startable.notify()  # the next call may fit as well
        try:
            _fulfil(call)
        except BaseException:  # such as SystemExit, which futures let through; later calls need this thread
            logging.getLogger("blockdnn").exception("a future's callback raised")
        with self._startable:
            self._running -= 1
            self._busy_threads -= call.threads
        return True


def _fulfil(call: _Call) -> None:
    if not call.future.set_running_or_notify_cancel():
        return
    try:
        with threads(call.threads):
            result = call.function()
    except BaseException as error:
        call.future.set_exception(error)
    else:
        call.future.set_result(result)


_streams = _Streams()


def submit(function: Callable[[], T]) -> "Future[T]":
    """Run `function` in the background under the caller's thread limit. Blocks while the queue is full."""
    future: Future[T] = Future()
    _streams.add(_Call(function, future, get_num_threads()))
    return future


def _reset_in_child() -> None:
    global _streams
    _streams = _Streams()


os.register_at_fork(after_in_child=_reset_in_child)
