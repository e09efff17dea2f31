"""The torch.compile backend beside eager PyTorch in channels_last, with its checks of the weights."""

import copy

import pytest
import torch
import torchvision

ENGINES = ("blockdnn", "pytorch")
TRAINING = [("resnet18", 16, 224), ("mobilenet_v2", 16, 224), ("resnet50", 8, 224), ("resnet18", 128, 32)]


def prepared(engine, module, x):
    """A copy of the module and its input, each as the engine runs it best."""
    if engine == "pytorch":
        return copy.deepcopy(module).to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    torch.compiler.reset()
    return torch.compile(copy.deepcopy(module), backend="blockdnn"), x


def network(name):
    torch.manual_seed(0)
    return torchvision.models.get_model(name)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"])
@torch.no_grad()
def test_inference(name, engine, measure, request):
    batch, size = request.config.getoption("batch"), request.config.getoption("size") or 224
    original = network(name).eval()
    module, x = prepared(engine, original, torch.randn(batch, 3, size, size))
    y = measure("torch.compile, inference", f"{name} {batch}x{size}x{size}", engine, lambda: module(x))
    expected = original(x)
    assert (y - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "batch", "size"), TRAINING)
def test_training_step(name, batch, size, engine, measure, request):
    size = request.config.getoption("size") or size
    module, x = prepared(engine, network(name), torch.randn(batch, 3, size, size))
    labels, optimizer = torch.arange(batch), torch.optim.SGD(module.parameters(), 1e-4, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    first = step()
    assert measure("torch.compile, training step", f"{name} {batch}x{size}x{size}", engine, step) < 1.1 * first
