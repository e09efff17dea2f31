"""A finished plan: immutable, with offsets instead of pointers, so that any number of calls can share it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._native.blockdnn_runtime import Routine
from .. import memory
from ..errors import Error
from ..evaluate import located, reference
from ..ir import Node
from ..ops.base import FLOAT32, Shape
from .isa import kernels


class StepInfo(NamedTuple):
    name: str
    algorithm: str
    flops: int  # as a direct algorithm would need
    bytes: int
    tasks: int
    shape: Shape  # of its result
    layout: str
    dtype: np.dtype
    sources: tuple[int, ...]  # the steps whose results it reads, some perhaps twice


class View(NamedTuple):
    """A plain tensor within one of a call's bases."""

    base: int
    offset: int
    shape: Shape
    dtype: np.dtype
    strides: Shape  # in bytes

    def of(self, bases: Sequence[np.ndarray]) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, bases[self.base], self.offset, self.strides)


@dataclass(frozen=True)
class HostStep:
    """An operator that runs on its NumPy reference. It is called like a native routine."""

    node: Node
    inputs: list[View | np.ndarray | None]
    outputs: list[View]

    def run(self, bases: Sequence[np.ndarray], _scratch: int, _lanes: int, seconds: np.ndarray | None = None) -> None:
        start = time.perf_counter()
        try:
            arrays = [x.of(bases) if isinstance(x, View) else x for x in self.inputs]
            results = reference(self.node.op, arrays, prod(self.outputs[0].shape))
        except Error as error:
            raise located(error, self.node) from None
        for view, result in zip(self.outputs, results):
            view.of(bases)[...] = result
        if seconds is not None:
            seconds += time.perf_counter() - start


class BlockedArray:
    """An eager result that is still in the kernels' layout."""

    __slots__ = ("axis", "memory", "shape")
    dtype = FLOAT32

    def __init__(self, shape: Shape, axis: int, memory: np.ndarray) -> None:
        self.shape, self.axis, self.memory = shape, axis, memory

    def numpy(self) -> np.ndarray:
        """A fresh array."""
        from ..eager import unblock  # which is built on plans

        return unblock(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)  # the layout belongs to one ISA


class Output(NamedTuple):
    shape: Shape
    dtype: np.dtype
    nbytes: int
    axis: int | None = None  # the channel axis, if it stays blocked
    recycled: bool = False


def _aligned_bytes(nbytes: int, recycled: bool) -> np.ndarray:
    if recycled:
        return memory.lease(nbytes)
    spare = np.empty(nbytes + memory.ALIGNMENT, np.uint8)
    return spare[-kernels.address(spare) % memory.ALIGNMENT :]


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    segments: list[tuple[Routine | HostStep, slice]]  # with the steps that each covers
    steps: list[StepInfo]
    outputs: list[Output]
    lanes: int
    scratch_offset: int
    arena_bytes: int
    output_bytes: int
    constants: list[Any]  # all that the steps point into

    def run(self, inputs: Sequence[Any], keep_arena: bool = True, seconds: np.ndarray | None = None) -> list:
        """`inputs` are packed or blocked arrays. Each step's time is added to `seconds`."""
        arena = memory.borrow(self.arena_bytes)
        if self.output_bytes > memory.UNCHECKED_BYTES:
            recycled = sum(output.nbytes for output in self.outputs if output.recycled)
            memory.check_available(self.output_bytes - min(recycled, memory.idle_lease_bytes()))
        bases: list[np.ndarray] = [arena.memory]
        results: list[Any] = []
        for x in inputs:
            bases.append(x.memory if type(x) is BlockedArray else x)
        for shape, dtype, nbytes, axis, recycled in self.outputs:
            if axis is not None:
                result = _aligned_bytes(nbytes, recycled)
                results.append(BlockedArray(shape, axis, result))
            else:
                result = np.ndarray(shape, dtype, memory.lease(nbytes)) if recycled else np.empty(shape, dtype)
                results.append(result)
            bases.append(result)
        for segment, steps in self.segments:
            segment.run(bases, self.scratch_offset, self.lanes, None if seconds is None else seconds[steps])
        if keep_arena:
            memory.give_back(arena, self.arena_bytes)
        return results
