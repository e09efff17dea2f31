"""Train on 4,000 MNIST digits with several processes, each of which takes a part of every batch.

    pip install ".[mpi]" mpich mlxtend
    mpiexec -n 2 python -m mpi4py examples/train_parallel.py

`-m mpi4py` ends all ranks when one raises.
"""

import argparse

import numpy as np
from mlxtend.data import mnist_data
from mpi4py.MPI import COMM_WORLD as world

import blockdnn as bd
from blockdnn import mpi, nn, optim
from blockdnn.nn import functional as F

BATCH, HELD_OUT = 64, 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    pixels, labels = mnist_data()
    images = (pixels / 255).astype(np.float32).reshape(-1, 1, 28, 28)
    random = np.random.default_rng(0)  # the same order on every rank
    held_out, training = np.split(random.permutation(len(images)), [HELD_OUT])

    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )
    model, optimizer = bd.compile(net), optim.Adam(net.parameters(), lr=3e-3)
    mpi.share_cores()
    mpi.broadcast_state(net, optimizer)

    for epoch in range(1, arguments.epochs + 1):
        model.train()
        for batch in np.split(random.permutation(training), range(BATCH, len(training), BATCH)):
            mine = batch[world.rank :: world.size]
            optimizer.zero_grad()
            if len(mine):
                F.cross_entropy(model(images[mine]), labels[mine]).backward()
            mpi.average_gradients(net.parameters(), weight=len(mine))
            optimizer.step()
        if world.rank == 0:
            accuracy = np.mean(model.eval()(images[held_out]).argmax(1) == labels[held_out])
            print(f"epoch {epoch} on {world.size} ranks, held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
