"""Rewriting and planning must not recurse once per node of a chain."""

import sys

import numpy as np
import pytest
from graph_support import Sketch

from blockdnn.engine import ops

LENGTH = sys.getrecursionlimit() + 100
ONES = np.ones(8, np.float32)
LINKS = {
    "pad": lambda builder, x: builder.add(ops.Pad(), x, [0, 0, 0, 0, 0, 0, 0, 1]),
    "batch norm": lambda builder, x: builder.add(ops.BatchNorm(0.0), x, ONES, 0 * ONES, 0 * ONES, ONES),
    "add zero": lambda builder, x: builder.add(ops.Binary("add"), x, np.float32(0)),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("ends_in_convolution", [False, True])
def test_chain_runs(link, ends_in_convolution):
    builder = Sketch(0)
    x = y = builder.blocked_input(1, 8, 1, 1)
    for _ in range(LENGTH):
        y = LINKS[link](builder, y)
    y = builder.conv(y, 8, 1) if ends_in_convolution else y
    y = builder.add(ops.Binary("add"), y, x)
    np.testing.assert_allclose(builder.graph(y)(*builder.inputs.values()), builder.exact[y], atol=1e-5)


def test_chain_of_quantized_values_runs():
    builder, scale = Sketch(0), np.float32(0.125)
    y = builder.add(ops.Quantize(), builder.input(builder.random(1, 8, 2, 2)), scale, np.uint8(128))
    for _ in range(LENGTH):
        y = builder.add(ops.MaxPool((1, 1)), y)
    y = builder.add(ops.Dequantize(), y, scale, np.uint8(128))
    np.testing.assert_array_equal(builder.graph(y)(*builder.inputs.values()), builder.exact[y])


def test_nested_concatenations_run():
    builder = Sketch(0)
    x = y = builder.blocked_input(1, 16, 1, 1)
    for _ in range(LENGTH):
        y = builder.add(ops.Concat(1), y, builder.add(ops.Unary("neg"), x))
    np.testing.assert_array_equal(builder.graph(y)(*builder.inputs.values()), builder.exact[y])
