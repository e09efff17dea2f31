"""Gradients and state arrive where PyTorch delivers them, or the call is an error."""

import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, assert_same_gradients, evaluate, gradients, noise, twins
from onnx_support import load, make_model

import blockdnn as bd
from blockdnn import nn
from blockdnn.nn import functional as F

X = noise(2, 3, 5, 5)
GAIN, offset = 1.0, None


def make_network(library):
    layers = library.nn
    return layers.Sequential(layers.Conv2d(3, 4, 3), layers.BatchNorm2d(4), layers.Dropout(), layers.Tanh()).eval()


def record_graph(module):
    with bd.Graph() as graph:
        graph.output(module(bd.input("x", (None, 3, None, None))))
    return graph


GRAPHS = {
    "compiled": bd.compile,
    "recorded": record_graph,
    "loaded": lambda module: bd.load(record_graph(module).to_proto()),
}


@pytest.mark.parametrize("make_graph", GRAPHS.values(), ids=GRAPHS)
def test_eval_graph_gives_its_input_a_gradient(make_graph):
    ours, theirs = twins(make_network)
    graph, expected = make_graph(ours), gradients(torch, theirs, [X], theirs.parameters())
    assert_close(gradients(bd, graph, [X], graph.parameters()), expected)
    assert_close(gradients(bd, lambda x: list(graph.run({graph.input_names[0]: x}).values()), [X]), expected[:2])
    assert_close(list(graph.buffers())[:2], list(theirs.buffers())[:2])
    x = bd.tensor(X, requires_grad=True)
    graph.requires_grad_(False).zero_grad()
    graph(x).sum().backward()
    assert x.grad is not None and all(parameter.grad is None for parameter in graph.parameters())
    with bd.no_grad():
        assert type(graph(x)) is np.ndarray
    assert type(graph(x.detach())) is type(graph.forward(x)) is np.ndarray
    assert_close(pickle.loads(pickle.dumps(graph))(x), expected[0])
    with pytest.raises(bd.Error, match="submit cannot give an input its gradient"):
        graph.submit(x)


def test_eval_graph_without_a_gradient_fails_only_in_backward():
    model, _ = make_model("codes = QuantizeLinear(x, s) i = NonZero(codes) y = Cast<to=1>(i)", x=X, s=np.float32(1))
    x = bd.tensor(X, requires_grad=True)
    assert_close(y := load(model)(x), load(model)(X))
    with pytest.raises(bd.Error, match="eval mode has no gradient"):
        (y.sum() + x.sum()).backward()


def test_graph_that_writes_variables_does_so_or_is_an_error():
    total = bd.Variable([0.0])
    with bd.Graph():
        x = bd.input("x", (1,))
        step = bd.function([x], x * 2, updates={total: total + x})
    y = step(bd.ones(1, requires_grad=True))
    assert (y.tolist(), total.tolist()) == ([2], [1])
    for call in (y.backward, lambda: step.train()([1.0])):
        with pytest.raises(bd.Error, match="writes variables"):
            call()


def test_recorded_graph_trains_parameters_in_any_position():
    scale, shift = nn.Parameter([2.0]), bd.zeros(1, requires_grad=True)
    graph = record_graph(lambda x: x * scale + shift)
    duplicate = pickle.loads(pickle.dumps(graph))
    for each in (graph, duplicate):
        each.train()(X).sum().backward()
        assert_close([parameter.grad for parameter in each.parameters()], [X.sum()[None]])
    assert shift.grad.item() == X.size and not list(graph.buffers())


@pytest.mark.parametrize("wrap", [lambda net: net, bd.compile, lambda net: bd.compile(net.train())])
def test_gradient_continues_into_pytorch(wrap):
    ours, theirs = twins(lambda library: library.nn.Linear(5, 2).eval())
    backbone, found = torch.nn.Linear(5, 5), []
    for head in (wrap(ours), theirs):
        backbone.zero_grad()
        features = backbone(torch.tensor(X))
        (head(features).sum() * 2 + head(features.tanh()).mean()).backward()
        found.append([backbone.weight.grad, backbone.bias.grad])
    assert_close(*found)
    with torch.no_grad():
        assert not bd.as_tensor(backbone.weight).requires_grad
    assert not bd.tensor(backbone.weight).requires_grad


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.from_dlpack])
def test_gradient_cannot_return_from_pytorch(convert):
    y = bd.ones(2, requires_grad=True) * 2
    with pytest.raises(bd.Error, match="cannot pass a gradient back"):
        convert(y)
    assert convert(y.detach()).tolist() == np.from_dlpack(y).tolist() == [2, 2]


def test_pytorch_members_are_refused():
    module, weight = nn.Module(), torch.nn.Parameter(torch.ones(1))
    for member in (torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1, affine=False), weight):
        with pytest.raises(bd.Error, match="'child' cannot be a PyTorch"):
            module.child = member
    module.child = torch.nn.Dropout()
    assert not module.eval().child.training
    with pytest.raises(bd.Error, match="cannot give a gradient to a PyTorch tensor"):
        bd.compile(Call(lambda x: x * weight).train())(X)


@pytest.mark.parametrize(
    "source",
    [
        *("x.clamp(max=y[0])", "x.clamp(y)", "x.clamp(y, y.roll(1))", "lib.clamp(x, -y.abs(), y.abs() + 1)"),
        *("(x * 0).clamp(y * 0)", "(x * 0).std(1) + x.std(1)", "(x * 0).norm(3, 1)", "x.relu().norm(0.5, 1)"),
        *("x.norm(-float('inf'), 1)", "x.norm(-1, 1)", "x.detach().norm(0, 1)", "x.norm('fro')"),
        *("x.var(False)", "x.std(True)", "lib.var(x, False)"),
        "F.binary_cross_entropy((x - x.detach()) * 1e-12 + (x > 0), (y > 0).float().expand_as(x), reduction='none')",
    ],
)
def test_expression_has_pytorchs_gradient(source):
    assert_same_gradients(lambda library, x, y: evaluate(source, library, x=x, y=y), X, noise(5, seed=1))


@pytest.mark.parametrize(
    "source",
    [
        *("x.clamp(max=a)", "F.leaky_relu(x, a)", "F.hardtanh(x, -1, a)", "F.elu(x, a)", "F.softplus(x, a)"),
        *("x.add(x, alpha=a)", "x.norm(a, 1)", "F.layer_norm(x, [5], eps=a)", "F.local_response_norm(x, 3, a)"),
        "lib.full((2,), a)",
    ],
)
def test_tensor_argument_is_read_in_each_call_and_keeps_its_gradient(source):
    argument, x = bd.tensor(0.5), bd.tensor(X)
    for value in (0.5, 1.0):
        expected = evaluate(source, torch, x=torch.tensor(X), a=value)
        assert_close(evaluate(source, bd, x=x, a=argument.fill_(value)), expected)
    try:
        evaluate(source, bd, x=x, a=argument.requires_grad_()).sum().backward()
    except bd.Error as error:
        assert "cannot give a gradient" in str(error)
    else:
        assert argument.grad.item()


def test_loss_follows_its_weight_tensor():
    loss = nn.CrossEntropyLoss(weight := bd.ones(3), reduction="sum")
    before = loss(X[:, :, 0, 0], [0, 1])
    weight *= 2
    assert_close(loss(X[:, :, 0, 0], [0, 1]), before * 2)


@pytest.mark.parametrize("wrap", [lambda layer: layer, bd.compile, lambda layer: record_graph(layer).train()])
def test_gradient_ignores_later_write_behind_read_only_input(wrap):
    buffer, layer = X.copy(), nn.Linear(5, 1)
    loss = wrap(layer)(np.broadcast_to(buffer, X.shape)).sum()
    buffer *= 5
    loss.backward()
    assert_close(layer.weight.grad, X.sum((0, 1, 2))[None])


@dataclass(slots=True)
class Settings:
    gain: float = 1.0


class Scaled(nn.Module):
    class_gain = 1.0

    def __init__(self):
        self.factors, self.config = np.ones(2, np.float32), {"gains": [1.0], "space": SimpleNamespace(gain=1.0)}
        self.settings, self.stages, self.table = Settings(), [nn.Identity()], torch.ones(2)
        self.history, self.offset, self.traces = [], 0.0, []

    def get_gain(self):
        return self.config["gains"][0] * self.config["space"].gain * self.settings.gain * self.class_gain * GAIN

    def forward(self, x):
        self.traces.append(1)
        return self.stages[-1](x) * self.factors * self.table * self.get_gain() + self.offset


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *("m.factors[1] = 3", "m.config['gains'][0] = 2", "m.config['space'].gain = 2", "m.settings.gain = 2"),
        *("m.stages.append(nn.Tanh())", "m.table.mul_(2)", "patch.setattr(Scaled, 'class_gain', 2)"),
        "patch.setitem(globals(), 'GAIN', 2)",
    ],
)
def test_compiled_module_sees_changed_state(change, training, monkeypatch):
    graph, x = bd.compile(module := Scaled().train(training)), np.ones(2, np.float32)
    graph(x)
    module.history.append(1)  # forward reads neither of these
    monkeypatch.setitem(globals(), "offset", 1)
    module.config["gains"][0] = float("1")
    assert graph(x).tolist() == [1, 1] and len(module.traces) == 1
    exec(change, globals(), {"m": module, "patch": monkeypatch})
    results = [graph(x), graph(x)]
    assert len(module.traces) == 2
    assert_close(results, [module(x)] * 2)


def test_compiled_function_sees_changed_closure():
    gain = 1
    graph = bd.compile(Call(lambda x: x * gain))
    assert graph([1.0]).tolist() == [1]
    gain = 2
    assert graph([1.0]).tolist() == [2]


def load_merged_model(producer="pytorch"):
    """Two layers and two new norms, all with the same zeros and ones, and then the first layer again."""
    model, _ = make_model(
        "a = Conv(x, v, zeros) b = BatchNormalization(a, ones, zeros, zeros, ones) c = Conv(b, w, zeros) "
        "d = BatchNormalization(c, ones, zeros, zeros, ones) y = Conv(d, v, zeros)",
        x=X,
        v=noise(3, 3, 1, 1),
        w=noise(3, 3, 1, 1, seed=1),
        zeros=np.zeros(3, np.float32),
        ones=np.ones(3, np.float32),
    )
    model.producer_name = producer
    return load(model)


def test_constants_that_an_exporter_merged_train_separately():
    graph, shared = load_merged_model(), load_merged_model("blockdnn")
    first, second = (torch.nn.Conv2d(3, 3, 1) for _ in range(2))
    for seed, conv in enumerate((first, second)):
        conv.load_state_dict({"weight": torch.tensor(noise(3, 3, 1, 1, seed=seed)), "bias": torch.zeros(3)})
    theirs = torch.nn.Sequential(first, norm := torch.nn.BatchNorm2d(3), second, copy.deepcopy(norm), first)
    assert_close(
        gradients(bd, graph.train(), [X], graph.parameters()), gradients(torch, theirs, [X], theirs.parameters())
    )
    assert_close(list(graph.buffers()), [x for x in theirs.buffers() if x.ndim])
    assert len(shared.state_dict()) == 4
    graph.load_state_dict(shared.state_dict())  # a checkpoint from when they were not separated
    assert_close(graph.eval()(X), shared(X))


def test_backend_saves_masks_for_the_backward_pass():
    def compute_loss(x):
        return torch.nn.functional.binary_cross_entropy(conv(x).sigmoid().clamp(0.3, 0.6), x[..., 2:, 2:].sigmoid())

    conv, x = torch.nn.Conv2d(3, 3, 3), torch.tensor(X)
    losses = torch.compile(compute_loss, backend="blockdnn")(x), compute_loss(x)
    assert_close(*(torch.autograd.grad(loss, conv.weight) for loss in losses))


@pytest.mark.parametrize(
    "source",
    [
        "[getattr(lib.tensor([2**24 + 1]), name)().tolist() for name in ('floor', 'ceil', 'round')]",
        "[tuple(lib.Tensor(size).shape) for size in (x.size(), x.shape[1:], x.shape + (2,), tuple(x.shape))]",
        "[x.device == lib.device('cpu'), lib.device('cpu') == x.device, x.device != lib.device('cuda')]",
        "[type(layer).__name__ for layer in nn.ModuleList([None, nn.ReLU(), None, nn.Tanh()])[1:]]",
        "[(m := nn.ModuleList([None, nn.ReLU()])).__setitem__(0, nn.Tanh()), type(m[0]).__name__, len(m)]",
        "[list(m := nn.ModuleDict({'a': None, 'b': nn.ReLU()})), m['a'], len(list(m.children()))]",
    ],
)
def test_python_value_matches_pytorch(source):
    assert evaluate(source, bd, x=bd.ones(2, 3)) == evaluate(source, torch, x=torch.ones(2, 3))


def test_compiled_cross_entropy_of_invalid_probabilities_is_nan():
    losses = bd.compile(Call(lambda p: F.binary_cross_entropy(p, [1.0, 1, 1], reduction="none")))([-0.5, 1.5, 1.0])
    np.testing.assert_array_equal(losses, [np.nan, np.nan, 0])
