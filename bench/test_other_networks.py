"""Architectures from timm that nothing was tuned on, with random weights, beside ONNX Runtime and OpenVINO."""

import numpy as np
import timm
import torch
import zoo
from architectures import randomized
from engines import ONNX_ENGINES, onnx_call

DRAWN = (  # a small one from each of twelve families that were drawn at random
    *("ghostnetv2_100", "efficientnet_lite0", "starnet_s1", "inception_next_atto", "darknet17", "hardcorenas_a"),
    *("rdnet_tiny", "convnextv2_atto", "cspresnet50", "resnest14d", "regnetz_005", "tresnet_m"),
)


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("timm")
    cases = [(name, engine) for name in (names.split(",") if names else DRAWN) for engine in ONNX_ENGINES]
    metafunc.parametrize(("name", "engine"), cases)


def test_network(name, engine, thread_count, measure, models, request):
    batch, size = request.config.getoption("batch"), request.config.getoption("size") or 224
    x, path = zoo.photos(batch, size), models / f"{name}.{batch}x{size}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        models.mkdir(parents=True, exist_ok=True)
        zoo.export(randomized(timm.create_model(name), x.shape), x.shape, path, fixed=True)
    y = measure(
        "other networks", f"{name} {batch}x{size}x{size}", engine, onnx_call(engine, str(path), x, thread_count)
    )
    if engine == "blockdnn":
        expected = onnx_call("onnxruntime", str(path), x, 1)()
        assert np.abs(y - expected).max() <= 1e-4 * np.abs(expected).max()
