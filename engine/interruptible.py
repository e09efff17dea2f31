"""Runs long NumPy calls so that Ctrl-C does not wait for them.

Python runs signal handlers only between bytecodes of the main thread, and one NumPy call can take minutes.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .threads import get_num_threads

T = TypeVar("T")

POLL_SECONDS = 0.1  # a signal that is delivered to another thread does not end the main thread's wait


def call_interruptibly(function: Callable[[], T]) -> T:
    """Return `function()`. The main thread computes it on a temporary thread, and abandons that if a handler raises.

    `function` must write to no shared memory: once abandoned, it runs on until its current NumPy call returns.
    """
    if threading.current_thread() is not threading.main_thread() or get_num_threads() == 1:  # 1 starts no thread
        return function()
    outcome: dict[str, Any] = {}

    def compute_outcome() -> None:
        try:
            outcome["result"] = function()
        except BaseException as error:
            outcome["error"] = error

    worker = threading.Thread(target=compute_outcome, name="blockdnn-numpy", daemon=True)
    try:
        worker.start()
    except RuntimeError:  # the process is at its thread limit, or is exiting
        return function()
    try:
        while worker.is_alive():
            worker.join(POLL_SECONDS)
    except BaseException:
        if not outcome:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(SystemExit))
        raise
    if "error" in outcome:
        raise outcome.pop("error")
    if not outcome:
        raise ChildProcessError("this process was forked inside a call, whose other threads stayed in the parent")
    return outcome.pop("result")
