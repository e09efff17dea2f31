"""Resizing follows the library of each front end, and a saved model gives the result of the graph that was saved."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from single_node_models import build_model, run_in_onnxruntime

import blockdnn as bd
from blockdnn.engine.ops.resize import COORDINATES
from blockdnn.nn import functional as F

# Input and output sizes at which float32 and exact arithmetic select different pixels, and some at which they do not.
SIZE_PAIRS = [
    (14, 32),
    (14, 46),
    (20, 48),
    (26, 44),
    (1080, 600),
    (6, 74),
    (2, 82),
    (2, 41),
    (2, 141),
    (9, 9),
    (10, 20),
    (7, 1),
    (12, 9),
]
SCALED_SIZES = [(90, 0.7), (45, 1.4), (100, 1.15), (50, 2.3), (8, 1.1), (8, 2.05), (70, 2.01), (70, 1.01), (30, 0.6)]
INTERPOLATION_MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic"},
    {"mode": "bicubic", "align_corners": True},
    {"mode": "bicubic", "antialias": True},
]


def create_image(*sizes):
    return np.random.default_rng(0).random((1, 2, *sizes), np.float32)


def assert_same_pixels(actual, expected):
    """The tolerance covers the references' float32 positions; another pixel of a random image is far outside it."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-4, strict=True)


@pytest.mark.parametrize("coordinates", COORDINATES[:5])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_matches_onnxruntime(coordinates, rounding):
    cases = [(size, [None, np.array([1, 2, 1, out])]) for size, out in SIZE_PAIRS]
    cases += [(size, [np.float32([1, 1, 1, scale])]) for size, scale in SCALED_SIZES]
    for size, operands in cases:
        x = create_image(1, size)
        model = build_model(
            "Resize", x, None, *operands, coordinate_transformation_mode=coordinates, nearest_mode=rounding
        )
        np.testing.assert_array_equal(bd.load(model)(x), run_in_onnxruntime(model, x), strict=True)


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_dropped_coordinate_mode_matches_onnxruntime_also_after_saving(rounding):
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    cases = [(size, [np.float32([]), np.array([1, 2, 1, out])]) for size, out in SIZE_PAIRS]
    cases += [(size, [np.float32([1, 1, 1, scale])]) for size, scale in [*SCALED_SIZES, (6, 2), (6, 0.5)]]
    for size, operands in cases:
        x = create_image(1, size)
        model = build_model("Resize", x, np.float32([]), *operands, opset=11, **attributes)
        graph, expected = bd.load(model), run_in_onnxruntime(model, x)
        np.testing.assert_array_equal(graph(x), expected, strict=True)
        np.testing.assert_array_equal(run_in_onnxruntime(graph.to_proto(), x), expected, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scales", [(1.1, 1.1), (1.1, 2), (0.7, 1.05)])
def test_scales_that_keep_a_size_match_onnxruntime(mode, scales):
    x = create_image(8, 8)
    model = build_model("Resize", x, None, np.float32([1, 1, *scales]), mode=mode)
    assert_same_pixels(bd.load(model)(x), run_in_onnxruntime(model, x))


@pytest.mark.parametrize(
    ("policy", "sizes", "expected"), [("not_larger", (350, 640), (123, 224)), ("not_smaller", (345, 320), (242, 224))]
)
def test_aspect_preserving_size_rounds_half_up(policy, sizes, expected):
    x = create_image(*sizes)
    model = build_model("Resize", x, None, None, np.array([224, 224]), axes=[2, 3], keep_aspect_ratio_policy=policy)
    y = bd.load(model)(x)
    assert y.shape[2:] == expected
    np.testing.assert_array_equal(y, run_in_onnxruntime(model, x))


def test_interpolated_integers_are_rounded_also_after_saving():
    x = np.uint8(create_image(5, 6) * 256)
    model = build_model("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear")
    graph, (expected,) = bd.load(model), ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(graph(x), expected, strict=True)
    np.testing.assert_array_equal(run_in_onnxruntime(graph.to_proto(), x), expected, strict=True)


def list_interpolations(options):
    """An output width of 1 is left out: with antialias, PyTorch then repeats its first row."""
    cases = [((5, size), {"size": (7, out)}) for size, out in SIZE_PAIRS if out > 1]
    cases += [((size, size), {"scale_factor": scale}) for size, scale in SCALED_SIZES]
    cases += [((8, 9), {"scale_factor": scales}) for scales in ((1.1, 2), (1, 1.1), (3, 0.5))]
    return [(create_image(*sizes), arguments | options) for sizes, arguments in cases]


@pytest.mark.parametrize("options", INTERPOLATION_MODES, ids=str)
def test_interpolate_matches_pytorch(options):
    for x, arguments in list_interpolations(options):
        expected = torch.nn.functional.interpolate(torch.tensor(x), **arguments).numpy()
        assert_same_pixels(F.interpolate(x, **arguments).numpy(), expected)


@pytest.mark.parametrize(("rank", "mode"), [(1, "nearest"), (1, "linear"), (3, "nearest"), (3, "trilinear")])
@pytest.mark.parametrize("scale", [1.1, 2.05, 0.7])
def test_interpolate_matches_pytorch_on_signals_and_volumes(rank, mode, scale):
    x = create_image(*[8] * rank)
    expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=scale, mode=mode).numpy()
    assert_same_pixels(F.interpolate(x, scale_factor=scale, mode=mode).numpy(), expected)


def record_interpolation(shape, **arguments):
    with bd.Graph() as graph:
        graph.output(F.interpolate(bd.input("x", shape), **arguments))
    return graph


@pytest.mark.parametrize("options", INTERPOLATION_MODES, ids=str)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_saved_interpolate_gives_the_same_result(options, is_dynamic):
    for x, arguments in list_interpolations(options):
        graph = record_interpolation((None, 2, None, None) if is_dynamic else x.shape, **arguments)
        model, expected = graph.to_proto(), graph(x)
        assert_same_pixels(run_in_onnxruntime(model, x), expected)
        assert_same_pixels(bd.load(model)(x), expected)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_doubling_is_saved_as_one_resize(mode):
    model = record_interpolation((None, 2, None, None), scale_factor=2, mode=mode).to_proto()
    assert [node.op_type for node in model.graph.node] == ["Resize"]
