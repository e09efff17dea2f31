"""Saved models give the graph's result in ONNX Runtime, also where it supports only a part of an operator."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import assert_close, load, make_model, noise
from saving_support import assert_round_trip

import blockdnn as bd
from blockdnn import nn
from blockdnn.engine import ops
from blockdnn.nn import functional as F
from blockdnn.onnx import backend

IMAGES, WEIGHT, BIAS = noise(2, 4, 9, 10), noise(4, 4, 3, 2), noise(4)


def assert_portable(function, x, is_static):
    with bd.Graph() as graph:
        y = function(bd.input("x", x.shape if is_static else (None, x.shape[1], *[None] * (x.ndim - 2))))
        graph.output(*(y if isinstance(y, tuple | list) else [y]))
    model = assert_round_trip(graph, x, exact=False)
    options = onnxruntime.SessionOptions()  # with its graph optimisations, which merge Pad nodes into windows
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert_close(session.run(None, {"x": x}), graph.run({"x": x}).values())


WINDOWS = {
    "dilated same": ops.Window((1, 1), (2, 3), padding_mode="same_upper"),
    "strided dilated same": ops.Window((2, 3), (2, 1), padding_mode="same_lower"),
    "same with stride over kernel": ops.Window((5, 3), padding_mode="same_upper"),
    "padding over kernel": ops.Window((1, 2), (3, 3), ((3, 3), (2, 2))),
    "padding over kernel in ceil mode": ops.Window((3, 2), (3, 3), ((3, 1), (2, 3)), ceil_mode=True),
    "dropped last window": ops.Window((4, 3), (), ((1, 1), (1, 1)), ceil_mode=True),
    "dropped last window on one axis": ops.Window((2, 5), (), ((1, 0), (0, 1)), ceil_mode=True),
}


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name, is_static):
    window = WINDOWS[name]
    nodes = [[ops.MaxPool((3, 2), window)], *([ops.AveragePool((3, 2), window, flag)] for flag in (False, True))]
    if not window.ceil_mode:
        nodes += [[ops.Conv(window), WEIGHT, BIAS], [ops.ConvTranspose(window, 1, (window.strides[0] - 1, 0)), WEIGHT]]
    if is_static and not name.startswith(("padding", "dilated", "strided")):
        nodes.append([ops.MaxPoolWithIndices((3, 2), window)])
    for op, *operands in nodes:
        assert_portable(lambda x: bd.get_default_graph().add_node(op, [x, *operands]), IMAGES, is_static)  # noqa: B023


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (nn.Conv2d(4, 4, (3, 4), padding="same", dilation=2), IMAGES.shape),
        (nn.Conv1d(4, 4, 2, padding="same", dilation=3), (2, 4, 7)),
        (nn.ConvTranspose2d(4, 3, 3, 1, (2, 0), 2, dilation=3), IMAGES.shape),
        (nn.ConvTranspose2d(4, 3, 3, 2, 2, (2, 1), bias=False, dilation=3), IMAGES.shape),
        (nn.LocalResponseNorm(2, 0.5), IMAGES.shape),
        (nn.LocalResponseNorm(3, 0.5), (2, 4, 7)),
        (nn.LocalResponseNorm(4, 0.5, -1), (2, 5, 3, 2, 3)),
        (lambda x: F.local_response_norm(x, 3, 0), IMAGES.shape),
        (lambda x: bd.where(x > 0, x > 1, x < -1), (3, 9)),
    ],
)
def test_layers(function, shape, is_static):
    assert_portable(function, noise(*shape), is_static)


def test_indices_that_a_pad_node_would_shift_are_refused():
    body = "y, y1 = MaxPool<kernel_shape=[2], dilations=[3], pads=[2,2]>(x)"
    with pytest.raises(bd.Error, match=r"smaller than kernel=\(2,\)"):
        load(make_model(body, x=(1, 1, 8))[0]).to_proto()


def test_duplicate_outputs_keep_their_positions():
    model, feed = make_model("y = Relu(x); y1 = Neg(x)", x=[-1.0, 2.0])
    model.graph.output.insert(0, onnx.ValueInfoProto(name="y"))
    for source in (model, load(model).to_proto()):
        assert load(source).output_names == ["y", "y", "y1"]
        for results in (load(source)(feed["x"]), backend.run_model(source, feed)):
            np.testing.assert_array_equal(results, [[0, 2], [0, 2], [1, -2]])


def test_unknown_opset_is_refused():
    with pytest.raises(bd.Error, match="opset 99 is newer than"):
        load(make_model("y = Relu(x)", 99, x=(2,))[0])
