"""Graphs made from torch modules."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from against_torch import assert_close
from test_torch_backend import Around, Residual, through_view, view_sees_change
from torch import nn
from torch.nn import functional as F

import blockdnn as bd


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_importing_needs_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, blockdnn; assert 'torch' not in sys.modules"], check=True)


def test_a_copy_in_eval_mode_with_open_axes():
    module = Residual(0.5)
    module(torch.randn(4, 3, 16, 16))
    graph = bd.from_torch(module, torch.randn(1, 3, 16, 16), algorithm="direct")
    assert module.training and not graph.training
    assert graph.input_names == ["x"]
    assert [name for name, _ in graph.named_parameters()] == [name for name, _ in module.named_parameters()]
    assert "body.0" in [node.name for node in graph.net.nodes]
    inputs = [torch.randn(shape) for shape in [(1, 3, 16, 16), (3, 3, 21, 40)]]
    expected = [module.eval()(x) for x in inputs]
    module.stem[0].weight.data.zero_()
    for candidate in (graph, pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert_close([candidate(x.numpy()) for x in inputs], expected)


def test_saving_keeps_axes_open_or_refuses(tmp_path):
    path, x = tmp_path / "model.onnx", torch.randn(3, 3, 21, 40)
    module = Residual().eval()
    bd.from_torch(module, torch.randn(1, 3, 16, 16)).save(path)
    assert_close(bd.load(path)(x), module(x))

    module, x = Around(FUNCTIONS["branch on a size"]), torch.randn(2, 4, 6, 5)
    graph = bd.from_torch(module, x)
    with pytest.raises(bd.Error, match="open axis"):
        graph.save(path)
    graph.save(path, shapes=(2, 4, 6, 5))
    assert_close(bd.load(path)(x), module(x))


def into_constant(x, a, b):
    total = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    total[:, :2] = a(x)[:, 2:]
    total += x
    return b(total), total * 2


FUNCTIONS = {
    **{f.__name__: f for f in (through_view, view_sees_change, into_constant)},
    "branch on a size": lambda x, a, b: a(x) if len(x) == 1 else b(x) if x.shape[-1] % 2 else x * x.size(2),
    "squeeze": lambda x, a, b: a(x).mean((2, 3), keepdim=True).squeeze(),
    "resize": lambda x, a, b: F.interpolate(F.max_pool2d(a(x), 2), x.shape[-2:], mode="bilinear") + x,
    "shuffle": lambda x, a, b: a(x).view(len(x), 2, 2, *x.shape[2:]).transpose(1, 2).contiguous().flatten(1, 2),
    "arithmetic": lambda x, a, b: (1 - a(x)) ** 2 / (2 / (3 + x.abs())) + torch.arange(x.size(3)) * (x > 0) + -x,
    "computed weights": lambda x, a, b: F.conv2d(x, a.weight - a.weight.mean((1, 2, 3), keepdim=True)),
    "ranked": lambda x, a, b: (a(x).max(1).values, *torch.topk(b(x), 2, dim=1)),
    "attention": lambda x, a, b: F.scaled_dot_product_attention(a(x), b(x), x).mT.softmax(-1),
    "causal": lambda x, a, b: F.scaled_dot_product_attention(a(x), b(x), x, is_causal=True).masked_fill(x > 1, 3),
    "norms": lambda x, a, b: F.normalize(a(x)) + x.norm(p=2, dim=(2, 3), keepdim=True),
    "lookup": lambda x, a, b: a.bias[x.argmax(1)],
    "selected": lambda x, a, b: torch.addcmul(x, a(x), x, value=2).index_select(1, torch.tensor([3, 0])),
    "layouts": lambda x, a, b: a(x.to(x.device).contiguous(memory_format=torch.channels_last)).type_as(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_right_at_other_shapes(name):
    module = Around(FUNCTIONS[name])
    graph = bd.from_torch(module, np.zeros((2, 4, 6, 6), np.float32))
    for shape in [(2, 4, 6, 6), (1, 4, 6, 6), (3, 4, 8, 5)]:
        x = torch.randn(shape)
        assert_close(graph(x), module(x))


def test_a_function_that_pytorch_writes_in_python():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    assert_close(bd.from_torch(module, x[:2, :4])(x), module(x))


def test_several_inputs_and_named_outputs():
    class Pair(nn.Module):
        def forward(self, left, right):
            return {"sum": left + right, "product": left * right}

    x, y = torch.randn(2, 3, 4)
    results = bd.from_torch(Pair(), (x, y)).run({"left": x, "right": y})
    assert_close([results["sum"], results["product"]], [x + y, x * y])


def test_the_graph_trains():
    module, x = Residual(), torch.randn(4, 3, 16, 16)
    graph = bd.from_torch(module, x).train()
    for model in (graph, module):
        (model(x) ** 2).sum().backward()
    assert_close([p.grad for p in graph.parameters()], [p.grad for p in module.parameters()])
    assert_close(list(graph.buffers()), list(module.buffers()))


def through_view_of_constant(x, a, b):
    total = torch.zeros(2, 4, 6, 6)
    total[0].add_(x[0])
    return total


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(Around(lambda x, a, b: torch.fft.fft2(x))), r"^layer 0 \(Around\): .* PyTorch's fft_fft2"),
        (Around(lambda x, a, b: x.div(2, rounding_mode="floor")), "does not take these arguments"),
        (Around(lambda x, a, b: a(x) if x.sum() > 0 else x), "branch on a tensor's values"),
        (Around(lambda x, a, b: x + torch.randn(6)), "randn"),
        (Around(lambda x, a, b: x + torch.empty(6).normal_()), "random numbers"),
        (Around(through_view_of_constant), "changed in place"),
        (nn.LazyConv2d(2, 1), "without values"),
        (bd.nn.ReLU(), "expected a torch.nn.Module"),
    ],
)
def test_refusals(module, message):
    with pytest.raises(bd.Error, match=message):
        bd.from_torch(module, torch.randn(2, 4, 6, 6))
