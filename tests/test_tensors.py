"""Tensor methods against PyTorch's, eager and compiled."""

import copy
import pickle

import numpy as np
import pytest
import torch
from against_torch import Call, assert_close, evaluate, noise

import blockdnn as bd

EXPRESSIONS = [
    *("x + y", "2 - x", "x * 3", "x / y", "1 / x", "x ** 2", "2 ** x", "-x", "abs(x)", "x.add(y, alpha=2)"),
    *("x > y", "x <= 0", "x == x", "x != y", "(x > 0) & ~(y > 0)", "(x > 0) * 2", "(x > 0) * y", "(x > 0).sum()"),
    *("x.long() + 1", "x.long() / 2", "x.long() * 0.5", "x.long().float()", "x.to(lib.int32)", "x.to('cpu')"),
    *("x.exp().log()", "x.abs().rsqrt()", "x.sigmoid().tanh()", "x.clamp(min=0.1)"),
    *("x @ y", "x @ x.transpose(-1, -2)", "lib.where(x > 0, x, 0.5)", "lib.max(x, y)", "x.softmax(1)"),
    *("x.sum()", "x.sum((0, 2), keepdim=True)", "x.mean([2, 3])", "x.mean(-1, True)", "x.var(1)", "x.amax(1)"),
    *("x.std((2, 3), unbiased=False)", "x.max()", "x.max(1)", "x.min(2, keepdim=True)", "x.argmax()", "x.argmin(-1)"),
    *("x.argmax(axis=1)", "x.sum(axis=(0, 2), keepdims=True)", "x.std(axis=1)"),
    *("lib.argmin(x, 1)", "lib.isnan(x.log())", "x.flip(1, -1)", "lib.flip(x, dims=[0])", "x.masked_fill(y > 0, 2)"),
    *("x.int().type_as(y)", "x.type(lib.long).bool()", "lib.full_like(x, 2)", "lib.ones_like(x, dtype=lib.long)"),
    *("lib.pow(lib.sub(x, y), 2)", "lib.div(lib.sin(x), 2)", "lib.mm(x[0, 0], lib.eye(5, 2))", "lib.log_softmax(x, 1)"),
    *("x * lib.linspace(0, 1, 5)", "x.to(lib.long).to(lib.float)", "x.to(lib.int)", "x.to(lib.bool)"),
    "x.to(lib.device('cpu'))",
    *("x.sort()", "lib.sort(x, 1, descending=True)", "x.argsort(2)", "x.cumsum(1)", "(x > 0).cumsum(-1)", "x.roll(3)"),
    *(
        "x.roll((1, -7), (1, -1))",
        "lib.roll(x, 0, 2)",
        "x + x.new_ones(5)",
        "x.long().new_zeros((2, 3))",
        "x.abs() ** 0.5",
    ),
    *(
        "lib.einsum('nchw, w -> ncw', x, y)",
        "lib.einsum('...hw,...kw->...hk', [x, x[:1]])",
        "F.one_hot(x.argmax(1), 3)",
    ),
    *("x.topk(2)", "(x > 0).any(1)", "(x > -9).all()"),
    *("x.view(x.size(0), -1)", "x.reshape((6, -1))", "x.flatten()", "lib.flatten(x, 1)", "x.flatten(2)"),
    *("x.flatten(0, 1)", "x.permute(0, 2, -1, 1).contiguous()", "x[0, 0].t()", "x[0, 0].T", "x.unsqueeze(-1)"),
    *("x[:1, :1].squeeze()", "x[:1].squeeze(0)", "x.squeeze(1)", "y.expand(2, -1)", "y.expand_as(x)", "y.repeat(2, 3)"),
    *("x.chunk(2, 1)", "x.chunk(3, 2)", "x.split(2, -1)", "x.split([1, 2], 1)", "x.unbind(1)", "list(x)"),
    *("lib.cat([x, x * 2], 1)", "lib.stack([y, y], -1)", "lib.zeros_like(x) + lib.ones(5)", "x + lib.arange(5)"),
    *("x[1]", "x[-1, :, 2]", "x[..., 1:4:2]", "x[:, None, -2:]", "x[:, 5:]", "x[1, 2, 3, 4]", "x[..., None]"),
    *("x[:, [2, 0]]", "x[0, :, [1, 1]]", "x[[0, 1], :, [3, 0]]", "x[:, lib.tensor([True, False, True])]"),
]
STATEMENTS = [
    "x += y; x *= 2; x -= 1; x /= 3",
    "z = x; x.relu_(); x = z",
    "z = x.clone(); z += 1",
    "z = x.view(6, -1); z.mul_(2)",
    "z = x[:, 1]; x += 1; x = z",
    "z = x.detach(); z.zero_()",
    "x.data.clamp_(-0.5, 0.5)",
    "a, b = x.chunk(2, 3); b.sigmoid_()",
    "x[0].view(-1)[3:9].fill_(7)",
    "x.permute(0, 2, 3, 1)[..., 0] = y",
    "x.permute(0, 2, 3, 1).reshape(2, -1).zero_()",
    "x[:, :2].contiguous().zero_()",
    "x[..., :2] *= 2",
    "x[:, [0, 2], 1] = y[None, None]",
    "z = lib.zeros(x.shape); z[1] = x[0]; z += x; x = z",
    "x[1].copy_(y)",
    "x = (x + 1).flatten(1); F.relu(x, inplace=True)",
]
MISTAKES = [
    ("x + x[..., :2]", "do not broadcast"),
    ("x.view(7, -1)", "cannot reshape"),
    ("x.view(2.0, -1)", "expected integers"),
    ("x.softmax(1.5)", "expected an integer"),
    ("x.permute(1, 0)", "does not fit"),
    ("x[2]", "2"),
    ("x[0, 0, 0, 0, 0]", "too many indices"),
    ("x[::-1]", "step"),
    ("x[0.5]", "index"),
    ("x.item()", "one element"),
    ("y.add_(x)", "in place"),
    ("x.long().mul_(0.5)", "in place"),
    ("y.copy_(x)", "do not broadcast"),
    ("x.to('mps')", "a device is"),
    ("x.to('float64')", "float32"),
    ("lib.cat([])", "at least one"),
    ("lib.zeros(-1)", "shape"),
    ("lib.tensor([[1], [1, 2]])", "not an array"),
]
X, Y = noise(2, 3, 4, 5), noise(5, seed=1)


def check(function):
    """`function(library, x, y)` gives PyTorch's result, eager and compiled."""
    expected = function(torch, torch.tensor(X), torch.tensor(Y))
    assert_close(function(bd, bd.tensor(X), bd.tensor(Y)), expected)
    assert_close(bd.compile(Call(lambda x, y: function(bd, x, y)))(X, Y), expected)


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_expression(source):
    check(lambda library, x, y: evaluate(source, library, x=x, y=y))


@pytest.mark.parametrize("source", STATEMENTS)
def test_in_place_change_is_seen_as_in_pytorch(source):
    def execute(library, x, y):
        names = {"lib": library, "F": library.nn.functional, "x": x, "y": y}
        exec(source, names)
        return names["x"]

    check(execute)


@pytest.mark.parametrize(("source", "message"), MISTAKES)
def test_mistake_is_named(source, message):
    with pytest.raises(bd.Error, match=message):
        evaluate(source, bd, x=bd.tensor(X), y=bd.tensor(Y))


def test_flip_reverses_the_gradient_too():
    x = bd.tensor(X, requires_grad=True)
    x.flip(1, 3).backward(X)
    assert_close(x.grad, X[:, ::-1, :, ::-1])


def test_masks():
    x = bd.tensor(X)
    assert_close(x[x > 1], X[X > 1])
    x[x < 0] = 0
    assert_close(x, X.clip(0))


def test_conversions():
    x = bd.tensor(X.astype(np.float64))
    assert_close([x.numpy(), np.from_dlpack(x), torch.from_dlpack(x), X + x - X], [X] * 4)
    assert isinstance(X + x, bd.Tensor) and (x.shape, x.size(-1), x.dim(), len(x)) == (X.shape, 5, 4, 2)
    assert (bd.tensor([[3]]).item(), f"{bd.tensor(0.25):.1%}", bd.tensor([1, 2]).dtype) == (3, "25.0%", bd.int64)
    assert (repr(bd.Tensor([1, 2])), bd.Tensor(2, 3).shape) == ("Tensor([1., 2.])", (2, 3))
    assert_close(bd.tensor(torch.ones(2, dtype=torch.bfloat16, requires_grad=True)), np.float32([1, 1]))


def test_numpy_functions_read_a_tensor_that_requires_a_gradient():
    x = bd.tensor(X, requires_grad=True) * 1
    for function in (np.asarray, np.sum, np.std, np.argmax, np.transpose, np.abs, lambda x: np.max(x, axis=1)):
        np.testing.assert_array_equal(function(x), function(X))
    np.testing.assert_array_equal(np.concatenate([x, X]), np.concatenate([X, X]))


def test_whole_tensors_compare():
    x = bd.tensor(X)
    assert bd.is_tensor(x) and bd.equal(x, X) and bd.allclose(x, x + 1e-4, atol=1e-3)
    assert not (bd.is_tensor(X) or bd.equal(x, x[:1]) or bd.allclose(x, x + 1e-4))


def test_tensor_is_independent_of_arrays_and_copies():
    array = X.copy()
    x = bd.tensor(array)
    copies = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.clone()]
    array[:] = x.numpy()[:] = 0
    assert_close(x, X)
    x += 1
    assert_close(copies, [X] * 3)


def test_labels_from_a_data_loader_meet_predictions():
    labels, predicted = torch.tensor([1, 2, 0]), bd.tensor([[1], [2], [2]])
    assert predicted.eq(labels.view_as(predicted)).sum().item() == (labels == predicted[:, 0]).sum().item() == 2
    for change in (labels.copy_, torch.ones(1, requires_grad=True).mul):
        with pytest.raises(TypeError):
            change(predicted)
