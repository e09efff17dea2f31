"""Single layers: typical ones on every engine, random ones against PyTorch, and the cost of a tiny call."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import zoo
from engines import ALL_ENGINES, onnx_call, pytorch_call

import blockdnn as bd

# name: the layer, its arguments, and the channels and side of its input
TYPICAL = {
    "stem 7x7": ("Conv2d", (3, 64, 7, 2, 3), 3, 224),
    "3x3, 64 at 56": ("Conv2d", (64, 64, 3, 1, 1), 64, 56),
    "3x3, 256 at 14": ("Conv2d", (256, 256, 3, 1, 1), 256, 14),
    "3x3, 512 at 7": ("Conv2d", (512, 512, 3, 1, 1), 512, 7),
    "3x3, stride 2": ("Conv2d", (128, 256, 3, 2, 1), 128, 28),
    "3x3, dilated": ("Conv2d", (128, 128, 3, 1, 2, 2), 128, 28),
    "3x3, 32 groups": ("Conv2d", (256, 256, 3, 1, 1, 1, 32), 256, 28),
    "1x1, 256 to 64": ("Conv2d", (256, 64, 1), 256, 56),
    "1x1, 512 to 2048": ("Conv2d", (512, 2048, 1), 512, 7),
    "depthwise 3x3": ("Conv2d", (144, 144, 3, 1, 1, 1, 144), 144, 56),
    "depthwise 5x5": ("Conv2d", (480, 480, 5, 1, 2, 1, 480), 480, 14),
    "transposed 2x2": ("ConvTranspose2d", (128, 64, 2, 2), 128, 64),
    "max pool 3x3": ("MaxPool2d", (3, 2, 1), 64, 112),
    "average pool 2x2": ("AvgPool2d", (2,), 128, 56),
    "global pool": ("AdaptiveAvgPool2d", (1,), 2048, 7),
}
TINY = ("Conv2d", (16, 16, 3, 1, 1), 16, 8)


def random_layer(seed):
    choice = random.Random(seed).choice
    side = choice([7, 13, 14, 20, 28, 37, 56, 75, 112])
    channels, filters = (choice([3, 8, 16, 24, 32, 40, 64, 96, 128, 200, 256]) for _ in range(2))
    kernel, stride = choice([1, 3, 3, 3, 5, 7]), choice([1, 1, 2])
    if seed % 4 == 3:
        kernel = choice([2, 3, 3, 5])
        return choice(["MaxPool2d", "AvgPool2d"]), (kernel, stride, (kernel - 1) // 2), channels, side
    groups = choice([1, 1, 1, channels, 4 if channels % 4 == filters % 4 == 0 else 1])
    filters = channels if groups == channels else filters
    dilation = choice([1, 1, 1, 2])
    return "Conv2d", (channels, filters, kernel, stride, kernel // 2 * dilation, dilation, groups), channels, side


def eager_layer(engine, kind, arguments):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*arguments).requires_grad_(False)
    if engine != "blockdnn":
        return theirs
    ours = getattr(bd.nn, kind)(*arguments).requires_grad_(False)
    ours.load_state_dict(theirs.state_dict())
    return ours


def check(y, kind, arguments, x):
    expected = eager_layer("pytorch", kind, arguments)(torch.from_numpy(x)).numpy()
    assert np.abs(np.asarray(y) - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("engine", ALL_ENGINES)
@pytest.mark.parametrize("name", [*TYPICAL, "tiny"])
def test_one_layer_graph(name, engine, thread_count, measure, tmp_path, request):
    kind, arguments, channels, side = TYPICAL.get(name, TINY)
    x = zoo.noise(1 if name == "tiny" else request.config.getoption("batch"), channels, side, side)
    layer = eager_layer("pytorch", kind, arguments)
    if engine == "pytorch":
        call = pytorch_call(layer, x, torch.contiguous_format)
    else:
        call = onnx_call(engine, zoo.export(layer, x.shape, tmp_path / "layer.onnx"), x, thread_count)
    group, case = ("call overhead", "graph, 16 at 8") if name == "tiny" else ("layers", name)
    check(measure(group, case, engine, call), kind, arguments, x)


@pytest.mark.benchmark(max_time=0.1)
@pytest.mark.parametrize("engine", ["blockdnn", "pytorch"])
@pytest.mark.parametrize("seed", range(100))
def test_random_layer(seed, engine, measure, request):
    kind, arguments, channels, side = random_layer(seed)
    x = zoo.noise(request.config.getoption("batch"), channels, side, side)
    layer = eager_layer(engine, kind, arguments)
    source = bd.tensor(x) if engine == "blockdnn" else torch.from_numpy(x)
    case = f"{seed}: {kind}{arguments} on {channels} at {side}"
    check(measure("random layers", case, engine, lambda: layer(source).numpy()), kind, arguments, x)


@pytest.mark.parametrize("engine", ["blockdnn", "pytorch"])
def test_tiny_eager_call(engine, measure):
    kind, arguments, channels, side = TINY
    x, layer = zoo.noise(1, channels, side, side), eager_layer(engine, kind, arguments)
    source = bd.tensor(x) if engine == "blockdnn" else torch.from_numpy(x)
    check(measure("call overhead", "eager layer, 16 at 8", engine, lambda: layer(source)), kind, arguments, x)


def test_tiny_graph_call(measure):
    """By position, and without the adapter that the engines share above."""
    kind, arguments, channels, side = TINY
    x, graph = zoo.noise(1, channels, side, side), bd.Graph()
    layer = eager_layer("blockdnn", kind, arguments).eval()
    with graph:
        graph.output(layer(bd.input("x", x.shape)))
    check(measure("call overhead", "graph(x), 16 at 8", "blockdnn", partial(graph, x)), kind, arguments, x)
