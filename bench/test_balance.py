"""How finely plans are cut for more cores than the machine may have. Nothing is timed."""

import math

import pytest
import zoo

import blockdnn as bd

LANES = 16


@pytest.mark.parametrize("name", zoo.USUAL_SIZES)
def test_balance_on_16_cores(name, models, request, record_count):
    """A step takes as long as its busiest lane, if its tasks are equal and cost only their arithmetic."""
    size = request.config.getoption("size") or zoo.USUAL_SIZES[name]
    graph = bd.load(zoo.onnx_file(name, models))
    graph.reset_times()
    with bd.threads(LANES):
        graph(zoo.photos(1, size))
    steps = graph.get_times()
    longest = sum(step.flops * math.ceil(step.tasks / LANES) / step.tasks for step in steps)
    speed_up = sum(step.flops for step in steps) / longest
    record_count(f"speed-up that the plan allows on {LANES} cores", name, speed_up)
    assert speed_up > 1
