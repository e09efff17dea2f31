"""Views, and changes in place.

Tensors that alias one another hold views of one `Memory`. Operators read snapshots of it, so no write reaches what a
backward pass has saved or a running call reads.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..engine import devices, ops, storage
from ..engine.arrays import copy_if_borrowed, is_borrowed
from ..engine.errors import DTypeError, ShapeError, StateError
from ..engine.resident import placed
from ..engine.storage import Storage, View
from ..engine.strides import Layout
from . import traced_views
from .data import TensorData
from .dispatch import Operand, Traced, detached, dispatch, leaked, state
from .layouts import check_no_overlap, infer_layouts
from .modes import no_grad
from .sizes import size_operand
from .tape import Edge, Leaf, Tracked
from .view_gradients import Family

if TYPE_CHECKING:
    from .tensor import Tensor


class TensorViews(TensorData):
    __slots__ = ()

    def detach(self) -> "Tensor":
        """A plain tensor that shares this one's values."""
        if self._is_traced():
            return traced_views.link(self, detached(self._input()), detach=True)
        return self._wrap(self._alias_values())

    def _alias_values(self) -> View:
        own = self._get_view()
        alias = View(own.share(), own.layout, own.is_read_only)
        if type(own) is View and not own.memory.is_owned and own.layout.covers(own.memory.size):
            alias.set_snapshot(own.values)  # which may be blocked
        return alias

    def _alias(self) -> "Tensor":
        """A view of the whole."""
        if self._is_traced():
            return traced_views.link(self, self._input())
        view = self._join(self._wrap(self._alias_values()))
        if self._edge and state.gradients:
            view._set_edge(self._edge.add_alias())
        return view

    def clone(self) -> "Tensor":
        """The copy is deferred until one of the two is written."""
        if self._is_traced():
            return self._wrap(self._input())
        values = copy_if_borrowed(self._values())
        return self._wrap(Tracked(values, self._edge.add_alias()) if self._edge and state.gradients else values)

    def _is_traced(self) -> bool:
        return state.trace is not None or type(self._operand) is Traced

    def _has_lazy_views(self) -> bool:
        """Otherwise an operator computes a view at once: for the tape, or to keep a blocked or device array."""
        if self._is_traced() or (self._edge and state.gradients):
            return False
        return type(self._peek_values()) is np.ndarray

    def _views(self, op: ops.Op, *integers: Sequence[Any] | int) -> list["Tensor"]:
        """The results of an operator that only rearranges, as views."""
        if self._is_traced():
            extra = tuple(map(size_operand, integers))
            results = dispatch(op, [self._input(), *extra])
            return [traced_views.link(self, y, (op, extra, index)) for index, y in enumerate(results)]
        layouts = self._infer_layouts(op, integers)
        if self._has_lazy_views():
            return [self._link(layout) for layout in layouts]
        return list(map(self._link, layouts, dispatch(op, [self._input(), *map(size_operand, integers)])))

    def _infer_layouts(self, op: ops.Op, integers: Sequence[Sequence[int] | int]) -> list[Layout]:
        return infer_layouts(self._get_layout(), op, tuple([(x,) if type(x) is int else tuple(x) for x in integers]))  # type: ignore[arg-type]

    def _link(self, layout: Layout, computed: Any = None) -> "Tensor":
        """A view of this tensor's memory. `computed` has its values, if an operator has made them."""
        operand, edge = View(memory := self._get_view().share(), layout), None
        if type(computed) is Tracked:
            computed, edge = computed
        if computed is not None:
            operand.set_snapshot(placed(computed, operand.device) if devices.gpu_in_use else computed)
        elif is_borrowed(memory.values):
            operand.values  # noqa: B018 - copies them before the caller can refill the array
        view = self._wrap(operand)
        if edge is not None:
            view._set_edge(edge)
        return self._join(view)

    def _join(self, view: "Tensor") -> "Tensor":
        """A view that is made under no_grad does not share this tensor's gradient."""
        if self.dtype.kind == "f" and (state.gradients or self._edge is None):
            self._get_family().add_view(view)
        return view

    def _get_family(self) -> Family:
        if self._view is None:
            size = self._get_view().share().size
            self._view = Family(self, self._get_layout(), size)
        return self._view

    def _rebind(self, source: "TensorViews") -> None:
        """Share the elements of `source`. This tensor's earlier aliases keep theirs."""
        operand, old = source._alias_values(), self._operand
        if isinstance(old, View):
            old.version = None
        if type(old) is Storage:
            storage.rebind(old, operand)
        else:
            self._operand = operand
        if (source._shape, source.dtype) != (self._shape, self.dtype):
            self._shape, self.dtype, self._grad = source._shape, source.dtype, None
        self._view = None
        self._set_edge(self._edge and Edge(self._edge.entry, self._edge.index))
        if self._grad is not None:
            self._grad._move(self.device)

    def _become(self, result: "TensorViews", is_fill: bool = False) -> Self:
        """Finish an in-place operation. With `is_fill`, all elements of `result` are one number."""
        if result._shape != self._shape:
            raise ShapeError(f"a result of shape {result._shape} cannot replace one of shape {self._shape} in place")
        if result.dtype != self.dtype:
            raise DTypeError(f"a {result.dtype} result cannot replace {self.dtype} values in place")
        operand = result._input()
        if state.trace is not None:
            traced_views.change(self, operand, is_fill)
            return self
        if type(self._operand) is Traced or type(operand) is Traced:
            raise leaked()
        if not is_fill and isinstance(self._operand, View):
            check_no_overlap(self._get_layout())
        if not (state.gradients and (self._edge or result._edge)):
            self._assign(operand)
            return self
        self._check_recordable()
        edge = operand.edge if type(operand) is Tracked else None
        if edge and self._edge and edge.entry.guards:  # the operation may save the values that it replaces
            edge.entry.guards.pop(self._edge.version, None)
        self._assign(detached(operand))
        if edge and self._view is None:
            self._replace_edge(edge)
        else:
            self._get_family().record_write(self._get_layout(), edge)
        return self

    def _write_part(self, layout: Layout, index: tuple, values: "TensorViews") -> None:
        """Eagerly put `values` at the elements of `layout` that the NumPy `index` selects.

        A change that is recorded must select them all.
        """
        if is_recorded := state.gradients and (self._edge or values._edge):
            self._check_recordable()
        if self._edge:
            self._edge.version.count += 1
        edge = values._edge  # which the write replaces if `values` is a view of this tensor
        storage.write_part(self._get_view().share(), layout, values._values(), index)
        if is_recorded:
            self._get_family().record_write(layout, edge and edge.add_alias())

    def _check_recordable(self) -> None:
        if any(edge and type(edge.entry) is Leaf for edge in (self._edge, self._view and self._view.edge)):
            raise StateError(
                "a leaf tensor that requires a gradient, or a view of one, cannot be changed in place; "
                "do it under bd.no_grad(), or change a clone()"
            )
        if self._view is not None:
            self._view.check_recordable()

    def _replace_edge(self, new: Edge) -> None:
        if (old := self._edge) and (keeper := old.entry.keepers.pop(old.index, None)):
            new.entry.keepers[new.index] = keeper
        self._set_edge(new)

    def _assign(self, operand: Operand) -> None:
        """`assign` for one tensor."""
        if state.trace is not None:
            assign([(self, operand)])
        elif (values := self._prepare_write(operand)) is not None:
            storage.write({self._operand: values})

    def _prepare_write(self, operand: Any) -> Any:
        """The values that this tensor's view must take. Without aliases it takes them now, and this returns None."""
        values = copy_if_borrowed(operand.values if isinstance(operand, View) else operand)
        if self._edge:
            self._edge.version.count += 1
        own = self._operand
        if type(own) is Storage or (type(own) is View and own.memory.is_shared):
            return values
        self._operand = placed(values, self.device) if devices.gpu_in_use else values
        return None


def assign(updates: Iterable[tuple[TensorViews, Operand]]) -> None:
    """Give tensors new values of the same shape and type, unrecorded. Those with a `Storage` change in one write."""
    if state.trace is not None:
        with no_grad():
            for target, new in updates:
                traced_views.change(target, new)
        return
    pairs = [(target, target._prepare_write(detached(new))) for target, new in updates]
    if written := {target._operand: values for target, values in pairs if values is not None}:
        storage.write(written)
