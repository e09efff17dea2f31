"""Files from ONNX Runtime's quantiser."""

import numpy as np
import onnx
import pytest
from onnx_extension_cases import CASES as EXTENSION_CASES
from onnx_extension_cases import build_case
from onnx_support import assert_matches_peer, load, make_model, noise, peer_session
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import blockdnn as bd
from blockdnn.engine import ops
from blockdnn.onnx.handlers import CONTRIBUTED

BODY = """
a = Conv<pads=[1,1,1,1]>(x, w0, b0); b = LeakyRelu(a); c = Conv<pads=[1,1,1,1], group=8>(b, w1); d = Add(b, c);
e = Sigmoid(d); f = Mul(d, e); g = Concat<axis=1>(f, b); h = MaxPool<kernel_shape=[2,2]>(g);
i = AveragePool<kernel_shape=[2,2], strides=[2,2]>(h); j = GlobalAveragePool(i); k = Flatten(j);
l = Gemm(k, w2, b2); m = Gemm<transB=1>(l, w3, b3); y = MatMul(m, w4); y2 = Softmax(y)
"""
SHAPES = {"w0": (8, 3, 3, 3), "w1": (8, 1, 3, 3), "w2": (16, 12), "w3": (10, 12), "w4": (10, 6)}
BIASES = {"b0": (8,), "b2": (12,), "b3": (10,)}
X = noise(8, 3, 9, 9)


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": X}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def source(tmp_path):
    model = make_model(BODY, 17, x=X, **{name: noise(*shape) / 4 for name, shape in (SHAPES | BIASES).items()})[0]
    onnx.save(onnx.shape_inference.infer_shapes(model), path := tmp_path / "float.onnx")
    return path


def assert_agrees(path):
    """To a step or two: a value that lies halfway may be rounded either way."""
    graph, expected = bd.load(path), peer_session(path).run(None, {"x": X})
    for each in (graph, bd.load(path, backend="reference"), bd.load(graph.to_proto())):
        for got, wanted in zip(each(X), expected, strict=True):
            assert np.abs(got - wanted).max() <= max(0.02 * np.ptp(wanted), 2 / 255)
            assert np.abs(got - wanted).mean() <= 0.002 * np.ptp(wanted) + 1e-3


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_static_files_agree(form, activations, per_channel, source, tmp_path):
    # With 7-bit weights, ONNX Runtime's sums cannot saturate on a CPU without VNNI.
    settings = {"quant_format": form, "activation_type": activations, "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static(source, path := tmp_path / "int8.onnx", Reader(), **settings)
    assert_agrees(path)
    if form == QuantFormat.QOperator:
        written = {node.op_type for node in onnx.load(path).graph.node}
        compared_elsewhere = {node.op_type for case in EXTENSION_CASES for node in build_case(case)[0].graph.node}
        assert written >= {*CONTRIBUTED.keys() - compared_elsewhere, "QLinearConv", "QLinearMatMul"}
    nodes = bd.load(path).net.nodes
    made_by = {node.outputs[0]: node for node in nodes}
    weights = [made_by[node.inputs[1]] for node in nodes if isinstance(node.op, ops.Conv | ops.Linear | ops.MatMul)]
    assert len(weights) == 5 and all(isinstance(x.op, ops.Dequantize) and x.inputs[0].storage for x in weights)


def test_dynamic_files_agree(source, tmp_path):
    quantization.quantize_dynamic(source, path := tmp_path / "dynamic.onnx", weight_type=QuantType.QUInt8)
    written = {node.op_type for node in onnx.load(path).graph.node}
    assert written >= {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"}
    assert_agrees(path)


@pytest.mark.parametrize("x", [np.zeros(5, np.float32), np.abs(noise(5)), -np.abs(noise(5))])
def test_a_dynamic_range_always_holds_zero(x):
    model, feed = make_model("y, y1, y2 = DynamicQuantizeLinear(x)", x=x)
    assert_matches_peer(model, feed)


def test_other_operators_of_the_domain_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"com\.microsoft\.Relu"):
        load(make_model("y = com.microsoft.Relu(x)", x=X)[0])
