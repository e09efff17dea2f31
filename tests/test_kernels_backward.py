"""The kernels of training and of recurrent layers against float64, over seeded random geometry."""

import numpy as np
import pytest
from graph_support import Sketch, assert_native
from test_kernels import CHANNELS, TRANSFORMS, grouping, image, s, window  # noqa: F401

from blockdnn.engine import ops
from blockdnn.engine.cpu import winograd
from blockdnn.engine.cpu.elementwise import LEAST_CHAINED_FLOATS
from blockdnn.engine.ops.backward import FROM_RESULT, SLOPES

# ruff: noqa: F811


def result_shape(op, *shapes):
    return op.infer(*(ops.Spec(shape, np.dtype(np.float32)) for shape in shapes)).shape


def weight_gradient(s, conv, x, filters, kernel):
    shape = s.shape(x)
    dy = s.blocked_input(*result_shape(conv, shape, (filters, shape[1] // conv.groups, *kernel)))
    return s.add(ops.ConvWeightGradient(conv, kernel), x, dy)


@pytest.mark.parametrize("rank", [1, 2, 2])
def test_weight_gradient(s, rank):
    geometry, kernel, sizes = window(s, rank)
    groups, channels, filters = grouping(s)
    x = image(s, groups * channels, *sizes)
    assert_native(s.check(weight_gradient(s, ops.Conv(geometry, groups), x, groups * filters, kernel)))


def test_weight_gradient_of_a_stem(s):
    kernel, stride = s.pick(1, 3, 4, 7), s.pick(1, 2, 4)
    x = s.input(s.random(s.pick(1, 3), s.between(1, 4), s.between(4, 20), stride * s.between(20, 150)))
    conv = ops.Conv(ops.Window((stride,) * 2, (), ((kernel // 2,) * 2,) * 2))
    algorithms = s.check(weight_gradient(s, conv, x, s.pick(*CHANNELS), (kernel,) * 2))
    assert f"stem {kernel}x{kernel} weight gradient" in algorithms


def test_weight_gradient_of_a_stem_by_phases(s):
    x = image(s, s.between(1, 4), 2 * s.between(19, 30), 2 * s.between(19, 30))
    conv = ops.Conv(ops.Window((2, 2), (), tuple((s.between(0, 4), s.between(0, 4)) for _ in range(2))))
    assert "winograd 4x4 weight gradient" in s.check(
        weight_gradient(s, conv, x, s.pick(*CHANNELS), (7, 7)), tolerance=5e-5
    )


def test_weight_gradient_in_shards_and_shares(s):
    groups, channels, filters = s.pick((1, 140, 210), (1, 20, 9), (20, 1, 1))
    kernel, size = s.pick((1, 1), (3, 3)), 12 if channels > 100 else 50
    x = s.blocked_input(3, groups * channels, size, size)
    conv = ops.Conv(ops.Window(s.pick((1, 1), (2, 2)), (), ((kernel[0] // 2,) * 2,) * 2), groups)
    assert_native(s.check(weight_gradient(s, conv, x, groups * filters, kernel), tolerance=5e-5))


@pytest.mark.parametrize("stride", [1, 2**20])
def test_depthwise_weight_gradient_over_vast_padding(stride):
    s, far = Sketch(0), 2**20
    conv = ops.Conv(ops.Window((stride, stride), (far, far), ((far, far),) * 2), 6)
    assert_native(s.check(weight_gradient(s, conv, s.blocked_input(2, 6, 5, 4), 6, (3, 3))))


def test_winograd_weight_gradient(s, monkeypatch):
    kernel, stride, pairs = s.pick(*TRANSFORMS)
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: pairs)
    groups, dilations = s.pick(1, 1, 2), s.pick((1, 1), (1, 1), (2, 3)) if stride == 1 else (1, 1)
    pads = tuple((s.between(0, 3), s.between(0, 3)) for _ in range(2))
    x = image(s, groups * (s.pick(*CHANNELS, 120) + 17), *(s.between(19, 40) for _ in range(2)))
    conv = ops.Conv(ops.Window((stride, stride), dilations, pads), groups)
    dw = weight_gradient(s, conv, x, groups * s.pick(*CHANNELS), (kernel,) * 2)
    assert any(name.startswith("winograd") for name in s.check(dw, tolerance=5e-5))


def test_winograd_weight_gradient_in_panels(s, monkeypatch):
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: 2)
    x = s.blocked_input(s.pick(1, 3), s.pick(70, 100, 150), *s.pick((7, 7), (9, 14), (27, 28)))
    dw = weight_gradient(s, ops.Conv(ops.Window(pads=((1, 1),) * 2)), x, s.pick(64, 70, 130), (3, 3))
    assert "winograd 3x3 weight gradient" in s.check(dw, tolerance=5e-5)


def test_filter_variance(s):
    channels, filters = s.pick(*CHANNELS), s.pick(*CHANNELS)
    x = image(s, channels, s.between(2, 30), s.between(2, 30))
    estimate, least = s.input(s.random(filters)), s.input(s.random(filters) - s.pick(0, 2))
    assert_native(s.check(s.add(ops.FilterVariance(), x, s.input(s.random(filters, channels)), estimate, least)))


def test_strided_shortcut_is_added_in_place(s):
    rank, channels, filters = s.pick(1, 2, 2), s.pick(*CHANNELS), s.pick(*CHANNELS[8:])
    strides = tuple(s.between(2, 3) for _ in range(rank))
    pads = tuple((s.between(0, 1), s.between(0, 1)) for _ in range(rank))
    op = ops.ConvTranspose(ops.Window(strides, pads=pads), 1, tuple(s.between(0, 1) for _ in range(rank)))
    dy = image(s, channels, *(s.between(2, 12) for _ in range(rank)))
    spaced = s.add(op, dy, s.random(channels, filters, *(1,) * rank))
    other = s.conv(s.blocked_input(*s.shape(spaced)), filters, 1)
    assert "spaced sum" in s.check(s.add(ops.RELU, s.add(ops.Binary("add"), other, spaced)))


def test_sums_join_the_arithmetic_before_them(s):
    shape = (s.between(1, 3), s.pick(*CHANNELS[9:]), s.between(12, 40), s.between(12, 40))
    a, b = s.blocked_input(*shape), s.blocked_input(*shape)
    y = s.add(s.pick(ops.Binary("mul"), ops.UnaryGradient(ops.RELU)), a, b)
    total = s.add(ops.Reduce(s.pick("sum", "mean", "max")), y, s.pick([2, 3], [0, 2, 3], [3]))
    can_join = s.shape(total)[2] == 1 and s.exact[y].size >= LEAST_CHAINED_FLOATS
    assert any(name.endswith(" + reduce pixels") for name in s.check(total, y)) or not can_join


def test_batch_norm_in_training(s):
    channels = s.pick(*CHANNELS)
    x = s.add(ops.Unary("affine", 1, 5), image(s, channels, s.between(2, 30), s.between(2, 30)))
    scale, bias = s.input(s.random(channels)), s.input(s.random(channels))
    mean, var = s.add(ops.ChannelMoments(), x)
    y = s.add(ops.BatchNorm(), x, scale, bias, mean, var)
    if s.pick(True, False):
        y = s.add(ops.Binary("add"), y, s.blocked_input(*s.shape(x)))
    gradient = ops.BatchNormGradient(1e-5)
    if s.pick(True, True, False):
        gradient = ops.BatchNormGradient(1e-5, ops.Unary(s.pick(*gradient.ACTIVATIONS), 0.25, 0.5))
        y = s.add(gradient.activation, y)
    for _ in range(5):  # draw again if a parameter's gradient cancels to below the rounding error of its terms
        gradients = s.add(gradient, s.blocked_input(*s.shape(x)), x, scale, bias, mean, var)
        if all(np.abs(s.exact[total]).max() > 0.02 * (s.exact[x].size / channels) ** 0.5 for total in gradients[1:]):
            break
    assert_native(s.check(y, mean, var, *gradients, tolerance=1e-4))


@pytest.mark.parametrize("kind", sorted(SLOPES))
def test_activation_gradient(kind):
    s = Sketch(0)
    function = ops.Unary(kind, 0.25, 0.5)
    x = s.input(np.concatenate([3 * s.random(1001), np.float32([0, 2, -2, 0.25, 0.5, 50, -50])]))
    v = s.add(function, x) if kind in FROM_RESULT else x
    assert_native(s.check(s.add(ops.UnaryGradient(function), s.input(s.random(1008)), v), tolerance=1e-6))


@pytest.mark.parametrize("rank", [1, 2])
def test_pooling_gradients(s, rank):
    geometry, kernel, sizes = window(s, rank, pooling=True)
    x = s.input(s.random(s.pick(1, 2), s.pick(*CHANNELS), *sizes).round())  # with ties
    pool = ops.MaxPool(kernel, geometry)
    dx = s.add(ops.MaxPoolGradient(pool), s.blocked_input(*result_shape(pool, s.shape(x))), x)
    average = s.pick(ops.AveragePool(kernel, geometry, s.pick(True, False)), ops.AdaptivePool("average", kernel))
    dy = s.blocked_input(*result_shape(average, s.shape(x)))
    back = s.add(ops.Adjoint(average, s.shape(x)), dy)
    assert_native(s.check(dx, back))
    forth = s.exact[s.add(average, x)]
    np.testing.assert_allclose((forth * s.exact[dy]).sum(), (s.exact[x] * s.exact[back]).sum(), atol=1e-9)


def test_parameter_update(s):
    shape = (s.between(1, 300), s.between(1, 100))
    moments = [s.pick(None, s.input(abs(s.random(*shape)))) for _ in range(2)]
    operands = s.input(s.random(*shape)), s.input(s.random(*shape)), s.input(0.2 + abs(s.random(11))), *moments
    results = s.add(ops.ParameterUpdate(), *operands)
    assert_native(s.check(*(results if isinstance(results, list) else [results])))


def test_recurrence(s):
    op = ops.Recurrent(
        s.pick("lstm", "gru"), s.pick("forward", "reverse", "bidirectional"), linear_before_reset=s.pick(True, False)
    )
    steps, batch, units, gates = s.between(1, 9), s.between(1, 20), s.pick(*CHANNELS), 4 if op.kind == "lstm" else 3
    x = s.input(s.random(steps, batch, op.directions * gates * units))
    hidden, cell = (s.pick(None, s.random(op.directions, batch, units)) for _ in range(2))
    bias = s.random(op.directions, units) if op.kind == "gru" and op.linear_before_reset else None
    weight = s.random(op.directions, gates * units, units, scale=units**-0.5)
    assert_native(s.check(*s.add(op, x, weight, None, hidden, cell if op.kind == "lstm" else None, None, bias)))
