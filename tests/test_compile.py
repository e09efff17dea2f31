"""`bd.compile`: when it traces, and what it refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, noise

import blockdnn as bd
from blockdnn import compiled, nn
from blockdnn.nn import functional as F


def counted(function):
    """A compiled function, and a list that grows by one with each trace."""
    traces = []
    return bd.compile(Call(lambda *inputs: (traces.append(1), function(*inputs))[1])), traces


def test_one_trace_serves_every_shape_of_a_rank():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2), nn.Flatten(-3))
    graph, traces = counted(net)
    for shape in [(1, 3, 8, 8), (2, 3, 5, 9), (0, 3, 4, 4), (3, 6, 6), (3, 7, 7)]:
        assert_close(graph(noise(*shape)), net(noise(*shape)))
        nn.ReLU().eval()  # changes to other modules do not count
    assert len(traces) == 2


def test_code_that_reads_a_shape_is_traced_for_each():
    graph, traces = counted(lambda x: x * x.shape[0])
    assert [graph(np.ones(size))[0] for size in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert len(traces) == 2
    assert [graph(np.ones(size))[0] for size in range(1, 30)] == list(range(1, 30))
    assert len(graph._programs()) == compiled.MOST_PROGRAMS


def test_equal_traces_share_a_program():
    graph, _ = counted(lambda x: x.view(x.size(0), -1))
    assert [graph(noise(2, side, side)).shape for side in (2, 3)] == [(2, 4), (2, 9)]
    assert len(graph._programs()) == 1


def test_several_inputs_and_outputs():
    class Pair(nn.Module):
        def forward(self, left, right, scale=2):
            return {"sum": (left + right) * scale, "both": [left, right]}

    graph, a, b = bd.compile(Pair()), noise(2, 3), noise(3)
    outputs = graph.run({"right": b, "left": a})
    assert list(outputs) == ["sum", "both_0", "both_1"]
    assert_close(list(outputs.values()), [(a + b) * 2, a, b])
    assert_close(graph(a, b, np.float32(3)), [(a + b) * 3, a, b])
    with pytest.raises(bd.Error, match="right"):
        graph(a)


def test_derived_weights_and_plain_tensors_stay_live():
    weight, offset, x = nn.Parameter(noise(4, 3, 1, 1)), bd.zeros(1), noise(1, 3, 2, 2)
    module = Call(lambda x: F.conv2d(x, weight.view(4, 3, 1, 1) * 2) + offset)
    graph = bd.compile(module)
    before = graph(x)
    weight.data.mul_(3)
    offset.add_(1)
    assert_close([graph(x), module(x)], [before * 3 + 1] * 2)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(), nn.InstanceNorm2d(3, track_running_stats=True)])
def test_training_layer_in_an_eval_graph_is_refused_and_changes_nothing(layer):
    net, x = nn.Sequential(layer), noise(2, 3, 4, 4)
    graph, expected = bd.compile(net), net.eval()(x)
    for _ in range(2):
        layer.train()
        with pytest.raises(bd.Error, match=r"layer 0 .* call eval\(\)"):
            graph(x)
        net.eval()
        assert_close(graph(x), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x if x.sum() > 0 else -x, "branch on a tensor's values"),
        (lambda x, w: x * w[0].item(), "branch on a tensor's values"),
        (lambda x, w: np.asarray(x), "branch on a tensor's values"),
        (lambda x, w: x + bd.randn(3), "random numbers"),
        (lambda x, w: w.add_(x), "changing a parameter"),
        (lambda x, w: w[:1].zero_(), "changing a parameter"),
        (lambda x, w: (x, None), "output_1 is NoneType"),
    ],
)
def test_what_a_graph_cannot_do_is_an_error(function, message):
    weight = nn.Parameter([1.0, 2.0, 3.0])
    with pytest.raises(bd.Error, match=message):
        bd.compile(Call(lambda x: function(x, weight)))(noise(3))
    assert (weight + 1).tolist() == [2, 3, 4]


def test_tensor_kept_from_a_trace_is_an_error():
    kept = []
    bd.compile(Call(lambda x: kept.append(x) or x))(noise(3))
    for use in (kept[0].numpy, kept[0].relu):
        with pytest.raises(bd.Error, match="holds no values"):
            use()


def test_wrong_shape_after_tracing_names_the_layer():
    graph = bd.compile(nn.Sequential({"stem": nn.Conv2d(3, 4, 3)}))
    graph(noise(1, 3, 8, 8))
    with pytest.raises(bd.Error, match=r"stem.*3 channels.*\(1, 8, 8, 3\)"):
        graph(noise(1, 8, 8, 3))


def test_arguments_are_checked_at_once():
    with pytest.raises(bd.Error, match="got torch"):
        bd.compile(torch.nn.ReLU())
    with pytest.raises(bd.Error, match="unknown option"):
        bd.compile(nn.ReLU(), speed="high")


def test_channels_last_arrays():
    layer, x = nn.Conv2d(3, 4, 3), noise(2, 3, 6, 7)
    graph = bd.compile(layer, input_formats="nhwc", output_formats="nhwc")
    assert_close(graph(x.transpose(0, 2, 3, 1)), layer(x).permute(0, 2, 3, 1))


def test_other_threads_stay_eager_during_a_trace():
    seen = []

    def forward(x):
        thread = threading.Thread(target=lambda: seen.append((bd.ones(1) + 1).item()))
        thread.start()
        thread.join()
        return x + 1

    assert (bd.compile(Call(forward))([1.0]).tolist(), seen) == ([2], [2])


def test_threads_share_a_graph():
    conv = nn.Conv2d(3, 4, 3)
    module = Call(lambda x: conv(x) / x.shape[2])
    graph, inputs = bd.compile(module), [noise(1, 3, 3 + index % 12, 5) for index in range(48)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(graph, inputs)), [module(x) for x in inputs])


def test_graph_methods_work_before_the_first_call():
    graph, x = bd.compile(nn.Conv2d(3, 4, 3).eval()), noise(1, 3, 8, 8)
    with pytest.raises(bd.Error, match="call the graph first"):
        graph.output_names  # noqa: B018
    graph.reset_times()
    y = graph.submit(x).result()
    assert {step.calls for step in graph.get_times()} == {1}
    graph.release()
    assert_close(graph.run({"input": x}, graph.output_names)["output"], y)
