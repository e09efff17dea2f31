"""Fourier transforms, window functions and mel filters."""

from collections.abc import Sequence
from math import tau

import numpy as np

from ...engine import ops
from ...engine.ir import Value
from ...engine.ops.base import FLOAT32, FLOAT64, INT64
from .arithmetic import Cast
from .registry import Input, handler
from .site import Site

MEL_BREAK_HERTZ = 700  # mel = 2595 * log10(1 + hertz / 700)


@handler
def DFT(
    site: Site,
    x: Value,
    length: Input = None,
    given_axis: Input = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    given_axis = given_axis or site.ints(-2 if site.opset >= 20 else axis)
    return site.emit(ops.FourierTransform(bool(inverse), bool(onesided)), x, given_axis, length)


@handler
def HannWindow(site: Site, size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return Cast(site, _sum_cosines(site, size, periodic, (0.5, -0.5)), to=output_datatype)


@handler
def HammingWindow(
    site: Site, size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Value:
    coefficients = (alpha, -beta) if site.opset >= 29 else (25 / 46, -21 / 46)
    return Cast(site, _sum_cosines(site, size, periodic, coefficients), to=output_datatype)


@handler
def BlackmanWindow(site: Site, size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return Cast(site, _sum_cosines(site, size, periodic, (0.42, -0.5, 0.08)), to=output_datatype)


def _sum_cosines(site: Site, size: Value, periodic: int, coefficients: Sequence[float]) -> Value:
    """Return the float64 sum of `coefficients[k] * cos(2 * pi * k * n / period)` for each n below `size`."""
    size = _to_scalar(site, size, INT64)
    period = site.cast(size if periodic else site.binary("sub", size, 1), FLOAT64)
    phases = site.binary("div", site.cast(site.make_range(size), FLOAT64), period)
    y = site.number(coefficients[0], phases)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        cosines = site.unary("cos", site.binary("mul", phases, tau * harmonic))
        y = site.binary("add", site.binary("mul", cosines, coefficient), y)
    return y


@handler
def MelWeightMatrix(
    site: Site,
    mel_count: Value,
    length: Value,
    sample_rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangular filters [length // 2 + 1, mel_count], whose corners are evenly spaced in mels and rounded down."""
    mel_count, length = _to_scalar(site, mel_count, INT64), _to_scalar(site, length, INT64)
    low, high = (site.binary("add", _to_scalar(site, edge, FLOAT64), MEL_BREAK_HERTZ) for edge in (low, high))
    corner_count = site.binary("add", mel_count, 2)
    fractions = site.binary("div", site.cast(site.make_range(corner_count), FLOAT64), site.cast(corner_count, FLOAT64))
    shifted = site.binary("mul", site.binary("pow", site.binary("div", high, low), fractions), low)
    scaled = site.binary(
        "mul", site.binary("sub", shifted, MEL_BREAK_HERTZ), site.cast(site.binary("add", length, 1), FLOAT64)
    )
    corners = site.cast(site.cast(site.binary("div", scaled, _to_scalar(site, sample_rate, FLOAT64)), INT64), FLOAT32)
    left, centre, right = (
        site.emit(ops.Slice(), corners, site.ints([start]), site.ints([end]))
        for start, end in ((0, -2), (1, -1), (2, 2**62))
    )
    bins = site.make_range(site.binary("add", site.binary("div", length, 2), 1))
    offsets = site.binary("sub", site.reshape(site.cast(bins, FLOAT32), (-1, 1)), centre)
    is_rising = site.binary("less", offsets, 0)
    widths = site.emit(ops.Where(), is_rising, site.binary("sub", centre, left), site.binary("sub", right, centre))
    distances = site.binary("div", site.unary("abs", offsets), site.binary("max", widths, 1))
    return Cast(site, site.emit(ops.RELU, site.unary("affine", distances, -1, 1)), to=output_datatype)


def _to_scalar(site: Site, x: Value, dtype: np.dtype) -> Value:
    return site.reshape(site.cast(x, dtype), ())
