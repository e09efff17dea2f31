"""Winograd must not change an output by more than the rounding error of the values that the output depends on."""

import numpy as np
import pytest
from graph_support import Sketch

from blockdnn.engine import ops
from blockdnn.engine.cpu import winograd
from blockdnn.engine.ops.backward import ConvWeightGradient

TRANSFORMS = [(*window, pairs) for window, choices in winograd.PAIRS.items() for pairs in choices]


@pytest.fixture(params=TRANSFORMS, ids=str)
def conv(request, monkeypatch):
    """A Conv with "same" padding that runs on each Winograd transform in turn, and its kernel size."""
    kernel_size, stride, pairs = request.param
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: pairs)
    return ops.Conv(ops.Window((stride, stride), (), ((kernel_size // 2,) * 2,) * 2)), kernel_size


@pytest.fixture(params=["transformed", "on the fly", "run-time weights"])
def add_weights(request, monkeypatch):
    """A function of a builder and an array, for each way in which weights reach the kernel."""
    monkeypatch.setattr(winograd, "MOST_TRANSFORMED_BYTES", 0 if request.param == "on the fly" else 1 << 30)
    return lambda builder, array: builder.input(array) if request.param == "run-time weights" else array


def add_blocked_input(builder, array):
    return builder.add(ops.MaxPool((1, 1)), builder.input(array))


def run_winograd(builder, y):
    """Return the value of `y`, which must come from Winograd and have the same bits on any thread count."""
    assert any("winograd" in algorithm for algorithm in builder.check(y, tolerance=5e-5))
    return builder.graph(y)(*builder.inputs.values())


def corrupt_image(x, defect):
    if defect == "hole":
        x[:, :, 5:19, 7:21] = 0
    elif defect == "no-data region":
        x[:, :, :11, 9:] = -1e20
    else:
        x[0, 1, 13, 14] = defect
    return x


def assert_error_is_local(actual, expected):
    """Each pixel is accurate relative to its own largest channel, so zeros are exact."""
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    actual, expected = np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
    assert (np.abs(actual - expected) <= 2e-3 * np.abs(expected).max(1, keepdims=True)).all()


DEFECTS = ["hole", "no-data region", 1e7, np.inf, np.nan]


@pytest.mark.parametrize("defect", DEFECTS)
def test_forward_error_is_local(conv, add_weights, defect):
    (op, kernel_size), builder = conv, Sketch(0)
    x = add_blocked_input(builder, corrupt_image(builder.random(2, 19, 23, 26), defect))
    y = builder.add(op, x, add_weights(builder, builder.random(35, 19, kernel_size, kernel_size, scale=0.1)))
    assert_error_is_local(run_winograd(builder, y), builder.exact[y])


@pytest.mark.parametrize("defect", DEFECTS)
@pytest.mark.parametrize(("kernel_size", "stride"), [(7, 2), (5, 1)])
def test_stem_error_is_local(kernel_size, stride, defect):
    builder = Sketch(0)
    x = builder.input(corrupt_image(builder.random(2, 3, 45, 50), defect))
    y = builder.conv(x, 20, kernel_size, stride, bias=False)
    assert_error_is_local(run_winograd(builder, y), builder.exact[y])


def test_recomputed_outputs_get_the_epilogue_and_pooling(monkeypatch):
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: 2)
    builder = Sketch(0)
    y = builder.conv(add_blocked_input(builder, corrupt_image(builder.random(1, 19, 24, 26), "hole")), 35, 3)
    y = builder.add(ops.Unary("silu"), builder.add(ops.Binary("add"), y, builder.blocked_input(1, 35, 24, 26)))
    algorithms = builder.check(builder.add(ops.MaxPool((2, 2), ops.Window((2, 2))), y))
    assert "winograd F(4,3) + max pool" in algorithms


@pytest.mark.parametrize("defect", DEFECTS)
def test_input_gradient_error_is_local(defect, monkeypatch):
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: 2)
    builder = Sketch(0)
    dy = add_blocked_input(builder, corrupt_image(builder.random(1, 19, 23, 26), defect))
    op = ops.ConvTranspose(ops.Window(pads=((1, 1), (1, 1))))
    dx = builder.add(op, dy, builder.input(builder.random(19, 35, 3, 3)))
    assert_error_is_local(run_winograd(builder, dx), builder.exact[dx])


def test_cropped_input_does_not_reach_a_transposed_convolution():
    builder = Sketch(0)
    x = builder.random(1, 64, 27, 27)
    x[:, :, -1] = 1e20
    op = ops.ConvTranspose(ops.Window(pads=((1, 3), (1, 1))))
    builder.check(builder.add(op, add_blocked_input(builder, x), builder.random(64, 64, 3, 3)))


def add_masked_weight_gradient(builder, op, kernel_size, channel_count, defect):
    """The loss ignores every output whose window reads the defect."""
    x = builder.random(2, channel_count, 36, 40)
    x[:, :, 12:14, 12:14] = defect
    stride = op.window.strides[0]
    dy = builder.random(2, 21, 36 // stride, 40 // stride)
    masked = slice(-(-(12 - kernel_size // 2) // stride), (13 + kernel_size // 2) // stride + 1)
    dy[:, :, masked, masked] = 0
    gradient = ConvWeightGradient(op, (kernel_size, kernel_size))
    return builder.add(gradient, add_blocked_input(builder, x), add_blocked_input(builder, dy))


@pytest.mark.parametrize("defect", [1e7, -3e38, np.nan])
def test_weight_gradient_ignores_masked_outliers(conv, defect):
    builder = Sketch(0)
    run_winograd(builder, add_masked_weight_gradient(builder, *conv, 19, defect))


def test_stem_weight_gradient_ignores_masked_outliers():
    builder, op = Sketch(0), ops.Conv(ops.Window((2, 2), (), ((3, 3), (3, 3))))
    run_winograd(builder, add_masked_weight_gradient(builder, op, 7, 3, 1e12))


def test_integer_weights_count_exactly(conv, add_weights):
    (op, kernel_size), builder = conv, Sketch(0)
    mask = add_blocked_input(builder, np.float32(builder.random(1, 19, 23, 26) > 0))
    weights = np.rint(builder.random(35, 19, kernel_size, kernel_size))
    builder.check(builder.add(op, mask, add_weights(builder, weights)), tolerance=0)


@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_stem_weights_count_exactly(is_constant):
    builder = Sketch(0)
    mask, weights = np.float32(builder.random(1, 3, 45, 50) > 0), np.ones((8, 3, 7, 7), np.float32)
    op = ops.Conv(ops.Window((2, 2), (), ((3, 3), (3, 3))))
    builder.check(builder.add(op, builder.input(mask), weights if is_constant else builder.input(weights)), tolerance=0)
