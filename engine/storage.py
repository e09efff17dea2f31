"""Shared, copy-on-write memory: the elements behind views, parameters and constants.

Reading gives a snapshot, which never changes, so whatever was derived from it stays whole and the identity of
`Storage.array` is its version. A write changes the elements in place if no snapshot is alive, and otherwise a copy.
"""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from .arrays import copy_if_borrowed, is_borrowed
from .locks import ForkSafeLock
from .memory import check_available
from .resident import DeviceArray, device_of, placed
from .strides import Layout, contiguous_layout, read_elements, write_elements

lock = ForkSafeLock()
epoch = 0  # raised by every write to any storage: one comparison tells a caller that nothing has changed


def _frozen(array: np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return array  # the same version, so it shares what was derived from it
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _to_plain(values: Any) -> Any:
    """A host or device array. A blocked one is reordered."""
    if isinstance(values, np.ndarray | DeviceArray):
        return values
    return np.asarray(values) if isinstance(values, np.generic) else values.numpy()


class Version:
    """Counts the writes to a tensor's elements."""

    count = 0


class Memory:
    """The elements that views share: a plain, blocked or device array of any shape. Its methods need `lock`.

    It may write `values` only if `is_owned`.
    """

    __slots__ = ("_lent", "has_storage", "is_owned", "is_shared", "readers", "size", "values", "write_count")

    def __init__(self, values: Any, is_owned: bool = False) -> None:
        self.values, self.is_owned, self.size = values, is_owned, prod(values.shape)
        self.has_storage = self.is_shared = False  # whether a `Storage`, or a second view, was ever made of it
        self.readers: set[weakref.ref[View]] = set()  # the views that hold a snapshot
        self.write_count = 0
        self._lent: weakref.ref[np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        with lock:
            return Memory, (self.get_snapshot(),)

    def get_snapshot(self) -> Any:
        """All elements as a host or device array."""
        if not self.is_owned:
            self.values = _to_plain(self.values)
            return self.values
        if self._lent is None or (lent := self._lent()) is None:
            # Its base is a memoryview, so NumPy makes it the base of every derived array, which keeps it alive.
            lent = np.frombuffer(self.values.reshape(-1).data.toreadonly(), self.values.dtype)
            self._lent = weakref.ref(lent)
        return lent

    def replace(self, values: Any) -> None:
        self._invalidate(None)
        self.is_owned, self.values, self._lent = False, values, None

    def write(self, layout: Layout, values: Any, index: tuple = (...,)) -> None:
        self._invalidate(layout)
        is_exclusive = self.is_owned and (self._lent is None or self._lent() is None)
        if not is_exclusive and type(self.values) is not DeviceArray:
            check_available(self.size * self.values.dtype.itemsize)
            copy = self.values.copy() if isinstance(self.values, np.ndarray) else self.values.numpy()
            self.values, self.is_owned, self._lent = copy, True, None
        self.values = write_elements(self.values, layout, values, index)

    def move(self, device: str) -> None:
        """To `device`, and out of a borrowed array. It is no write: versions stay."""
        if (values := copy_if_borrowed(placed(self.values, device))) is not self.values:
            self._invalidate(None, is_write=False)
            self.is_owned, self.values, self._lent = False, values, None

    def _invalidate(self, layout: Layout | None, is_write: bool = True) -> None:
        """Drop the snapshots of the views that overlap `layout`, or of all."""
        self.write_count += 1
        for reference in list(self.readers):
            if (view := reference()) is None:
                continue
            # Other views are cheap to read again, and dropping them keeps this loop short.
            is_watched = view.version is not None or type(view) is Storage
            if layout is None or not is_watched or view.layout.may_overlap(layout):
                view._drop_snapshot()
                if is_write:
                    self.readers.discard(reference)
                    view._count_write()


class View:
    """The elements of `memory` at `layout`. `values` is a C-ordered snapshot of them, made when it is first read."""

    __slots__ = ("__weakref__", "is_read_only", "layout", "memory", "values", "version")

    values: Any

    def __init__(self, memory: Memory, layout: Layout, is_read_only: bool = False) -> None:
        self.memory: Any = memory  # None for a `Storage` that has no aliases
        self.layout, self.is_read_only = layout, is_read_only  # if so, users get the snapshot instead of a copy
        self.version: Version | None = None  # of a tensor that has a gradient

    @staticmethod
    def from_values(values: Any, is_owned: bool = False) -> "View":
        """The whole of a new memory."""
        view = View(Memory(values, is_owned), contiguous_layout(values.shape))
        if not is_owned:
            view.set_snapshot(values)
        return view

    @property
    def device(self) -> str:
        return device_of(self.values if self.memory is None else self.memory.values)

    def share(self) -> Memory:
        """Its memory, for another view."""
        if self.memory is None:
            with lock:
                if self.memory is None:
                    memory, self.layout = Memory(self.values), contiguous_layout(self.values.shape)
                    memory.has_storage, self.memory = True, memory
                    self.set_snapshot(self.values)
        self.memory.is_shared = True
        return self.memory

    def set_snapshot(self, values: Any) -> None:
        """`values` must be the present ones."""
        self.values, readers = values, self.memory.readers
        readers.add(weakref.ref(self, readers.discard))

    def __getattr__(self, name: str) -> Any:
        if name != "values":
            raise AttributeError(name)
        with lock:
            memory, layout = self.memory, self.layout
            source, write_count = memory.get_snapshot(), memory.write_count
        values = read_elements(source, layout)
        if is_borrowed(source) and layout.covers(memory.size):
            values = values.copy()
        with lock:
            if self.memory is memory and self.layout is layout and memory.write_count == write_count:
                with suppress(AttributeError):  # unless another thread came first
                    return object.__getattribute__(self, "values")
                self.set_snapshot(values)
                return self.values
        return values

    def _drop_snapshot(self) -> None:
        with suppress(AttributeError):
            del self.values

    def _count_write(self) -> None:
        if self.version is not None:
            self.version.count += 1

    def _store(self, values: Any) -> None:
        memory = self.memory
        if not self.layout.covers(memory.size):
            memory.write(self.layout, values)
        else:
            memory.readers.discard(weakref.ref(self))  # replacing its snapshot is quicker than dropping it first
            memory.replace(values)
            self.set_snapshot(values)
            self._count_write()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_view, (self.memory, self.layout, self.is_read_only)


def _restore_view(memory: Memory, layout: Layout, is_read_only: bool) -> View:
    memory.is_shared = True
    return View(memory, layout, is_read_only)


class Storage(View):
    """A constant or parameter: a view that graphs refer to. It takes over `array`, which nothing may write afterwards.

    `values` is the array wherever it is, and `array` is on the host: from a GPU it is fetched when first read.
    """

    __slots__ = ("array", "plans")

    array: np.ndarray

    def __init__(self, array: "np.ndarray | DeviceArray | View") -> None:
        """Given a view, it shares that view's elements."""
        self.memory = self.version = None
        self.is_read_only = True
        self.plans: Any = None  # of eager calls that read this version; they go when it does
        if isinstance(array, View):
            self._attach(array)
        else:
            self.set_snapshot(array)

    def _attach(self, view: View) -> None:
        with lock:
            memory, layout = view.share(), view.layout
            memory.move(view.device)
            if self.memory is not None:
                self.memory.readers.discard(weakref.ref(self))
            memory.has_storage, self.memory, self.layout = True, memory, layout
            self._drop_snapshot()

    def set_snapshot(self, values: Any) -> None:
        if type(values) is DeviceArray:
            self.values = values
            with suppress(AttributeError):
                del self.array
        else:
            self.values = self.array = _frozen(values if type(values) is np.ndarray else _to_plain(values))
        self.plans = None
        if self.memory is not None:
            super().set_snapshot(self.values)

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in ("array", "values"):
            raise AttributeError(name)
        with lock:
            if name == "values":
                return super().__getattr__(name)
            if type(values := self.values) is DeviceArray:
                self.array = _frozen(values.numpy())
            return self.array

    def _drop_snapshot(self) -> None:
        super()._drop_snapshot()
        with suppress(AttributeError):
            del self.array
        self.plans = None

    def _store(self, values: Any) -> None:
        if self.memory is not None and values.shape != self.layout.shape:  # a variable that is fed another shape
            self.set_snapshot(values)  # first, since a storage without memory must have values
            self.memory.readers.discard(weakref.ref(self))
            self.memory = None
        if self.memory is None:
            self.set_snapshot(values)
            self._count_write()
        else:
            super()._store(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.values if self.memory is None else View(self.memory, self.layout),)


def write(updates: Mapping[Any, Any], device: str | None = None) -> None:
    """Give several storages or views new values as one change. It takes over the new arrays.

    Each stays on its device, unless `device` names another.
    """
    global epoch
    arrays = [placed(array, device or view.device) for view, array in updates.items()]
    arrays = [array.view() if type(array) is np.ndarray else array for array in arrays]  # a new identity
    with lock:
        epoch += any(view.memory is None or view.memory.has_storage for view in updates)
        for view, array in zip(updates, arrays):
            if device is not None and view.memory is not None:
                view.memory.move(device)
            view._store(array)


def write_part(memory: Memory, layout: Layout, values: Any, index: tuple = (...,)) -> None:
    """Put `values` at the elements of `layout` that the NumPy `index` selects."""
    global epoch
    with lock:
        epoch += memory.has_storage
        memory.write(layout, values, index)


def move(view: View, device: str) -> None:
    """Take a storage or view to `device`, with all its aliases."""
    global epoch
    with lock:
        epoch += 1
        if view.memory is None:
            view.set_snapshot(placed(view.values, device))
        else:
            view.memory.move(device)


def rebind(storage: Storage, view: View) -> None:
    """Let `storage` share the elements of `view`. Its earlier aliases keep theirs."""
    global epoch
    with lock:
        epoch += 1
        storage._attach(view)


def snapshot(storages: Iterable[Storage], on_host: bool = True) -> tuple[int, list[np.ndarray]]:
    """The current epoch, and one whole version of the arrays."""
    with lock:
        return epoch, [storage.array if on_host else storage.values for storage in storages]
