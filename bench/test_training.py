"""A whole training step: time, and the peak memory of a new process."""

import math
import os
import subprocess
import sys

import pytest
import redirect
import training_step as steps

pytest.importorskip("torchvision")

each_case = pytest.mark.parametrize(
    ("name", "batch", "size"),
    [("resnet18", 16, 224), ("mobilenet_v2", 16, 224), ("resnet50", 8, 224), ("resnet18", 128, 32)],
)


def time_step(measure, group, label, engine, name, batch, size, threads):
    step = steps.training_step(engine, name, batch, size, threads)
    step()  # the second step is the first with momentum
    assert math.isfinite(measure(group, f"{name}, {batch}, {size}", label, step))


@pytest.mark.parametrize("engine", ["blockdnn", *steps.THEIRS])
@each_case
def test_compiled(name, batch, size, engine, thread_count, measure):
    time_step(measure, "compiled training step", engine, engine, name, batch, size, thread_count)


@pytest.mark.parametrize("engine", ["blockdnn eager", "pytorch channels_last"])
@each_case
def test_eager(name, batch, size, engine, thread_count, measure):
    time_step(measure, "eager training step", engine.removesuffix(" eager"), engine, name, batch, size, thread_count)


@pytest.mark.parametrize("engine", ["blockdnn", *steps.THEIRS])
@each_case
def test_peak_memory(name, batch, size, engine, thread_count, benchmark, record):
    command = [sys.executable, steps.__file__, engine, name, *map(str, (batch, size, thread_count))]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(redirect.__file__)}
    imported, peak = map(float, benchmark.pedantic(subprocess.check_output, (command,), {"env": environment}).split())
    record("peak resident memory in training (MB)", f"{name}, {batch}, {size}", engine, peak)
    record("the same, less the import (MB)", f"{name}, {batch}, {size}", engine, peak - imported)
