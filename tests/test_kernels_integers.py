"""The 8- and 16-bit kernels. test_isa.py repeats this file on the other builds."""

import numpy as np
import pytest
from graph_support import Sketch, assert_native
from test_kernels import CHANNELS, SEEDS, image, window

from blockdnn.engine import ops
from blockdnn.engine.cpu import isa

WIDE = (*CHANNELS, 64, 65, 100, 130, 260)


@pytest.fixture(params=range(SEEDS))
def s(request, monkeypatch):
    monkeypatch.setattr(isa, "VNNI", isa.VNNI and request.param % 3 > 0)
    return Sketch([request.param, *request.node.originalname.encode()])


# Scales are powers of two and all else is a small multiple of one, so float32 is exact and no code can differ.


def dyadic(s, *shape):
    return (s.rng.integers(-8, 9, shape) / 8).astype(np.float32)


def codes_of(s, x):
    """Quantised with a range that clips a little."""
    scale = np.float32(2 ** np.floor(np.log2(max(np.abs(s.exact[x]).max(), 1) / 128)))
    zero = s.pick(np.uint8(0), np.uint8(128), np.uint8(s.between(1, 255)), np.int8(s.between(-128, 127)))
    return s.add(ops.Quantize(dtype=zero.dtype), x, scale, zero), scale, zero


def rounded(s, x):
    return s.add(ops.Dequantize(), *codes_of(s, x))


def weights(s, *shape, axis=0):
    most = 127 if np.prod(shape) // shape[axis] < 200 else 7
    codes = s.rng.integers(-most - 1, most + 1, shape).astype(np.int8)
    scales = (2.0 ** s.rng.integers(-7, -5, s.pick((), shape[axis]))).astype(np.float32)
    if s.pick(True, False, False):
        return s.add(ops.Dequantize(axis), codes.view(np.uint8) ^ 128, scales, np.full(scales.shape, 128, np.uint8))
    return s.add(ops.Dequantize(axis), codes, scales)


def conv(s, x, filters, kernel, stride=1):
    geometry = ops.Window((stride,) * 2, (), ((kernel // 2,) * 2,) * 2)
    return s.add(ops.Conv(geometry), x, weights(s, filters, s.shape(x)[1], kernel, kernel), dyadic(s, filters))


def with_ending(s, y, *residuals):
    for _ in range(s.between(0, 3)):
        match s.between(0, 4):
            case 0 | 1:
                residual = s.pick(*residuals, rounded(s, s.blocked_input(*s.shape(y))))
                y = s.add(ops.Binary("add"), *s.rng.permutation([y, residual]))
            case 2:
                y = s.add(s.pick(ops.RELU, ops.Unary("clip", -1, 6), ops.Unary("leaky_relu", 0.5)), y)
            case 3:
                y = rounded(s, y)
            case 4:
                shape = (s.shape(y)[1],) + (1,) * (len(s.shape(y)) - 2)
                y = s.add(ops.Binary("mul"), y, s.rng.choice(np.float32([-1, 0.5, 2]), shape))
    return y


def check(s, *outputs):
    algorithms = s.check(*outputs, tolerance=1e-6, algorithm="direct")
    assert_native(algorithms)
    return algorithms


@pytest.mark.parametrize("rank", [1, 2, 2])
def test_convolution(s, rank):
    geometry, kernel, sizes = window(s, rank)
    sizes[-1] += s.pick(0, 0, 60)
    channels, filters = s.pick(1, 3, 4, s.pick(*WIDE), s.pick(*WIDE)), s.pick(*WIDE)
    x = rounded(s, image(s, channels, *sizes))
    y = s.add(ops.Conv(geometry), x, weights(s, filters, channels, *kernel), s.pick(None, dyadic(s, filters)))
    assert any(name.endswith("int8") and not name.startswith("to") for name in check(s, with_ending(s, y)))


def test_residual_blocks(s):
    wide = s.pick(*WIDE)
    x = rounded(s, conv(s, rounded(s, image(s, s.pick(3, 20), s.between(1, 30), s.between(1, 40))), wide, 3))
    for _ in range(2):
        y = rounded(s, with_ending(s, conv(s, x, s.pick(*WIDE), s.pick(1, 3))))
        x = rounded(s, with_ending(s, conv(s, y, wide, 1), x, x))
    check(s, *s.pick([x], [x, y]))


def test_activations_stay_codes(s):
    x = rounded(s, s.blocked_input(1, 24, 9, 11))
    y = rounded(s, s.add(ops.RELU, conv(s, x, 40, 3)))
    y = rounded(s, s.add(ops.RELU, s.add(ops.Binary("add"), conv(s, y, 24, 3), x)))
    graph = s.graph(conv(s, y, 5, 1), algorithm="direct")
    graph.reset_times()
    graph(*s.inputs.values())
    assert [step.algorithm for step in graph.get_times() if "int8" in step.algorithm] == [
        "to int8",
        "direct 3x3 int8",
        "direct 3x3 int8",
        "direct 1x1 int8",
    ]


def test_inverted_residual(s):
    wide, stem = s.pick(16, 24, 50, 72, 144), s.pick(True, False)
    x = rounded(s, image(s, 3 if stem else s.pick(*CHANNELS), s.between(5, 60), s.between(5, 60)))
    y = with_ending(s, conv(s, x, wide, 3 if stem else 1, 2 if stem else 1))
    y = s.add(ops.Unary("clip", 0, 6), y)
    if s.pick(True, True, False):
        geometry = ops.Window((s.pick(1, 2),) * 2, (), ((1, 1), (1, 1)))
        y = s.add(ops.Conv(geometry, wide), y, np.sign(dyadic(s, wide, 1, 3, 3)))
    else:
        y = s.add(ops.MaxPool((2, 2)), y)
    if s.pick(True, False, False):
        gate = s.add(ops.MaxPool((1, 1)), s.input(s.rng.choice(np.float32([0, 0.5, 1]), (s.shape(y)[0], wide, 1, 1))))
        y = s.add(ops.Binary("mul"), y, gate)
    y = with_ending(s, conv(s, rounded(s, y), s.pick(*CHANNELS), 1))
    check(s, s.pick(y, conv(s, rounded(s, y), 20, 1)))


def test_linear_after_operators_on_codes(s):
    codes, scale, zero = codes_of(s, image(s, s.pick(*WIDE), 3, 2))
    codes = s.add(ops.Flatten(), s.add(ops.MaxPool((2, 2)), codes))
    x, filters = s.add(ops.Dequantize(), codes, scale, zero), s.pick(*WIDE)
    if s.pick(True, False):
        y = s.add(ops.Linear(), x, weights(s, filters, s.shape(x)[1]), dyadic(s, filters))
    else:
        y = s.add(ops.MatMul(), x, weights(s, s.shape(x)[1], filters, axis=1))
    assert "direct 1x1 int8" in check(s, y)


@pytest.mark.parametrize("vnni", {False, isa.VNNI})
@pytest.mark.parametrize("weight", [127, -128])
def test_the_largest_products_do_not_saturate(vnni, weight, monkeypatch):
    monkeypatch.setattr(isa, "VNNI", vnni)
    s, one = Sketch(0), np.float32(1)
    x = s.add(ops.Dequantize(), s.add(ops.Quantize(), s.input(np.full((1, 64, 5, 5), 255, np.float32)), one), one)
    y = s.add(ops.Conv(), x, s.add(ops.Dequantize(), np.full((20, 64, 1, 1), weight, np.int8), one))
    assert "direct 1x1 int8" in s.check(y, tolerance=0)
    assert s.exact[y].flat[0] == 64 * 255 * weight


def has_shorts():
    return isa.VNNI or isa.NAME == "avx2"


def test_half_precision(s):
    groups = s.pick(1, 1, 2)
    x = image(s, groups * s.pick(16, 64, 80, 208), s.between(1, 30), s.between(1, 30))
    y = s.add(ops.RELU, s.conv(x, groups * s.pick(64, 96, 112), s.pick(1, 3, 3, 5), s.pick(1, 1, 2), groups))
    if s.pick(True, False):
        y = s.conv(y, s.shape(y)[1], 3, groups=s.shape(y)[1])
    y = s.conv(y, s.pick(64, 70, 150), 1)
    y = s.add(ops.Unary("silu"), s.add(ops.Binary("add"), y, s.blocked_input(*s.shape(y))))
    assert any("int16" in name for name in s.check(y, tolerance=2e-3, precision="half")) == has_shorts()


@pytest.mark.parametrize("depth", [64, 4096, 100_000])
def test_sums_of_shorts_cannot_overflow(depth):
    """Inputs parallel to a filter give the largest sums: spread evenly, at random, or in one channel."""
    s = Sketch(depth)
    rows = np.stack([np.ones(depth), s.random(depth), np.eye(1, depth)[0], np.zeros(depth)]).astype(np.float32)
    weight = np.concatenate([rows, -rows] * 8)
    weight /= np.maximum(np.linalg.norm(weight, axis=1, keepdims=True), 1)
    y = s.add(ops.Linear(), s.input(weight[:8] * 1e6), weight)
    assert ("direct 1x1 int16" in s.check(y, tolerance=1e-2, precision="half")) == has_shorts()


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_half_precision_confines_what_is_not_finite(special):
    s = Sketch(0)
    x = s.random(1, 64, 6, 7)
    x[0, 3, 2, 2] = special
    y = s.graph(s.conv(s.input(x), 64, 1), precision="half")(x)
    np.testing.assert_array_equal(np.isfinite(y), np.broadcast_to(np.isfinite(x).all(1), y.shape))
