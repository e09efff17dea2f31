"""Lowers padding. Zeros round an image are left to the convolution that reads it, if there is one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..ops import Conv, Pad, Spec
from .builder import Builder, Deferred
from .codes import Coded
from .layout import copy, fill
from .lowering import lowers
from .resampling import MOST_TAPS, lower_tabulated
from .tensors import Blocked, Placed, Plain


@dataclass
class Bordered(Deferred):
    """A tensor within a border of one value. A blocked one is an image, bordered only along its rows and columns."""

    op: Pad
    source: Placed
    operands: Sequence[Placed | None]
    widths: list[tuple[int, int]]
    value: float

    def emit(self, builder: Builder, target: Any) -> None:
        if isinstance(target, Blocked):
            made = lower_tabulated(builder, self.op, target, self.source, *self.operands)
            assert made is not None
            builder.redirect(made, target)
            return
        builder.settle(self.source)
        for axis, (before, after) in enumerate(self.widths):  # what is left shrinks to the source's place
            size, step = self.source.shape[axis], target.strides[axis]
            left, right = target.shape[:axis], target.shape[axis + 1 :]
            for start, count in ((0, before), (before + size, after)):
                fill(builder, target.view((*left, count, *right), target.strides, start * step), self.value)
            target = target.view((*left, size, *right), target.strides, before * step)
        copy(builder, self.source, target)


@lowers(Pad)
def lower_pad(builder: Builder, op: Pad, result: Spec, x: Placed, *operands: Any) -> Placed | None:
    value, widths = (*operands, None)[1], op.widths(x, *operands)
    is_border = op.mode == "constant" and x.shape != result.shape and min(map(min, widths)) >= 0
    is_image = isinstance(x, Blocked) and x.axis == 1 and len(x.shape) == 4 and x.shape[:2] == result.shape[:2]
    suits = isinstance(x, Plain) or (is_image and max(result.shape) <= MOST_TAPS)
    if not (is_border and suits) or (value and value.value is None):
        return lower_tabulated(builder, op, result, x, *operands)
    if x.open_work is None or isinstance(x.open_work, Bordered | Coded):
        builder.settle(x)  # pending work must not nest without bound, since it is emitted recursively
    work = Bordered(op, x, operands, widths, value.item() if value else 0.0)
    return builder.defer(work, Blocked(result.shape, 1) if is_image else Plain.new(result.shape))


def without_padding(op: Conv, x: Placed) -> tuple[Conv, Placed]:
    """The same convolution on the tensor that `x` pads with zeros, if there is one."""
    work, window = x.open_work, op.window
    if not isinstance(work, Bordered) or work.value != 0 or window.padding_mode != "explicit" or window.ceil_mode:
        return op, x
    padded = tuple(size + sum(width) for size, width in zip(work.source.shape, work.widths))
    if x.shape != padded or x.shape[:2] != work.source.shape[:2] or getattr(x, "axis", 1) != 1:
        return op, x
    return replace(op, window=window.further_padded(work.widths[2:])), work.source
