"""A widening 1x1 convolution and its batch norm, trained as one, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from against_torch import noise, twins

import blockdnn as bd
from blockdnn.engine.passes import expansions


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(expansions, "LEAST_BYTES", 0)


def unit(channels, filters, rank=2, bias=False, affine=True, after=lambda library, y, z: z):
    def build(library):
        class Unit(library.nn.Module):
            def __init__(self):
                super().__init__()
                self.conv = getattr(library.nn, f"Conv{rank}d")(channels, filters, 1, bias=bias)
                self.norm = getattr(library.nn, f"BatchNorm{rank}d")(filters, affine=affine)

            def forward(self, x):
                return after(library, y := self.conv(x), self.norm(y))

        return Unit()

    return twins(build)


def step(library, module, x):
    leaf = library.tensor(x, requires_grad=True)
    y = module(leaf)
    y.backward(library.tensor(noise(*y.shape, seed=7).astype(x.dtype)))
    results = [y, leaf.grad, *[p.grad for p in module.parameters()], *module.buffers()]
    return [np.asarray(result.detach()) for result in results]


def is_folded(ours, theirs, x, tolerance=2e-5, **options):
    """Also checks values, gradients and running statistics."""
    graph = bd.compile(ours, **options)
    graph.reset_times()
    for actual, expected in zip(step(bd, graph, x), step(torch, theirs.double(), x.astype(float)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))
    return "filter variance" in {step.algorithm for step in graph.get_times()}


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry(seed):
    pick = np.random.default_rng(seed).choice
    rank, channels, filters = int(pick([1, 2, 2, 3])), int(pick([1, 3, 8, 17, 20])), int(pick([31, 32, 50]))
    after = pick([lambda library, y, z: z, lambda library, y, z: library.nn.functional.silu(z)])
    layers = unit(channels, filters, rank, pick([True, False]), pick([True, False]), after)
    x = noise(3, channels, *((401,), (19, 21), (5, 7, 9))[rank - 1], seed=seed) + 1
    assert is_folded(*layers, x, 2e-5 if channels > 1 else 1e-3)  # one weight's gradient is only what epsilon leaves


def test_large_offset():
    assert is_folded(*unit(16, 48), noise(4, 16, 20, 20) + 100, 1e-4)


def test_filters_that_cancel_between_nearly_equal_channels():
    ours, theirs = unit(16, 48)
    theirs.conv.weight.data[::5] -= theirs.conv.weight.data[::5].mean(1, keepdim=True)
    ours.load_state_dict(theirs.state_dict())
    assert is_folded(ours, theirs, 10 * noise(4, 1, 20, 20) + 0.02 * noise(4, 16, 20, 20, seed=1), 3e-4)


def test_result_that_something_else_reads_is_computed():
    assert not is_folded(*unit(16, 48, after=lambda library, y, z: y + z), noise(4, 16, 20, 20))


def test_direct_turns_it_off():
    assert not is_folded(*unit(16, 48), noise(4, 16, 20, 20), algorithm="direct")


def test_same_bits_on_any_number_of_threads():
    runs = []
    for threads in (1, 2, 3):
        with bd.threads(threads):
            runs.append(step(bd, bd.compile(unit(16, 48)[0]), noise(4, 16, 40, 40)))
    for run in runs[1:]:
        for pair in zip(run, runs[0]):
            np.testing.assert_array_equal(*pair)
