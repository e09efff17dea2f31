"""Limits on int8 weights under which no engine's integer arithmetic saturates or overflows.

Without VNNI, x86 kernels use vpmaddubsw, which adds two adjacent uint8 x int8 products with saturation to int16.
That is exact if the two weights sum to at most 128 in magnitude: 255 * 128 < 2^15.
Weights here are [filter, channel * tap], in the order of ONNX's weight tensors.
"""

import numpy as np

LARGEST_WEIGHT = 127
MAX_PAIR_SUM = 128
MAX_BIAS_STEPS = 2**30  # engines round the bias to int32 and add the products to it, so half of the range stays free
MIN_ACCUMULATOR_SCALE = 1e-35  # engines divide the bias by input scale * weight scale, which must be a normal float32

Pairs = list[tuple[np.ndarray, np.ndarray]]  # groups of disjoint pairs, as the columns of the first and second weights


def list_pairs(channel_count: int, tap_count: int) -> Pairs:
    """Return the weights that a kernel may add in 16 bits.

    Kernels read a window tap by tap, with the channels innermost. With an odd `channel_count`, some pad each tap and
    others continue into the next, so any two neighbours may be a pair.
    """
    columns = np.arange(channel_count * tap_count).reshape(channel_count, tap_count).T.ravel()
    return [(columns[start:-1:2], columns[start + 1 :: 2]) for start in range(1 + channel_count % 2)]


def compute_weight_scales(weight: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return each filter's smallest scale at which its weights and their pair sums are in range."""
    pair_sums = [np.abs(weight.take(first, 1) + weight.take(second, 1)).max(1, initial=0) for first, second in pairs]
    return np.maximum(np.abs(weight).max(1) / LARGEST_WEIGHT, np.max(pair_sums, 0) / MAX_PAIR_SUM)


def compute_min_weight_scales(bias: np.ndarray | None, input_scale: float) -> np.ndarray:
    """Return each filter's smallest scale at which bias / (input_scale * scale) fits in int32."""
    magnitudes = np.zeros(1) if bias is None else np.abs(bias, dtype=np.float64)
    return (magnitudes / MAX_BIAS_STEPS).clip(MIN_ACCUMULATOR_SCALE) / input_scale


def clamp_pair_sums(steps: np.ndarray, pairs: Pairs) -> None:
    """Move the pairs that rounding took past MAX_PAIR_SUM back to it, in place.

    Both weights of such a pair have one sign and move towards zero, so no other pair goes out of range.
    """
    for first, second in pairs:
        sums = steps.take(first, 1) + steps.take(second, 1)
        filters, indices = np.nonzero(np.abs(sums) > MAX_PAIR_SUM)
        excess = sums[filters, indices] - np.sign(sums[filters, indices]) * MAX_PAIR_SUM
        steps[filters, first[indices]] -= (half := np.trunc(excess / 2))
        steps[filters, second[indices]] -= excess - half
