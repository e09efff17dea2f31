"""Variables, feeding and fetching, and functions with gradients and updates."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_support import assert_close, noise

import blockdnn as bd
from blockdnn import nn


@pytest.mark.parametrize("value", [3, [1, 2], np.arange(4.0).reshape(2, 2), np.ones(2, np.float32)], ids=str)
def test_fed_values_are_float32_copies(value):
    bd.feed("fed", value, force_cpu=True)
    bd.fetch("fed")[...] = -1
    np.testing.assert_array_equal(bd.fetch("fed"), np.float32(value), strict=True)
    assert not np.shares_memory(bd.fetch("fed"), value)


def test_a_declared_type_holds():
    counts = bd.Variable(shape=(2,), dtype="int32", name="counts")
    bd.feed(counts, [1, 2])
    assert bd.fetch("counts").dtype == np.int32
    for value, dtype in (([1, 2], "float32"), ([1, 2], np.float64), ([1.5, 2], None), ("text", None)):
        with pytest.raises(TypeError):
            bd.feed("counts", value, dtype)
    with pytest.raises(ValueError, match="'unknown'"):
        bd.fetch("unknown")


def test_functions_read_the_workspace_and_any_intermediate():
    scale = bd.Variable(2)
    with bd.Graph() as graph:
        x, b = bd.input("x", (None,)), bd.input("b", ())
        hidden = graph.add_node("mul", [x, scale], name="hidden")
        y = hidden + b
        with pytest.raises(RuntimeError, match="'b' is needed"):
            bd.function([x], y)
        bd.feed("b", 1)
        both, tail = bd.function([x], ["hidden", y]), bd.function([hidden], y)
    assert [y.tolist() for y in both([1, 2])] == [[2, 4], [3, 5]]
    bd.feed(scale, 3)
    bd.feed(b, 10)
    assert both([1])[1] == 13 and tail([5]) == 15
    with pytest.raises(ValueError, match="expected shape"):
        bd.feed(x, [[1]])
    with pytest.raises(ValueError, match="can be fed"):
        bd.feed(y, [1])


def test_updates_apply_together_and_none_is_lost():
    a, b, count = bd.Variable(0), bd.Variable(1), bd.Variable(0, dtype=bd.int64)
    with bd.Graph():
        step = bd.function([], a, updates=[(a, b), (b, a + b)])
        tick = bd.function(updates={count: count + 1})
        with pytest.raises(TypeError):
            bd.function(updates={count: a})
    assert [step().item() for _ in range(7)] == [0, 1, 1, 2, 3, 5, 8]
    assert pickle.loads(pickle.dumps(step))() == 13 == step()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tick(), range(200)))
    assert bd.fetch(count) == 200


def test_a_node_writes_its_variable_whenever_it_is_needed():
    calls = bd.Variable(0)
    with bd.Graph() as graph:
        x = bd.input("x", (), value=5)
        graph.add_node("add", [calls, 1.0], name="count", output=calls)
        counted = graph.add_node("neg", [x], after=["count"])
        graph.output(counted=counted, plain=x * 2, calls=calls)
    assert graph(1) == (-1, 2, 1) and graph.get_node("neg").parents == [graph.get_node("count")]
    for run, total in [
        (lambda: graph.run({"x": 1}, ["plain"]), 1),
        (lambda: graph.run({"x": 1}, ["counted"]), 2),
        (lambda: bd.function([x], counted)(1), 3),
        (lambda: bd.fetch(counted), 3),
    ]:
        run()
        assert bd.fetch(calls) == total


def test_gradients_match_eager_ones_at_any_size():
    bd.manual_seed(0)
    conv = nn.Conv2d(3, 4, 3)

    def cost(hidden):
        return (hidden.tanh() * hidden.detach()).mean()

    with bd.Graph():
        x = bd.input("x", (None, 3, None, None))
        hidden = conv(x)
        gradients = bd.function([x], bd.grad(cost(hidden), [x, conv.weight, hidden]))
    for images in (noise(2, 3, 6, 6), noise(1, 3, 9, 4)):
        conv.bias.data += 1
        hidden = conv(x := bd.tensor(images, requires_grad=True))
        expected = bd.autograd.grad(cost(hidden), [x, conv.weight, hidden])
        assert_close(gradients(images), [dx.numpy() for dx in expected])


def test_second_and_unreached_gradients():
    with bd.Graph():
        x, other = bd.input("x", (2,), value=[1, 2]), bd.Variable([1])
        curvature, unreached = bd.grad(bd.grad(x * x * x, x), [x, other])
    assert bd.fetch(curvature).tolist() == [6, 12] and bd.fetch(unreached).tolist() == [0]
    with pytest.raises(RuntimeError, match="symbolic"):
        bd.grad(bd.ones(1), other)
