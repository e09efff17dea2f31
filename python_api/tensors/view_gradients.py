"""The gradients of views across in-place changes.

A recorded write to a view gives its base a `CopySlices` entry, and every live view a `Strided` entry on the base.
Both work in a buffer that is laid out like the shared memory.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine.errors import StateError
from ..engine.resident import DeviceArray
from ..engine.strides import Layout, read_elements, spread_elements, write_elements
from .tape import Edge, Entry


class Family:
    """A base tensor, and the live views that share its gradient."""

    __slots__ = ("base", "edge", "layout", "size", "views")

    def __init__(self, base: Any, layout: Layout, size: int) -> None:
        """`size` is that of the memory."""
        self.base, self.layout, self.size = weakref.ref(base), layout, size
        self.edge: Edge | None = base._edge
        self.views: set[weakref.ref] = set()

    def add_view(self, view: Any) -> None:
        view._view = self
        self.views.add(weakref.ref(view, self.views.discard))

    def check_recordable(self) -> None:
        if self.layout.has_internal_overlap:
            raise StateError("a detached, expanded tensor cannot take a gradient in place; change a clone()")

    def record_write(self, layout: Layout, source: Edge | None) -> None:
        """The elements at `layout` now have the values whose gradient goes to `source`."""
        if source is None or layout != self.layout:
            source = Edge(CopySlices([self.edge, source], self, layout))
        self.edge = source
        for reference in (self.base, *self.views):
            if (x := reference()) is not None and x._view is self:
                x._replace_edge(source if reference is self.base else Edge(Strided([source], self, x._get_layout())))


class Strided(Entry):
    """The elements of the base at `layout`."""

    __slots__ = ("base_layout", "layout", "size")

    def __init__(self, sources: Sequence[Edge | None], family: Family, layout: Layout) -> None:
        super().__init__(sources)
        self.base_layout, self.size, self.layout = family.layout, family.size, layout

    def backward(self, gradients: dict[int, Any], retain: bool) -> Sequence[Any]:
        return [read_elements(spread_elements(gradients[0], self.layout, self.size), self.base_layout)]


class CopySlices(Strided):
    """The base, with other values at `layout`. Its sources are the earlier base and those values."""

    __slots__ = ()

    def backward(self, gradients: dict[int, Any], retain: bool) -> Sequence[Any]:
        buffer = spread_elements(gradients[0], self.base_layout, self.size)
        of_values = None if self.sources[1] is None else read_elements(buffer, self.layout)
        if self.sources[0] is None:
            return [None, of_values]
        if of_values is not None and type(buffer) is not DeviceArray and self.layout.covers(self.size):
            of_values = of_values.copy()
        buffer = write_elements(buffer, self.layout, np.zeros(self.layout.shape, buffer.dtype))
        return [read_elements(buffer, self.base_layout), of_values]
