"""Parameters that share memory train as in PyTorch."""

import pytest
import torch
from against_torch import assert_close, evaluate, noise
from test_views import make_autoencoder

import blockdnn as bd


@pytest.mark.parametrize("wrap", [lambda net: net, bd.compile])
@pytest.mark.parametrize("source", ["SGD(p, 0.01, 0.9, weight_decay=0.5)", "AdamW(p, 0.1, amsgrad=True)"])
def test_step_applies_the_gradient_of_each_alias(wrap, source):
    def train(library, net):
        optimizer = evaluate(f"lib.optim.{source}", library, p=net.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            net(library.tensor(noise(4, 3))).square().mean().backward()
            optimizer.step()
        return list(net.parameters())

    assert_close(train(bd, wrap(make_autoencoder(bd))), train(torch, make_autoencoder(torch)))
