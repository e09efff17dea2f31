"""NaN, infinity, cancellation and tiny values."""

import numpy as np
import pytest
from graph_support import Sketch

import blockdnn as bd
from blockdnn.engine import ops


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("size", [12, 36])
def test_winograd_does_not_smear(special, size):
    s = Sketch(0)
    x = s.random(1, 48, size, size)
    x[0, 17, 5, 8] = special
    y = s.conv(s.input(x), 48, 3)
    assert any("winograd" in name for name in s.check(y))
    touched = ~(abs(s.graph(y)(x)) < 1e6)
    assert touched[0, :, 4:7, 7:10].all()
    assert touched.sum() == 9 * 48


@pytest.mark.parametrize("channels", [5, 16, 19])
def test_relu_and_max_pooling_pass_nan_from_every_place(channels):
    s = Sketch(0)
    x = s.random(channels * 9, channels, 3, 3)
    x.reshape(len(x), -1)[np.diag_indices(len(x))] = np.nan
    source = s.input(x)
    pooled = s.add(ops.MaxPool((3, 3), ops.Window(pads=((1, 1), (1, 1)))), source)
    fused = [s.add(ops.RELU, s.conv(source, channels, 1, groups=groups)) for groups in (1, channels)]
    outputs = s.add(ops.RELU, source), pooled, s.add(ops.GlobalPool("max"), source), *fused
    assert all(np.isnan(s.exact[y]).any() for y in outputs)
    s.check(*outputs)


def test_window_of_minus_infinity():
    s = Sketch(0)
    x = np.full((1, 3, 4, 4), -np.inf, np.float32)
    y = s.add(ops.MaxPool((3, 3), ops.Window(pads=((1, 1), (1, 1)))), s.input(x))
    np.testing.assert_array_equal(s.graph(y)(x), x)


def test_call_after_nan_is_clean():
    s = Sketch(0)
    x = s.random(1, 5, 30, 30)
    y = s.conv(s.conv(s.conv(s.conv(s.input(x), 5, 3), 37, 1), 37, 3, groups=37), 37, 3)
    graph = s.graph(s.conv(y, 5, 3, 2))
    clean = graph(x)
    assert np.isnan(graph(np.full_like(x, np.nan))).all()
    np.testing.assert_array_equal(graph(x), clean)


@pytest.mark.parametrize("size", [7, 14, 48])
def test_large_offset_through_many_channels(size):
    s = Sketch(0)
    s.check(s.conv(s.input(100 + s.random(1, 256, size, size)), 64, 3), tolerance=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_subnormals_are_flushed_inside_and_kept_outside(threads):
    s = Sketch(0)
    x = np.full((1, 16, 40, 40), 1e-40, np.float32)
    graph = s.graph(s.conv(s.input(x), 16, 3, bias=False))
    with bd.threads(threads):
        assert not graph(x).any()  # they never reach the slow path
    assert (x * np.float32(2) > x).all()


def test_direct_turns_winograd_off():
    s = Sketch(0)
    y = s.conv(s.blocked_input(1, 64, 24, 24), 64, 3)
    assert any("winograd" in name for name in s.check(y))
    assert not any("winograd" in name for name in s.check(y, algorithm="direct", tolerance=2e-6))
