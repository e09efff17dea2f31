"""What surrounds the convolutions: single operators, eager against PyTorch and as graphs against the ONNX engines."""

import numpy as np
import pytest
import torch
import zoo
from engines import ONNX_ENGINES, onnx_call

import blockdnn as bd

SHAPES = {"small": (1, 32, 12, 12), "large": (4, 48, 90, 90)}
EXPORTABLE = [
    *("x * x + 1", "x.abs() ** 1.5", "(x.abs() + 1).log()", "lib.where(x > 0, x, -1.0)", "x.sin()", "x.sum()"),
    *("x.mean((2, 3))", "x.argmax(1)", "x.var((2, 3))", "x.cumsum(3)", "x.flatten(1).topk(100)[0]", "x[:, 5:21] + 1"),
    *("lib.cat([x, x], 1)", "x.permute(0, 2, 3, 1).contiguous()", "x @ x.transpose(2, 3)", "F.gelu(x)", "F.mish(x)"),
    *("F.softplus(x)", "F.softmax(x, 1)", "F.group_norm(x, 8)", "F.pixel_shuffle(x, 2)", "F.pad(x, (2, 2, 2, 2))"),
    *("F.interpolate(x, scale_factor=2.0, mode='bilinear')", "F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1))"),
]
LOSSES = ["F.mse_loss(x, x * 2)", "F.smooth_l1_loss(x, x * 2)", "F.binary_cross_entropy_with_logits(x, x.sigmoid())"]
each_size = pytest.mark.parametrize("size", SHAPES)


def function_of(source, library):
    return eval(f"lambda x: {source}", {"lib": library, "F": library.nn.functional})


def check(y, source, x):
    expected = function_of(source, torch)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(np.asarray(y), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.benchmark(max_time=0.1)
@pytest.mark.parametrize("engine", ["blockdnn", "pytorch"])
@each_size
@pytest.mark.parametrize("source", EXPORTABLE + LOSSES)
def test_eager(source, size, engine, measure):
    library, x = bd if engine == "blockdnn" else torch, zoo.noise(*SHAPES[size])
    function, tensor = (
        function_of(source, library),
        library.nn.functional.max_pool2d(library.tensor(x), 1),
    )  # as a layer's
    check(measure(f"{size} eager operators", source, engine, lambda: function(tensor)), source, x)


@pytest.mark.benchmark(max_time=0.1)
@pytest.mark.parametrize("engine", ONNX_ENGINES)
@each_size
@pytest.mark.parametrize("source", EXPORTABLE)
def test_graph(source, size, engine, thread_count, measure, tmp_path):
    module, x = torch.nn.Module(), zoo.noise(*SHAPES[size])
    module.forward = function_of(source, torch)
    call = onnx_call(engine, zoo.export(module, x.shape, tmp_path / "operator.onnx", fixed=True), x, thread_count)
    check(measure(f"{size} operators in a graph", source, engine, call), source, x)
