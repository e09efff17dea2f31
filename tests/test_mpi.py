"""Data-parallel training on two real MPI ranks. Run as a script, this file is a rank."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from manual import ROOT, run_examples
from small_network import image, network

import blockdnn as bd
from blockdnn import nn, optim
from blockdnn.engine import limits

IMAGES = image(8, batch=5)
# Shared memory and the loopback interface only.
LOCAL = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}


def on_two_ranks(script, *arguments):
    launcher = Path(sysconfig.get_path("scripts"), "mpiexec.gforker")  # MPICH's launcher for one machine
    command = [launcher, "-n", "2", sys.executable, "-m", "mpi4py", script, *arguments]
    environment = os.environ | LOCAL | {"MPIEXEC_TIMEOUT": "120"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What `work` returns on each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    on_two_ranks(__file__, folder)
    return [bd.load_checkpoint(folder / f"{rank}.safetensors") for rank in range(2)]


def resumed(seed):
    """A network with frozen batch norm, and an optimiser that has momentum already."""
    net = network(seed).train()
    net[1].eval()
    optimizer = optim.SGD(net.parameters(), lr=0.05 + seed, momentum=0.9)
    train(net, optimizer, IMAGES, steps=1)
    return net, optimizer


def train(model, optimizer, images, steps=3, average=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        average()
        optimizer.step()
    return model.state_dict()


def work(mpi, rank):
    def trained(wrap, cut):
        net, optimizer = resumed(seed=rank)
        model, mine = wrap(net), np.split(IMAGES, [cut])[rank]
        mpi.broadcast_state(model, optimizer)
        return train(model, optimizer, mine, average=lambda: mpi.average_gradients(model.parameters(), len(mine)))

    def refusal(call, *arguments, **keywords):
        with pytest.raises(bd.Error) as raised:
            call(*arguments, **keywords)
        return str(raised.value)

    both, one, neither = parameters = [nn.Parameter(np.zeros(2)) for _ in range(3)]
    both.grad, one.grad = np.full(2, rank + 1), np.full(2, 4) if rank else None
    mpi.average_gradients(parameters)
    mpi.share_cores()
    return {
        "threads": bd.get_num_threads(),
        "partial": [both.grad.tolist(), one.grad.tolist(), neither.grad is None],
        "refusals": [
            refusal(mpi.broadcast_state, nn.Linear(2, 2 + rank)),
            refusal(mpi.broadcast_state, nn.Linear(2, 2), root=2),
            refusal(mpi.average_gradients, parameters[rank:]),
            refusal(mpi.average_gradients, parameters, 1 - 2 * rank),
            refusal(mpi.average_gradients, parameters, 0),
            refusal(mpi.average_gradients, []),
        ],
        "eager": trained(lambda net: net, 2),
        "compiled": trained(bd.compile, 3),
        "empty rank": trained(lambda net: net, 5),
        "manual": run_examples("docs/scale.md", "Training over MPI")["net"].state_dict(),
    }


@pytest.mark.parametrize("case", ["eager", "compiled", "empty rank"])
def test_two_ranks_match_one_process_on_the_joined_batch(ranks, case):
    for name, expected in train(*resumed(seed=0), IMAGES).items():
        np.testing.assert_allclose(ranks[0][case][name], expected, atol=1e-6, rtol=1e-5)
        np.testing.assert_array_equal(ranks[1][case][name], ranks[0][case][name])


def test_missing_gradients(ranks):
    assert [rank["partial"] for rank in ranks] == [[[1.5, 1.5], [2, 2], True]] * 2


def test_mistakes_raise_on_every_rank(ranks):
    causes = ["differ in their model", "root must", "differ in their parameters", "[1, -1]", "[0, 0]", "no parameters"]
    for rank in ranks:
        for cause, message in zip(causes, rank["refusals"], strict=True):
            assert cause in message


def test_ranks_divide_the_cores(ranks):
    assert sum(rank["threads"] for rank in ranks) <= max(len(limits.physical_cores()), 2)


def test_the_manuals_example_keeps_the_ranks_equal(ranks):
    for name, tensor in ranks[0]["manual"].items():
        np.testing.assert_array_equal(ranks[1]["manual"][name], tensor)


def test_digits_example():
    output = on_two_ranks(ROOT / "examples" / "train_parallel.py", "--epochs", "1")
    assert float(re.fullmatch(r"epoch 1 on 2 ranks, held-out digits: ([\d.]+)%\n", output)[1]) > 85


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD  # starts MPI, which pytest's own process must not

    from blockdnn import mpi

    # Messages are split as those over 2 GiB are.
    mpi.MAX_MESSAGE_ELEMENTS, mpi.pkl5._bigmpi.blocksize = 101, 64
    bd.save(work(mpi, COMM_WORLD.rank), Path(sys.argv[1], f"{COMM_WORLD.rank}.safetensors"))
