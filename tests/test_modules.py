"""`Module`: members, state, hooks, containers and copies."""

import copy
import pickle

import numpy as np
import pytest
import torch
from against_torch import assert_close, noise, twins

import blockdnn as bd
from blockdnn import nn

X = noise(2, 3, 6, 6)


def network(library):
    layers = library.nn
    return layers.Sequential(
        layers.Conv2d(3, 4, 3), layers.BatchNorm2d(4), layers.ReLU(), layers.Conv2d(4, 2, 1)
    ).eval()


def assorted(library):
    layers, root = library.nn, library.nn.Module()
    root.late = None
    root.stages = layers.ModuleList([network(library), layers.PReLU()])
    root.register_buffer("offset", library.zeros(3))
    root.register_buffer("scratch", library.ones(2), persistent=False)
    root.register_parameter("absent", None)
    root.heads = layers.ModuleDict({"b": layers.Linear(2, 2), "a": layers.Linear(2, 2)})
    root.heads["a"].weight = root.heads["b"].weight
    root.again = root.stages[1]
    root.gain = layers.Parameter(library.ones(3))
    root.late = layers.LayerNorm(2)
    root.plain = library.ones(2)
    return root


@pytest.mark.parametrize("listing", ["named_modules", "named_children", "named_parameters", "named_buffers"])
def test_members_are_listed_as_in_pytorch(listing):
    ours, theirs = ([name for name, _ in getattr(module, listing)()] for module in twins(assorted))
    assert ours == theirs


@pytest.mark.parametrize(
    "edit",
    [
        lambda net, layer: net.append(layer),
        lambda net, layer: net.insert(1, layer),
        lambda net, layer: net.__setitem__(-1, layer),
        lambda net, layer: net.__delitem__(slice(1, 3)),
        lambda net, layer: net.pop(0),
        lambda net, layer: net.add_module("tail", net[1:]),
    ],
)
def test_sequential_is_edited_as_in_pytorch(edit):
    ours, theirs = twins(network)
    edit(ours, nn.PReLU())
    edit(theirs, torch.nn.PReLU())
    assert list(ours.state_dict()) == list(theirs.state_dict())


def test_failed_load_names_every_problem_and_changes_nothing():
    net = network(bd)
    before = net(X).numpy()
    weights = {key: value + 1 for key, value in net.state_dict().items()}
    del weights["0.bias"]
    with pytest.raises(bd.Error, match=r"missing keys: 0.bias\s+unexpected keys: extra\s+3.bias: .*\(2,\), got \(5,\)"):
        net.load_state_dict(weights | {"extra": 0, "3.bias": np.zeros(5)})
    with pytest.raises(bd.Error, match=r"3\.bias must hold real numbers"):
        net.load_state_dict(weights | {"3.bias": ["a", "b"]}, strict=False)
    assert_close(net(X), before)
    assert net.load_state_dict(weights | {"extra": 0}, strict=False) == (["0.bias"], ["extra"])


def test_load_copies_its_arrays_and_needs_no_batch_counters():
    net = network(bd)
    weights = {key: np.array(value) for key, value in net.state_dict().items() if "num_batches" not in key}
    net.load_state_dict(weights)
    before = net(X).numpy()
    weights["0.weight"][:] = 0
    assert_close(net(X), before)


@pytest.mark.parametrize(
    "source",
    [
        "net[0].weight.data.mul_(2)",
        "net[0].weight.data[1] = 0",
        "net[0].weight.data = net[0].weight.data * 2",
        "net[0].weight = lib.nn.Parameter(net[0].weight + 1)",
        "net[1].running_var += 1",
        "net[1].running_mean = lib.ones(4)",
        "net[1].reset_running_stats()",
        "net.state_dict()['3.bias'].zero_()",
        "net.load_state_dict({key: value * 2 for key, value in net.state_dict().items()})",
        "lib.nn.init.ones_(net[3].weight)",
        "net[2] = lib.nn.Tanh()",
        "del net[1]",
        "net[0].register_forward_hook(lambda module, inputs, output: -output)",
        "net[3].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)",
        "net[3].register_forward_hook(lambda *_: lib.zeros(1)).remove()",
    ],
)
def test_every_change_reaches_eager_and_compiled_calls(source):
    ours, theirs = twins(network)
    graph = bd.compile(ours)
    assert_close([ours(X), graph(X)], [theirs(torch.tensor(X))] * 2)
    exec(source, {"net": ours, "lib": bd})
    exec(source, {"net": theirs, "lib": torch})
    assert_close([ours(X), graph(X)], [theirs(torch.tensor(X))] * 2)


def test_parameters_cannot_be_changed_behind_their_back():
    layer = nn.Linear(2, 2)
    before = np.array(layer.weight)
    for view in (layer.weight.numpy(), np.asarray(layer.weight), layer.state_dict()["weight"].numpy()):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    torch.from_dlpack(layer.weight).zero_()
    with pytest.raises(bd.Error, match=r"takes an nn\.Parameter"):
        layer.weight = bd.zeros(2, 2)
    assert_close(layer.weight, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_share_within_themselves_only(duplicate):
    net = network(bd).requires_grad_(False)
    graph = bd.compile(net)
    expected = graph(X)
    net_copy, graph_copy = duplicate((net, graph))
    assert_close([net_copy(X), graph_copy(X)], [expected] * 2)
    net_copy[3].bias += 1
    assert_close([net_copy(X), graph_copy(X), net(X), graph(X)], [expected + 1] * 2 + [expected] * 2)
    assert not net_copy[0].weight.requires_grad


def test_apply_and_repr():
    visited = []
    net = nn.Sequential(nn.Sequential(nn.Linear(2, 3)), nn.ReLU()).apply(lambda module: visited.append(type(module)))
    assert visited == [nn.Linear, nn.Sequential, nn.ReLU, nn.Sequential]
    assert repr(net).splitlines() == [
        "Sequential(",
        "  (0): Sequential(",
        "    (0): Linear(in_features=2, out_features=3, bias=True)",
        "  )",
        "  (1): ReLU(inplace=False)",
        ")",
    ]
