"""Operators that move elements by a regular pattern."""

from itertools import accumulate
from typing import Any

import numpy as np

from ..errors import ArgumentError, ShapeError
from .base import (
    ANY_TYPE,
    Array,
    Gradients,
    Op,
    Shape,
    Spec,
    Term,
    broadcast,
    check_choice,
    check_types,
    checked_shape,
    normalize_axes,
    normalize_axis,
)
from .indexing import Gather
from .pad import Pad
from .window import check_extents


class Transpose(Op):
    """Axis `i` of the result is axis `perm[i]` of the input. An empty `perm` reverses the axes."""

    perm: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if sorted(self.perm) != list(range(len(self.perm))):
            raise ArgumentError(f"{self.perm} is not a permutation of axes")

    def order(self, rank: int) -> Shape:
        return self.perm or tuple(reversed(range(rank)))

    def infer(self, x: Spec) -> Spec:
        if len(self.perm) not in (0, len(x.shape)):
            raise ShapeError(f"the permutation {self.perm} does not fit shape {x.shape}")
        return Spec(tuple(x.shape[axis] for axis in self.order(len(x.shape))), x.dtype)

    def reference(self, xp: Any, x: Array) -> Array:
        return x.transpose(self.order(x.ndim))

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        order = self.order(len(x.shape))
        return (dy.permute(*map(order.index, range(len(order)))),)


class Concat(Op):
    axis: int

    def infer(self, first: Spec, *others: Spec) -> Spec:
        check_types(ANY_TYPE, first, *others)
        axis = normalize_axis(self.axis, len(first.shape))
        before, total, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
        for other in others:
            shape = other.shape
            if len(shape) != len(first.shape) or shape[:axis] != before or shape[axis + 1 :] != after:
                raise ShapeError(f"shapes {first.shape} and {shape} may differ only on axis {axis}")
            total += shape[axis]
        return Spec((*before, total, *after), first.dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return xp.concatenate(inputs, self.axis)

    def gradient(self, dy: Term, y: Term, *inputs: Term) -> Gradients:
        sizes = [x.shape[self.axis] for x in inputs]
        return dy.apply(Split(self.axis, len(sizes)), sizes) if len(sizes) > 1 else (dy,)


class Split(Op):
    """x and optional sizes. Without them the parts are equal, except that the last may be smaller."""

    axis: int
    parts: int

    static_inputs = (1,)

    def __post_init__(self) -> None:
        check_extents("the number of parts", (self.parts,), 1)

    def infer(self, x: Spec, sizes: Spec | None = None) -> tuple[Spec, ...]:
        axis = normalize_axis(self.axis, len(x.shape))
        total = x.shape[axis]
        share = -(-total // self.parts)
        lengths = (sizes and sizes.ints()) or [share] * (self.parts - 1) + [total - share * (self.parts - 1)]
        if len(lengths) != self.parts or sum(lengths) != total or min(lengths) < 0:
            raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {self.parts} parts of sizes {lengths}")
        return tuple(Spec((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype) for length in lengths)

    def reference(self, xp: Any, x: Array, sizes: Array = None) -> tuple[Array, ...]:
        ends = accumulate(part.shape[self.axis] for part in self.infer(*Spec.all_of(x, sizes))[:-1])
        return tuple(xp.split(x, list(ends), self.axis))

    def gradient(self, dy: Term, y: Term, x: Term, sizes: Term = None) -> Gradients:
        return (dy[0].apply(Concat(self.axis), *dy[1:]) if self.parts > 1 else dy,)


class Slice(Op):
    """x, starts, ends, and optional axes and steps."""

    static_inputs = (1, 2, 3, 4)

    def ranges(
        self, x: Spec, starts: Spec, ends: Spec, axes: Spec | None = None, steps: Spec | None = None
    ) -> list[range]:
        """The positions taken along each axis."""
        firsts, lasts = starts.ints(), ends.ints()
        chosen = normalize_axes(axes.ints() if axes else range(len(firsts)), len(x.shape))
        strides = steps.ints() if steps else [1] * len(firsts)
        if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
            raise ShapeError(f"starts {firsts}, ends {lasts}, axes {chosen} and steps {strides} make no slice")
        ranges = [range(size) for size in x.shape]
        for axis, start, end, step in zip(chosen, firsts, lasts, strides):
            taken = ranges[axis][max(start, -x.shape[axis]) : end : step]
            ranges[axis] = taken if len(taken) > 1 else range(taken[0], taken[0] + 1) if taken else range(0)
        return ranges

    def infer(self, x: Spec, starts: Spec, ends: Spec, axes: Spec | None = None, steps: Spec | None = None) -> Spec:
        return Spec(tuple(map(len, self.ranges(x, starts, ends, axes, steps))), x.dtype)

    def reference(self, xp: Any, x: Array, *operands: Array) -> Array:
        ranges = self.ranges(*Spec.all_of(x, *operands))
        return x[tuple(slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step) for taken in ranges)]

    def gradient(self, dy: Term, y: Term, x: Term, *operands: Term) -> Gradients:
        before, after, sources = [0] * len(x.shape), [0] * len(x.shape), {}
        for axis, (taken, size) in enumerate(zip(self.ranges(x, *operands), x.shape)):
            if taken.step == 1:
                before[axis], after[axis] = taken.start, size - taken.stop
            else:  # what was left out reads a zero that is appended
                after[axis], sources[axis] = int(len(taken) < size), np.full(size, len(taken), np.int64)
                sources[axis][taken] = np.arange(len(taken))
        dy = dy.apply(Pad(), before + after) if any(before + after) else dy
        for axis, positions in sources.items():
            dy = dy.apply(Gather(axis), positions)
        return (dy,)


class Expand(Op):
    """x and a shape to broadcast it with."""

    static_inputs = (1,)

    def infer(self, x: Spec, shape: Spec) -> Spec:
        return Spec(checked_shape(broadcast(x.shape, checked_shape(shape.ints()))), x.dtype)

    def reference(self, xp: Any, x: Array, shape: Array) -> Array:
        return xp.broadcast_to(x, self.infer(*Spec.all_of(x, shape)).shape)

    def gradient(self, dy: Term, y: Term, x: Term, shape: Term) -> Gradients:
        return (dy.summed_to(x.shape),)


class Tile(Op):
    """x and a number of repeats for each axis."""

    static_inputs = (1,)

    def infer(self, x: Spec, repeats: Spec) -> Spec:
        counts = checked_shape(repeats.ints())
        if len(counts) != len(x.shape):
            raise ShapeError(f"repeats {counts} do not fit shape {x.shape}")
        return Spec(checked_shape(size * count for size, count in zip(x.shape, counts)), x.dtype)

    def reference(self, xp: Any, x: Array, repeats: Array) -> Array:
        shape = self.infer(*Spec.all_of(x, repeats)).shape
        return xp.empty(shape, x.dtype) if 0 in shape else xp.tile(x, repeats.ravel().tolist())

    def gradient(self, dy: Term, y: Term, x: Term, repeats: Term) -> Gradients:
        pairs = [size for pair in zip(repeats.ints(), x.shape) for size in pair]
        return (dy.reshape(*pairs).sum(range(0, len(pairs), 2), keepdims=False),)


class BlockShuffle(Op):
    """Trades channels for `block` x `block` pixels. In mode "CRD" a block's channels are adjacent, as in PyTorch."""

    block: int
    mode: str = "DCR"

    def __post_init__(self) -> None:
        check_extents("the block size", (self.block,), 1)
        check_choice("mode", self.mode, ("DCR", "CRD"))

    def steps(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shape to reshape to and the permutation to apply; a last reshape gives the result."""
        raise NotImplementedError

    def reference(self, xp: Any, x: Array) -> Array:
        spec, (shape, perm) = self.infer(Spec.of(x)), self.steps(x.shape)
        assert isinstance(spec, Spec)
        return x.reshape(shape).transpose(perm).reshape(spec.shape)

    def gradient(self, dy: Term, y: Term, x: Term) -> Gradients:
        shape, perm = self.steps(x.shape)
        return dy.through(lambda x: x.reshape(*shape).permute(*perm).reshape(*y.shape), x)


class DepthToSpace(BlockShuffle):
    def steps(self, shape: Shape) -> tuple[Shape, Shape]:
        (n, c, h, w), b = shape, self.block
        if self.mode == "DCR":
            return (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2)
        return (n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3)

    def infer(self, x: Spec) -> Spec:
        if len(x.shape) != 4 or x.shape[1] % self.block**2:
            raise ShapeError(f"expected 4 axes and a multiple of {self.block**2} channels, got shape {x.shape}")
        (n, c, h, w), b = x.shape, self.block
        return Spec(checked_shape((n, c // b**2, h * b, w * b)), x.dtype)


class SpaceToDepth(BlockShuffle):
    def steps(self, shape: Shape) -> tuple[Shape, Shape]:
        (n, c, h, w), b = shape, self.block
        return (n, c, h // b, b, w // b, b), (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)

    def infer(self, x: Spec) -> Spec:
        if len(x.shape) != 4 or x.shape[2] % self.block or x.shape[3] % self.block:
            raise ShapeError(f"expected 4 axes and image sides divisible by {self.block}, got shape {x.shape}")
        (n, c, h, w), b = x.shape, self.block
        return Spec(checked_shape((n, c * b**2, h // b, w // b)), x.dtype)
