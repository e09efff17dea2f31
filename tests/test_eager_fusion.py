"""Eager calls that run several operators as one must behave as if they had run one by one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, noise, twins

import blockdnn as bd
from blockdnn.nn import functional as F
from blockdnn.tensors.pending import Pending

SHAPE = (2, 20, 24, 24)  # large enough for a batch norm to be put off

# Each runs after `y = norm(x)`, where `other` is a second result and `skip` an ordinary tensor.
PROGRAMS = [
    "pass",
    "F.relu(y, inplace=True)",
    "y.relu_()",
    "F.silu(y, inplace=True); y += skip",
    "F.relu6(y, inplace=True); y *= 2",
    "y += skip",
    "y += skip; y += other; y.relu_()",
    "y += other; F.relu(y, inplace=True)",
    "y += skip; F.relu6(y, inplace=True); y *= 2",
    "y += y; y.relu_()",
    "y += skip[:1]; y.relu_()",
    "y += skip; skip.mul_(3); y.relu_(); y = y + skip",
    "y = F.relu(y) + y",
    "z = y[0]; y.relu_(); y = y + z",
    "z = F.relu(y); y = lib.autograd.grad((z * z).sum(), y, retain_graph=True)[0].detach() * z",
    "with lib.no_grad(): z = y * 1\ny.relu_(); y = y + z",
]


def layer_result(library, seed):
    leaf = library.tensor(noise(*SHAPE, seed=seed), requires_grad=True)
    return leaf, library.nn.functional.max_pool2d(leaf, 1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("source", PROGRAMS)
def test_changes_in_place_after_a_batch_norm(source, training):
    results = []
    for library, norm in zip((bd, torch), twins(lambda library: library.nn.BatchNorm2d(SHAPE[1]))):
        (first, x), (second, skip) = layer_result(library, 0), layer_result(library, 1)
        norm.train(training)
        names = {"lib": library, "F": library.nn.functional, "y": norm(x), "other": norm(x * x)}
        assert library is torch or type(names["y"]) is Pending
        exec(source, names := names | {"skip": skip})
        ((names["y"] + skip) * library.tensor(noise(*SHAPE, seed=2))).sum().backward()
        results.append([names["y"], first.grad, second.grad, norm.weight.grad, norm.bias.grad, norm.running_var])
    assert_close(*results)


def test_a_result_keeps_the_operands_that_it_had():
    norm, x = bd.nn.BatchNorm2d(SHAPE[1]).eval(), layer_result(bd, 0)[1].detach()
    expected, y = norm(x).numpy(), norm(x)
    with bd.no_grad():
        for changed in (x, norm.weight, norm.running_mean):
            changed.add_(1)
        assert y.requires_grad
    np.testing.assert_array_equal(y.numpy(), expected)


@pytest.mark.parametrize("source", ["x += 1; y.relu_()", "y.relu_(); y += 1"])
def test_changes_that_pytorch_refuses_are_errors(source):
    x = layer_result(bd, 0)[1]
    y = bd.nn.BatchNorm2d(SHAPE[1])(x)
    exec(source, {"x": x, "y": y})
    with pytest.raises(bd.Error, match="changed after the forward pass"):
        y.sum().backward()


@pytest.mark.parametrize(
    "use", [copy.deepcopy, lambda y: pickle.loads(pickle.dumps(y)), lambda y: bd.compile(Call(lambda z: z + y))(0.0)]
)
def test_a_pending_result_is_a_tensor_like_any_other(use):
    norm, x = bd.nn.BatchNorm2d(SHAPE[1]).eval(), layer_result(bd, 0)[1]
    with bd.no_grad():
        expected, y = norm(x).numpy(), norm(x)
        assert repr(norm(x)).startswith("Tensor(") and not hasattr(y, "no_such_thing")
    np.testing.assert_array_equal(use(y), expected)
    assert type(y) is bd.Tensor


def test_bad_operands_are_refused_at_once():
    with pytest.raises(bd.Error, match="do not fit"):
        bd.nn.BatchNorm2d(SHAPE[1] + 1).eval()(layer_result(bd, 0)[1])


def test_a_recorded_function_follows_its_arguments():
    x, t = noise(5, 3), noise(5, 3, seed=1)
    for beta, reduction, wanted in [(1.0, "mean", 0), (0.5, "mean", 0), (0.5, "sum", 0), (0.5, "sum", 1)]:
        results = []
        for library in (bd, torch):
            pair = [library.tensor(array, requires_grad=index == wanted) for index, array in enumerate((x, t))]
            loss = library.nn.functional.smooth_l1_loss(*pair, reduction=reduction, beta=beta)
            loss.backward()
            results.append([loss, pair[wanted].grad])
        assert_close(*results)
    with bd.no_grad():
        assert not F.mse_loss(bd.tensor(x, requires_grad=True), bd.tensor(t)).requires_grad


def test_normal_numbers_are_normal():
    bd.manual_seed(0)
    for values in (bd.randn(300_001).numpy(), bd.zeros(300_001).normal_().numpy()):
        moments = [np.mean(values.astype(np.float64) ** power) for power in (1, 2, 3, 4)]
        np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.06)
        assert abs(np.mean(values[:16384] * values[16384:32768])) < 0.04  # the two halves of a pair
