"""Every kernel against float64, over seeded random geometry. test_isa.py repeats this file on the other builds."""

import os

import numpy as np
import pytest
from graph_support import Sketch, assert_native

from blockdnn.engine import ops
from blockdnn.engine.cpu import winograd
from blockdnn.engine.cpu.epilogue import FUNCTIONS
from blockdnn.engine.ops.resize import COORDINATES

SEEDS = int(os.environ.get("BLOCKDNN_TEST_SEEDS", 40))
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 14, 15, 16, 17, 24, 31, 32, 33, 40, 48, 50)  # around each vector width
TRANSFORMS = [(*window, pairs) for window, choices in winograd.PAIRS.items() for pairs in choices]


@pytest.fixture(params=range(SEEDS))
def s(request):
    return Sketch([request.param, *request.node.originalname.encode()])


def image(s, channels, *sizes):
    shape = (s.pick(1, 1, 2, 3), channels, *sizes)
    return s.blocked_input(*shape) if s.pick(True, True, False) else s.input(s.random(*shape))


def window(s, rank, most_kernel=5, pooling=False):
    """A window, its kernel, and image sizes that it fits."""
    kernel = tuple(s.between(1, most_kernel) for _ in range(rank))
    dilations = tuple(s.pick(1, 1, 1, 2, 3) for _ in range(rank))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    most_pads = [k // 2 if pooling else span + 1 for k, span in zip(kernel, spans)]
    pads = tuple((s.between(0, most), s.between(0, most)) for most in most_pads)
    sizes = [max(span - sum(pad), 1) + s.between(0, (70, 20, 6)[rank - 1]) for span, pad in zip(spans, pads)]
    strides = tuple(s.pick(1, 1, 2, 2, 3) for _ in range(rank))
    return ops.Window(strides, dilations, pads, ceil_mode=pooling and s.pick(True, False)), kernel, sizes


def grouping(s):
    """Groups, then channels and filters per group."""
    narrow = s.pick(2, 4, 8)
    return s.pick(
        (1, s.pick(*CHANNELS), s.pick(*CHANNELS)),
        (1, s.pick(*CHANNELS), s.pick(*CHANNELS)),
        (s.pick(*CHANNELS), 1, s.pick(1, 1, 2, 3)),
        (s.between(2, 9), narrow, narrow),
        (s.between(2, 3), s.pick(*CHANNELS), s.pick(*CHANNELS)),
    )


def sums_cancel(terms, axes):
    """Return whether every sum is so near zero that a tolerance relative to it is below the terms' own rounding."""
    return np.abs(terms.sum(axes)).max() < 0.05 * np.sqrt(np.square(terms).sum(axes).max())


def with_epilogue(s, y):
    """A random run of the operators that fuse into the layer before."""
    shape = s.shape(y)
    per_channel = (shape[1],) + (1,) * (len(shape) - 2)
    for _ in range(s.between(0, 4)):
        match s.between(0, 5):
            case 0:
                y = s.add(ops.BatchNorm(), y, *s.random(3, shape[1]), abs(s.random(shape[1])) + 0.5)
            case 1:
                y = s.add(ops.Binary("add"), *s.rng.permutation([y, s.blocked_input(*shape)]))
            case 2:
                y = s.add(s.pick(ops.RELU, ops.Unary("clip", -0.5, 0.7)), y)
            case 3:
                y = s.add(s.pick(ops.Unary("silu"), ops.Unary("hard_swish", 1 / 6, 0.5), ops.Unary("gelu")), y)
            case 4:
                factor = abs(s.random(*s.pick(per_channel, (1,)))) + 0.5
                y = s.add(ops.Binary(s.pick("add", "sub", "mul", "div", "prelu")), y, factor)
            case 5:
                y = s.add(ops.Binary(s.pick("sub", "mul")), s.random(*per_channel), y)
    return y


@pytest.mark.parametrize("rank", [1, 2, 2, 3])
def test_convolution(s, rank):
    geometry, kernel, sizes = window(s, rank, 3 if rank == 3 else 5)
    groups, channels, filters = grouping(s)
    weight = s.random(groups * filters, channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5)
    bias = s.pick(None, s.random(groups * filters))
    if s.pick(True, False, False):  # weights that arrive with the call
        weight, bias = s.input(weight), None if bias is None else s.input(bias)
    y = s.add(ops.Conv(geometry, groups), image(s, groups * channels, *sizes), weight, bias)
    assert_native(s.check(with_epilogue(s, y)))


@pytest.mark.parametrize("on_the_fly", [False, True])
def test_winograd(s, on_the_fly, monkeypatch):
    kernel, stride, pairs = s.pick(*TRANSFORMS)
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: pairs)
    monkeypatch.setattr(winograd, "MOST_TRANSFORMED_BYTES", 0 if on_the_fly else 1 << 30)
    groups, channels, filters = s.pick(1, 1, 2), s.pick(*CHANNELS, 70, 150), s.pick(*CHANNELS, 70) + 8 * (kernel > 5)
    channels += 17 * (groups > 1 or kernel > 3)  # fewer have kernels of their own
    filters += 25 * on_the_fly  # fewer are always transformed beforehand
    dilations = s.pick((1, 1), (1, 1), (2, 3)) if stride == 1 else (1, 1)
    pads = tuple((s.between(0, 3), s.between(0, 3)) for _ in range(2))
    sizes = [max((kernel - 1) * d + 1 - sum(pad), 1) + s.between(0, 40) for d, pad in zip(dilations, pads)]
    x = s.random(s.pick(1, 2), groups * channels, *sizes)
    for special in s.pick((), (), (np.nan,), (np.inf, -np.inf)):
        x.flat[s.rng.integers(x.size)] = special
    weight = s.random(groups * filters, channels, kernel, kernel, scale=channels**-0.5 / kernel)
    source = s.add(ops.MaxPool((1, 1)), s.input(x))
    conv = ops.Conv(ops.Window((stride, stride), dilations, pads), groups)
    y = s.add(conv, source, weight, s.random(groups * filters))
    algorithms = s.check(with_epilogue(s, y) if np.isfinite(x).all() else y, tolerance=5e-5)
    assert any(name.startswith("winograd") and name.endswith("fly") == on_the_fly for name in algorithms)


def test_winograd_with_pooling(s, monkeypatch):
    kernel, stride, pairs = s.pick(*(transform for transform in TRANSFORMS if transform[0] == 3))
    monkeypatch.setattr(winograd, "choose_pairs", lambda *_: pairs)
    x = s.blocked_input(s.pick(1, 2), s.pick(9, 9, 130), s.between(4, 40), s.between(4, 40))
    y = with_epilogue(s, s.conv(x, s.pick(*CHANNELS), kernel, stride))
    pooled = s.add(ops.MaxPool((2, 2), ops.Window((2, 2), ceil_mode=s.pick(True, False, False))), y)
    assert_native(s.check(*s.pick([pooled], [pooled, y]), tolerance=5e-5))


def test_stem_read_in_place(s):
    strides, height = (s.pick(1, 2, 3), s.pick(1, 2)), s.pick(1, 2, 3, 3, 5)
    x = s.input(s.random(s.pick(1, 2), s.between(1, 4), s.between(30, 40), s.between(34, 120)))
    pads = (s.between(0, 4), s.between(0, 4)), (s.between(0, 1), s.between(0, 1))
    weight = s.random(filters := s.pick(*CHANNELS), s.shape(x)[1], height, 3, scale=0.3)
    y = with_epilogue(s, s.add(ops.Conv(ops.Window(strides, (), pads)), x, weight, s.random(filters)))
    y = s.conv(y, filters, 3, s.pick(1, 2), filters) if s.pick(True, False) else y
    assert any(name.startswith("stem") for name in s.check(y, algorithm="direct"))


def test_winograd_stem(s):
    (height, stride), width = s.pick((7, 2), (7, 2), (6, 2), (5, 1), (11, 4), (9, 2), (4, 1)), s.pick(7, 8, 11)
    x = s.random(s.pick(1, 1, 3), s.pick(3, 4), 16 * stride + height + s.between(0, 40), s.between(45, 170))
    for special in s.pick((), (), (np.nan,), (np.inf, -np.inf)):
        x.flat[s.rng.integers(x.size)] = special
    pads = tuple((s.between(0, 5), s.between(0, 5)) for _ in range(2))
    weight = s.random(filters := s.pick(*CHANNELS, 96), x.shape[1], height, width, scale=0.1)
    y = s.add(ops.Conv(ops.Window((stride, s.pick(1, 2)), (), pads)), s.input(x), weight, s.random(filters))
    y = with_epilogue(s, y) if np.isfinite(x).all() else y
    if s.pick(True, False):
        pad, step = s.pick(0, 1), s.pick(1, 2, 2, 3)
        y = s.add(ops.MaxPool((3, 3), ops.Window((step, step), (), ((pad, pad), (pad, pad)))), y)
    assert any(name.startswith("winograd stem") for name in s.check(y))


def test_narrow_products(s):
    """Few filters on an even number of channels, as a layer of its own and in each place of a band."""
    channels, filters = s.pick(8, 18, 32, 50, 300), s.between(1, 24)
    y = s.conv(image(s, channels, s.between(1, 30), s.between(1, 70)), filters, s.pick(1, 1, 3), s.pick(1, 2))
    if s.pick(True, False):
        y = s.conv(s.conv(with_epilogue(s, y), filters, 3, 1, filters), s.between(1, 24), 1)
    assert_native(s.check(with_epilogue(s, y), tolerance=5e-5))


def test_volumes(s):
    channels, kernel = s.pick(1, 2, 4, 16, 20), s.pick((3, 3, 3), (3, 1, 1), (1, 3, 3), (5, 3, 3))
    window = ops.Window((s.pick(1, 2), 1, 1), (), tuple((side // 2, side // 2) for side in kernel))
    x = image(s, channels, s.between(1, 6), s.between(8, 20), s.between(16, 24))
    weight = s.random(filters := s.pick(*CHANNELS), channels, *kernel, scale=0.1)
    y = s.add(ops.Conv(window), x, s.pick(s.input, np.asarray)(weight), s.random(filters))
    assert_native(s.check(with_epilogue(s, y), x, tolerance=5e-5))


def test_normalising_joins_its_moments(s):
    x = s.blocked_input(s.pick(1, 2, 3), s.pick(48, 96), s.between(12, 30), s.between(12, 30))
    y = s.add(ops.GroupNorm(s.pick(None, 24)), x, *s.random(2, s.shape(x)[1]))
    y = s.add(ops.Binary("add"), y, x) if s.pick(True, False) else y
    algorithms = s.check(s.add(ops.RELU, y), *[x] * s.pick(0, 1), tolerance=1e-4)
    assert any(name.startswith("moments + statistics + mul_add") for name in algorithms)


def test_batch_norm_and_relu_before_a_pointwise_convolution(s):
    x = s.blocked_input(s.pick(1, 3), channels := s.pick(*CHANNELS[1:], 300), s.between(1, 30), s.between(1, 30))
    y = s.add(ops.RELU, s.add(ops.BatchNorm(), x, *s.random(3, channels), abs(s.random(channels)) + 0.5))
    y = s.conv(y, s.pick(*CHANNELS), 1)
    assert "mul_add + clip" not in s.check(y, x)  # without an epilogue, which may need such a step of its own
    assert_native(s.check(with_epilogue(s, y), x))


def test_patches(s):
    kernel, channels = (s.pick(8, 14, 16), s.pick(8, 14, 16)), s.pick(1, 3, 20)
    x = s.input(s.random(s.pick(1, 2), channels, s.between(16, 50), s.between(16, 50)))
    weight = s.random(filters := s.pick(*CHANNELS), channels, *kernel, scale=0.05)
    y = s.add(ops.Conv(ops.Window(kernel)), x, s.pick(s.input, np.asarray)(weight), s.random(filters))
    assert "direct 1x1" in s.check(with_epilogue(s, y))


def test_depthwise_tiles(s):
    channels, sizes = s.pick(*CHANNELS[1:]), (s.between(1, 12), s.between(1, 40))
    group = s.pick(1, 1, 2, 4)
    y = s.conv(image(s, channels * group, *sizes), channels * group, s.pick(3, 3, 5, 7), s.pick(1, 2), channels)
    assert_native(s.check(with_epilogue(s, y)))


def test_few_filters_with_a_wide_kernel(s):
    x = image(s, s.pick(17, 24, 40), s.between(1, 20), s.between(1, 20))
    assert_native(s.check(with_epilogue(s, s.conv(x, s.pick(1, 2, 3), s.pick(7, 9), dilation=s.pick(1, 2)))))


def test_average_pooling_after_a_pointwise_convolution(s):
    geometry, kernel, sizes = window(s, 2, 3, pooling=True)
    y = with_epilogue(s, s.conv(image(s, s.pick(*CHANNELS), *(size + 7 for size in sizes)), s.pick(*CHANNELS), 1))
    pool = ops.AveragePool(kernel, s.pick(geometry, ops.Window(kernel), ops.Window(kernel)), s.pick(True, False))
    assert_native(s.check(with_epilogue(s, s.add(pool, y))))


def test_windows_read_in_place(s):
    stride = s.pick(1, 2)
    x = image(s, s.pick(*CHANNELS), s.between(1, 9), stride * s.between(24, 90))
    y = s.conv(x, s.pick(*CHANNELS), s.pick(1, 2, 3, 4), stride, dilation=s.pick(1, 1, 3, 40))
    assert_native(s.check(with_epilogue(s, y), algorithm="direct"))


def test_deep_convolution(s):
    x = image(s, s.between(200, 2300), s.between(1, 7), s.between(1, 7))
    assert_native(s.check(with_epilogue(s, s.conv(x, s.pick(*CHANNELS), s.pick(1, 3), s.pick(1, 2)))))


def test_skipping_zeros_changes_no_bit(s):
    """A pixel's result must be the same among zeros, which are skipped, as among dense neighbours."""
    x = s.random(1, s.pick(32, 72, 80, 208, 1040), s.between(1, 20), s.between(1, 20))
    alike = s.random(*x.shape[:3], 1)  # whole stretches of a row are zero
    sparse = np.where(s.pick(x, alike) > s.pick(0.5, 1.5), x, 0)
    weight = s.random(s.between(4, 300), x.shape[1], 1, 1, scale=x.shape[1] ** -0.5)
    weight[3, 5] = s.pick(1, 1, np.inf)
    y = s.add(ops.RELU, s.add(ops.Conv(), s.add(ops.MaxPool((1, 1)), s.input(sparse)), weight, s.random(len(weight))))
    x[..., 0, 0] = sparse[..., 0, 0]
    np.testing.assert_array_equal(s.graph(y)(sparse)[..., 0, 0], s.graph(y)(x)[..., 0, 0])
    assert_native(s.check(with_epilogue(s, s.conv(y, 100, 3, 2)) if np.isfinite(weight).all() else y))


def test_inverted_residual(s):
    wide, sizes = s.pick(16, 24, 50, 72), (s.between(5, 70), s.between(5, 70))
    if s.pick(True, False):
        y = s.conv(s.input(s.random(s.pick(1, 2), 3, 2 * sizes[0], 2 * sizes[1])), wide, s.pick(3, 7), 2)
    else:
        y = s.conv(image(s, s.pick(*CHANNELS), *sizes), wide, 1)
    y = with_epilogue(s, y)
    kernel, stride = s.pick(3, 5), s.pick(1, 2)
    if s.pick(True, True, False):
        y = s.conv(y, wide, kernel, stride, wide, s.pick(1, 1, 2))
    else:
        y = s.add(s.pick(ops.MaxPool, ops.AveragePool)((3, 3), ops.Window((stride, stride), (), ((1, 1), (1, 1)))), y)
    y = with_epilogue(s, y)
    if s.pick(True, False):  # squeeze and excite
        gate = s.add(ops.Unary("sigmoid"), s.conv(s.add(ops.GlobalPool("average"), y), wide, 1))
        y = s.add(ops.Binary("mul"), y, gate)
    y = with_epilogue(s, s.conv(y, s.pick(*CHANNELS), 1))
    assert_native(s.check(y, s.add(ops.GlobalPool("average"), y)))


def test_transposed_convolution_of_tiny_images(s):
    channels, filters, kernel = s.pick(*CHANNELS), s.pick(*CHANNELS), s.pick(3, 4)
    x = s.blocked_input(s.between(2, 20), channels, s.between(1, 5), s.between(1, 5))
    op = ops.ConvTranspose(ops.Window((2, 2), pads=((1, 1),) * 2))
    y = with_epilogue(s, s.add(op, x, s.random(channels, filters, kernel, kernel), s.random(filters)))
    algorithms = s.check(s.pick(y, s.conv(y, 5, 1)))
    assert "direct 1x1" in algorithms or channels == filters == 1  # which is depthwise, and has no product


@pytest.mark.parametrize("rank", [1, 2, 2, 3])
def test_transposed_convolution(s, rank):
    groups, channels, filters = grouping(s)
    kernel, strides = (tuple(s.between(1, 4) for _ in range(rank)) for _ in range(2))
    pads = tuple((s.between(0, k // 2), s.between(0, (k - 1) // 2)) for k in kernel)
    geometry = ops.Window(strides, tuple(s.pick(1, 1, 2) for _ in range(rank)), pads)
    op = ops.ConvTranspose(geometry, groups, tuple(s.between(0, stride - 1) for stride in strides))
    if s.pick(True, False, False):
        op = ops.ConvTranspose(ops.Window(kernel), groups)
    x = image(s, groups * channels, *(s.between(1, 30 if rank < 3 else 4) for _ in range(rank)))
    y = s.add(op, x, s.random(groups * channels, filters, *kernel), s.pick(None, s.random(groups * filters)))
    y = with_epilogue(s, y)
    assert_native(s.check(s.pick(y, s.conv(y, 5, 1))))


@pytest.mark.parametrize("rank", [1, 2, 2, 3])
def test_pooling(s, rank):
    geometry, kernel, sizes = window(s, rank, pooling=True)
    op = s.pick(
        ops.MaxPool(kernel, geometry),
        ops.AveragePool(kernel, geometry, s.pick(True, False)),
        ops.AdaptivePool(s.pick("max", "average"), tuple(s.between(1, 9) for _ in range(rank))),
        ops.GlobalPool(s.pick("max", "average")),
    )
    y = s.add(op, image(s, s.pick(*CHANNELS), *sizes))
    assert_native(s.check(with_epilogue(s, y) if np.isfinite(s.exact[y]).all() else y))


def test_resize_and_pad(s):
    rank = s.pick(1, 2, 2, 3)
    x = image(s, s.pick(*CHANNELS), *(s.between(2, 14) for _ in range(rank)))
    sizes = [*s.shape(x)[:2], *(s.between(1, 30) for _ in range(rank))]
    op = ops.Resize(s.pick("nearest", "linear", "cubic"), s.pick(*COORDINATES[:5]), antialias=s.pick(True, False))
    widths = [0, 0, *(s.between(-1, 3) for _ in range(rank)), 0, 0, *(s.between(0, 3) for _ in range(rank))]
    padded = s.add(ops.Pad(s.pick("constant", "reflect", "edge", "wrap")), x, widths, np.float32(1.5))
    assert_native(s.check(with_epilogue(s, s.add(op, x, None, sizes)), padded))


def test_matrix_products(s):
    lead = tuple(s.between(1, 5) for _ in range(s.between(0, 2)))
    rows, depth, columns = (s.pick(*CHANNELS, 130) for _ in range(3))
    x = s.input(s.random(*lead, rows, depth))
    linear = s.add(ops.Linear(), x, s.random(columns, depth), s.pick(None, s.random(columns)))
    other = s.add(
        ops.Transpose((*range(len(lead)), len(lead) + 1, len(lead))), s.input(s.random(*lead, columns, depth))
    )
    right = s.input(s.random(*(s.pick(1, size) for size in lead), columns, s.pick(*CHANNELS)))
    assert_native(s.check(linear, s.add(ops.MatMul(), s.add(ops.MatMul(), x, other), right)))


@pytest.mark.parametrize("kind", sorted(FUNCTIONS.keys() - {"identity", "quantized"}))
def test_activation(kind):
    s = Sketch(0)
    small = np.geomspace(1e-6, 1, 200)
    x = np.concatenate([np.linspace(-30, 30, 4001), small, -small, [np.nan, 80, -80, 1e4, -1e4]]).astype(np.float32)
    x = x[x < 100] if kind == "exp" else x
    y = s.add(ops.Unary(kind, 0.2, 0.5), s.input(x))
    np.testing.assert_allclose(s.graph(y)(x), s.exact[y], rtol=1e-5, atol=0 if kind in ("tanh", "erf") else 3e-7)


@pytest.mark.parametrize("kind", ["sin", "cos"])
def test_sines_far_from_zero(kind):
    s = Sketch(0)
    x = (s.random(20000) * 10.0 ** s.rng.uniform(0, 9, 20000)).astype(np.float32)
    x[:2], x[2:3000] = (np.inf, -np.inf), np.arange(2998) * np.pi / 2
    y = s.add(ops.Unary(kind), s.input(x))
    np.testing.assert_allclose(s.graph(y)(x), s.exact[y], rtol=0, atol=2e-7)


def test_broadcasting(s):
    shape = (s.pick(1, 2), s.pick(*CHANNELS), s.between(1, 40), s.between(1, 40))

    def operand():
        own = tuple(s.pick(size, size, 1) for size in shape)
        short = own[s.between(0, 4) :]
        return s.pick(lambda: s.blocked_input(*own), lambda: s.input(s.random(*short)), lambda: s.random(*short))()

    kind = s.pick("add", "sub", "mul", "div", "max", "min", "prelu")
    y = s.add(ops.Binary(kind), *s.pick(lambda a, b: (a, b), lambda a, b: (b, a))(s.blocked_input(*shape), operand()))
    assert_native(s.check(s.add(ops.RELU, y), s.add(ops.Binary(kind), operand(), operand())))


@pytest.mark.parametrize("kind", ["log", "log1p", "softplus", "sign", "round", "floor", "ceil"])
def test_functions_over_the_whole_range(kind):
    s, sizes = Sketch(0), np.concatenate([np.geomspace(2e-38, 3e38, 3000), np.arange(0, 9, 0.25), [2**23 - 0.5]])
    x = np.concatenate([sizes, -sizes, 1 + s.random(99, scale=1e-3), [np.inf, -np.inf, np.nan]]).astype(np.float32)
    y = s.add(ops.Unary(kind), s.input(x))
    tolerance = 1e-5 if kind == "softplus" else 3e-7 if "log" in kind else 0
    np.testing.assert_allclose(s.graph(y)(x), s.exact[y], rtol=tolerance, atol=2e-38)


@pytest.mark.parametrize("exponent", [-4, -2, -1, -0.75, -0.5, 0, 0.5, 1, 1.5, 2, 3, 3.7, 5])
def test_constant_power(exponent):
    s = Sketch(0)
    x = np.concatenate([np.geomspace(1e-3, 1e3, 99), [0, -2, np.inf, np.nan]]).astype(np.float32)
    y = s.add(ops.Binary("pow"), s.input(x), np.float32(exponent))
    np.testing.assert_allclose(s.graph(y)(x), s.exact[y], rtol=3e-6)


def test_masks(s):
    shape = (s.pick(1, 2), s.pick(*CHANNELS), s.between(1, 20), s.between(1, 20))

    def operand():
        x = s.random(*(s.pick(size, size, 1) for size in shape)).round()  # with ties
        x.flat[0] = s.pick(0, np.nan, np.inf)
        return s.pick(lambda: s.add(ops.MaxPool((1, 1)), s.input(x)), lambda: s.input(x))()

    mask = s.add(ops.Binary(s.pick("less", "less_equal", "equal", "greater", "greater_equal")), operand(), operand())
    given = s.input(s.random(*shape[2:]) > 0)
    chosen = s.add(ops.Where(), s.pick(mask, mask, given), operand(), s.pick(operand(), np.float32(2)))
    turned = s.add(ops.Cast(np.float32), s.add(ops.Transpose((0, 1, 3, 2)), mask))
    assert_native(s.check(chosen, *s.pick([], [mask], [turned], [s.add(ops.RELU, s.add(ops.Cast(np.float32), mask))])))


def test_arg_max(s):
    x = s.random(s.pick(1, 2), s.pick(*CHANNELS), s.between(1, 20), s.between(1, 40)).round()
    x.flat[s.rng.integers(x.size, size=9)] = s.pick(np.nan, np.inf, -np.inf)
    source = s.input(s.pick(x, -abs(x) - 1, np.full_like(x, -np.inf)))
    source = s.pick(source, s.add(ops.MaxPool((1, 1)), source))
    op = ops.ArgReduce("max", s.between(-4, 3), s.pick(True, False), skips_nan=s.pick(True, False))
    assert_native(s.check(s.add(op, source), tolerance=0))


def test_few_largest_of_many(s):
    x = s.random(s.pick(1, 3), s.between(9000, 20000)).round(s.pick(0, 2, 6))
    x[:, s.rng.integers(x.shape[1], size=s.pick(0, 3, 9000))] = np.nan
    _, order = ops.TopK().reference(np, x, np.array(count := s.between(1, 50)))
    np.testing.assert_array_equal(order, np.argsort(-np.nan_to_num(x, nan=np.inf), kind="stable")[:, :count])


def test_grid_sample(s):
    x = image(s, s.pick(*CHANNELS), s.between(1, 20), s.between(1, 20))
    grid = s.random(s.shape(x)[0], s.between(1, 20), s.between(1, 20), 2)
    grid.flat[0] = s.pick(np.nan, np.inf, -1e30, 0.3)
    op = ops.GridSample(s.pick("linear", "nearest"), s.pick("zeros", "border"), s.pick(True, False))
    if op.mode == "nearest":  # positions must be exact in float32, or float64 breaks a near tie differently
        grid = np.rint(grid * 1024) / 1024
    assert_native(s.check(s.add(op, x, s.input(grid))))


def test_composites(s):
    x = image(s, s.pick(*CHANNELS), s.between(1, 9), s.between(1, 9))
    n, c, h, w = s.shape(x)
    equation, other = s.pick(
        ("nchw,nkc->nkhw", (n, 5, c)),
        ("nchw,ndhw->dnc", (n, 3, h, w)),
        ("nchw,wk->kcnh", (w, 4)),
        ("nchw,c->nchw", (c,)),
    )
    outputs = [
        s.add(ops.LocalResponseNorm(s.between(1, 5), 0.3, s.pick(0.75, 0.5), 2.0), x),
        s.add(ops.Tile(), x, [s.between(1, 2) for _ in range(4)]),
        s.add(ops.Einsum(equation), x, s.pick(s.input, np.asarray)(s.random(*other))),
        s.add(
            ops.Gather(axis := s.between(0, 3)),
            s.blocked_input(n, c, h, w),
            s.rng.integers(-1, s.shape(x)[axis], (2, 3)),
        ),
    ]
    assert_native(s.check(*outputs))


def test_expand(s):
    shape = (2, s.pick(*CHANNELS), s.between(1, 20), s.between(1, 20))
    y = s.add(ops.Expand(), image(s, *(s.pick(size, 1) for size in shape[1:])), (1, *shape[1:]))
    assert_native(s.check(s.pick(y, s.add(ops.Unary("tanh"), y))))


def test_reductions_and_normalisations(s):
    groups = s.between(1, 4)
    x = image(s, groups * s.pick(*CHANNELS), s.between(2, 20), s.between(2, 20))
    if s.pick(True, False):
        x = s.add(ops.Transpose((0, 2, 3, 1)), x)
        groups = 1
    shape, axis = s.shape(x), s.between(1, 3)
    axes = sorted({s.between(0, 3) for _ in range(s.between(1, 3))})
    statistics = [*s.random(3, shape[1]), abs(s.random(shape[1])) + 0.5]
    outputs = [
        s.add(ops.Reduce(s.pick("sum", "mean", "max"), s.pick(True, False)), x, axes),
        s.add(ops.Reduce(s.pick("min", "l1", "l2", "sum_square")), x, axes),
        s.add(ops.Softmax(s.between(0, 3), s.pick(True, False)), x),
        s.add(ops.LayerNorm(axis), x, s.random(*shape[axis:]), s.pick(None, s.random(*shape[axis:]))),
        s.add(ops.RELU, s.add(ops.GroupNorm(s.pick(groups, None)), x, *s.random(2, shape[1]))),
        s.add(ops.BatchNorm(), x, *(s.pick(s.input, np.asarray)(part) for part in statistics)),
    ]
    assert_native(s.check(*outputs, tolerance=1e-4))


def test_running_sums_and_rankings(s):
    shape = (s.pick(1, 2), s.pick(*CHANNELS), s.between(1, 40), s.between(1, 70))
    values = np.round(s.random(*shape) * s.pick(1, 100))  # with ties, and zeros of either sign
    for special in s.pick((), (np.nan, np.nan, np.inf, -np.inf) * 9):
        values.flat[s.rng.integers(values.size)] = special
    x, axis = s.input(values), s.between(0, 3)
    x = s.pick(x, s.add(ops.MaxPool((1, 1)), x))
    sums = s.add(ops.CumSum(s.pick(True, False), s.pick(True, False)), x, np.array(axis))
    ranked = s.add(ops.TopK(axis, s.pick(True, False)), x, [s.between(1, shape[axis])])
    algorithms = s.check(sums, *ranked, s.add(ops.ArgReduce("max", axis), x), tolerance=0)
    assert {"running sum", "top k", "arg max"} <= algorithms


def test_padding_that_only_planning_knows(s):
    x = image(s, s.pick(3, *CHANNELS), s.between(3, 40), s.between(3, 40))
    x = s.conv(x, s.pick(*CHANNELS), 1) if s.pick(True, False) else x
    widths = [0, 0, s.between(0, 2), s.between(0, 2), 0, s.pick(0, 0, 0, 1), s.between(1, 3), s.between(0, 3)]
    widths = s.add(ops.Binary("min"), s.add(ops.Tile(), s.add(ops.ShapeOf(), x), [2]), widths)
    fill = s.pick(0, 0, 0, 1.5)
    padded = s.add(ops.Pad(), x, widths, np.float32(fill))
    channels, shifted = s.shape(padded)[1], s.pick(True, False, False)
    y = s.add(ops.Unary("sigmoid"), padded) if shifted else padded
    algorithms = s.check(s.conv(y, channels, 3, s.pick(1, 2), s.pick(1, channels)))
    if not fill and not shifted and channels == s.shape(x)[1]:
        assert not {"Pad", "copy"} & algorithms


def test_random_graphs(s):
    """Joins, splits, shuffles and views in any order, with values read more than once and returned midway."""
    values = [s.blocked_input(s.pick(1, 2), s.pick(4, 8, 16, 20, 32), 2 * s.between(1, 6), 2 * s.between(1, 6))]
    for _ in range(14):
        x = s.pick(values[-1], s.pick(*values))
        n, c, h, w = s.shape(x)
        alike = [value for value in values if s.shape(value)[2:] == (h, w)]
        match s.between(0, 9):
            case 0 | 1:
                values.append(with_epilogue(s, s.conv(x, s.pick(4, 8, 16, 20, 32), s.pick(1, 3))))
            case 2 | 3 if c < 100:
                values.append(s.add(ops.Concat(1), *(s.pick(*alike) for _ in range(s.between(1, 2))), x))
            case 4 if c > 1:
                first = s.pick(c // 2, s.between(1, c - 1))
                values += s.add(ops.Split(1, 2), x, [first, c - first])
            case 5 if c % 2 == 0:
                y = s.add(ops.Transpose((0, 2, 1, 3, 4)), s.add(ops.Reshape(), x, [n, 2, c // 2, h, w]))
                values.append(s.add(ops.Reshape(), y, [n, c, h, w]))
            case 6:
                y = s.add(ops.Unary("tanh"), s.add(ops.Transpose(s.pick((0, 2, 3, 1), (0, 3, 2, 1))), x))
                values.append(s.add(ops.Transpose((0, 3, 1, 2)), y))
            case 7:
                step = s.pick(1, 2, -1)
                values.append(s.add(ops.Slice(), x, [-1 if step < 0 else 0], [99 * step], [s.between(1, 3)], [step]))
            case 8 if c % 4 == 0 and h < 30:
                values.append(s.add(ops.DepthToSpace(2, s.pick("DCR", "CRD")), x))
            case 9:
                same = [value for value in values if s.shape(value) == s.shape(x)]
                values.append(s.add(s.pick(ops.Binary("add"), ops.Concat(3)), x, s.pick(*same)))
            case _:
                values.append(s.conv(x, c, 3, groups=c))
    assert_native(s.check(values[-1], s.pick(*values), s.pick(*values), tolerance=1e-4))


@pytest.mark.parametrize(("groups", "filters"), [(1, 2), (1, 9), (2, 3), (18, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_vast_dilation_needs_no_vast_memory(groups, filters, stride):
    s, far = Sketch(0), 2**22
    geometry, x = ops.Window((stride, stride), (far, far), ((3 * far, 3 * far),) * 2), s.blocked_input(9, 18, 40, 3)
    y = s.add(ops.Conv(geometry, groups), x, s.random(groups * filters, 18 // groups, 7, 7))
    s.check(y, s.add(ops.ConvTranspose(geometry, groups), x, s.random(18, filters, 7, 7)))


def test_chains_of_arithmetic(s):
    """Steps that share a pass, with results that are read again: whole, shifted, transposed or reduced."""
    side = s.pick(9, 20, 45)
    shape = (s.between(1, 3), s.pick(16, 24, 33, 48), side, side)
    values = [s.pick(s.blocked_input(*shape), s.input(s.random(*shape))) for _ in range(2)]
    outputs = []
    for _ in range(s.between(3, 16)):
        a, b = values[-1], s.pick(*values)
        match s.between(0, 9):
            case 0:
                b = s.add(ops.Transpose((0, 1, 3, 2)), b)
            case 1:
                b = s.add(ops.Reduce("mean"), b, s.pick([2, 3], [0, 2, 3], [0, 1, 2, 3], [1]))
            case 2:
                b = s.add(ops.Slice(), b, [side // 2], [side // 2 + 1], [2])
            case 3:
                b = s.add(ops.Slice(), s.add(ops.Concat(1), b, a), [16], [16 + shape[1]], [1])
            case 4:
                kind, axes = s.pick("sum", "max"), s.pick((2, 3), (0, 1, 2, 3))
                outputs.append(s.add(ops.Reduce("max" if sums_cancel(s.exact[a], axes) else kind), a, axes))
            case 5:
                a = s.add(ops.Unary("tanh"), a)
        values.append(s.add(ops.Binary(s.pick("add", "sub", "max", "min")), a, b))
    assert_native(s.check(values[-1], *outputs, tolerance=1e-4))


def test_a_loss_is_one_pass(s):
    shape = (s.between(1, 3), 32, 40, s.between(20, 60))
    a, b = s.pick([s.blocked_input(*shape) for _ in range(2)], [s.input(s.random(*shape)) for _ in range(2)])
    difference = s.add(ops.Binary("sub"), a, b)
    loss = s.add(ops.Reduce("mean"), s.add(ops.Binary("mul"), difference, difference))
    assert "sub + mul + reduce pixels" in s.check(loss)


def test_gate_joins_the_convolution_before_it(s):
    images, channels, filters = s.pick(1, 1, 2), s.pick(*CHANNELS), s.pick(*CHANNELS[5:])
    x = s.blocked_input(images, channels, s.between(2, 20), s.between(2, 20))
    gate = s.add(ops.Unary("tanh"), s.blocked_input(images, filters, 1, 1))
    y = s.conv(x, filters, s.pick(1, 3))
    y = s.pick(y, s.add(ops.Unary("silu"), s.conv(x, filters, 1)))
    y = s.add(ops.Binary("mul"), *s.pick((y, gate), (gate, y)))
    match s.between(0, 4):
        case 0:
            y = s.add(ops.Binary("add"), y, s.blocked_input(*s.shape(y)))
        case 1:
            y = s.add(ops.RELU, y)
        case 2:
            y = s.add(ops.Unary("affine", 2.0, 1.0), y)
        case 3:
            y = s.add(ops.MaxPool((2, 2), ops.Window((2, 2))), y)
    assert "mul" not in s.check(y) or images > 1
