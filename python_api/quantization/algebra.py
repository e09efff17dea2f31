"""Linear algebra on our own kernels. NumPy's would run on BLAS, whose threads are not ours to limit."""

import numpy as np

from ..engine import eager, ops
from ..engine.cpu.calibration import factorized_panel
from ..engine.options import Options

ON_CPU = Options(device="cpu")
PANEL = 32  # columns that are factorised between two matrix products


def times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A matrix times a matrix, in float32, or either of them a vector."""
    if a.ndim == 1 or b.ndim == 1:
        return ops.MatMul().reference(np, a, b)
    operands = [np.ascontiguousarray(x, np.float32) for x in (a, b)]
    return np.array(eager.as_array(eager.apply(ops.MatMul(), operands, options=ON_CPU)[0]))


def length(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x, dtype=np.float64).sum()))


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor of a matrix that is well conditioned once its diagonal is scaled to 1."""
    roots = np.sqrt(matrix.diagonal())
    matrix, lower = matrix / np.outer(roots, roots), np.zeros(matrix.shape, np.float32)
    for start in range(0, len(matrix), PANEL):
        own = slice(start, start + PANEL)
        panel = matrix[own, start:] - times(lower[own, :start], lower[start:, :start].T)  # transposed
        lower[start:, own] = factorized_panel(panel).T
    return lower * roots[:, None]
