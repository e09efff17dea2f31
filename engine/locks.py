"""A lock that a forked child never inherits in the held state."""

import os
import threading
import weakref
from operator import attrgetter
from typing import Any

_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


class ForkSafeLock:
    """A re-entrant lock, for use in `with`. What it guards must be usable at every step of a change."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    # The lock's own methods: in ones written here, Ctrl-C could land while it is held and outside the block.
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


def _renew_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
