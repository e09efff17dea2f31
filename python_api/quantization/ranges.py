"""The channel factors and activation ranges that give a family's layers the least error.

A range that just holds the calibration data clips new data, the more so the more closely each channel is fitted. So
every choice is derived from one half of the samples and judged on the other.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..engine.ir import Node, Value
from ..engine.ops import integers
from .algebra import times
from .calibration import Calibration
from .families import Family
from .network import Network, weight_of
from .saturation import LARGEST_WEIGHT
from .statistics import Windows

STEPS = 255
TINY = 1e-30
MARGINS = 2 ** (np.arange(-8, 9) / 6)  # a range's end over the extreme that was seen
# A channel is divided by reach ** a / weight ** b, where its reach below zero counts `stretch` times.
POWERS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.25, 0.25), (0.5, 0.25), (0.5, 0.5), (0.75, 0.25))
STRETCHES = (1, 6)
PAIR_FACTOR = 2**0.5  # the typical ratio of a filter's largest pair sum, which sets its scale, to its largest weight
COMPENSATED = 0.5  # about the share of the weights' rounding error that is left by compensation


class Grid(NamedTuple):
    """The uint8 quantisation of a tensor."""

    scale: np.float32
    zero: np.uint8

    @classmethod
    def spanning(cls, above: float, below: float) -> "Grid":
        scale = (above + below) / STEPS if above + below > TINY else 1.0
        return cls(np.float32(scale), np.uint8(round(below / scale)))

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return integers.Grid(float(self.scale), float(self.zero)).rounding.reference(np, x)


class _Reader:
    """A layer. Its errors are variances, as shares of its result's."""

    def __init__(self, layer: Node, windows: Windows) -> None:
        weight = weight_of(layer)
        taps = weight.reshape(*weight.shape[:2], -1)
        result = times(weight.reshape(len(weight), -1), windows.kept)
        power = float(result.var(1, np.float64).sum() or np.square(result, dtype=np.float64).sum() or 1)
        self.gain = np.einsum("kct,kct->c", taps, taps).astype(np.float64) / power  # of noise in each input channel
        self._variance = windows.variance().reshape(weight.shape[1], -1).sum(1, np.float64) / power
        self._peaks = np.abs(taps).max(2)
        self.weight_sizes = np.sqrt(np.square(self._peaks / self._peaks.max(1, keepdims=True).clip(TINY)).mean(0))

    def weight_error(self, divisors: np.ndarray) -> float:
        steps = (self._peaks * divisors.astype(np.float32)).max(1).astype(np.float64) * PAIR_FACTOR / LARGEST_WEIGHT
        return COMPENSATED * np.square(steps).sum() / 12 * (self._variance / divisors**2).sum()


class _Tensor:
    def __init__(self, network: Network, calibration: Calibration, x: Value) -> None:
        layers, halves = calibration.readers[x], (calibration.halves[x] * 2)[:2]
        self.readers = [_Reader(layer, calibration.windows[layer]) for layer in layers]
        self.reaches = [half.reach.astype(np.float64) for half in halves]  # then that of both
        self.reaches.append(np.maximum(*self.reaches))
        self._held_out = [(half.tails(), half.nonzero_share()) for half in reversed(halves)]
        gains = [
            reader.gain if calibration.has_channels(x) else reader.gain.sum(keepdims=True) for reader in self.readers
        ]
        self._gain = np.sum(gains, 0)
        if network.adds_dequantized(x, layers):  # later layers see every channel
            self._gain += self._gain.mean()

    def errors(self, half: int, divisors: np.ndarray) -> np.ndarray:
        """For each margin above and each below."""
        tails, nonzero = self._held_out[half]
        ends = (self.reaches[half] / divisors).max(1)[:, None] * MARGINS
        values, weights = tails.values / divisors[:, None], tails.shares * (self._gain * divisors**2)[:, None]
        clipping = []
        for side in range(2):
            exposed = values[side] > ends[side, 0]
            excess = np.square((values[side][exposed] - ends[side, :, None]).clip(0))
            clipping.append(times(excess, weights[side][exposed]))
        rounding = np.square(np.add.outer(*ends) / STEPS) / 12 * (self._gain * divisors**2 * nonzero).sum()
        return rounding + np.add.outer(*clipping)


def choose_ranges(network: Network, calibration: Calibration, family: Family) -> tuple[np.ndarray, dict[Value, Grid]]:
    """What to divide the family's channels by, and then the grid of each member that a layer reads."""
    tensors = {x: _Tensor(network, calibration, x) for x in family.members if x in calibration.readers}
    if not family.scalable:
        return np.ones(1), {x: _best([tensor], False)[1][0] for x, tensor in tensors.items()}
    divisors, grids = _best(list(tensors.values()), True)
    return divisors, dict(zip(tensors, grids))


def _best(tensors: Sequence[_Tensor], scalable: bool) -> tuple[np.ndarray, list[Grid]]:
    trials = []
    for *by_half, divisors in _candidates(tensors) if scalable else [[np.ones(1)] * 3]:
        total, grids = 0.0, []
        for tensor in tensors:
            errors = (tensor.errors(0, by_half[0]) + tensor.errors(1, by_half[1])) / 2
            margins = MARGINS[list(np.unravel_index(errors.argmin(), errors.shape))]
            grids.append(Grid.spanning(*(tensor.reaches[2] / divisors).max(1) * margins))
            total += errors.min() + sum(reader.weight_error(divisors) for reader in tensor.readers)
        trials.append((total, divisors, grids))
    return min(trials, key=lambda trial: trial[0])[1:]


def _candidates(tensors: Sequence[_Tensor]) -> Iterator[list[np.ndarray]]:
    """Divisors from each half of the samples, and from all."""
    weights = _largest([reader.weight_sizes for tensor in tensors for reader in tensor.readers])
    yield [np.ones(len(weights))] * 3
    signed = any(tensor.reaches[2][1].any() for tensor in tensors)
    for stretch in STRETCHES if signed else STRETCHES[:1]:
        sides = [[tensor.reaches[part] for tensor in tensors] for part in range(3)]
        reaches = [_largest([np.maximum(above, below * stretch) for above, below in part]) for part in sides]
        for a, b in POWERS:
            yield [reach**a / weights**b for reach in reaches]


def _largest(sizes: Sequence[np.ndarray]) -> np.ndarray:
    """Of several sizes per channel, each relative to its peak. A channel that seems idle may not stay so."""
    largest = np.max([size / max(size.max(), TINY) for size in sizes], 0).astype(np.float64)
    return largest.clip(max(np.median(largest) / 8, 1e-3))
