"""Every operator survives a save: the checker accepts it, ONNX Runtime agrees, and it loads to the same bits."""

import numpy as np
import pytest
from against_torch import Call, evaluate
from onnx_cases import CASES
from onnx_support import load, make_model, noise
from saving_support import assert_round_trip

import blockdnn as bd
from blockdnn.engine import ops
from blockdnn.onnx.export.speller import RULES


@pytest.mark.parametrize(("body", "operands", "opset"), CASES, ids=[body[:90] for body, _, _ in CASES])
def test_imported_operator(body, operands, opset):
    model, feed = make_model(body, opset, **operands)
    assert_round_trip(load(model), *feed.values())


@pytest.mark.parametrize("shapes", [None, (2, 8, 6, 10)], ids=["open", "fixed"])
@pytest.mark.parametrize(
    "source",
    [
        *(f"F.{name}(x)" for name in ("relu", "relu6", "silu", "gelu", "mish", "hardswish", "hardsigmoid", "elu")),
        *(f"F.{name}(x)" for name in ("selu", "softplus", "leaky_relu", "hardtanh")),
        "F.gelu(x, approximate='tanh')",
        "F.log_softmax(x, 1)",
        "F.adaptive_avg_pool2d(x, (4, 7))",
        "F.adaptive_avg_pool2d(x, (None, 13))",
        "F.adaptive_max_pool2d(x, (4, 3))",
        "F.adaptive_avg_pool2d(x, 1).flatten(1)",
        "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)",
        "F.max_pool2d(x, 2, return_indices=True)",
        "F.group_norm(x, 2)",
        "F.instance_norm(x)",
        "F.layer_norm(x.reshape(-1, 4), (4,))",
        "F.normalize(x)",
        "F.linear(x.reshape(2, -1, 4), x.reshape(-1, 4)[:3])",
        "F.pixel_shuffle(x, 2)",
        "F.pixel_unshuffle(x, 2)",
        "F.pad(x, (1, 2, 0, 3), 'reflect')",
        "F.pad(x, (0, -x.size(3) % 4, 0, 1), value=2)",
        "F.interpolate(x, scale_factor=2)",
        "F.interpolate(x, (5, 13), mode='bicubic', align_corners=True)",
        "F.interpolate(x[:, :, ::2], x.shape[2:], mode='bilinear')",
        "x.view(x.size(0), -1)",
        "x[:, 1, None, :, 1:x.size(2) // 2]",
        "x % 0.7 + x % -0.3",
        "x + lib.ones_like(x)",
        "lib.where(x > 0, x, 0.5).to('int32').clamp(0, 1)",
        "x.topk(2, 1)",
        "x.max(1)",
        "x",
    ],
)
def test_recorded_operator(source, shapes):
    graph = bd.compile(Call(lambda x: evaluate(source, bd, x=x)).eval())
    graph(x := noise(2, 8, 6, 10))
    assert_round_trip(graph, x, shapes=shapes)
    if shapes is None:
        assert_round_trip(graph, noise(3, 12, 8, 14))


@pytest.mark.parametrize("name", ["expm1", "log1p", "affine", "scaled_tanh"])
def test_function_that_onnx_lacks_is_saved_within_rounding(name):
    with bd.Graph() as graph:
        graph.output(graph.add_node(name, bd.input("x", (None,)), alpha=0.5, beta=2))
    assert_round_trip(graph, np.abs(noise(9)), exact=False)


def test_recurrence_without_its_product():
    with bd.Graph() as graph:
        inputs = [bd.input("x", (None, 2, 16)), noise(1, 16, 4)]
        graph.output(graph.add_node("Recurrent", inputs, kind="lstm"))
    assert_round_trip(graph, noise(3, 2, 16), exact=False)


def test_only_operators_of_training_lack_a_spelling():
    kinds = [kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Op)]
    lacking = {kind.__name__ for kind in kinds if RULES.keys().isdisjoint(kind.__mro__)}
    lacking -= {
        "Op",
        "BlockShuffle",
        "Reshaping",
        "Tabulated",
        "Adjoint",
        "FilterVariance",
        "ParameterUpdate",
        "Random",
    }
    assert all(name.endswith("Gradient") for name in lacking)
