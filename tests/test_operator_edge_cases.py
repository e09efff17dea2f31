"""Rare inputs, on which each front end follows its own library or specification."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from single_node_models import build_model, run_in_onnxruntime

import blockdnn as bd
from blockdnn import nn
from blockdnn.nn import functional as F

NAN_ROWS = np.float32([[np.nan, 1, 3, 2], [1, -np.nan, np.inf, 2], [1, 3, 3, np.nan], [np.nan] * 4, [4, 1, 1, 4]])


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


def assert_matches_onnxruntime(model, x, **options):
    np.testing.assert_array_equal(bd.load(model, **options)(x), run_in_onnxruntime(model, x), strict=True)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_top_k_ranks_nan_highest(largest, count, backend):
    model = build_model("TopK", NAN_ROWS, [count], largest=largest, output_index=1)
    assert_matches_onnxruntime(model, NAN_ROWS, backend=backend)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_and_argmax_of_nan_match_pytorch(descending):
    actual, expected = bd.tensor(NAN_ROWS), torch.tensor(NAN_ROWS)
    assert (
        actual.sort(1, descending)[1].tolist() == expected.sort(dim=1, descending=descending, stable=True)[1].tolist()
    )
    assert actual.argmax(1).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_onnx_arg_reduction_skips_nan(op_type, last, axis, backend):
    x = np.tile(NAN_ROWS, (4, 1))
    x = x if axis else x.T.copy()
    assert_matches_onnxruntime(build_model(op_type, x, axis=axis, select_last_index=last), x, backend=backend)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("widths", [(-3, 3), (2, -3), (-5, 2), (-1, -1)])
def test_padding_reads_the_uncropped_input(mode, widths):
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5)
    assert F.pad(x, widths, mode).tolist() == torch.nn.functional.pad(torch.tensor(x), widths, mode).tolist()


def test_reflection_by_dynamic_width_reads_the_uncropped_input():
    with bd.Graph() as graph:
        x = bd.input("x", (1, 1, None))
        graph.output(F.pad(x, (2 - x.shape[2], 3), "reflect"))
    assert graph(np.arange(5, dtype=np.float32).reshape(1, 1, 5)).tolist() == [[[3, 4, 3, 2, 1]]]


def test_backward_slice_to_the_largest_index_is_empty():
    """The specification clamps the end to the last element. ONNX Runtime departs from it, and reverses."""
    x = np.arange(5, dtype=np.float32)
    assert bd.load(build_model("Slice", x, [-1], [2**63 - 1], [0], [-1]))(x).shape == (0,)


@pytest.mark.parametrize(
    ("op_type", "gate_count", "output_index"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 1), ("LSTM", 4, 2)]
)
def test_empty_sequence_ends_with_zero_state(op_type, gate_count, output_index):
    rng = np.random.default_rng(0)
    shapes = (3, 2, 2), (1, 2 * gate_count, 2), (1, 2 * gate_count, 2), (1, 2, 2)
    x, weight, recurrent_weight, state = (rng.random(shape, np.float32) for shape in shapes)
    operands = weight, recurrent_weight, None, np.int32([0, 2]), *[state] * (2 if op_type == "LSTM" else 1)
    model = build_model(op_type, x, *operands, hidden_size=2, output_index=output_index)
    actual = bd.load(model)(x)
    assert not actual[:, 0].any()
    np.testing.assert_allclose(actual, run_in_onnxruntime(model, x), atol=1e-6)


@pytest.mark.parametrize("bounds", [(), (0,), (None, 1), (-np.inf, np.inf)])
def test_omitted_clip_bound_is_finite(bounds):
    x = np.float32([np.inf, -np.inf, 0.5])
    assert_matches_onnxruntime(
        build_model("Clip", x, *(bound if bound is None else np.float32(bound) for bound in bounds)), x
    )


@pytest.mark.parametrize(("opset", "expected"), [(9, [[0, 0, 0], [0, 1, 0]]), (11, [[0, 0, 1], [0, 1, 0]])])
def test_negative_one_hot_index_follows_the_opset(opset, expected):
    x = np.array([-1, 1])
    assert bd.load(build_model("OneHot", x, [3], np.float32([0, 1]), opset=opset))(x).tolist() == expected


@pytest.mark.parametrize(
    ("code", "dtype"), [(TensorProto.FLOAT16, torch.float16), (TensorProto.BFLOAT16, torch.bfloat16)]
)
def test_cast_through_half_precision_rounds(code, dtype):
    x = np.concatenate([np.arange(-4200, 4200), [2.9999, 254.97, 1e-6, 7e4, 3.4e38, np.inf, np.nan]]).astype(np.float32)
    model = build_model("Cast", x, to=code)
    model.graph.node.append(helper.make_node("Cast", ["y0"], ["widened"], to=TensorProto.FLOAT))
    model.graph.output[0].name = "widened"
    graph, expected = bd.load(model), torch.tensor(x).to(dtype).float().numpy()
    for actual in (graph(x), bd.load(graph.to_proto())(x), run_in_onnxruntime(graph.to_proto(), x)):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_cast_like_rounds_a_value_that_was_float16_before():
    x = np.float16([2048, 3])
    model = build_model("Cast", x, to=TensorProto.FLOAT)
    model.graph.node.extend(
        [
            helper.make_node("Constant", [], ["offset"], value_float=0.9999),
            helper.make_node("Add", ["y0", "offset"], ["sum"]),
            helper.make_node("CastLike", ["sum", "x"], ["half"]),
            helper.make_node("Cast", ["half"], ["integers"], to=TensorProto.INT32),
        ]
    )
    model.graph.output[0].name = "integers"
    assert bd.load(model)(x).tolist() == [2048, 4]


def make_weights_an_input(model, weights):
    """The first constant becomes an input of dynamic shape."""
    name = model.graph.initializer.pop(0).name
    model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.UINT8, [None] * weights.ndim))


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("op_type", "input_shape", "weight_shape", "attributes"),
    [
        ("ConvInteger", (1, 256, 5, 5), (8, 256, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (2, 202, 5, 5), (6, 101, 3, 3), {"group": 2}),
        ("ConvInteger", (1, 1, 34, 34), (2, 1, 31, 31), {}),
        ("MatMulInteger", (2, 3, 2001), (2001, 9), {}),
        ("MatMulInteger", (2, 3, 900), (2, 900, 4), {}),
    ],
)
def test_integer_products_are_exact(op_type, input_shape, weight_shape, attributes, is_constant):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(100, 256, shape, np.uint8) for shape in (input_shape, weight_shape))
    model = build_model(op_type, x, weights, np.uint8(3), np.uint8(5), **attributes)
    inputs = [x] if is_constant else [x, weights]
    if not is_constant:
        make_weights_an_input(model, weights)
    expected = run_in_onnxruntime(model, *inputs)
    assert expected.max() > 2**24
    np.testing.assert_array_equal(bd.load(model)(*inputs), expected, strict=True)


@pytest.mark.parametrize("channel_count", [3840, 840])
def test_shape_error_names_static_sizes_and_hides_dynamic_ones(channel_count):
    with bd.Graph(), pytest.raises(bd.Error, match=rf"\(\?, {channel_count}, \?, \?\)"):
        nn.Conv2d(3, 8, 1)(bd.input("x", (None, channel_count, None, None)))
