"""A quantised graph means the same to other engines, to its report and to fetches by name."""

import numpy as np
import onnxruntime
import pytest
from onnx_support import assert_close, load, make_model, noise

import blockdnn as bd
from blockdnn import nn
from blockdnn.engine import ops

IMAGES = noise(8, 8, 6, 6)
CHANNEL_SIZES = np.geomspace(0.01, 10, 8, dtype=np.float32).reshape(8, 1, 1)


def compute_error(actual, expected):
    return np.sqrt(np.mean(np.square(actual - expected)) / expected.var())


def run_in_onnxruntime(graph, x):
    """At the default optimisation level, which fuses QDQ layers into integer kernels."""
    return onnxruntime.InferenceSession(graph.to_proto().SerializeToString()).run(None, {"x": x})[0]


def list_int8_layers(graph):
    """Yield the input scale, weights, weight scales and bias of each layer."""
    producers = {node.outputs[0]: node for node in graph.net.nodes}
    for node in graph.net.nodes:
        if isinstance(node.op, ops.Conv | ops.Linear):
            values = producers[node.inputs[0]].inputs[1], *producers[node.inputs[1]].inputs[:2], node.inputs[2]
            yield [value.storage.array for value in values]


@pytest.mark.parametrize(
    ("operator", "input_shape", "weight_shape"),
    [
        ("Conv", (4, 16, 8, 8), (8, 16, 3, 3)),
        ("Conv", (4, 3, 8, 8), (8, 3, 3, 3)),
        ("Conv", (4, 1, 8, 8), (8, 1, 3, 3)),
        ("Conv", (4, 7, 30), (8, 7, 1)),
        ("Gemm<transB=1>", (64, 33), (8, 33)),
    ],
)
def test_pairs_of_products_fit_in_int16(operator, input_shape, weight_shape):
    x = np.random.default_rng(0).random(input_shape, np.float32)
    weight = (np.abs(noise(*weight_shape)) / 4 + 1) * np.sign(noise(8, *[1] * (len(weight_shape) - 1)))
    body = f"a = {operator}(x, w); y = {operator}(a, v)"
    graph = load(make_model(body, x=x, w=weight, v=(4, 8, *[1] * (len(weight_shape) - 2)))[0])
    quantized = bd.quantize(graph, x, tolerance=np.inf)
    for _, steps, _, _ in list_int8_layers(quantized):
        channels_last = np.moveaxis(steps, 1, -1).astype(int)
        for rows in (channels_last.reshape(len(steps), -1), channels_last):  # unpadded taps, and padded ones
            assert np.abs(rows[..., :-1:2] + rows[..., 1::2]).max(initial=0) <= 128
    assert compute_error(quantized(x), graph(x)) < 0.03
    assert compute_error(run_in_onnxruntime(quantized, x), quantized(x)) < 0.01


@pytest.mark.parametrize(("filter_scale", "input_scale"), [(1e-6, 1), (0, 1), (1, 1e-9)])
def test_bias_fits_in_int32(filter_scale, input_scale):
    x, weight = IMAGES * np.float32(input_scale), noise(8, 8, 3, 3) / 8
    weight[3] *= filter_scale
    body = "a = Conv(x, w, b); r = Relu(a); y = Conv(r, v)"
    graph = load(make_model(body, x=x, w=weight, b=np.abs(noise(8)) + 1, v=(8, 8, 1, 1))[0])
    quantized = bd.quantize(graph, x, tolerance=np.inf)
    for scale, _, weight_scales, bias in list_int8_layers(quantized):
        assert np.abs(bias / (scale * weight_scales)).max() < 0.6 * 2**31
    assert compute_error(run_in_onnxruntime(quantized, x), graph(x)) < 0.03


def test_layer_with_infinite_bias_stays_in_float():
    body = "a = Gemm(x, w); [masked] y = Gemm(a, w, b)"
    model, feed = make_model(body, x=(9, 3), w=(3, 3), b=[0, -np.inf, 0])
    quantized = bd.quantize(load(model), feed)
    assert [layer.reason for layer in quantized.report.layers] == [None, "bias is not finite"]
    assert np.isfinite(quantized(feed["x"])).all(0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda conv, x: conv(x - x.mean(0, keepdim=True)),
        lambda conv, x: conv(x[1:] - x[:-1]),
        lambda conv, x: conv(x - x[1]),
        lambda conv, x: conv(x.cumsum(0)),
        lambda conv, x: conv(x).softmax(0) * 2,
        lambda conv, x: conv(x.sum(0, keepdim=True)),
    ],
)
def test_report_holds_when_rows_interact(function):
    bd.manual_seed(0)
    conv = nn.Conv2d(8, 8, 1)
    with bd.Graph() as graph:
        graph.output(function(conv, bd.input("x", (None, 8, 6, 6))))
    quantized = bd.quantize(graph, [IMAGES])
    error = compute_error(quantized(IMAGES), graph(IMAGES))
    assert 0 < error < 0.03 and quantized.report.error == pytest.approx(error, rel=0.01)
    assert quantized.report.samples == 1


def test_equal_rows_do_not_hide_an_interaction():
    model, _ = make_model("m = ReduceMean(x, axes); d = Sub(x, m); y = Conv(d, w)", x=IMAGES, axes=[0], w=(8, 8, 1, 1))
    quantized = bd.quantize(graph := load(model), [np.ones((40, 8, 6, 6)), IMAGES, -IMAGES], tolerance=np.inf)
    assert quantized.report.samples == 40 + 2
    assert compute_error(quantized(IMAGES), graph(IMAGES)) < 0.05


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[2,3,0,1]>(x); y = MatMul(t, w)",  # the batch moves to another axis
        "r = Reshape(x, one_row); y = MatMul(r, w)",  # only one row at a time can run
    ],
)
def test_independent_rows_are_single_samples(body):
    model, _ = make_model(body, x=IMAGES, w=(8, 4), one_row=[36, 8])
    assert bd.quantize(load(model), IMAGES).report.samples == len(IMAGES)


@pytest.mark.parametrize(
    "middle",
    [
        "[last] b = Relu(a)",
        "[last] b = HardSwish(a)",
        "r = Relu(a); p = MaxPool<kernel_shape=[1,1]>(r); [last] b = Add(p, a)",
        "m = GlobalAveragePool(a); e = Conv(m, small); g = Sigmoid(e); [last] b = Mul(g, a)",
    ],
)
def test_intermediates_have_the_values_of_the_float_graph(middle):
    weights = {"u": noise(8, 8, 1, 1) * CHANNEL_SIZES[:, None] / 3, "v": noise(8, 8, 1, 1) / CHANNEL_SIZES}
    body = f"[first] a = Conv(x, u); {middle}; y = Conv(b, v)"
    model, feed = make_model(body, x=IMAGES, small=noise(8, 8, 1, 1) / 20, **weights)
    quantized = bd.quantize(graph := load(model), IMAGES, tolerance=np.inf)
    names = ["first", "last", *(node.output[0] for node in model.graph.node)]
    assert any(node.name.endswith(".equalized") for node in quantized.net.nodes)
    for results in (quantized.run(feed, names), bd.load(quantized.to_proto(outputs=names)).run(feed)):
        for name, expected in graph.run(feed, names).items():
            assert compute_error(results[name], expected) < 0.05, name
    with pytest.raises(bd.Error, match="no output or node 'b'"):
        bd.load(quantized.to_proto()).run(feed, ["b"])


@pytest.mark.parametrize("is_quantized", [True, False])
def test_tensors_that_rewriting_removed_cannot_be_fetched(is_quantized):
    body = """[conv] a = Conv(x, w); n = BatchNormalization(a, s, s, s, s); t = Transpose<perm=[0,2,3,1]>(n);
    [tanh] r = Tanh(t); u = Transpose<perm=[0,3,1,2]>(r); y = Conv(u, w)"""
    model, feed = make_model(body, x=(4, 8, 8, 8), w=noise(8, 8, 1, 1) / 3, s=np.abs(noise(8)) + 0.5)
    quantized = bd.quantize(graph := load(model), feed).set_quantize(is_quantized)
    assert_close(quantized.run(feed, ["n"]).values(), graph.run(feed, ["n"]).values(), 0.02)
    for name in ("conv", "a", "tanh", "r"):
        with pytest.raises(bd.Error, match=f"no output or node '{name}'"):
            quantized.run(feed, [name])
