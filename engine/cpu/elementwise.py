"""Lowers arithmetic and activations: into the epilogue of the layer before if possible, else as a step of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import TypeGuard

import numpy as np

from ..ops import RELU, Binary, Spec, Unary
from ..ops.backward import UnaryGradient
from ..ops.base import Shape
from .builder import Addend, Builder, Deferred
from .epilogue import FUNCTIONS, Affine, activation_parameters, compose, open_epilogue, vector
from .isa import LANES, kernels
from .layout import blocked, merged_axes, packed, plain, reshaped
from .lowering import lowers
from .tensors import Blocked, Placed, Plain, packed_strides
from .tiling import Cut

ARITHMETIC = {arithmetic.name.lower(): arithmetic.value for arithmetic in kernels.Arithmetic}
STREAM, SCALAR, VECTOR, FIRST_LANE = (inner.value for inner in kernels.Inner)
OUTER_LOOPS = 3
LEAST_CHAINED_FLOATS = 4096
_NO_OPERAND = {"slot": 0, "inner": STREAM, "steps": (0,) * OUTER_LOOPS}
LEAKY_RELU = Unary("leaky_relu")

Loops = list[tuple[int, Shape]]  # size and the steps of each operand, then of the target


@dataclass
class Elementwise(Deferred):
    arithmetic: str
    operands: Sequence[Placed]
    loops: Loops  # the last is the inner one, in floats
    inner: Sequence[int]
    activation: Unary | None = None
    addend: Placed | None = None  # laid out like the target
    affine: Affine | None = None  # set if this is a constant affine map of the first operand
    normalizes: bool = False  # whether the other operands are a factor and an offset for each plane of the first
    runs: int = 0  # if its reader asks: the equal runs of each block's pixels that the reader takes at a time
    by_plane: bool = False  # whether its reader takes whole planes, and could follow it through each

    def as_gated(self, images: int) -> tuple[Blocked, Blocked] | None:
        """The tensor and its factors, if this only scales each channel of each image."""
        if self.arithmetic != "mul" or self.activation or self.addend:
            return None
        x, gate = sorted(self.operands, key=lambda operand: -operand.size)
        if not (isinstance(x, Blocked) and isinstance(gate, Blocked) and gate.channels == x.channels):
            return None
        return (x, gate) if gate.pixels == gate.shape[0] == x.shape[0] == images and x.axis == 1 else None

    @property
    def is_preactivation(self) -> bool:
        """Whether this is a batch norm and a ReLU, whose operands are the tensor, its scale and its shift."""
        return self.affine is not None and self.activation == RELU and not self.addend

    def emit(self, builder: Builder, target: Placed) -> None:
        *outer, (length, inner_steps) = self.loops
        is_by_block = isinstance(target, Blocked) and length == target.pixels * LANES
        if isinstance(target, Blocked) and is_by_block and not (self.by_plane or self.normalizes):
            length //= (runs := self.runs or target.large_images)
            outer.append((runs, tuple(step * length // LANES for step in inner_steps)))
        outer = [(1, (0,) * (len(self.operands) + 1))] * (OUTER_LOOPS - len(outer)) + outer
        sizes, steps = [size for size, _ in outer], list(zip(*(steps for _, steps in outer)))
        a, b, c, *_ = [
            {"slot": builder.slot(operand), "inner": inner, "steps": own}
            for operand, inner, own in zip(self.operands, self.inner, steps)
        ] + [_NO_OPERAND] * 2
        cut = Cut(target.blocks if isinstance(target, Blocked) else 1, prod(sizes), length)
        parameters = {
            "arithmetic": ARITHMETIC[self.arithmetic],
            "activation": activation_parameters(self.activation),
            "a": a,
            "b": b,
            "c": c,
            "addend": {"slot": builder.slot(self.addend), "inner": STREAM, "steps": steps[-1]},
            "target": {"slot": builder.slot(target), "inner": STREAM, "steps": steps[-1]},
            "sizes": sizes,
            "length": length,
            "task_rows": cut.task_rows,
            "task_length": cut.task_length,
            "cold": builder.is_cold(target),
        }
        parts = [self.arithmetic] * (self.arithmetic != "unary") + ([self.activation.kind] if self.activation else [])
        aligned = [
            x
            for x, inner, own in zip(self.operands, self.inner, steps)
            if inner == STREAM and x.offset == 0 and all(a == b or n == 1 for a, b, n in zip(own, steps[-1], sizes))
        ]
        scattered = [x for x in self.operands if x not in aligned]
        for x in aligned:
            builder.may_overwrite(target, x, self.addend, *scattered)
        if self.addend:
            (scattered if self.addend.offset else aligned).append(self.addend)

        label, planar = " + ".join(parts), parameters | {"task_rows": 1, "task_length": length}
        if self.normalizes and builder.can_join(Cut.of_planes(cut.rows), self.operands[1:2]):
            builder.join(kernels.elementwise(planar), target, label, target.size)
            return
        step = kernels.elementwise(parameters)
        warm = kernels.elementwise(parameters | {"cold": False}) if parameters["cold"] else step
        if self.by_plane and is_by_block and isinstance(target, Blocked):
            builder.emit(step, target, label, target.size)
            builder.start_plane_chain(target, target.blocks, kernels.elementwise(planar | {"cold": False}), 1)
        elif builder.can_join(cut, aligned, scattered):
            builder.join(step, target, label, target.size, scattered, warm)
        else:
            builder.emit(step, target, label, target.size)
            if target.size >= LEAST_CHAINED_FLOATS:
                builder.start_chain(cut, warm, 1, scattered)


def combine(builder: Builder, arithmetic: str, operands: Sequence[Placed], shape: Shape) -> Placed | None:
    """None if the broadcast needs more loops than the kernel has."""
    full = [
        x for x in operands if isinstance(x, Blocked) and len(x.shape) == len(shape) and x.channels == shape[x.axis]
    ]
    lead = max(full, key=lambda x: x.pixels, default=None)
    if lead is not None and (lead.channels * 2 > LANES or all(x in full or x.size <= lead.channels for x in operands)):
        target: Placed = Blocked(shape, lead.axis)
        operands, loops, inner = _blocked_loops(builder, operands, Blocked(shape, lead.axis))
    else:
        target = Plain.new(shape)
        operands, loops, inner = _plain_loops(builder, operands, shape)
    if len(loops) > OUTER_LOOPS + 1:
        return None
    for operand in operands:
        builder.settle(operand)
    return builder.defer(Elementwise(arithmetic, operands, loops, inner), target)


def fold(builder: Builder, arithmetic: str, terms: Sequence[Placed]) -> Placed | None:
    """Terms of one shape, combined from left to right."""
    total: Placed | None = terms[0]
    for term in terms[1:]:
        total = total and combine(builder, arithmetic, [total, term], term.shape)
    return total


def _blocked_loops(
    builder: Builder, operands: Sequence[Placed], target: Blocked
) -> tuple[list[Placed], Loops, list[int]]:
    rank, axis = len(target.shape), target.axis

    def steps(x: Placed) -> Shape:
        if not isinstance(x, Blocked):
            return (0,) * rank
        sizes = x.shape[:axis] + x.shape[axis + 1 :]
        along_pixels = (LANES * step if size > 1 else 0 for size, step in zip(sizes, packed_strides(sizes)))
        return (x.plane if x.channels > 1 else 0, *along_pixels)

    placed: list[Placed] = [
        x
        if x.size == 1 and isinstance(x, Plain)
        else blocked(builder, reshaped(builder, x, (1,) * (rank - len(x.shape)) + x.shape), axis)
        for x in operands
    ]
    sizes = (target.blocks, *target.shape[:axis], *target.shape[axis + 1 :])
    loops = merged_axes(sizes, [steps(x) for x in (*placed, target)])
    if not loops or any(step not in (0, LANES) for step in loops[-1][1]):
        loops.append((1, (0,) * (len(placed) + 1)))
    vectors, inner_steps = loops.pop()
    inner = []
    for x, step in zip(placed, inner_steps):
        whole = isinstance(x, Blocked) and x.channels == target.channels
        inner.append((STREAM if step else VECTOR) if whole else (FIRST_LANE if step else SCALAR))
    return placed, [*loops, (vectors * LANES, inner_steps)], inner


def _plain_loops(builder: Builder, operands: Sequence[Placed], shape: Shape) -> tuple[list[Placed], Loops, list[int]]:
    def loops_of(sources: list[Plain]) -> Loops:
        strides = [x.broadcast_strides(len(shape)) for x in sources]
        return merged_axes(shape, [*strides, packed_strides(shape)]) or [(1, (1,) * (len(sources) + 1))]

    sources = [plain(builder, x) for x in operands]
    loops = loops_of(sources)
    if len(loops) > OUTER_LOOPS + 1 or any(step not in (0, 1) for step in loops[-1][1]):
        sources = [packed(builder, x) for x in sources]
        loops = loops_of(sources)
    return list(sources), loops, [STREAM if step else SCALAR for step in loops[-1][1][:-1]]


def activate(builder: Builder, x: Placed, activation: Unary) -> Placed | None:
    if isinstance(x, Blocked) and x.channels * 4 <= LANES and x.pixels >= 1024 and activation.kind != "clip":
        x = plain(builder, x)  # most lanes would be wasted
    if (epilogue := open_epilogue(x)) and epilogue.take_activation(activation):
        return x
    work = x.open_work
    if not isinstance(work, Elementwise) or work.activation:
        if (result := combine(builder, "unary", [x], x.shape)) is None:
            return None
        x, work = result, result.open_work
    assert isinstance(work, Elementwise)
    work.activation = activation
    return x


def apply_affine(builder: Builder, x: Placed, affine: Affine, axis: int | None) -> Placed | None:
    """`axis` is the one along which the map varies, if it does."""
    if isinstance(x, Blocked) and axis in (None, x.axis):
        if (epilogue := open_epilogue(x)) and epilogue.take_affine(builder, affine):
            return x
        work, axis = x.open_work, x.axis
        if isinstance(work, Elementwise) and work.affine and not work.activation:
            source = work.operands[0]
            assert isinstance(source, Blocked)
            x, affine = source.relabelled(x.shape, x.axis), compose(builder, work.affine, affine)
    channels = 1 if axis is None else x.shape[axis]
    shape = tuple(channels if dimension == axis else 1 for dimension in range(len(x.shape)))
    terms: list[Placed] = []
    for values in affine:
        term = Plain.constant(vector(builder, values, channels))  # type: ignore[arg-type]
        is_blocked = isinstance(x, Blocked) and x.axis == axis
        terms.append(Blocked(shape, axis or 0, term.buffer) if is_blocked else term.view(shape, packed_strides(shape)))
    result = combine(builder, "mul_add", [x, *terms], x.shape)
    if isinstance(result, Blocked) and result.axis == axis and isinstance(work := result.open_work, Elementwise):
        work.affine = affine
    return result


def _varies_by_channel(x: Placed, constant: Placed) -> bool:
    """Whether `constant` is one number, or one per channel of the blocked `x`."""
    if constant.value is None or not isinstance(x, Blocked) or len(constant.shape) > len(x.shape):
        return False
    position = x.axis - len(x.shape)
    return constant.size == 1 or (
        -position <= len(constant.shape) and constant.size == constant.shape[position] == x.channels
    )


def _is_gate(other: Placed, x: Blocked) -> TypeGuard[Blocked]:
    """Whether `other` varies along the channels of `x` alone."""
    return isinstance(other, Blocked) and (other.axis, other.pixels, len(other.shape)) == (x.axis, 1, len(x.shape))


def _affine_of(kind: str, constant: np.ndarray, constant_first: bool) -> Affine | None:
    """None unless the map can be folded without changing what becomes of infinities."""
    values, one, zero = constant.astype(np.float64).reshape(-1), np.ones(1), np.zeros(1)
    if not (np.abs(values) < 1e30).all() or (kind in ("mul", "div") and not (np.abs(values) > 1e-30).all()):
        return None
    if kind == "sub":
        return (-one, values) if constant_first else (one, -values)
    if kind == "div":  # only a power of two has an exact reciprocal
        return None if constant_first or (np.abs(np.frexp(values)[0]) != 0.5).any() else (1 / values, zero)
    return (one, values) if kind == "add" else (values, zero)


def _take_addend(builder: Builder, x: Blocked, addend: Placed) -> bool:
    work, epilogue = x.open_work, open_epilogue(x)
    if work and isinstance(sparse := addend.open_work, Addend) and x.axis == getattr(addend, "axis", None) == 1:
        builder.settle(x)
        sparse.add_to(builder, x)
        x.buffer.rectified = False
        return True
    if epilogue and epilogue.late_residual is None:
        return epilogue.take_residual(builder, blocked(builder, addend, x.axis))
    if not isinstance(work, Elementwise) or work.activation or work.addend or work.arithmetic == "unary":
        return False
    if open_epilogue(addend):
        return False  # the other side takes it for less
    builder.settle(addend := blocked(builder, addend, x.axis))
    work.addend, work.affine = addend, None
    return True


def lower_arithmetic(builder: Builder, op: Binary, result: Spec, a: Placed, b: Placed) -> Placed | None:
    for x, other in ((a, b), (b, a)):
        if x.shape != result.shape or not isinstance(x, Blocked):
            continue
        epilogue = open_epilogue(x)
        if _varies_by_channel(x, other):
            if op.kind == "prelu" and x is a and epilogue and epilogue.take_activation(LEAKY_RELU, other.value):
                return x
            is_affine = op.kind in ("add", "sub", "mul", "div")
            if is_affine and (affine := builder.derive(_affine_of, op.kind, other.value, other is a)):
                return apply_affine(builder, x, affine, x.axis)
        elif op.kind == "mul" and epilogue and _is_gate(other, x):
            if epilogue.take_gate(builder, other):
                return x
        elif op.kind == "add" and other.shape == x.shape and _take_addend(builder, x, other):
            return x
    return combine(builder, op.kind, [a, b], result.shape)


@lru_cache(1024)
def _scalar_affine(scale: float, shift: float) -> Affine:
    return np.array([scale]), np.array([shift])


@lowers(Unary)
def lower_unary(builder: Builder, op: Unary, result: Spec, x: Placed) -> Placed | None:
    if op.kind == "affine":
        return apply_affine(builder, x, _scalar_affine(op.alpha, op.beta), None)
    y = activate(builder, x, op) if op.kind in FUNCTIONS else None
    if y is not None:
        y.buffer.rectified = op.kind == "clip" and op.alpha == 0
    return y


@lowers(UnaryGradient)
def lower_unary_gradient(builder: Builder, op: UnaryGradient, result: Spec, dy: Placed, v: Placed) -> Placed | None:
    dx = combine(builder, "slope", [dy, v], result.shape)
    if dx is not None and isinstance(work := dx.open_work, Elementwise):
        work.activation = op.function
    return dx


def add(builder: Builder, y: Placed, addend: Placed) -> Placed:
    total = lower_arithmetic(builder, Binary("add"), y, y, addend)
    assert total is not None
    return total


def add_bias(builder: Builder, y: Placed, bias: Placed | None) -> Placed:
    return y if bias is None else add(builder, y, reshaped(builder, bias, bias.shape + (1,) * (len(y.shape) - 2)))
