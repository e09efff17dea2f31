"""Seeded random graphs against ONNX Runtime and PyTorch.

BLOCKDNN_GRAPH_SEEDS=START:STOP selects the seeds of both tests.
"""

import os
import random

import onnx.printer
import pytest
import torch
from random_graphs.common import InvalidCaseError, MismatchError
from random_graphs.gradient_checks import check_gradients
from random_graphs.inference_checks import check_inference
from random_graphs.models import GraphGenerator
from random_graphs.modules import generate_module

SEEDS = range(*map(int, os.environ.get("BLOCKDNN_GRAPH_SEEDS", "0:48").split(":")))
INPUT_COUNT = 3  # an input at the kink of an activation can change a gradient, so a module must fail on all of these


@pytest.fixture(autouse=True, scope="module")
def configure_torch():
    """oneDNN is off, since its backward pass of a strided, channels-last 1x1 convolution can corrupt the heap."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("seed", SEEDS)
def test_model_matches_onnxruntime(seed):
    model, feeds = GraphGenerator(seed).generate_model()
    try:
        check_inference(model, feeds)
    except InvalidCaseError as error:
        pytest.skip(f"ONNX Runtime refuses the model or overflows: {error}")
    except Exception as error:
        error.add_note("\n".join(map(onnx.printer.to_text, model.graph.node)))
        raise


@pytest.mark.parametrize("seed", SEEDS)
def test_module_matches_pytorch(seed):
    mismatches = []
    for data_seed in range(INPUT_COUNT):
        try:
            return check_gradients(seed, data_seed)
        except InvalidCaseError as error:
            pytest.skip(f"PyTorch refuses the module or overflows: {error}")
        except MismatchError as mismatch:
            mismatches.append(mismatch)
    pytest.fail(f"{mismatches} for the layers, steps, outputs and input shape {generate_module(random.Random(seed))}")
