"""Whole networks in training: eager, compiled and loaded from ONNX."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, assert_layers_train_alike, gradients, noise, twins
from redirect import torchvision_on

import blockdnn as bd
from blockdnn import optim
from blockdnn.nn import functional as F

X = noise(8, 3, 16, 16)
WAYS = {"eager": lambda net: net, "compiled": bd.compile}
both_ways = pytest.mark.parametrize("wrap", WAYS.values(), ids=WAYS)


def resnet(library, dropout=0.0):
    layers = library.nn

    def unit(inputs, outputs, side, stride):
        return layers.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), layers.BatchNorm2d(outputs)

    class Block(layers.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.body = layers.Sequential(
                *unit(inputs, outputs, 3, stride), layers.ReLU(True), *unit(outputs, outputs, 3, 1)
            )
            self.shortcut = layers.Sequential(*unit(inputs, outputs, 1, stride)) if stride > 1 else layers.Identity()

        def forward(self, x):
            y = self.body(x)
            y += self.shortcut(x)
            return y.relu_()

    head = layers.AdaptiveAvgPool2d(1), layers.Flatten(), layers.Dropout(dropout), layers.Linear(40, 5)
    stem = *unit(3, 32, 3, 1), layers.ReLU(True), layers.MaxPool2d(3, 2, 1)
    return layers.Sequential(*stem, Block(32, 32, 1), Block(32, 40, 2), *head)


def train(library, model, steps=20):
    optimizer, losses = library.optim.SGD(model.parameters(), 0.002, 0.9, weight_decay=1e-3), []
    data = torch.utils.data.TensorDataset(torch.tensor(noise(30, 3, 16, 16)), torch.arange(30) % 5)
    for x, labels in ([*torch.utils.data.DataLoader(data, 8)] * steps)[:steps]:
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_tracks(ours, theirs):
    """Rounding flips a ReLU now and then, so runs drift apart by more than one step's error."""
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=2e-3, atol=2e-3)


@both_ways
def test_twenty_steps_track_pytorch(wrap):
    ours, theirs = twins(resnet)
    model = wrap(ours)
    assert_tracks(train(bd, model), train(torch, theirs))
    assert_tracks(ours.state_dict().values(), theirs.state_dict().values())
    theirs.load_state_dict({key: torch.from_dlpack(value) for key, value in ours.state_dict().items()})
    assert_close(model.eval()(X), theirs.eval()(torch.tensor(X)))


@both_ways
def test_training_is_bit_identical_on_any_number_of_threads(wrap):
    before, runs = bd.get_num_threads(), set()
    try:
        for count in (1, 2, 3):
            bd.set_num_threads(count)
            bd.manual_seed(0)
            losses = train(bd, wrap(net := resnet(bd, dropout=0.3)))
            runs.add((*losses, *(value.numpy().tobytes() for value in net.state_dict().values())))
    finally:
        bd.set_num_threads(before)
    assert len(runs) == 1


@pytest.mark.parametrize("activation", ["ReLU", "ReLU6", "LeakyReLU", "Hardswish", "SiLU", "GELU", "Tanh"])
def test_batch_norm_with_its_activation(activation):
    """Large enough that results are written past the cache."""

    def build(library):
        return library.nn.Sequential(library.nn.BatchNorm2d(20), getattr(library.nn, activation)())

    ours, theirs = twins(build)
    x = noise(4, 20, 64, 64).round(1)  # few distinct values, so that none lies on a kink
    assert_layers_train_alike(ours, theirs, x)
    graph = bd.compile(ours)
    graph.reset_times()
    graph(bd.tensor(x, requires_grad=True)).sum().backward()
    assert any("slope" in step.algorithm for step in graph.get_times()) == (activation == "Tanh")


def test_compiled_module_draws_the_eager_random_numbers():
    module = Call(lambda x: F.dropout(x) + F.dropout2d(x) * bd.randn(16) + bd.zeros(1).bernoulli_()).train()
    results = []
    for model in (module, bd.compile(module)):
        bd.manual_seed(1)
        results.append([model(X), model(X)])
    assert_close(*results)
    assert not np.array_equal(*results[1])


def test_modes_alternate_without_stale_weights():
    graph = bd.compile(net := resnet(bd))
    for _ in range(2):
        train(bd, graph.train(), 1)
        y = graph.eval()(X)
        assert type(y) is np.ndarray and not net.training
        assert_close(y, copy.deepcopy(net)(X))
    assert len(graph._trainers()) == 1


def test_no_grad_in_training_mode_only_moves_statistics():
    graph = bd.compile(net := resnet(bd))
    with bd.no_grad():
        assert not graph(X).requires_grad
    assert net[1].num_batches_tracked.item() == 1


def test_only_what_is_not_frozen_gets_backward_steps():
    def backward_steps():
        graph.reset_times()
        graph.zero_grad()
        graph(X).sum().backward()
        return {step.name.removesuffix(" backward") for step in graph.get_times() if step.name.endswith(" backward")}

    graph = bd.compile(net := resnet(bd))
    assert {"0", "4.body.0", "9"} <= backward_steps()
    net[:9].requires_grad_(False)
    assert backward_steps() == {"9"}
    assert [name for name, parameter in graph.named_parameters() if parameter.grad is not None] == [
        "9.weight",
        "9.bias",
    ]


def test_step_between_forward_and_backward_is_an_error():
    graph = bd.compile(resnet(bd))
    first, second = graph(X).sum(), graph(X).sum()
    first.backward()
    optim.SGD(graph.parameters()).step()
    with pytest.raises(bd.Error, match="optimiser's step"):
        second.backward()


def test_graph_between_eager_layers_with_an_unused_output():
    def build(library):
        return library.nn.ModuleList([library.nn.Conv2d(3, 9, 1), library.nn.Conv2d(9, 9, 3)])

    ours, theirs = twins(build)
    graph = bd.compile(Call(lambda x: (ours[1](ours[1](x)), x.exp(), x.argmax())).train())
    expected = gradients(torch, lambda x: theirs[1](theirs[1](theirs[0](x))).tanh(), [X], theirs.parameters())
    assert_close(gradients(bd, lambda x: graph(ours[0](x))[0].tanh(), [X], ours.parameters()), expected)


def test_channels_last_graph_trains():
    ours, theirs = twins(lambda library: library.nn.Conv2d(3, 4, 3))
    graph, x = bd.compile(ours, input_formats="nhwc", output_formats="nhwc"), noise(2, 5, 6, 3)
    expected = gradients(torch, lambda x: theirs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), [x], theirs.parameters())
    assert_close(gradients(bd, graph, [x], ours.parameters()), expected)


def loaded(module):
    torch.onnx.export(
        module,
        torch.tensor(X),
        file := io.BytesIO(),
        dynamo=False,
        do_constant_folding=False,
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
    )
    return bd.load(file.getvalue())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_loaded_graph_trains_like_its_source():
    _, theirs = twins(resnet)
    graph = loaded(theirs).train()
    assert dict(graph.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    assert_tracks(train(bd, graph, 8), train(torch, theirs.train(), 8))
    assert_tracks(graph.buffers(), [theirs.get_buffer(name) for name, _ in graph.named_buffers()])
    for each in (graph, pickle.loads(pickle.dumps(graph))):
        assert_tracks([each.eval()(X)], [theirs.eval()(torch.tensor(X)).detach()])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("from_file", [False, True])
def test_explicit_passes(from_file):
    ours, theirs = twins(resnet)
    graph, dy = (loaded(theirs) if from_file else bd.compile(ours)).train(), noise(8, 5, seed=7)
    y, dx, *expected = gradients(torch, theirs.train(), [X], theirs.parameters())
    parameters = [dict(graph.named_parameters())[name] for name, _ in theirs.named_parameters()]
    with pytest.raises(bd.Error, match=r"forward\(\)"):
        graph.backward(dy)
    assert_close([graph.forward(X), graph.update_grad_input(dy)], [y, dx])
    assert all(parameter.grad is None for parameter in parameters)
    graph.acc_grad_parameters(dy)
    assert_close([parameter.grad for parameter in parameters], expected)
    assert_close(graph.backward(dy), dx)
    assert_close([parameter.grad / 2 for parameter in parameters], expected)
    assert_close([graph.update_grad_input(X.copy(), dy), graph.backward([X], [dy])], [dx, dx])
    graph.acc_grad_parameters(X, dy)
    assert_close([parameter.grad / 4 for parameter in parameters], expected)
    with pytest.raises(bd.Error, match="that of the last forward"):
        graph.backward(X + 1, dy)
    with pytest.raises(bd.Error, match=r"\(8, 5\)"):
        graph.backward(dy[:2])
    with pytest.raises(bd.Error, match=r"train\(\)"):
        graph.eval().backward(dy)


def test_explicit_passes_with_two_inputs_and_outputs():
    with bd.Graph() as graph:
        a, b = bd.input("a", (2,)), bd.input("b", (2,))
        graph.output(a * b, a + b)
    inputs, dys = list(noise(2, 2)), list(noise(2, 2, seed=1))
    graph.train().forward(*inputs)
    for arguments in (dys, [dys], [inputs, dys]):
        assert_close(list(graph.backward(*arguments)), [dys[0] * x + dys[1] for x in inputs[::-1]])


@both_ways
@pytest.mark.parametrize("name", ["resnet", "mobilenetv3"])
def test_torchvision_classes_train_with_only_their_imports_redirected(name, wrap):
    def build(library):
        names = vars(getattr(torchvision.models, name)) if library is torch else torchvision_on(bd)
        if name == "resnet":
            return names["ResNet"](names["Bottleneck"], [1, 1, 1, 1], 5, zero_init_residual=True)
        return names["MobileNetV3"](*names["_mobilenet_v3_conf"]("mobilenet_v3_small"), 5, dropout=0.0)

    torchvision = pytest.importorskip("torchvision")
    losses = []
    for library, net in zip((bd, torch), twins(build)):
        model, optimizer = wrap(net) if library is bd else net, library.optim.SGD(net.parameters(), 1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            loss = library.nn.CrossEntropyLoss()(model(torch.tensor(noise(4, 3, 64, 64))), torch.arange(4))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert_tracks(losses[:3], losses[3:])
    assert losses[2] < losses[0]
