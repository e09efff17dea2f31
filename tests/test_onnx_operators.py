"""Operators against known values and against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_cases import CASES
from onnx_extension_cases import CASES as EXTENSION_CASES
from onnx_extension_cases import build_case
from onnx_support import assert_close, assert_matches_peer, load, make_model, noise, run

from blockdnn.onnx.handlers import EXPERIMENTAL, HANDLERS

AVERAGE = "AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1"
HALVING = "kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1"
LINEAR = 'Resize<mode="linear", coordinate_transformation_mode='


@pytest.mark.parametrize(
    ("row", "operation", "expected"),
    [
        ([2, 4, 6, 8], f"{AVERAGE}, count_include_pad=1>(x)", [2, 6, 4]),
        ([2, 4, 6, 8], f"{AVERAGE}>(x)", [3, 6, 8]),
        ([1, 2, 3, 4, 5], f"MaxPool<{HALVING}>(x)", [1, 3, 5]),
        ([1, 2, 3, 4, 5], f"AveragePool<{HALVING}>(x)", [1, 2.5, 4.5]),
        ([5, 1, 2, 7, 3, 0], "MaxPool<kernel_shape=[2], dilations=[2]>(x)", [5, 7, 3, 7]),
        ([1, 2, 3, 4, 5, 6], 'Conv<dilations=[3], auto_pad="SAME_UPPER">(x, two)', [3, 5, 7, 9, 4, 5]),
        ([1, 2, 3, 4, 5, 6], 'Conv<dilations=[3], auto_pad="SAME_LOWER">(x, two)', [2, 3, 5, 7, 9, 4]),
        ([1, 2, 3], 'ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, three)', [1, 1, 3, 2, 5, 3]),
        ([1, 2, 3], "ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(x, three)", [1, 3, 2, 5, 3, 3]),
        ([0, 4], f'{LINEAR}"half_pixel">(x, , , four)', [0, 1, 3, 4]),
        ([0, 4], f'{LINEAR}"align_corners">(x, , , four)', [0, 4 / 3, 8 / 3, 4]),
        ([0, 4], f'{LINEAR}"asymmetric">(x, , , four)', [0, 2, 4, 4]),
        ([1e-10, 1], "Expm1(x)", [1e-10, np.e - 1]),
        ([0, 1], "GeGLU(x, x)", [0, 0.8413447]),
        ([0, 2], "SwiGLU<alpha=0.5>(x, x)", [0, 4 / (1 + np.exp(-1))]),
        ([1e-10, 1], "Log1p(x)", [1e-10, np.log(2)]),
    ],
)
def test_known_values(row, operation, expected):
    y = run(f"y = {operation}", x=np.float32([[row]]), two=[[[1.0] * 2]], three=[[[1.0] * 3]], four=[1, 1, 4])
    np.testing.assert_allclose(y, [[expected]], rtol=1e-6)


@pytest.mark.parametrize(("body", "operands", "opset"), CASES, ids=[body[:90] for body, _, _ in CASES])
def test_matches_onnx_runtime(body, operands, opset):
    assert_matches_peer(*make_model(body, opset, **operands))


def test_comparisons_cover_every_operator():
    used = {node.op_type for body, operands, _ in CASES for node in make_model(body, **operands)[0].graph.node}
    used |= {node.op_type for case in EXTENSION_CASES for node in build_case(case)[0].graph.node}
    assert EXPERIMENTAL.keys() <= used
    assert HANDLERS.keys() - used == {
        "Expm1",
        "Log1p",
        "GeGLU",
        "SwiGLU",
    }  # newer than ONNX Runtime; see test_known_values


@pytest.mark.parametrize(
    "operation",
    [
        "Conv(x, w)",
        "ConvTranspose(x, w)",
        "MaxPool<kernel_shape=[2,2]>(x)",
        "GlobalAveragePool(x)",
        "Resize(x, , s)",
        "Softmax(x)",
        "InstanceNormalization(x, v, v)",
        "Reshape(x, flat)",
        "Pad(x, pads)",
        "Flatten(x)",
    ],
)
def test_empty_batch(operation):
    model, feed = make_model(
        f"y = {operation}", x=(1, 3, 4, 4), w=(3, 3, 2, 2), s=[1, 1, 2.0, 2], v=(3,), flat=[0, -1], pads=[0, 1] * 4
    )
    graph = load(model)
    assert graph(feed["x"][:0]).shape == (0, *graph(feed["x"]).shape[1:])


def test_shape_arithmetic_at_any_batch():
    shuffle = """
        s = Shape(x); n = Gather(s, zero); c = Gather(s, one); half = Div(c, two); image = Slice(s, two, four)
        apart = Concat<axis=0>(n, two, half, image); g = Reshape(x, apart); t = Transpose<perm=[0,2,1,3,4]>(g)
        shuffled = Reshape(t, s); flat = Concat<axis=0>(n, rest); y = Reshape(shuffled, flat)
    """
    graph = load(make_model(shuffle, x=(1, 6, 2, 2), zero=[0], one=[1], two=[2], four=[4], rest=[-1])[0])
    for x in (noise(1, 6, 2, 2), noise(3, 6, 5, 1), noise(2, 6, 2, 2)):
        np.testing.assert_array_equal(graph(x), x[:, [0, 3, 1, 4, 2, 5]].reshape(len(x), -1))


def test_one_network_at_every_opset():
    constants = {"w": (8, 3, 3, 3), "fc": (4, 8), "s": [1, 1, 2.0, 2], "low": 0.0, "high": 1.0, "image": [2, 3]}
    answers = []
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        clip = "Clip<min=0.0, max=1.0>(c)" if opset < 11 else "Clip(c, low, high)"
        resize = {
            7: "Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(r)",
            9: "Upsample(r, s)",
            10: "Resize(r, s)",
            11: "Resize(r, , s)",
        }
        mean = "ReduceMean<axes=[2,3]>(u)" if opset < 18 else "ReduceMean(u, image)"
        squeeze = "Squeeze<axes=[2,3]>(m)" if opset < 13 else "Squeeze(m, image)"
        body = f"c = Conv(x, w); r = {clip}; u = {resize[max(since for since in resize if since <= opset)]}; m = {mean}"
        answers.append(
            run(f"{body}; f = {squeeze}; g = Gemm<transB=1>(f, fc); y = Softmax(g)", opset, x=(2, 3, 7, 9), **constants)
        )
    assert all(np.array_equal(answer, answers[0]) for answer in answers)


def test_nested_if_follows_the_input_shape():
    body = """
        s = Size(x); big = Greater(s, four); odd = Mod(s, two); even = Equal(odd, zero)
        y = If<then_branch = a () => (p) {
                   p = If<then_branch = c () => (q) { q = Neg(x) }, else_branch = d () => (r) { r = Add(x, x) }>(even)
               }, else_branch = b () => (x) {}>(big)
    """
    graph = load(make_model(body, x=(1,), four=4, two=2, zero=0)[0])
    for size, factor in ((3, 1), (6, -1), (7, 2), (3, 1)):
        np.testing.assert_array_equal(graph(noise(size)), factor * noise(size))


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        main (float[N] x) => (float[N] y) { t = local.Twice<slope=0.5>(x)  y = local.Leak(t) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "local", opset_import: ["local": 1]>
        Twice <slope> (x) => (y) { t = local.Leak<slope: float = @slope>(x)  y = local.Leak<slope: float = @slope>(t) }
    """)
    assert load(model)([-16, 3]).tolist() == [-1, 3]


def test_batch_statistics_standardise_weights_only():
    body = """r = Reshape({}, rows)
        n, y1, y2 = BatchNormalization<training_mode=1, momentum=0.7>(r, gain, bias, bias, gain)
        k = Reshape(n, kernel); y = Conv(x, k)"""
    operands = {
        "x": (4, 3, 3, 3),
        "w": (4, 3, 3, 3),
        "rows": [1, 4, -1],
        "kernel": [4, 3, 3, 3],
        "gain": (4,),
        "bias": (4,),
    }
    model, feed = make_model(body.format("w"), **operands)
    expected = ReferenceEvaluator(model).run(None, feed)
    graph = load(model)
    for copy in (graph, load(graph.to_proto())):
        assert_close(copy.run(feed).values(), expected)
    model, feed = make_model(body.format("x"), **operands)
    assert_close(load(model).run(feed).values(), ReferenceEvaluator(model).run(None, feed))
