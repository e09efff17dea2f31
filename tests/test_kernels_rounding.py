"""Results that a reciprocal, a float32 accumulator or a flushed subnormal would change by more than rounding."""

import numpy as np
import pytest
from graph_support import Sketch, assert_native

from blockdnn.engine import ops

COUNTS = (41, 47, 49, 55, 61)  # the float32 reciprocal of each, times the count or summed as often, is not 1
SUBNORMAL = np.float32(1e-40)


def add_ones(builder, *shape, blocked=True):
    x = builder.input(np.ones(shape, np.float32))
    return builder.add(ops.MaxPool((1, 1)), x) if blocked else x


def compute_natively(builder, y):
    graph = builder.graph(y)
    graph.reset_times()
    result = graph(*builder.inputs.values())
    assert_native(step.algorithm for step in graph.get_times())
    return result


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("producer", ["convolution", "activation", "pooling", "clip"])
def test_division_is_not_a_reciprocal(producer, count):
    builder = Sketch(0)
    if producer in ("convolution", "activation"):
        y = builder.add(ops.Conv(), add_ones(builder, 1, 2 * count, 6, 6), np.full((8, 2 * count, 1, 1), 0.5, "f"))
        y = builder.add(ops.RELU, y) if producer == "activation" else y
    else:
        op = ops.MaxPool((2, 2)) if producer == "pooling" else ops.Unary("clip", 0, count)
        y = builder.add(op, builder.input(np.full((1, 8, 6, 6), count, np.float32)))
    y = builder.add(ops.Unary("floor"), builder.add(ops.Binary("div"), y, np.float32(count)))
    assert (compute_natively(builder, y) == 1).all()


def test_scale_is_not_folded_into_a_box_filter():
    builder = Sketch(0)
    counts = builder.add(ops.Conv(), add_ones(builder, 1, 1, 20, 20), np.ones((1, 1, 10, 10), np.float32))
    assert (compute_natively(builder, builder.add(ops.Binary("mul"), counts, np.float32(0.01))) == 1).all()


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("blocked", [True, False])
def test_mean_of_ones_is_one(count, blocked):
    builder = Sketch(0)
    x = add_ones(builder, 2, count, 2 * count, count, blocked=blocked)
    means = [builder.add(ops.Reduce("mean"), x, axes) for axes in ([1], [3], [2, 3], [0, 1, 2, 3])]
    pools = ops.GlobalPool("average"), ops.AdaptivePool("average", (2, 3)), ops.AveragePool((count, 7))
    padded = ops.AveragePool((7, 7), ops.Window(pads=((3, 3), (3, 3))))
    outputs = builder.graph(*means, *(builder.add(op, x) for op in (*pools, padded)))(*builder.inputs.values())
    assert all((y == 1).all() for y in outputs)


def test_constant_channel_has_an_exact_mean_and_no_variance():
    builder = Sketch(0)
    x = builder.input(np.ascontiguousarray(np.broadcast_to(builder.random(1, 9, 1, 1), (3, 9, 21, 22))))
    mean, variance = builder.graph(*builder.add(ops.ChannelMoments(), x))(builder.inputs[x])
    np.testing.assert_array_equal(mean, builder.inputs[x][0, :, 0, 0])
    assert not variance.any()


@pytest.mark.parametrize("shape", [(200_000,), (50_000, 3)])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_cumulative_sum_does_not_drift(shape, backend):
    builder = Sketch(0)
    y = builder.add(ops.CumSum(), builder.input(np.full(shape, 0.1, np.float32)), np.array(0))
    builder.check(y, tolerance=1e-7, backend=backend)


@pytest.mark.parametrize("kind", ["log", "sqrt", "sign", "ceil", "abs"])
def test_function_of_subnormals(kind):
    builder, x = Sketch(0), np.geomspace(2e-45, 2e-38, 500).astype(np.float32)
    y = builder.add(ops.Unary(kind), builder.input(x))
    np.testing.assert_allclose(compute_natively(builder, y), builder.exact[y], rtol=3e-7)


def test_exp_reaches_both_ends_of_the_range():
    builder, x = Sketch(0), np.float32([-np.inf, -200, -100, -90, -87.5, 88.5, 88.7, 89, np.inf, np.nan])
    y = builder.add(ops.Unary("exp"), builder.input(x))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(compute_natively(builder, y), np.exp(x), rtol=1e-5, atol=2e-45)


@pytest.mark.parametrize("kind", ["add", "max"])
@pytest.mark.parametrize("after_convolution", [False, True])
def test_subnormal_epsilon_keeps_log_finite(kind, after_convolution):
    builder = Sketch(0)
    y = builder.input(np.zeros((1, 16, 20, 20), np.float32))
    y = builder.conv(y, 16, 1, bias=False) if after_convolution else y
    y = builder.add(ops.Unary("log"), builder.add(ops.Binary(kind), y, SUBNORMAL))
    np.testing.assert_allclose(compute_natively(builder, y), -92.10341, rtol=1e-6)


def test_arithmetic_and_reductions_keep_subnormals():
    builder = Sketch(0)
    x = builder.input(SUBNORMAL * np.arange(1, 41 * 40 + 1, dtype=np.float32).reshape(41, 40) / 16)
    outputs = [builder.add(ops.Binary(kind), x, x) for kind in ("div", "add")]
    outputs += [builder.add(ops.Binary("greater"), x, np.float32(0)), builder.add(ops.CumSum(), x, np.array(1))]
    outputs += [builder.add(ops.Reduce(kind), x, [1]) for kind in ("sum", "max")]
    outputs += [builder.add(ops.ArgReduce("max", axis), x) for axis in (0, 1)]
    for y in outputs:
        np.testing.assert_allclose(np.float64(compute_natively(builder, y)), builder.exact[y], rtol=1e-6)
