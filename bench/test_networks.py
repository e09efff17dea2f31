"""Whole networks beside ONNX Runtime, OpenVINO, MNN and PyTorch."""

import statistics
import time

import numpy as np
import pytest
import zoo
from engines import ALL_ENGINES, ONNX_ENGINES, mnn_call, onnx_call, pytorch_call

from blockdnn.cli import peers

CASES = [
    (name, engine)
    for name in zoo.USUAL_SIZES
    for engine in (*(ALL_ENGINES if name in zoo.MODULES else ONNX_ENGINES), "mnn")
]


@pytest.mark.parametrize(("name", "engine"), CASES)
def test_network(name, engine, thread_count, measure, models, request):
    batch, size = request.config.getoption("batch"), request.config.getoption("size") or zoo.USUAL_SIZES[name]
    x, path = zoo.photos(batch, size), zoo.onnx_file(name, models)
    if engine == "pytorch":
        call = pytorch_call(zoo.module(name), x)
    else:
        call = mnn_call(path, x, thread_count) if engine == "mnn" else onnx_call(engine, path, x, thread_count)
    y = measure("networks", f"{name} {batch}x{size}x{size}", engine, call)
    if engine == "blockdnn":
        expected = onnx_call("onnxruntime", path, x, 1)()
        # The text detector finds nothing in the photo, so its error is taken against its full range of 1.
        assert np.abs(y - expected).max() <= (1e-3 if name == "ocr_det" else 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("engine", ONNX_ENGINES)
def test_stream_of_unseen_widths(engine, thread_count, benchmark, record, models):
    """Text lines for the OCR recogniser, each width once, so every call pays for its planning."""
    run = peers.ENGINES[engine](zoo.onnx_file("ocr_rec", models), None, thread_count)
    lines = [zoo.noise(1, 3, 48, width) for width in np.random.default_rng(0).permutation(range(160, 641))]
    run({"x": zoo.noise(1, 3, 48, 144)})

    def milliseconds(line):
        start = time.perf_counter()
        (scores,) = run({"x": line})
        elapsed = time.perf_counter() - start
        assert len(scores) == 1
        return elapsed * 1e3

    mean = benchmark.pedantic(lambda: statistics.mean(map(milliseconds, lines)))
    record("unseen widths (ms a call)", "ocr_rec 48x160..640", engine, mean)
