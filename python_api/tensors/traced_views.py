"""Views and in-place changes in a trace, where tensors have no memory.

A view is the steps that lead to it from its root. A change gives the root a new value, and records its views again.
"""

from collections.abc import Iterable
from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..engine import eager, ops
from ..engine.errors import Error, StateError
from ..engine.storage import Storage
from ..engine.strides import Layout, contiguous_layout
from .dispatch import Operand, Traced, detached, dispatch, recording, refuse_outside_training, state
from .dtypes import int64
from .layouts import check_no_overlap, infer_layouts

if TYPE_CHECKING:
    from .views import TensorViews

PROBE_SIZE = 1009  # stands for a dynamic size where only contiguity matters

Step = tuple[ops.Op, tuple[Any, ...], int]  # an operator, its further inputs, and which result to take


class TracedView(NamedTuple):
    root: "TensorViews"
    # The live views, by id. Those with another root are copies that might be views for other input sizes.
    family: "WeakValueDictionary[int, TensorViews]"
    layout: Layout | None  # None if it depends on dynamic sizes
    steps: tuple[Step, ...] = ()
    is_detached: bool = False  # whether it shares the root's values but not its gradient


def get_view(x: "TensorViews") -> TracedView:
    """A tensor that outlives the trace is its own root. Its views end with the trace."""
    if type(x._operand) is Traced:
        x._view = x._view or _make_root(x, WeakValueDictionary())
        return x._view
    assert state.trace is not None
    x._input()
    if x._operand not in state.trace.views:
        state.trace.views[x._operand] = TracedView(x, WeakValueDictionary(), x._get_layout())
    return state.trace.views[x._operand]


def _make_root(x: "TensorViews", family: "WeakValueDictionary[int, TensorViews]") -> TracedView:
    family[id(x)] = x
    return TracedView(x._wrap(x._operand), family, _probe_layout(x._shape))


def _probe_layout(shape: tuple[int | None, ...]) -> Layout:
    return contiguous_layout(tuple(PROBE_SIZE if size is None else size for size in shape))


def link(x: "TensorViews", operand: Operand, step: Step | None = None, detach: bool = False) -> Any:
    """The view of `x` that `step` gives, or of all of `x`."""
    own, view = get_view(x), x._wrap(operand)
    layout = _derive_layout(own.layout, step, view._shape) if own.layout and step else own.layout
    is_detached = detach or own.is_detached or (x._edge is not None and not state.gradients)
    view._view = TracedView(own.root, own.family, layout, (*own.steps, step) if step else own.steps, is_detached)
    own.family[id(view)] = view
    return view


def _derive_layout(layout: Layout, step: Step, shape: tuple[int | None, ...]) -> Layout | None:
    op, extra, index = step
    if isinstance(op, ops.Reshaping) and layout.is_contiguous:
        return _probe_layout(shape)
    if Traced not in map(type, extra):
        with suppress(Error):  # the probe size may not fit
            return infer_layouts(layout, op, tuple(tuple(array.ravel().tolist()) for array in extra))[index]
    return None


def copy_unless_strided(x: "TensorViews", view: "TensorViews", needs_contiguous: bool) -> Any:
    """For `reshape` and `contiguous`: `view` of `x` if PyTorch would give a view, and otherwise a copy."""
    own, layout = get_view(x), view._view.layout
    if layout is not None and (layout.is_contiguous if needs_contiguous else layout.parent is None):
        return view
    copy, root = x._wrap(view._operand), own.root
    # Dynamic sizes count as generic ones, so only a trace of static sizes has to be checked for others.
    if type(root._operand) is Traced and (layout is None or None not in root._shape):
        copy._view = _make_root(copy, own.family)
    return copy


def change(x: "TensorViews", operand: Operand, is_fill: bool = False) -> None:
    """Record that `x` takes the values of `operand`."""
    trace, view = state.trace, get_view(x)
    assert trace is not None
    if not is_fill and view.layout is not None:
        check_no_overlap(view.layout)
    others = [member for member in view.family.values() if member is not x]
    for member in others:
        if member._view.root is not view.root and None in (*view.root._shape, *member._view.root._shape):
            trace.undetermined.add(member._operand.value)
        elif member._view.root is not view.root or member._view.steps:
            trace.read_shape = True  # other sizes may turn a copy into a view, or the reverse
    if type(view.root._operand) is Traced and not any(member._view.root is view.root for member in others):
        view = x._view = _make_root(x, view.family)
    root = view.root
    if type(root._operand) is Traced:
        is_unrecorded = not state.gradients or view.is_detached
        is_refused = is_unrecorded and any(map(trace.has_gradient, (root._operand, trace.traced(operand))))
    else:
        refuse_outside_training("changing a parameter, buffer or other lasting tensor")
        is_refused = root._edge is not None
    if is_refused:
        raise StateError(
            "a compiled module cannot change a parameter in place, nor another tensor behind its gradient's back"
        )
    if view.steps:
        with recording(None):
            positions = eager.as_array(_replay(number_elements(root), view.steps))
        operand = replace_elements(root, positions, operand)
    if isinstance(root._operand, Storage):
        trace.check_no_alias(root._operand, trace.parameters)
        trace.updates[root._operand] = operand = trace.traced(operand)
    else:
        root._operand = operand
    for member in list(view.family.values()):
        if member._view.root is root:
            member._operand = _replay(detached(operand) if member._view.is_detached else operand, member._view.steps)


def number_elements(x: "TensorViews") -> np.ndarray:
    """The flat index of each element."""
    return np.arange(prod(x.shape), dtype=int64).reshape(x._shape)


def replace_elements(x: "TensorViews", positions: np.ndarray, values: Operand) -> Operand:
    """The values of `x`, with `values` at `positions` of the flattened tensor."""
    flatten, flat = ops.Reshape(), np.array([-1])
    (old,), (new,) = dispatch(flatten, [x._input(), flat]), dispatch(flatten, [values, flat])
    (merged,) = dispatch(ops.Scatter(0), [old, positions.ravel(), new])
    return dispatch(ops.Reshape(allow_zero=True), [merged, np.array(x.shape, int64)])[0]


def _replay(operand: Operand, steps: Iterable[Step]) -> Operand:
    for op, extra, index in steps:
        operand = dispatch(op, [operand, *extra])[index]
    return operand
