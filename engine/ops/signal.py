"""Operators on sequences and sound."""

from math import prod
from typing import Any

from ..errors import ArgumentError, ShapeError
from .base import Array, Op, Spec, check_least_rank, check_shape, check_types, checked_shape, normalize_axis


class ReverseSequence(Op):
    """x [T, N, ...], or [N, T, ...] if `time_axis` is 1, and lengths [N]: how many steps of each to reverse."""

    time_axis: int = 0

    def __post_init__(self) -> None:
        if self.time_axis not in (0, 1):
            raise ArgumentError(f"the time axis must be 0 or 1, got {self.time_axis}")

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        check_least_rank(x, 2)
        check_types("i", lengths)
        check_shape("sequence lengths", lengths, (x.shape[1 - self.time_axis],))
        return Spec(x.shape, x.dtype)

    def reference(self, xp: Any, x: Array, lengths: Array) -> Array:
        check_lengths(lengths, x.shape[self.time_axis])
        steps = xp.arange(x.shape[self.time_axis])[:, None]
        sources = xp.where(steps < lengths, lengths - 1 - steps, steps)
        return x.swapaxes(0, self.time_axis)[sources, xp.arange(len(lengths))].swapaxes(0, self.time_axis)


def check_lengths(lengths: Array, steps: int) -> None:
    if ((lengths < 0) | (lengths > steps)).any():
        raise ShapeError(f"sequence lengths must be from 0 to {steps}, got {lengths.tolist()}")


class Spectrogram(Op):
    """The short-time Fourier transform of a real signal [N, samples, 1]. Gives [N, frames, bins, 2].

    The other inputs are the step between frames, and a window, a frame length or both.
    """

    one_sided: bool = True

    static_inputs = (1, 3)

    def infer(self, x: Spec, step: Spec, window: Spec | None = None, length: Spec | None = None) -> Spec:
        check_types("f", x, window)
        if len(x.shape) < 2 or x.shape[2:] not in ((), (1,)):
            raise ShapeError(f"expected a real signal of shape (batch, samples, 1), got {x.shape}")
        stride, size = step.integer(), length.integer() if length else prod(window.shape) if window else x.shape[1]
        check_shape("a window", window, (size,))
        if stride < 1 or not 1 <= size <= x.shape[1]:
            raise ShapeError(f"frames of {size} samples in steps of {stride} do not fit {x.shape[1]} samples")
        bins = size // 2 + 1 if self.one_sided else size
        return Spec(checked_shape((x.shape[0], (x.shape[1] - size) // stride + 1, bins, 2)), x.dtype)

    def reference(self, xp: Any, x: Array, step: Array, window: Array = None, length: Array = None) -> Array:
        size = length.item() if length is not None else x.shape[1] if window is None else window.size
        frames = xp.lib.stride_tricks.sliding_window_view(x.reshape(x.shape[:2]), size, 1)[:, :: step.item()]
        spectra = (xp.fft.rfft if self.one_sided else xp.fft.fft)(frames if window is None else frames * window)
        return xp.stack([spectra.real, spectra.imag], -1).astype(x.dtype, copy=False)


class FourierTransform(Op):
    """x [..., 1 or 2], real or complex, an axis, and an optional length to which that is cut or padded with zeros.

    `one_sided` keeps the non-negative frequencies of a real signal or, with `inverse`, gives the real signal from them.
    """

    inverse: bool = False
    one_sided: bool = False

    static_inputs = (1, 2)

    def infer(self, x: Spec, given_axis: Spec, length: Spec | None = None) -> Spec:
        check_types("f", x)
        axis, is_real_result = normalize_axis(given_axis.integer(), len(x.shape)), self.one_sided and self.inverse
        part_counts = (2,) if is_real_result else (1,) if self.one_sided else (1, 2)
        if axis == len(x.shape) - 1 or x.shape[-1] not in part_counts:
            raise ShapeError(f"expected a last axis of a size in {part_counts} after axis {axis}, got shape {x.shape}")
        size = length.integer() if length else 2 * (x.shape[axis] - 1) if is_real_result else x.shape[axis]
        if size < 1 or not x.shape[axis]:
            raise ShapeError(f"cannot transform axis {axis} of shape {x.shape} with length {size}")
        size = size // 2 + 1 if self.one_sided and not self.inverse else size
        return Spec(checked_shape((*x.shape[:axis], size, *x.shape[axis + 1 : -1], 2 - is_real_result)), x.dtype)

    def reference(self, xp: Any, x: Array, axis: Array, length: Array = None) -> Array:
        transform = getattr(xp.fft, "i" * self.inverse + "r" * self.one_sided + "fft")
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        y = transform(signal, None if length is None else length.item(), axis.item() % x.ndim)
        return xp.stack([y.real, y.imag] if y.dtype.kind == "c" else [y], -1).astype(x.dtype, copy=False)
