"""Bounds and assertions that the ONNX and PyTorch comparisons share."""

import numpy as np

THREAD_COUNTS = (1, 2, 3, 7, 16)
CHANNEL_COUNTS = (1, 2, 3, 4, 5, 7, 8, 8, 9, 12, 13, 16, 16, 17, 24, 24, 32, 32, 33, 40, 48, 64, 72, 96)
MAX_ELEMENTS = 600_000
RELATIVE_TOLERANCE = 2e-4


class InvalidCaseError(Exception):
    """The sampled operator does not fit its operands, or the reference cannot run the case."""


class MismatchError(AssertionError):
    """blockdnn violated the check named `check`."""

    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")


def require(condition):
    if not condition:
        raise InvalidCaseError


def assert_close(check, actual, expected, tolerances=None):
    """Without `tolerances`, the arrays must be equal."""
    if list(actual) != list(expected):
        raise MismatchError(check, f"names {list(actual)}, expected {list(expected)}")
    for name, y in expected.items():
        if actual[name].shape != y.shape:
            raise MismatchError(check, f"{name} has shape {actual[name].shape}, expected {y.shape}")
        error, tolerance = np.abs(actual[name] - y).max(initial=0), tolerances[name] if tolerances else 0
        if not error <= tolerance:
            raise MismatchError(
                check, f"{name} {y.shape} error {error:.3g}, tolerance {tolerance:.3g}, largest {np.abs(y).max():.3g}"
            )
