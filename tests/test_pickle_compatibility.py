"""Pickles of version 0.1.0 open, and compute what they did then."""

import pickle

import numpy as np
import pytest
from pickle_support import read_archive, run_pickle

ARCHIVE = read_archive()


@pytest.mark.parametrize("name", ARCHIVE)
def test_pickle_gives_its_recorded_results(name):
    runner_name, pickled_arguments, pickled_results = ARCHIVE[name]
    results = run_pickle(runner_name, pickled_arguments)
    for actual, expected in zip(results, pickle.loads(pickled_results), strict=True):
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, strict=True)
            continue
        # Another instruction set may round a value to the neighbouring int8 or float16 step.
        tolerance = 2e-3 if name.startswith("quantized/") or expected.dtype == np.float16 else 1e-4
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
