"""A layer's int8 weights and corrected bias."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..engine.cpu.calibration import rounded_with_feedback
from ..engine.ir import Node
from .algebra import cholesky, length, times
from .network import bias_of, weight_of
from .saturation import LARGEST_WEIGHT, clamp_pair_sums, compute_min_weight_scales, compute_weight_scales, list_pairs
from .statistics import Windows

if TYPE_CHECKING:
    from .ranges import Grid

SMALLEST_SCALE = 1e-20
LEAST_DAMPING = 0.02
SMOOTH_WEIGHT = 4  # of the error in a window's mean, beside that in the window
RUN = 32  # inputs that are rounded between two matrix products


class Filters(NamedTuple):
    steps: np.ndarray  # int8, shaped as the float weights
    scales: np.ndarray
    bias: np.ndarray
    error: float  # of the layer's result for an exact input: its RMS over the result's


def quantize_filters(layer: Node, windows: Windows, divisors: np.ndarray, grid: "Grid") -> Filters:
    """For an input whose channels are divided by `divisors` and then rounded to `grid`."""
    original = weight_of(layer)
    divisors = np.broadcast_to(divisors, original.shape[1]).repeat(original[0, 0].size).astype(np.float32)
    weight = original.reshape(len(original), -1) * divisors
    pairs = list_pairs(original.shape[1], windows.taps)
    min_scales = compute_min_weight_scales(bias_of(layer), float(grid.scale))
    scales = np.maximum(compute_weight_scales(weight, pairs), min_scales.astype(np.float32)).clip(SMALLEST_SCALE)
    steps = weight / scales[:, None]
    for block, scatter in zip(windows.blocks, windows.scatter):
        covariance = scatter.astype(np.float64) / np.outer(divisors[block], divisors[block])
        steps[:, block] = _compensated(steps[:, block].T, covariance, windows).T
    clamp_pair_sums(steps, pairs)
    rounded = steps * scales[:, None]

    x = windows.kept / divisors[:, None]
    exact, seen = times(weight, x), grid.rounded(x)
    correction = times(weight - rounded, windows.total / windows.count / divisors) + times(rounded, (x - seen).mean(1))
    error = length(times(rounded, seen) + correction[:, None] - exact) / (length(exact) or 1)
    bias = correction if bias_of(layer) is None else bias_of(layer) + correction
    return Filters(steps.astype(np.int8).reshape(original.shape), scales, bias, float(error))


def _with_smooth_part(covariance: np.ndarray, taps: int) -> np.ndarray:
    """Add that of each window's mean. Later layers average over pixels, which removes all but the smooth errors."""
    channels, rest = divmod(len(covariance), taps)
    if taps == 1 or rest or len(covariance) < taps:
        return covariance
    split = covariance.reshape(channels, taps, channels, taps)
    return (split + SMOOTH_WEIGHT * split.mean((1, 3), keepdims=True)).reshape(covariance.shape)


def _compensated(weight: np.ndarray, covariance: np.ndarray, windows: Windows) -> np.ndarray:
    """Round [input, filter] one input at a time, and let those that follow make up for the error so far.

    With covariance = L L', the result's error is |L' (weight - steps)|, whose rows can be minimised from the last up.
    The busiest inputs go first. The fewer windows stand behind the covariance, the less it is trusted.
    """
    order = covariance.diagonal().argsort(kind="stable")
    variance = covariance.diagonal()[order]
    damping = variance * max(len(order) / windows.count, LEAST_DAMPING) + (variance.mean() or 1) * 1e-3
    lower = cholesky(_with_smooth_part(covariance, windows.taps)[order][:, order] + np.diag(damping))
    feedback = (lower / lower.diagonal()).T.astype(np.float32, order="C")
    weight = weight[order]
    steps, errors = np.empty_like(weight), np.empty_like(weight)
    for end in range(len(order), 0, -RUN):
        run = slice(max(end - RUN, 0), end)
        targets = weight[run] + times(feedback[run, end:], errors[end:])
        steps[run] = rounded_with_feedback(targets, weight[run], feedback[run, run], LARGEST_WEIGHT)
        errors[run] = weight[run] - steps[run]
    return steps[order.argsort()]
