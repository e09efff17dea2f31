"""Saved models on inputs where ONNX's defaults differ from the operator that was saved."""

import io

import numpy as np
import pytest
import torch
from single_node_models import run_in_onnxruntime

import blockdnn as bd


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 17])
def test_resize_to_computed_size_loads_in_onnxruntime(opset):
    """PyTorch exports `size=` as Shape, Slice, Concat and Resize."""
    module, x = torch.nn.Upsample(size=(12, 16), mode="bilinear"), torch.rand(1, 4, 6, 8)
    torch.onnx.export(module, (x,), buffer := io.BytesIO(), opset_version=opset, dynamo=False)
    np.testing.assert_allclose(
        run_in_onnxruntime(bd.load(buffer.getvalue()).to_proto(), x.numpy()), module(x), atol=1e-6
    )


@pytest.mark.parametrize("function", [lambda x: x.clamp(min=0.5), lambda x: x.argmax(1), lambda x: x.argmin(1)])
def test_saved_model_keeps_results_for_non_finite_values(function):
    x = np.float32([[1, np.inf, 2], [1, np.nan, 2]])
    with bd.Graph() as graph:
        graph.output(function(bd.input("x", x.shape)))
    np.testing.assert_array_equal(run_in_onnxruntime(graph.to_proto(), x), graph(x))
    np.testing.assert_array_equal(bd.load(graph.to_proto())(x), graph(x))
