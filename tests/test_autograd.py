"""The tape: accumulation, modes, what it keeps alive, and what it refuses."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from against_torch import assert_close, evaluate, gradients, noise, twins

import blockdnn as bd
from blockdnn import nn
from blockdnn.engine import ops
from blockdnn.nn import functional as F
from blockdnn.tensors import apply

X = noise(2, 3)
# Each leaves its answer in `result`.
PROGRAMS = [
    "(x * 2).sum().backward(); (x * x).sum().backward(); result = x.grad",
    "y = x.exp().sum(); y.backward(retain_graph=True); y.backward(); result = x.grad",
    "x.sum().backward(); held = x.grad; x.sum().backward(); result = held",
    "w = lib.ones(2, 3, requires_grad=True); (x + w).sum().backward(); x.grad.mul_(3); result = [x.grad, w.grad]",
    "x.sin().backward(lib.ones(2, 3) * 2); result = x.grad",
    "y = x * 2; y.retain_grad(); y.relu_(); (y * y).sum().backward(); result = [y.grad, x.grad]",
    "y = x.clone(); y.retain_grad(); (y * x).sum().backward(); result = [y.grad, x.grad]",
    "y = x * 2; result = lib.autograd.grad((y * y).sum(), [x, y]); assert x.grad is None",
    "x.exp().sum().backward(); x.data -= x.grad; x.grad = None; x.exp().sum().backward(); result = x.grad",
    "x.sum().backward()\nwith lib.no_grad():\n x -= x.grad\nx.grad.zero_(); (x * x).sum().backward(); result = x.grad",
    "y = x.detach()[None].requires_grad_(); (y * y).sum().backward(); result = y.grad; assert x.grad is None",
    "with lib.no_grad():\n with lib.enable_grad():\n  y = x * 2\n z = x * 2\nresult = [y.is_leaf, z.is_leaf]",
    "with lib.set_grad_enabled(False):\n y = x * 2\nresult = [y.requires_grad, lib.is_grad_enabled()]",
    "result = [lib.no_grad()(lambda: x * 2)().requires_grad, x.is_leaf, x.clone().is_leaf, (x > 0).requires_grad]",
]
# PyTorch refuses each of these too.
MISTAKES = [
    ("y = x.exp().sum(); y.backward(); y.backward()", "retain_graph"),
    ("y = x.sigmoid(); y += 1; y.sum().backward()", "Sigmoid: .* changed after the forward pass"),
    ("y = x * 2; z = y.sin(); y[0] = 0; z.sum().backward()", "changed after the forward pass"),
    ("y = F.relu(x * 2, True); y.view(-1).mul_(2); y.sum().backward()", "changed after the forward pass"),
    ("y = x * x; x.detach().add_(1); y.sum().backward()", "changed after the forward pass"),
    ("y = (x * x).sum(); y.backward(retain_graph=True); lib.optim.SGD([x]).step(); y.backward()", "optimiser's step"),
    ("x += 1", "leaf tensor"),
    ("x[0] = 1", "leaf tensor"),
    ("x.view(-1).zero_()", "leaf tensor"),
    ("(x * 2).backward()", "not one number"),
    ("(x * 2).backward(lib.ones(3))", r"shape \(2, 3\)"),
    ("x.detach().sum().backward()", "has no gradient"),
    ("(x * 2).requires_grad_(False)", "detach"),
    ("x.long().requires_grad_()", "float"),
    ("x.grad = lib.ones(3)", "shape"),
    ("lib.autograd.grad(x.sum(), lib.ones(1, requires_grad=True))", "allow_unused"),
    ("F.cross_entropy(x, lib.tensor([0, 3]))", "class 3 is out of range for 3"),
    ("F.cross_entropy(x, lib.tensor([0, -1]))", "class -1"),
    ("F.cross_entropy(x, lib.tensor([0.0, 1.0]))", "integers"),
    ("F.cross_entropy(x, lib.tensor([[0], [1]]))", r"shape \(2,\)"),
    ("F.cross_entropy(x, lib.tensor([0, 1]), lib.ones(2))", "3 classes"),
    ("F.binary_cross_entropy(x, x.sigmoid())", "from 0 to 1"),
    ("F.binary_cross_entropy_with_logits(x, x[0])", "shape"),
    ("F.mse_loss(x, x, reduction='average')", "reduction"),
]


def execute(source, library):
    exec(source, names := {"lib": library, "F": library.nn.functional, "x": library.tensor(X, requires_grad=True)})
    return names.get("result")


@pytest.mark.parametrize("source", PROGRAMS)
def test_program(source):
    assert_close(execute(source, bd), execute(source, torch))


@pytest.mark.parametrize(("source", "message"), MISTAKES)
def test_mistake_is_named(source, message):
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        execute(source, torch)
    with pytest.raises(bd.Error, match=message):
        execute(source, bd)


def test_operator_without_a_gradient_fails_only_in_backward():
    y = apply(ops.Einsum("ji"), bd.tensor(X, requires_grad=True))
    assert_close(y, X.T)
    with pytest.raises(bd.Error, match=r"Einsum: .* no gradient"):
        y.sum().backward()


@pytest.mark.parametrize("wrap", [lambda layer: layer, bd.compile])
def test_refilling_the_input_array_does_not_change_gradients(wrap):
    layer, batch = nn.Linear(3, 1), X.copy()
    y = wrap(layer)(batch)
    batch[:] = 0
    y.sum().backward()
    assert_close(layer.weight.grad, X.sum(0, keepdims=True))


def test_long_tape_needs_no_recursion_and_no_collector():
    gc.disable()
    try:
        y = x = bd.ones(1, requires_grad=True)
        first = weakref.ref((y := y.exp())._operand)
        for _ in range(5000):
            y = y + x
        y.backward(retain_graph=True)
        assert x.grad.item() == pytest.approx(5000 + np.e) and first() is not None
        del y
        assert first() is None
    finally:
        gc.enable()


def test_backward_frees_what_was_saved():
    saved = weakref.ref((y := bd.ones(3, requires_grad=True).exp())._operand)
    y = y.sum()
    y.backward()
    assert saved() is None


def test_each_thread_has_its_own_mode():
    with bd.no_grad(), ThreadPoolExecutor(1) as pool:
        assert (bd.is_grad_enabled(), pool.submit(bd.is_grad_enabled).result()) == (False, True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_of_a_layer_trains_on_its_own(duplicate):
    layer = nn.Linear(3, 2)
    layer(X)
    twin = duplicate(layer)
    twin(X).sum().backward()
    assert layer.bias.grad is None and twin.bias.grad.tolist() == [2, 2]


@pytest.mark.parametrize("wrap", [lambda net: net, bd.compile])
def test_batch_of_zero_gives_zero_gradients(wrap):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 2)
    )
    before = [x.numpy() for x in net.buffers()]
    wrap(net)(np.zeros((0, 3, 5, 5))).sum().backward()
    assert_close([x.grad for x in net.parameters()], [bd.zeros_like(x) for x in net.parameters()])
    assert_close(list(net.buffers()), before)


def test_saturated_probabilities_give_a_finite_loss():
    p = bd.tensor([0.0, 1.0, 0.0, 1.0], requires_grad=True)
    losses = F.binary_cross_entropy(p, [0, 1, 1, 0], reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [0, 0, 100, 100] and np.isfinite(p.grad).all()


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("Conv2d(4, 6, 3, 2, 1)", (2, 4, 7, 8)),
        ("Conv2d(4, 4, 3, padding=1, padding_mode='reflect', bias=False)", (4, 7, 8)),
        ("ConvTranspose2d(4, 2, 3, 2)", (2, 4, 3, 3)),
        ("Linear(5, 2)", (3, 5)),
    ],
)
def test_layer_backward(source, shape):
    ours, theirs = twins(lambda library: evaluate(f"nn.{source}", library))
    for seed in range(2):
        y, *expected = gradients(torch, theirs, [x := noise(*shape, seed=seed)], theirs.parameters())
        ours(x)
        assert_close(ours.backward(noise(*y.shape, seed=7)), expected)
    assert ours.weight.grad is None


def test_layer_backward_mistakes():
    conv, x, dy = nn.Conv2d(3, 4, 3), noise(1, 3, 5, 5), noise(1, 4, 3, 3)
    with pytest.raises(bd.Error, match="call of the layer first"):
        conv.backward(dy)
    conv(x)
    with pytest.raises(bd.Error, match=r"\(1, 4, 3, 3\)"):
        conv.backward(x)
    nn.init.zeros_(conv.weight)
    with pytest.raises(bd.Error, match="weights were changed"):
        conv.backward(dy)
    conv.eval()(x)
    with pytest.raises(bd.Error, match="eval mode"):
        conv.backward(dy)
