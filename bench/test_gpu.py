"""Inference and training on a GPU, against PyTorch on cuDNN: channels-last, benchmark mode, the same precision."""

import numpy as np
import pytest
import torch
from training_step import network

import blockdnn as bd

pytest.importorskip("torchvision")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (bd.cuda.is_available() and torch.cuda.is_available()), reason="needs a GPU in both"),
    pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"]),
    pytest.mark.parametrize("precision", ["full", "tf32"]),
]

PEERS = ["pytorch", "pytorch with CUDA graphs"]
WARM_UP = 3


@pytest.fixture(autouse=True)
def pytorch_settings(precision):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"


def prepared(library, name, batch, precision):
    """The model, and images and labels that are already on the GPU."""
    random, model = np.random.default_rng(0), network(name, library).to("cuda")
    x = library.from_numpy(random.standard_normal((batch, 3, 224, 224), np.float32)).to("cuda")
    labels = library.from_numpy(random.integers(1000, size=batch)).to("cuda")
    if library is bd:
        return bd.compile(model, precision=precision, prefer="autotune"), x, labels
    return model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last), labels


def finished(work, engine):
    """A warm call that waits for the GPU."""
    with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch asks for a side stream before a capture
        torch.cuda.synchronize()
        for _ in range(WARM_UP):
            result = work()
    torch.cuda.synchronize()
    if engine == "pytorch with CUDA graphs":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()

    def call():
        output = graph.replay() if engine == "pytorch with CUDA graphs" else work()
        torch.cuda.synchronize()  # the whole device, so our stream too
        return result if output is None else output

    return call


@pytest.mark.parametrize("engine", ["blockdnn", "peer"])
@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("batch", [1, 64])
def test_inference(name, precision, batch, peer, engine, measure):
    engine = peer if engine == "peer" else engine
    model, x, _ = prepared(bd if engine == "blockdnn" else torch, name, batch, precision)
    model.eval()
    with torch.no_grad():
        call = finished(lambda: model(x), engine)
        scores = measure(f"GPU inference against {peer}", f"{name}, {batch}, {precision}", engine, call)
    assert scores.shape == (batch, 1000) and np.isfinite(scores.tolist()).all()


@pytest.mark.parametrize("engine", ["blockdnn", "peer"])
@pytest.mark.parametrize("peer", PEERS)
def test_training(name, precision, peer, engine, measure):
    engine, library = (peer, torch) if engine == "peer" else (engine, bd)
    model, x, labels = prepared(library, name, 64, precision)
    optimizer = library.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    loss = measure(f"GPU training against {peer}", f"{name}, 64, {precision}", engine, finished(step, engine))
    assert np.isfinite(loss.item())
