"""bd.quantize and its command. Run as a script, this writes the int8 fixture."""

import pickle
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import assert_close, load, make_model, noise, peer_session
from PIL import Image

import blockdnn as bd
from blockdnn import nn
from blockdnn.cli import main
from blockdnn.engine import ops
from blockdnn.quantization import quantizer

FIXTURES = Path(__file__).parent / "fixtures" / "saved"
IMAGES, UNSEEN = noise(16, 3, 12, 12), noise(8, 3, 12, 12, seed=1)
UNEVEN = np.geomspace(0.01, 10, 8, dtype=np.float32)
BODY = """
[stem] a = Conv<pads=[1,1,1,1]>(x, w0, b8); n = BatchNormalization(a, v8, b8, b8, v8); trunk = Relu(n);
[inner] c = Conv<pads=[1,1,1,1]>(trunk, w1); s = Add(c, trunk); r = Relu(s);
[expand] e = Conv(r, w2); h = HardSwish(e);
[depthwise] d = Conv<group=16, strides=[2,2]>(h, w3); k = HardSwish(d);
m = ReduceMean(k, axes); [excite] f = Conv(m, w4); g = Sigmoid(f); p = Mul(k, g);
[project] q = Conv(p, w5); o = GlobalAveragePool(q); flat = Flatten(o); [head] y = Gemm(flat, w6, b5)
"""


def filters(*shape):
    return noise(*shape, seed=7) / np.float32(np.sqrt(np.prod(shape[1:])))


def model():
    shapes = [(8, 3, 3, 3), (8, 8, 3, 3), (16, 8, 1, 1), (16, 1, 3, 3), (16, 16, 1, 1), (12, 16, 1, 1), (12, 5)]
    weights = {f"w{index}": filters(*shape) for index, shape in enumerate(shapes)}
    vectors = {"b8": noise(8) / 4, "b5": noise(5) / 4, "v8": np.abs(noise(8)) + 0.5, "axes": [2, 3]}
    made = make_model(BODY, x=IMAGES, **weights, **vectors)[0]
    onnx.helper.set_model_props(made, {"classes": "a,b"})
    return made


@cache
def quantized():
    return bd.quantize(load(model()), iter(np.split(IMAGES, 4)))


def error(got, expected):
    return np.sqrt(np.mean(np.square(got - expected)) / expected.var())


def reasons(graph):
    return {layer.name: layer.reason for layer in graph.report.layers if layer.reason}


def test_the_result_is_close_and_reports_each_layer():
    small = quantized()
    assert 0 < error(small(UNSEEN), load(model())(UNSEEN)) < 0.02
    assert reasons(small) == {"depthwise": "depthwise"}
    rows = {layer.name: layer for layer in small.report.layers}
    assert rows["stem"].multiply_adds == 8 * 27 * 144 and 0 < rows["stem"].error < 0.02
    assert small.report.samples == 16 and 0 < small.report.float_share < 0.1
    assert "float: depthwise" in str(small.report) and "6 of 7 layers in int8" in str(small.report)


def test_the_net_is_in_qdq_form():
    nodes = quantized().net.nodes
    made_by = {node.outputs[0]: node for node in nodes}
    layers = [node for node in nodes if isinstance(node.op, ops.Conv | ops.Linear) and node.name != "depthwise"]
    for layer in layers:
        x, weight = made_by[layer.inputs[0]], made_by[layer.inputs[1]]
        steps, scales, zeros = (value.storage.array for value in weight.inputs)
        assert made_by[x.inputs[0]].op == ops.Quantize() and x.inputs[2].storage.array.dtype == np.uint8
        assert steps.dtype == np.int8 and scales.shape == (len(steps),) and not zeros.any()
    assert sum(isinstance(node.op, ops.Quantize) for node in nodes) == len(layers) == 6
    (residual,) = (node for node in nodes if node.op == ops.Binary("add"))
    assert isinstance(made_by[residual.inputs[1]].op, ops.Dequantize)


def test_switching_pickling_and_saving_keep_everything(tmp_path):
    small = pickle.loads(pickle.dumps(quantized()))
    np.testing.assert_array_equal(y := small(UNSEEN), quantized()(UNSEEN))
    assert small.to("cpu").is_quantized
    small = pickle.loads(pickle.dumps(small.set_quantize(False)))
    assert not small.is_quantized and small.report == quantized().report
    assert_close([small(UNSEEN)], [load(model())(UNSEEN)])
    small.set_quantize(True).save(path := tmp_path / "small.onnx")
    onnx.checker.check_model(path, full_check=True)
    for graph in (small, bd.load(path)):
        assert (graph.metadata, graph.input_names, graph.output_names) == ({"classes": "a,b"}, ["x"], ["y"])
        assert error(graph(UNSEEN), y) < 1e-3
    assert error(peer_session(path).run(None, {"x": UNSEEN})[0], y) < 2e-3


def test_the_saved_fixture_still_loads():
    with np.load(FIXTURES / "int8.npz") as case:
        assert error(bd.load(FIXTURES / "int8.onnx")(case["x"]), case["y"]) < 2e-3


def test_the_form_of_the_data_and_the_thread_count_change_nothing():
    with bd.threads(2):
        others = [bd.quantize(load(model()), data) for data in (IMAGES, [{"x": IMAGES}, (IMAGES[:0],)])]
    for other in others:
        np.testing.assert_array_equal(other(UNSEEN), quantized()(UNSEEN))


@pytest.mark.parametrize(
    "middle",
    [
        "b = Relu(a)",
        "b = Clip(a, low, high)",
        "r = LeakyRelu(a); b = MaxPool<kernel_shape=[2,2]>(r)",
        "m = GlobalAveragePool(a); e = Conv(m, tiny); g = Sigmoid(e); b = Mul(g, a)",
        "r = Relu(a); d = Conv<group=2>(r, halves); y2 = Relu(d); b = Add(r, a)",
    ],
)
def test_channels_of_very_different_sizes_are_equalised(middle):
    first, second = filters(8, 3, 1, 1) * UNEVEN[:, None, None, None], filters(8, 8, 1, 1) / UNEVEN[:, None, None]
    others = {"low": 0.0, "high": 60.0, "tiny": filters(8, 8, 1, 1) / 9, "halves": filters(4, 4, 1, 1)}
    graph = load(make_model(f"a = Conv(x, u); {middle}; y = Conv(b, v)", x=IMAGES, u=first, v=second, **others)[0])
    small = bd.quantize(graph, [IMAGES], tolerance=np.inf)
    for name, y in graph.run({"x": UNSEEN}).items():
        assert error(small.run({"x": UNSEEN})[name], y) < 0.04


def test_a_rare_outlier_is_clipped():
    x = noise(64, 1, 256, 256)
    x[0, 0, 0, 0] = 100
    graph = load(make_model("y = Conv(x, w)", x=x, w=filters(4, 1, 1, 1))[0])
    assert error(bd.quantize(graph, x)(x[1:2]), graph(x[1:2])) < 0.8 * (105 / 255 / np.sqrt(12))


def test_bias_correction_and_compensation_beat_plain_rounding():
    weight = filters(64, 64) + 4 * np.eye(64, dtype=np.float32)  # the steps are coarse
    x = 1 + noise(1024, 2) @ noise(2, 64)
    graph = load(make_model("y = Gemm<transB=1>(x, w)", x=x, w=weight)[0])
    small, step = bd.quantize(graph, x), np.abs(weight).max(1, keepdims=True) / 127
    (layer,) = (node for node in small.net.nodes if isinstance(node.op, ops.Linear))
    rounded = small.run({"x": x}, [layer.inputs[1].name])[layer.inputs[1].name]
    ours = x @ (rounded - weight).T + layer.inputs[2].storage.array
    plain = x @ (np.rint(weight / step) * step - weight).T
    assert np.abs(ours.mean(0)).mean() < 0.2 * np.abs(plain.mean(0)).mean()
    assert ours.std(0).mean() < 0.5 * plain.std(0).mean()


def test_a_sensitive_layer_stays_in_float():
    """The second layer must take an offset away again, which drowns its input's signal."""
    body = "[first] a = Conv(x, u); b = Add(a, ramp); [second] c = Conv(b, v); r = Conv(ramp, v); d = Sub(c, r);"
    ramp = np.linspace(0, 500, 8 * 144, dtype=np.float32).reshape(1, 8, 12, 12)
    operands = {"u": filters(8, 3, 1, 1), "v": filters(8, 8, 1, 1), "ramp": ramp}
    graph = load(make_model(body + "[third] y = Conv(d, v)", x=IMAGES, **operands)[0])
    small = bd.quantize(graph, IMAGES)
    assert reasons(small) == {"second": "sensitive"} and error(small(UNSEEN), graph(UNSEEN)) < 0.05
    assert small.report.layers[1].effect > 0.1 > small.report.error
    assert not reasons(bd.quantize(graph, IMAGES, tolerance=np.inf))
    assert bd.quantize(graph, IMAGES, tolerance=0).report.float_share == 1
    assert reasons(bd.quantize(graph, IMAGES, keep_float=["first"]))["first"] == "requested"


def test_compiled_modules_and_channels_last_inputs():
    bd.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2), nn.Linear(11, 6))
    graph, x = bd.compile(net.eval(), input_formats="nhwc"), IMAGES.transpose(0, 2, 3, 1)
    small = bd.quantize(graph, [bd.tensor(x)])
    assert list(reasons(small).values()) == ["transposed"] and error(small(x), graph(x)) < 0.03
    again = bd.load(small.to_proto())
    assert error(again(np.ascontiguousarray(x)), small(x)) < 2e-3
    assert all(not isinstance(node.op, ops.Transpose) or node.name.startswith("input") for node in again.net.nodes)
    with pytest.raises(bd.Error, match="training mode"):
        bd.quantize(graph.train(), [x])


def test_several_inputs_decisions_and_shapes_that_depend_on_data():
    body = """a = Conv<strides=[2], dilations=[2], pads=[1,2]>(x, u); b = Mul(a, x2); c = Softmax<axis=1>(b);
    y = ArgMax<axis=1>(c); flat = Reshape(c, rows); kept = Compress<axis=0>(flat, some); [late] y2 = MatMul(kept, v)"""
    operands = {"u": filters(4, 3, 3), "v": filters(4, 2), "rows": [-1, 4], "some": [True, False, True]}
    made, feed = make_model(body, x=(6, 3, 20), x2=(1,), **operands)
    small = bd.quantize(graph := load(made), [tuple(feed.values())])
    assert reasons(small) == {"late": "shape depends on data"} and 0 < small.report.error < 0.03
    assert np.mean(small.run(feed)["y"] == graph.run(feed)["y"]) > 0.9


@pytest.mark.parametrize("data", [np.zeros_like(IMAGES), IMAGES[:1], IMAGES * 1e-12, IMAGES * 1e12])
def test_degenerate_data_gives_a_usable_graph(data):
    graph = load(model())
    assert error(bd.quantize(graph, [data])(data), graph(data)) <= 0.1


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ([], {}, "calibration data is empty"),
        ([IMAGES[:0]], {}, "calibration data is empty"),
        (None, {}, "iterable of batches"),
        ("photos/", {}, "iterable of batches"),
        ([IMAGES, IMAGES * np.nan], {}, "batch 1: it holds NaN or infinity"),
        ([np.sign(IMAGES) * 3e38], {}, "the input of 'inner' holds NaN or infinity"),
        ([(IMAGES, np.arange(16))], {}, r"batch 0: expected the inputs \['x'\]"),
        ([{"image": IMAGES}], {}, "expected the inputs"),
        ([IMAGES[:, :2]], {}, "expected 3 channels"),
        ([IMAGES], {"tolerance": -1}, "tolerance"),
        ([IMAGES], {"keep_float": ["nose"]}, "'nose', but the layers are"),
    ],
)
def test_bad_data_and_settings_are_named(data, keywords, message):
    with pytest.raises(bd.Error, match=message):
        bd.quantize(load(model()), data, **keywords)


def test_graphs_that_cannot_be_quantised_are_named():
    broken = make_model("[bad] y = Conv(x, w)", x=IMAGES, w=filters(2, 3, 1, 1) * np.nan)[0]
    for graph, message in [
        (quantized(), "quantised already"),
        (load(make_model("y = Relu(x)", x=IMAGES)[0]), "no convolution or linear layer"),
        (load(broken), "weights of 'bad' hold NaN"),
        (nn.ReLU(), "expected a bd.Graph"),
    ]:
        with pytest.raises(bd.Error, match=message):
            bd.quantize(graph, [IMAGES])


def test_progress_is_drawn_on_request(capsys):
    bd.quantize(load(model()), [IMAGES])
    assert not capsys.readouterr().err
    bd.quantize(load(model()), [IMAGES], progress=True)
    assert "calibrating" in capsys.readouterr().err


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "net.onnx")
    np.save("data.npy", IMAGES)
    np.savez("data.npz", IMAGES)
    Path("photos/inner").mkdir(parents=True)
    Path("none").mkdir()
    Path("photos/notes.txt").write_text("not an image")
    for index in range(5):
        Image.new("RGB", (20, 30), (255, 51, 10 * index)).save(f"photos/inner/{index}.png")


@pytest.mark.parametrize("data", ["data.npy", "data.npz"])
def test_the_command_takes_arrays(data, folder, capsys):
    assert main(["quantize", "net.onnx", data, "-o", "out.onnx"]) == 0
    assert "6 of 7 layers in int8" in capsys.readouterr().out
    assert error(bd.load("out.onnx")(UNSEEN), quantized()(UNSEEN)) < 1e-3


def test_the_command_prepares_photos_as_told(folder, monkeypatch):
    seen, checked = [], quantizer.checked_batches
    monkeypatch.setattr(quantizer, "checked_batches", lambda graph, data: seen.extend(data) or checked(graph, data))
    settings = ["--count", "2", "--size", "8x10", "--mean", "0.2", "--std", "0.5", "--bgr"]
    assert main(["quantize", "net.onnx", "photos", "-o", "out.onnx", *settings]) == 0
    assert [x.shape for x in seen] == [(1, 3, 8, 10)] * 2
    np.testing.assert_allclose(seen[1][0, :, 0, 0], (np.array([40, 51, 255]) / 255 - 0.2) / 0.5, atol=1e-6)
    assert bd.load("out.onnx")(seen[0]).shape == (1, 5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["none"], "no images in none"),
        (["missing.npy"], "missing.npy"),
        (["photos/notes.txt"], "neither a folder nor"),
        (["photos", "--std", "0"], "std above 0"),
        (["photos", "--crop", "2"], "crop above 0"),
        (["photos", "-o", "nowhere/out.onnx"], "folder does not exist"),
    ],
)
def test_the_command_names_what_is_wrong(words, message, folder, capsys):
    assert main(["quantize", "-o", "out.onnx", "net.onnx", *words]) == 1
    assert message in capsys.readouterr().err and not Path("out.onnx").exists()


if __name__ == "__main__":
    quantized().save(FIXTURES / "int8.onnx")
    np.savez(FIXTURES / "int8.npz", x=UNSEEN[:2], y=quantized()(UNSEEN[:2]))
