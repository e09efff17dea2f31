"""What calibration remembers of each layer's input, in memory that does not grow with the data."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..engine import ops
from ..engine.cpu.calibration import histograms
from ..engine.ir import Node
from .algebra import times
from .network import weight_of

# A histogram has BINS for each sign, four to an octave from 2^-20 up, and is indexed by a float32's leading 11 bits.
BINS, DROPPED_BITS, FIRST_CODE = 128, 21, (127 - 20) * 4
_BIN_OF_CODE = (np.arange(1024) - FIRST_CODE).clip(0, BINS - 1)
BIN_OF_BITS = np.concatenate([_BIN_OF_CODE, BINS + _BIN_OF_CODE])
CENTRES = ((2 * (np.arange(BINS, dtype=np.uint32) + FIRST_CODE) + 1) << DROPPED_BITS - 1).view(np.float32)
TAIL_BINS = 10
LONE_EXTREME = 1.4  # an extreme that stands alone marks a long tail, so it counts as this much larger

WINDOWS_PER_SAMPLE, WINDOWS_PER_PRODUCT, WINDOWS_KEPT = 128, 512, 256
BLOCK = 576  # inputs further apart than this count as uncorrelated


class Tails(NamedTuple):
    """The largest magnitudes of each channel, as [sign, channel, bin], with the positive ones first."""

    values: np.ndarray
    shares: np.ndarray  # of all the channel's values


class Distribution:
    """The values of each channel of a tensor."""

    def __init__(self, channels: int) -> None:
        self.reach = np.zeros((2, channels), np.float32)  # above and below zero
        self._counts = np.zeros((channels, 2, BINS), np.float32)

    def add(self, x: np.ndarray) -> None:
        """`x` is [channel, value]."""
        np.maximum(self.reach, [x.max(1), -x.min(1)], out=self.reach)
        self._counts += histograms(x, BIN_OF_BITS).reshape(self._counts.shape)

    def nonzero_share(self) -> np.ndarray:
        """Zero is exact on every grid, so only this share of each channel is rounded."""
        return (self._counts[..., 1:].sum((1, 2)) / self._counts.sum((1, 2))).clip(0.01)

    def tails(self) -> Tails:
        top = BIN_OF_BITS[np.abs(self.reach).view(np.uint32) >> DROPPED_BITS]
        bins = top[..., None] - np.arange(TAIL_BINS)
        counts = np.take_along_axis(self._counts.swapaxes(0, 1), bins.clip(0), 2) * (bins >= 0)
        values = CENTRES[bins.clip(0)]
        values[..., 0] = self.reach
        values = np.minimum(values, self.reach[..., None])
        values[..., 0] *= np.where(counts[..., 0] == 1, LONE_EXTREME, 1)
        return Tails(values, counts / self._counts[0].sum())


class Windows:
    """The mean and covariance of what one filter of a layer reads, from windows at random places."""

    def __init__(self, layer: Node) -> None:
        self._op, self._kernel = layer.op, weight_of(layer).shape[2:]
        size = weight_of(layer)[0].size
        self.taps = prod(self._kernel)
        step = BLOCK // self.taps * self.taps or BLOCK
        self.blocks = [slice(start, min(start + step, size)) for start in range(0, size, step)]
        self.scatter = [np.zeros((block.stop - block.start,) * 2, np.float32) for block in self.blocks]
        self.count, self.total = 0, np.zeros(size)
        self.kept = np.zeros((size, 0), np.float32)  # a few of the windows, as columns
        self._waiting: list[np.ndarray] = []
        self._random = np.random.default_rng(0)

    def add(self, x: np.ndarray) -> None:
        self._waiting.append(self._gathered(x))
        if sum(windows.shape[1] for windows in self._waiting) >= WINDOWS_PER_PRODUCT:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        windows, self._waiting = np.concatenate(self._waiting, 1), []
        new = windows.shape[1]
        self.count += new
        self._keep(windows)
        self.total += (total := windows.sum(1, np.float64))
        windows -= (total / new).astype(np.float32)[:, None]
        for block, scatter in zip(self.blocks, self.scatter):
            scatter += times(windows[block], windows[block].T)

    def variance(self) -> np.ndarray:
        return np.concatenate([scatter.diagonal() for scatter in self.scatter]) / self.count

    def _keep(self, windows: np.ndarray) -> None:
        new = self._random.permutation(windows.shape[1])[: -(-WINDOWS_KEPT * windows.shape[1] // self.count)]
        old = self._random.permutation(self.kept.shape[1])[: max(WINDOWS_KEPT - len(new), 0)]
        self.kept = np.concatenate([self.kept.take(old, 1), windows.take(new, 1)], 1)

    def _places(self, count: int) -> np.ndarray:
        return self._random.choice(count, min(count, WINDOWS_PER_SAMPLE), replace=False)

    def _gathered(self, x: np.ndarray) -> np.ndarray:
        """[channel and tap, window]"""
        values = by_channel(self._op, x)
        if not isinstance(self._op, ops.Conv):
            return values.take(self._places(values.shape[1]), 1)
        axes = self._op.window.resolve(x.shape[2:], self._kernel)
        extents = (len(x), *(axis.out for axis in axes))
        pixels, *places = np.unravel_index(self._places(prod(extents)), extents)
        inside: Any = np.True_
        for axis, place, taps in zip(axes, places, np.indices(self._kernel).reshape(len(axes), -1, 1)):
            position = place * axis.stride - axis.before + taps * axis.dilation
            inside = inside & (position >= 0) & (position < axis.size)
            pixels = pixels * axis.size + position.clip(0, axis.size - 1)
        return (values.take(pixels, 1) * inside).reshape(-1, pixels.shape[1])


def by_channel(op: ops.Op, x: np.ndarray) -> np.ndarray:
    """A layer's input as [channel, value]."""
    x = np.moveaxis(x, channel_axis(op), 0)
    return np.ascontiguousarray(x).reshape(len(x), -1)


def channel_axis(op: ops.Op) -> int:
    return -1 if isinstance(op, ops.Linear) else 1
