"""What users pass in, and what they get back."""

import gc
import time

import numpy as np
import pytest
from graph_support import Sketch

import blockdnn as bd
from blockdnn.engine import limits, ops
from blockdnn.engine.ir import Net, Node, Port, Value


def network(filters=8, **options):
    s = Sketch(0)
    return s.graph(s.add(ops.RELU, s.conv(s.input(s.random(1, 3, 4, 4)), filters, 3)), **options)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 18, 20)).astype(np.float32)
FORMS = {
    "transposed": PIXELS.transpose(0, 1, 3, 2),
    "fortran": np.asfortranarray(PIXELS),
    "sliced": PIXELS[:, :, ::2, 1:],
    "reversed": PIXELS[::-1, ::-1, :, ::-1],
    "broadcast": np.broadcast_to(PIXELS[0, 0], PIXELS.shape),
    "read-only": np.frombuffer(PIXELS.tobytes(), np.float32).reshape(PIXELS.shape),
    "unaligned": unaligned(PIXELS),
    "big-endian": PIXELS.astype(">f4"),
    "lists": PIXELS.tolist(),
    "float64": PIXELS.astype(np.float64),
    "uint8": PIXELS.astype(np.uint8),
    "sliced uint8": PIXELS.astype(np.uint8)[..., ::2],
}


@pytest.mark.parametrize("form", FORMS)
def test_any_array_gives_the_result_of_a_packed_copy(form):
    graph, packed = network(), np.array(FORMS[form], np.float32, order="C")
    np.testing.assert_array_equal(graph(FORMS[form]), graph(packed))
    np.testing.assert_array_equal(FORMS[form], packed)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_channels_last(dtype):
    graph = network(input_formats="nhwc", output_formats=["nhwc"])
    y = graph(PIXELS.transpose(0, 2, 3, 1).astype(dtype, order="C"))
    assert y.flags.c_contiguous
    np.testing.assert_array_equal(y, network()(PIXELS).transpose(0, 2, 3, 1))


@pytest.mark.parametrize("channels", [1, 3, 14, 17])
def test_output_is_the_callers_own(channels):
    graph = network(channels)
    y = graph(PIXELS)
    kept = y.copy()
    graph(-PIXELS)
    del graph
    gc.collect()
    assert y.shape == (2, channels, 18, 20)
    assert y.flags.owndata and y.flags.c_contiguous and y.flags.writeable
    np.testing.assert_array_equal(y, kept)


def test_outputs_never_alias_inputs_constants_or_each_other():
    s = Sketch(0)
    x = s.input(PIXELS)
    y, fixed = s.add(ops.RELU, x), s.add(ops.RELU, PIXELS)
    graph = s.graph(x, s.add(ops.Flatten(), x), y, y, fixed)
    for output in graph(PIXELS):
        np.testing.assert_array_equal(output.ravel(), PIXELS.ravel())
        output[...] = -1
    assert all(output.min() >= 0 for output in graph(PIXELS))


def test_empty_batch():
    s = Sketch(0)
    y = s.add(ops.Flatten(), s.add(ops.GlobalPool("average"), s.conv(s.input(PIXELS), 8, 3)))
    assert s.graph(s.add(ops.Linear(), y, s.random(5, 8)))(PIXELS[:0]).shape == (0, 5)


def test_single_pixel():
    s = Sketch(0)
    y = s.conv(s.conv(s.conv(s.input(s.random(1, 3, 1, 1)), 32, 7, 2), 32, 5, groups=32), 32, 3)
    s.check(s.add(ops.MaxPool((3, 3), ops.Window((2, 2), (), ((1, 1), (1, 1)))), y))


@pytest.mark.skipif(limits.available_memory() < 12e9, reason="needs 9 GB")
def test_tensor_past_two_to_the_31_elements():
    s = Sketch(0)
    y = s.conv(s.input(s.random(1, 1, 2, 16)), 512, 1)
    graph = s.graph(s.add(ops.GlobalPool("max"), y), s.add(ops.Slice(), y, [-1, -1], [2**40, 2**40], [2, 3]))
    x = np.zeros((1, 1, 2049, 2048), np.float32)
    x[..., -1, -1] = 3
    largest, last = graph(x)
    np.testing.assert_array_equal(last, graph(x[..., -2:, -16:])[1])
    np.testing.assert_array_equal(largest, graph(x[..., -2:, -16:])[0])
    graph.release()


def test_impossible_plan_is_refused_quickly():
    s = Sketch(0)
    graph, start = s.graph(s.conv(s.conv(s.input(PIXELS), 65536, 1), 1, 3, 2)), time.monotonic()
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB") as error:
        graph(np.zeros((8, 3, 1024, 1024), np.uint8))
    assert isinstance(error.value, bd.Error)
    assert time.monotonic() - start < 20


def test_errors_name_the_place_and_both_shapes():
    x, y = Value("x"), Value("y")
    pool = Node(ops.MaxPool((5, 5)), (x,), (y,), "pool1")
    port = Port("image", x, np.dtype(np.float32), ("n", 3, None, None))
    graph = bd.Graph.from_net(Net((port,), (Port("y", y),), (pool,)))
    with pytest.raises(ValueError, match=r"'image'.*\(n, 3, \?, \?\), got \(1, 8, 8, 3\).*nhwc"):
        graph(np.zeros((1, 8, 8, 3)))
    with pytest.raises(ValueError, match=r"pool1.*spans 5 pixels.*only 4"):
        graph(np.zeros((1, 3, 4, 4)))
    with pytest.raises(TypeError, match=r"'image' must hold real numbers"):
        graph("photo.jpg")

    s = Sketch(0)
    skip = s.input(PIXELS)
    graph = s.graph(s.add(ops.Concat(1), skip, s.add(ops.Resize(), s.conv(skip, 4, 3, 2), np.float32([1, 1, 2, 2]))))
    with pytest.raises(bd.Error, match=r"node2.*\(1, 3, 5, 5\) and \(1, 4, 6, 6\)"):
        graph(np.zeros((1, 3, 5, 5)))
