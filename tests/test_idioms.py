"""Exporters' spellings become single operators, and lookalikes are left alone."""

import numpy as np
import pytest
from onnx_support import assert_close, assert_matches_peer, load, make_model, noise

import blockdnn as bd
from blockdnn.engine.passes.idioms import rewrite_idioms

X = noise(2, 6, 5, 6) * 3
CONSTANTS = {
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": [3.0], "six": 6.0, "sixth": 0.166667, "eps": 1e-3},
    **{"root2": 2**0.5, "cubic": 0.044715, "slope": 0.7978846, "deep_three": np.full((1,) * 5, 3, "f")},
    **{"w": (6, 6, 3, 3), "matrix": (6, 6), "row": (6,), "channels": (6, 1, 1), "ones": [1.0] * 3, "zeros": [0.0] * 3},
    **{"point": (6, 6, 1, 1), "narrow": (6, 2, 1, 1), "flat": (6, 6, 1, 3), "variances": np.arange(1, 7, dtype="f")},
    **{"last": [-1], "second": [1], "image": [1, 2], "groups": [0, 3, -1], "widening": (12, 6, 1, 1)},
    **{"border": [0, 0, 1, 0, 0, 0, 2, 1], "crop": [0, 0, -1, 0, 0, 0, 0, 0], "nhwc_border": [0, 1, 0, 0, 0, 2, 1, 0]},
}
GATE = "a = Add(x, three); g = Clip(a, zero, six)"
EXCITED = "p = GlobalAveragePool(x); g = Sigmoid(p); m = Mul(g, x)"
HALVED = "p = Add(g, one); m = Mul(x, p); y = Mul(m, half)"
STANDARDIZED = """m = ReduceMean(c, {0}); d = Sub(c, m); q = Pow(d, two); v = ReduceMean(q, {0}); e = Add(v, eps)
    r = Sqrt(e); n = Div(d, r); s = Mul(n, row); y = Add(s, row)"""
GROUPED = """c = Conv(x, w); g = Reshape(c, groups); n = InstanceNormalization(g, {}, zeros); s = Shape(c)
    r = Reshape(n, s); m = Mul(r, {}); y = Add(m, channels)"""
WIDE, NORM = "a = Conv<pads=[1,1,1,1]>(x, w, row)", "BatchNormalization({}, row, variances, row, variances)"
LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
CASES = [
    ("g = Sigmoid(x); y = Mul(g, x)", "Silu"),
    ("a = Mul(x, one); g = Sigmoid(a); y = Mul(x, g)", "Silu"),
    ("a = Mul(x, two); g = Sigmoid(a); y = Mul(x, g)", "Affine Sigmoid Mul"),
    ("a = Mul(x, two); b = Add(a, three); y = Mul(b, half)", "Affine Affine"),
    ("p = Mul(x, x); g = Sigmoid(p); y = Mul(p, g)", "Mul Silu"),
    ("g = Sigmoid(x); y = Mul(g, x); y1 = Neg(g)", "Sigmoid Silu Neg"),
    ("g = HardSigmoid(x); y = Mul(x, g)", "HardSwish"),
    ("c = Conv(x, widening); y = GlobalAveragePool(c)", "GlobalPool Conv"),
    ("c = Conv(x, widening); y = GlobalMaxPool(c)", "Conv GlobalPool"),
    ("c = Conv<strides=[2,2]>(x, widening); y = GlobalAveragePool(c)", "Conv GlobalPool"),
    ("c = Conv<pads=[0,0,1,0]>(x, widening); y = GlobalAveragePool(c)", "Conv GlobalPool"),
    (f"{EXCITED}; y = Add(x, m)", "GlobalPool Sigmoid Affine Mul"),
    (f"{EXCITED}; y = Add(x, m); y1 = Neg(m)", "GlobalPool Sigmoid Mul Add Neg"),
    (f"{GATE}; m = Mul(x, g); y = Div(m, six)", "HardSwish"),
    (f"{GATE}; m = Mul(g, sixth); y = Mul(m, x)", "HardSwish"),
    (f"{GATE}; m = Div(x, six); y = Mul(g, m)", "HardSwish"),
    (f"{GATE}; y = Div(g, six)", "HardSigmoid"),
    (f"{GATE}; y = Div(g, two)", "Affine Clip Div"),
    ("a = Add(x, deep_three); g = Clip(a, zero, six); m = Mul(x, g); y = Div(m, six)", "Add Clip Mul Div"),
    (f"a = Div(x, root2); g = Erf(a); {HALVED}", "Gelu"),
    (f"a = Div(x, two); g = Erf(a); {HALVED}", "Div Erf Affine Mul Affine"),
    (f"c = Pow(x, three); k = Mul(cubic, c); s = Add(x, k); a = Mul(s, slope); g = Tanh(a); {HALVED}", "GeluTanh"),
    (
        f"q = Mul(x, x); c = Mul(x, q); k = Mul(cubic, c); s = Add(x, k); a = Mul(slope, s); g = Tanh(a); {HALVED}",
        "GeluTanh",
    ),
    ("s = Softplus(x); g = Tanh(s); y = Mul(x, g)", "Mish"),
    ("y = Pow(x, two)", "Mul"),
    (f"{WIDE}; b = Conv(x, point, row); y = Add(b, a)", "Conv"),
    (f"{WIDE}; b = {NORM.format('x')}; c = Add(zero, b); d = {NORM.format('a')}; y = Add(c, d)", "Conv"),
    (f"a = Conv<group=3>(x, narrow); b = {NORM.format('x')}; y = Add(a, b)", "Conv"),
    (
        "a = Conv<pads=[2,1,2,0], strides=[2,2], dilations=[2,1]>(x, w);"
        "b = Conv<pads=[0,1,0,0], strides=[2,2]>(x, flat); y = Add(a, b)",
        "Conv",
    ),
    ("a = Conv<pads=[3,1,1,1], dilations=[2,1]>(x, w); b = Conv(x, point); y = Add(a, b)", "Conv Conv Add"),
    (f"{WIDE}; n = Neg(x); b = Conv(n, point); y = Add(a, b)", "Conv Neg Conv Add"),
    (f"{WIDE}; y1 = Conv(x, point); y = Add(a, y1)", "Conv Conv Add"),
    (f"{WIDE}; b = Conv<group=3>(x, narrow); y = Add(a, b)", "Conv Conv Add"),
    ("y = Max(zero, x)", "Relu"),
    ("a = Min(x, six); y = Max(a, zero)", "Clip"),
    ("a = Min(x, zero); y = Max(a, six)", "Clip Clip"),
    ("y = PRelu(x, half)", "LeakyRelu"),
    ("m = MatMul(x, matrix); y = Add(row, m)", "Linear"),
    ("m = MatMul(x, matrix); y = Add(m, channels)", "Linear Add"),
    ("y = MatMul(x, matrix); y1 = Add(y, row)", "Linear Add"),
    ("c = MatMul(x, matrix);" + STANDARDIZED.format("last"), "Linear LayerNorm"),
    ("c = Neg(x);" + STANDARDIZED.format("last"), "Neg LayerNorm Mul Add"),  # the last axis might be 1, and broadcast
    ("c = Neg(x);" + STANDARDIZED.format("second"), "Neg ReduceMean Sub Mul ReduceMean Affine Sqrt Div Mul Add"),
    (GROUPED.format("ones", "channels"), "Conv GroupNorm"),
    (GROUPED.format("zeros", "channels"), "Conv Reshape InstanceNorm ShapeOf Reshape Mul Add"),
    ("p = Pad(x, border); y = Conv<pads=[1,1,0,0], strides=[2,2]>(p, w)", "Conv"),
    ("p = Pad(x, border, one); y = Conv(p, w)", "Pad Conv"),
    ("p = Pad(x, crop); y = Conv(p, w)", "Pad Conv"),
    ('p = Pad<mode="edge">(x, border); y = Conv(p, w)', "Pad Conv"),
    ('p = Pad(x, border); y = Conv<auto_pad="SAME_UPPER">(p, w)', "Pad Conv"),
    ("p = Pad(x, border); y = AveragePool<kernel_shape=[3,3]>(p)", "AveragePool"),
    ("p = Pad(x, border); y = AveragePool<kernel_shape=[2,2]>(p)", "Pad AveragePool"),
    ("p = Pad(x, border); y = AveragePool<kernel_shape=[4,4], pads=[1,1,1,1]>(p)", "Pad AveragePool"),
    (f"t = {LAST}(x); y = {FIRST}(t)", ""),
    (f"t = {LAST}(x); y = {LAST}(t)", "Transpose"),
    (  # as from TensorFlow
        f"""a = {FIRST}(x); c = Conv(a, w); d = {LAST}(c); b = Add(d, row); g = Sigmoid(b); s = Mul(b, g)
        p = Pad(s, nhwc_border); e = {FIRST}(p); f = Conv(e, w); h = {LAST}(f); m = ReduceMean(h, image)
        k = Mul(h, m); j = Concat<axis=-1>(k, h); y = ReduceMax<keepdims=0>(j, image)""",
        "Transpose Conv Add Silu Conv ReduceMean Mul Concat ReduceMax",
    ),
]


def live_labels(net):
    needed, labels = {port.value for port in net.outputs}, []
    for node in reversed(net.nodes):
        if needed & set(node.outputs):
            needed.update(node.inputs)
            labels.insert(0, node.op.label)
    return " ".join(labels)


@pytest.mark.parametrize(("body", "labels"), CASES)
def test_rewriting_keeps_the_result(body, labels):
    model, feed = make_model(body, x=X, **CONSTANTS)
    original = load(model, backend="reference")
    rewritten = rewrite_idioms(original.net)
    assert live_labels(rewritten) == labels
    results = bd.Graph.from_net(rewritten, backend="reference").run(feed)
    assert_close(results.values(), original.run(feed).values(), 1e-5)
    assert_matches_peer(model, feed)
