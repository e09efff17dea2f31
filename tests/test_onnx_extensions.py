"""ONNX Runtime's own operators, old opsets, the less common standard operators, and unusual files."""

import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_extension_cases import CASES, PROJECTION, build_case, define_case
from onnx_support import assert_close, load, make_model, noise, peer_session
from test_onnx_damage import damage

import blockdnn as bd


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:60])
def test_loaded_and_saved_models_match_onnxruntime(case):
    model, feed = build_case(case)
    expected, graph = peer_session(model).run(None, feed), load(model)
    actual = list(graph.run(feed).values())
    assert_close(actual, expected, case[2])
    assert_close(load(model, backend="reference").run(feed).values(), actual)
    saved = graph.to_proto()
    onnx.checker.check_model(saved)
    assert_close(peer_session(saved).run(None, feed), actual)


def run_mutants(seeds):
    """Return the number of mutants that ran. Any exception but `bd.Error` propagates."""
    run_count = 0
    for seed in seeds:
        rng = random.Random(seed)
        model, feed = build_case(rng.choice(CASES))
        for _ in range(rng.randint(1, 2)):
            damage(rng, model, feed)
        with suppress(bd.Error):
            load(model).run(feed)
            run_count += 1
    return run_count


def test_mutants_run_or_are_refused(monkeypatch):
    monkeypatch.setattr("blockdnn.engine.memory.available_memory", lambda: 2**27)
    assert 60 < run_mutants(range(600)) < 540


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.GroupQueryAttention(x)", "com.microsoft.GroupQueryAttention"),
        ("y, y1 = ms.Attention<num_heads=2>(x, w, b)", "key-value caches"),
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, w, b)", "rotary"),
        ("y = ms.MultiHeadAttention<num_heads=2>(x)", "packed operands"),
        ('y = ms.FusedGemm<activation="Neg">(x, w)', "activation 'Neg'"),
        ('y = ms.FusedConv<activation="Clip">(x, w)', "needs 2 activation_params"),
        ("y = ms.MatMulNBits<K=8, N=8, bits=3, block_size=16>(x, w, b)", "bits must be 2, 4 or 8, got 3"),
    ],
)
def test_errors_name_the_cause(body, message):
    with pytest.raises(bd.Error, match=message):
        load(build_case(define_case(body, **PROJECTION))[0])


def test_opset_6_broadcasts_from_an_axis():
    x, vector = noise(2, 3, 3, 3), noise(3)
    body = (
        "y = Add<broadcast=1, axis=1>(x, v); y1 = Mul<broadcast=1>(x, v); d = Dropout<is_test=1>(x); y2 = PRelu(d, v)"
    )
    model, feed = make_model(body, 6, x=x, v=vector)
    expected = [x + vector[:, None, None], x * vector, np.where(x < 0, x * vector[:, None, None], x)]
    assert_close(load(model).run(feed).values(), expected)
    assert_close(peer_session(load(model).to_proto()).run(None, feed), expected)
    with pytest.raises(bd.Error, match="is_test=0"):
        load(make_model("y = Dropout<is_test=0>(x)", 6, x=x)[0])


@pytest.mark.parametrize(("element_type", "lowest"), [(TensorProto.INT4, -8), (TensorProto.UINT4, 0)])
@pytest.mark.parametrize("is_raw", [False, True])
def test_four_bit_weights_are_dequantized(element_type, lowest, is_raw):
    def build_model(body):
        model, feed = make_model(body, 21, x=(2, 7), s=(2, 3))
        for name, shape in (("q", (7, 3)), ("z", (2, 3))):
            tensor = helper.make_tensor(name, element_type, shape, np.arange(np.prod(shape)) * 5 % 16 + lowest)
            raw = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), name)
            model.graph.initializer.append(raw if is_raw else tensor)
        return model, feed

    model, feed = build_model("w = DequantizeLinear<axis=0, block_size=4>(q, s, z); y = MatMul(x, w)")
    expected = peer_session(model).run(None, feed)
    assert_close(load(model).run(feed).values(), expected)
    assert_close(peer_session(load(model).to_proto()).run(None, feed), expected)
    with pytest.raises(bd.Error, match="4-bit tensor 'z'"):
        load(build_model("y = QuantizeLinear(x, s, z)")[0])


def test_empty_shape_is_unknown_unless_another_input_has_axes():
    x = noise(2, 3)
    np.testing.assert_array_equal(load(make_model("y = Relu(x)", x=0.0)[0])(x), x.clip(0))
    with pytest.raises(bd.Error, match=r"expected shape \(\)"):
        load(make_model("y = Add(x, xs)", x=x, xs=0.0)[0])(x, x)


def test_ir_version_may_be_the_last_field():
    model, feed = make_model("y = Neg(x)", x=(3,))
    model.ClearField("ir_version")
    data = model.SerializeToString() + onnx.ModelProto(ir_version=10).SerializeToString()
    np.testing.assert_array_equal(bd.load(data)(feed["x"]), -feed["x"])


def test_external_length_of_zero_means_the_whole_tensor(tmp_path):
    weight = noise(3, seed=1)
    model, feed = make_model("y = Add(x, w)", x=(3,), w=weight)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin", length=0)
    model.graph.initializer[0].ClearField("raw_data")
    weight.tofile(tmp_path / "weights.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(bd.load(tmp_path / "model.onnx")(feed["x"]), feed["x"] + weight)
