"""Where a tensor lies while a plan is built: in a buffer, plain or blocked."""

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from ..ops.base import FLOAT32, Shape, Spec
from .isa import LANES, blocks_of

if TYPE_CHECKING:
    from .builder import Deferred
    from .codes import Coded

ARENA, ABSOLUTE = 0, -1  # bases; the call's inputs and outputs follow the arena
LEAST_ROW_PIXELS = 256


class Buffer:
    """Memory at `offset` from a base. An arena buffer gets its offset when the plan is finished."""

    __slots__ = (
        "array",
        "base",
        "channels",
        "codes",
        "deferred",
        "first",
        "last",
        "nbytes",
        "offset",
        "parent",
        "rectified",
        "writers",
    )

    def __init__(self, nbytes: int, base: int = ARENA, channels: int = 0) -> None:
        self.nbytes, self.base, self.offset = nbytes, base, 0
        self.channels = channels  # if it was made for a blocked tensor
        self.array: np.ndarray | None = None  # if it is a constant
        self.parent: Buffer | None = None  # if it became part of a concatenation; `offset` is then within that
        self.deferred: Deferred | None = None  # the work that fills it, while that can still grow
        self.codes: Coded | None = None  # if its values can also be had as 8-bit codes
        self.rectified = False  # whether a ReLU made it, so that many values are zero
        self.first = self.last = -1  # the steps that use it
        self.writers: tuple[int, ...] = ()  # the steps behind its present contents

    def written_by(self, step: int) -> None:
        buffer: Buffer | None = self
        while buffer is not None:
            buffer.writers += (step,)
            buffer = buffer.parent

    def root(self) -> tuple["Buffer", int]:
        """The outermost buffer that holds this one, and where."""
        buffer, offset = self, 0
        while buffer.parent is not None:
            buffer, offset = buffer.parent, offset + buffer.offset
        return buffer, offset


class Placed(Spec):
    """A tensor `offset` bytes into a buffer. It is `exclusive` if one node alone reads that buffer."""

    __slots__ = ("buffer", "exclusive", "offset", "twin")

    buffer: Buffer
    offset: int
    exclusive: bool
    twin: "Placed | None"  # the same tensor in the other layout, once made

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def open_work(self) -> "Deferred | None":
        """The deferred work that makes this tensor, if the reader may change what it makes."""
        return self.buffer.deferred if self.exclusive else None


class Plain(Placed):
    """Any strides, counted in elements."""

    __slots__ = ("strides",)

    def __init__(self, shape: Shape, dtype: np.dtype, buffer: Buffer, strides: Shape, offset: int = 0) -> None:
        self.shape, self.dtype, self.value, self.strides = shape, dtype, None, strides
        self.buffer, self.offset, self.exclusive, self.twin = buffer, offset, False, None

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype = FLOAT32, base: int = ARENA) -> "Plain":
        tensor = cls(shape, dtype, Buffer(prod(shape) * dtype.itemsize, base), packed_strides(shape))
        tensor.exclusive = True
        return tensor

    @classmethod
    def constant(cls, array: np.ndarray) -> "Plain":
        if not array.flags.aligned:
            array = array.copy()
        buffer = Buffer(array.nbytes, ABSOLUTE)
        tensor = cls(array.shape, array.dtype, buffer, tuple([step // array.itemsize for step in array.strides]))
        tensor.value = buffer.array = array
        return tensor

    @property
    def is_packed(self) -> bool:
        return self.step_over(0, len(self.shape)) == 1

    def step_over(self, start: int, stop: int) -> int | None:
        """The one stride that walks these axes in C order, if there is one."""
        step = following = None
        for axis in range(stop - 1, start - 1, -1):
            if self.shape[axis] != 1:
                if step is None:
                    step = self.strides[axis]
                elif self.strides[axis] != following:
                    return None
                following = self.strides[axis] * self.shape[axis]
        return 1 if step is None else step

    def view(self, shape: Shape, strides: Shape, skipped: int = 0) -> "Plain":
        return Plain(shape, self.dtype, self.buffer, strides, self.offset + skipped * self.dtype.itemsize)

    def transposed(self, order: Shape) -> "Plain":
        return self.view(tuple([self.shape[axis] for axis in order]), tuple([self.strides[axis] for axis in order]))

    def broadcast_strides(self, rank: int) -> Shape:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return (0,) * (rank - len(own)) + tuple(own)


class Blocked(Placed):
    """float32 as [block of `axis`][pixel][LANES]. Pixels run over all other axes in C order.

    So moving the channel axis, or reshaping the others, changes nothing in memory.
    """

    __slots__ = ("axis", "channels", "pixels", "plane")

    def __init__(self, shape: Shape, axis: int, buffer: Buffer | None = None, offset: int = 0) -> None:
        self.shape, self.dtype, self.value, self.axis = shape, FLOAT32, None, axis
        self.channels = shape[axis]
        self.pixels = pixels = prod(shape) // self.channels
        # In floats. The padding spreads the planes over the cache's sets. It is never zero for a large plane,
        # or elementwise loops would merge the blocks, and no reduction could join them.
        self.plane = (pixels if pixels < 64 else pixels + (17 - pixels) % 64 + 1) * LANES
        self.exclusive, self.offset, self.twin = buffer is None, offset, None
        self.buffer = buffer or Buffer(-(-self.channels // LANES) * self.plane * 4, ARENA, self.channels)

    @property
    def blocks(self) -> int:
        return blocks_of(self.channels)

    @property
    def large_images(self) -> int:
        """The runs of pixels that passes over it take one by one: its images, unless they are small."""
        return self.shape[0] if self.axis and self.pixels >= self.shape[0] * LEAST_ROW_PIXELS else 1

    def relabelled(self, shape: Shape, axis: int) -> "Blocked":
        """The same channels and pixels under another shape."""
        tensor = Blocked(shape, axis, self.buffer, self.offset)
        tensor.exclusive = self.exclusive
        return tensor

    def with_channels(self, channels: int) -> Shape:
        return (*self.shape[: self.axis], channels, *self.shape[self.axis + 1 :])


def packed_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
