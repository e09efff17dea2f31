"""Run one expression on blockdnn and on PyTorch, and compare."""

from functools import partial

import numpy as np
import torch

import blockdnn as bd

torch.set_num_threads(1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def evaluate(source, library, **names):
    """`source` sees the library as `lib`, and its `nn` and `F`."""
    return eval(source, {"lib": library, "nn": library.nn, "F": library.nn.functional, **names})


def assert_close(actual, expected):
    if isinstance(expected, tuple | list):
        actual = actual if isinstance(actual, tuple | list) else [actual]
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair)
        return
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5 * np.abs(expected).max(initial=1.0))


def twins(build):
    """`build(library)` for blockdnn and for PyTorch, with the same random parameters and statistics."""
    torch.manual_seed(0)
    ours, theirs = build(bd), build(torch)
    for key, value in theirs.state_dict().items():
        if value.ndim == 1:
            value.uniform_(0.5 if "var" in key else -1, 1.5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


class Call(bd.nn.Module):
    """A function as a module, so that it can be compiled. It starts in eval mode."""

    training = False

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def flattened(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def gradients(library, function, arrays, parameters=()):
    """The results of `function`, then the gradients of the arrays and parameters under a random weighting of those."""
    leaves = [library.tensor(array, requires_grad=array.dtype == np.float32) for array in arrays]
    results, sources = flattened(function(*[x.clone() for x in leaves])), [*leaves, *parameters]
    for source in sources:
        source.grad = None
    terms = [(y * library.tensor(noise(*y.shape, seed=7))).sum() for y in results if y.requires_grad]
    if terms:
        sum(terms).backward()
    return results + [library.zeros(x.shape) if x.grad is None else x.grad for x in sources]


def assert_same_gradients(function, *arrays, compiled=True):
    """`function(library, *tensors)` has PyTorch's values and gradients, eager and compiled."""
    expected, ours = gradients(torch, partial(function, torch), arrays), partial(function, bd)
    assert_close(gradients(bd, ours, arrays), expected)
    if compiled:
        assert_close(gradients(bd, bd.compile(Call(ours)).train(), arrays), expected)


def assert_layers_train_alike(ours, theirs, x):
    """Values, gradients and buffers agree, in an eager step and then in a compiled one."""
    holder = Call(ours)
    holder.training = True  # the layer keeps its own mode
    for module in (ours, bd.compile(holder)):
        expected = gradients(torch, theirs, [x], theirs.parameters())
        assert_close(gradients(bd, module, [x], ours.parameters()), expected)
        assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))
