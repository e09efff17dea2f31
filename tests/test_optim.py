"""Optimisers, schedules, clipping and checkpoints, against PyTorch's."""

import inspect

import numpy as np
import pytest
import torch
from against_torch import assert_close, evaluate, noise, twins
from safetensors.torch import load_file, save_file

import blockdnn as bd
from blockdnn import nn, optim
from blockdnn.engine import storage

OPTIMISERS = [
    "SGD(p, 0.1)",
    "SGD(p, 0.1, 0.9, 0.2, 0.01)",
    "SGD(p, 0.1, 0.9, nesterov=True, maximize=True)",
    "SGD([{'params': p[:1], 'lr': 0.3, 'momentum': 0.5}, {'params': p[1:]}], 0.1)",
    "Adam(p)",
    "Adam(p, 0.05, (0.8, 0.9), 1e-3, 0.1)",
    "Adam(p, 0.05, (0.8, 0.5), amsgrad=True)",
    "AdamW(p, 0.05)",
    "AdamW(p, 0.05, weight_decay=0.5, amsgrad=True, maximize=True)",
    "RMSprop(p)",
    "RMSprop(p, 0.05, 0.9, weight_decay=0.1, momentum=0.5)",
    "RMSprop(p, alpha=0.8, centered=True)",
]
SCHEDULES = [
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [2, 5, 5])",
    "ExponentialLR(o, 0.9)",
    "LambdaLR(o, lambda epoch: 1 / (epoch + 2))",
    "CosineAnnealingLR(o, 5, 0.01)",
    "ReduceLROnPlateau(o, patience=1, cooldown=1, factor=0.5, min_lr=0.02)",
    "ReduceLROnPlateau(o, 'max', patience=0, threshold=0.5, threshold_mode='abs')",
]


def network(library):
    return library.nn.Sequential(library.nn.Linear(5, 19), library.nn.Linear(19, 3))


def optimiser(source, library, net):
    return evaluate(f"lib.optim.{source}", library, p=list(net.parameters()))


def run(library, net, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        x = library.tensor(noise(4, 5, seed=step))
        (net(x) if step % 3 else net[0](x)).sin().mean().backward()  # some steps leave a layer without gradients
        optimizer.step()
    return list(net.parameters())


@pytest.mark.parametrize("source", OPTIMISERS)
def test_optimiser_follows_pytorch_and_goes_on_from_its_state(source):
    ours, theirs = twins(network)
    our_optimizer, their_optimizer = optimiser(source, bd, ours), optimiser(source, torch, theirs)
    assert_close(run(bd, ours, our_optimizer, range(6)), run(torch, theirs, their_optimizer, range(6)))
    (resumed := optimiser(source, bd, ours)).load_state_dict(their_optimizer.state_dict())
    assert_close(run(bd, ours, resumed, range(6, 9)), run(torch, theirs, their_optimizer, range(6, 9)))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_optimiser_has_pytorchs_defaults(name):
    ours, theirs = (inspect.signature(getattr(library.optim, name)).parameters for library in (bd, torch))
    assert {key: p.default for key, p in ours.items()} == {key: theirs[key].default for key in ours}
    positional = [key for key, p in ours.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


def test_step_in_portions_follows_pytorch(monkeypatch):
    monkeypatch.setattr(optim.algorithms, "LEAST_PORTION", 10)
    pairs = zip((bd, torch), twins(network))
    assert_close(*(run(library, net, optimiser("Adam(p)", library, net), range(4)) for library, net in pairs))


def test_step_is_one_write(monkeypatch):
    monkeypatch.setattr(optim.algorithms, "LEAST_PORTION", 10)
    optimizer = optim.Adam((net := network(bd)).parameters())
    net(noise(2, 5)).sum().backward()
    before = storage.epoch
    assert optimizer.step(lambda: 7) == 7
    assert storage.epoch == before + 1


@pytest.mark.parametrize("source", SCHEDULES)
def test_schedule(source):
    def rates(library, resume_at=None):
        def build():
            o = library.optim.SGD([library.zeros(1, requires_grad=True)], 0.1)
            return o, evaluate(f"lib.optim.lr_scheduler.{source}", library, o=o)

        optimizer, schedule = build()
        for epoch, metric in enumerate([5, 4, 4, 4, 6, 3, 3, 3, 3, 3, 3, 3, 3]):
            if epoch == resume_at:
                states, (optimizer, schedule) = (optimizer.state_dict(), schedule.state_dict()), build()
                optimizer.load_state_dict(states[0])
                schedule.load_state_dict(states[1])
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step(*[metric] * ("Plateau" in source))

    assert list(rates(bd)) == list(rates(bd, resume_at=4)) == pytest.approx(list(rates(torch)))


@pytest.mark.parametrize(
    "source", ["norm_(p, 0.1)", "norm_(p, 1e3)", "norm_(p, 0.1, 1)", "norm_(p[0], 0.01, 'inf')", "value_(p, 0.05) or 0"]
)
def test_clipping(source):
    results = []
    for library, net in zip((bd, torch), twins(network)):
        net(library.tensor(noise(4, 5))).sum().backward()
        norm = evaluate(f"nn.utils.clip_grad_{source}", library, p=list(net.parameters()))
        results.append([norm, *(parameter.grad for parameter in net.parameters())])
    assert_close(*results)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("SGD([])", "no parameters"),
        ("SGD(p[0])", "one tensor"),
        ("SGD(p + p)", "more than once"),
        ("SGD([p[0] * 2])", "leaf"),
        ("SGD(torch.nn.Linear(1, 1).parameters())", "got torch"),
        ("SGD(p, -1)", "lr"),
        ("SGD(p, nesterov=True)", "momentum"),
        ("Adam(p, betas=(1, 0.5))", "betas"),
        ("Adam(p).load_state_dict(lib.optim.Adam(p[:1]).state_dict())", r"\[1\] parameters"),
        ("Adam(p).load_state_dict(lib.optim.SGD(p).state_dict())", "lacks betas"),
        ("lr_scheduler.StepLR(lib.optim.SGD(p), 0)", "step_size"),
    ],
)
def test_mistake_is_named(source, message):
    with pytest.raises(bd.Error, match=message):
        evaluate(f"lib.optim.{source}", bd, p=list(network(bd).parameters()), torch=torch)


def test_training_resumes_from_a_checkpoint_bit_for_bit(tmp_path):
    def build():
        net = network(bd).append(nn.Dropout()).append(nn.BatchNorm1d(3))
        return net, optim.AdamW(net.parameters(), 0.05)

    (net, optimizer), path = build(), tmp_path / "checkpoint.safetensors"
    run(bd, net, optimizer, range(4))
    bd.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "random": bd.get_rng_state()}, path)
    expected = run(bd, net, optimizer, range(4, 8))
    (net, optimizer), saved = build(), bd.load_checkpoint(path)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    bd.set_rng_state(saved["random"])
    assert all(map(np.array_equal, run(bd, net, optimizer, range(4, 8)), expected))


def test_checkpoint_keeps_plain_values(tmp_path):
    plain = {"a": [1, (2.5, None)], 3: {"tensor": "é", "best": float("inf")}, "": True}
    bd.save([plain, {"a.b": np.ones(1), "a": {"b": np.zeros((), int)}}], tmp_path / "c")
    restored, tensors = bd.load_checkpoint(tmp_path / "c")
    assert (restored, tensors["a.b"].tolist(), tensors["a"]["b"].tolist()) == (plain, [1], 0)


def test_weights_files_pass_to_and_from_pytorch(tmp_path):
    (ours, theirs), path = twins(lambda library: library.nn.BatchNorm2d(3)), tmp_path / "weights.safetensors"
    bd.save(ours.state_dict(), path)
    assert_close([load_file(path)[key] for key in theirs.state_dict()], list(theirs.state_dict().values()))
    save_file(theirs.state_dict(), path)
    (fresh := nn.BatchNorm2d(3)).load_state_dict(bd.load_checkpoint(path))
    assert_close(list(fresh.state_dict().values()), list(theirs.state_dict().values()))


def test_checkpoint_mistakes(tmp_path):
    bd.save(1, path := tmp_path / "checkpoint")
    with pytest.raises(bd.Error, match=r"ReLU at net; save its state_dict"):
        bd.save({"net": nn.ReLU()}, path)
    with pytest.raises(bd.Error, match="cannot write"):
        bd.save(1, tmp_path / "missing" / "checkpoint")
    assert bd.load_checkpoint(path) == 1 and list(tmp_path.iterdir()) == [path]
    with pytest.raises(bd.Error, match="cannot read"):
        bd.load_checkpoint(tmp_path / "missing")
    torch.save({}, path)
    with pytest.raises(bd.Error, match=r"torch\.load"):
        bd.load_checkpoint(path)
