"""The quantiser's native loops, behind functions that pack their operands."""

import numpy as np

from .isa import kernels


def _packed(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, np.float32)


def histograms(x: np.ndarray, bin_of_bits: np.ndarray) -> np.ndarray:
    """[channel, value] -> [channel, 256]. The table's length, a power of two, says how many leading bits count."""
    counts, dropped_bits = np.zeros((len(x), 256), np.float32), 33 - len(bin_of_bits).bit_length()
    kernels.add_to_histograms(_packed(x), bin_of_bits.astype(np.uint8), dropped_bits, counts)
    return counts


def factorized_panel(rows: np.ndarray) -> np.ndarray:
    """From the first rows of a symmetric matrix, those of its upper Cholesky factor."""
    kernels.factorize_panel(panel := np.array(rows, np.float32, order="C"))
    return panel


def rounded_with_feedback(targets: np.ndarray, weights: np.ndarray, feedback: np.ndarray, limit: int) -> np.ndarray:
    """Each row of `targets`, from the last up, plus its `feedback` of the later rows' differences from `weights`."""
    steps = np.array(targets, np.float32, order="C")
    kernels.round_with_feedback(steps, _packed(weights), _packed(feedback), limit, np.empty_like(steps))
    return steps
