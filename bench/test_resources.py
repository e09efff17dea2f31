"""Cold start, peak memory and their growth with the image, each in a new process."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import zoo
from engines import ONNX_ENGINES

from blockdnn.cli import peers


def in_new_process(engine, path, threads, height, width, calls):
    script = Path(__file__).with_name("new_process.py")
    command = [sys.executable, script, peers.__file__, engine, path, *map(str, (threads, height, width, calls))]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert figures["finite"]
    return figures


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_cold_start(name, engine, thread_count, benchmark, record, models):
    """From after NumPy's import, which all engines share, to the first result."""
    path, runs = zoo.onnx_file(name, models), []
    benchmark.pedantic(lambda: runs.append(in_new_process(engine, path, thread_count, 224, 224, 1)), rounds=5)
    record("import, load and first result (ms)", name, engine, statistics.median(run["first"] for run in runs) * 1e3)
    record("peak resident memory (MB)", name, engine, max(run["peak"] for run in runs))


@pytest.mark.parametrize("engine", ONNX_ENGINES)
@pytest.mark.parametrize("factor", [1, 2, 5, 10])
@pytest.mark.parametrize("name", ["resnet18", "unet"])
def test_growth_with_pixels(name, factor, engine, thread_count, benchmark, record, models):
    side = round(zoo.USUAL_SIZES[name] * factor**0.5 / 16) * 16
    run = benchmark.pedantic(in_new_process, (engine, zoo.onnx_file(name, models), thread_count, side, side, 4))
    record("growth of time (ms a megapixel)", f"{name} at {side}", engine, run["fastest"] * 1e9 / side**2)
    record("growth of peak resident memory (MB)", f"{name} at {side}", engine, run["peak"])


def test_24_megapixels(thread_count, benchmark, record, models, request):
    if not request.config.getoption("large"):
        pytest.skip("needs --large, and up to 12 GB")
    run = benchmark.pedantic(in_new_process, ("blockdnn", zoo.onnx_file("unet", models), thread_count, 4000, 6000, 1))
    record("peak resident memory (MB)", "unet at 4000x6000", "blockdnn", run["peak"])
