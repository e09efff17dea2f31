"""Runs the manual's examples as they are written. Those of scale.md run in test_ray.py and test_mpi.py."""

import ast
import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from against_torch import assert_close, noise
from manual import examples, run_examples
from pool_support import run_python
from small_network import image, save_classifier, small_graph

import blockdnn as bd


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def torch_model():
    torch.compiler.reset()
    layers = torch.nn
    return layers.Sequential(layers.Conv2d(3, 4, 3), layers.ReLU(), layers.AdaptiveAvgPool2d(1), layers.Flatten())


def test_readme(monkeypatch):
    monkeypatch.setattr(bd, "set_num_threads", lambda count: None)  # it would outlast the test
    save_classifier("model.onnx")
    x, model = noise(1, 3, 64, 64), torch_model()
    names = run_examples("README.md", x=x, model=model, torch=torch)
    assert names["y"].shape == (1, 8)
    assert_close(names["fast"](torch.tensor(x)).detach(), model(torch.tensor(x)).detach())


def test_layers():
    assert run_examples("docs/layers.md")["scores"].shape == (2, 10)


def test_training():
    names = run_examples("docs/training.md")
    assert names["dx"].shape == names["images"].shape


def test_graphs(tmp_path):
    run_examples("docs/graphs.md")
    assert (tmp_path / "module.onnx").exists()


def test_onnx():
    with bd.Graph() as graph:
        graph.output(bd.relu(bd.input("image", (2,))))
    graph.save("net.onnx")
    # In a process of its own, since `install` replaces onnxruntime.
    check = "import onnxruntime; print(scores.tolist(), onnxruntime.__name__)"
    output = run_python("\n".join(["x = [-1.0, 2.0]", *examples("docs/onnx.md"), check]))
    assert output.strip() == "[0.0, 2.0] blockdnn.onnx"


def test_pytorch(caplog):
    caplog.set_level(logging.WARNING, "blockdnn")  # restores the level that an example sets
    model, images = torch_model(), torch.tensor(noise(2, 3, 16, 16))
    before = model(images).detach()
    names = run_examples(
        "docs/pytorch.md",
        **{"torch": torch, "F": torch.nn.functional, "bd": bd, "logging": logging},
        **{"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)},
        **{"images": images, "labels": torch.arange(2), "batch": images.numpy()},
    )
    assert_close(names["scores"], model(images).detach())
    assert not np.allclose(names["scores"], before)


def test_threads():
    graph, x = small_graph(), image(8)
    names = {"bd": bd, "asyncio": asyncio, "ThreadPoolExecutor": ThreadPoolExecutor}
    names |= {"graph": graph, "detector": graph, "segmenter": graph, "x": x, "images": [x, x]}
    asyncio.run(
        eval(compile("\n".join(examples("docs/threads.md")), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    )
    np.testing.assert_array_equal([*names["results"], names["y"], names["a"], names["b"]], [graph(x)] * 5)
