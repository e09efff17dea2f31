"""One training step of a torchvision network, in any engine. As a script, it prints two peaks of memory in MB:
after the engine's import, and after four steps.

PYTHONPATH=tests python bench/training_step.py ENGINE NETWORK BATCH SIZE THREADS
"""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from new_process import peak_megabytes
from redirect import torchvision_on

OURS = ("blockdnn", "blockdnn eager")
THEIRS = ("pytorch", "pytorch channels_last", "torch.compile")


def network(name: str, library: types.ModuleType) -> Any:
    classes = torchvision_on(library)
    if name == "mobilenet_v2":
        return classes["MobileNetV2"]()
    block, depths = {"resnet18": ("BasicBlock", [2, 2, 2, 2]), "resnet50": ("Bottleneck", [3, 4, 6, 3])}[name]
    return classes["ResNet"](classes[block], depths)


def training_step(engine: str, name: str, batch: int, size: int, threads: int) -> Callable[[], float]:
    """Forward, loss, backward and SGD with momentum. It returns the loss."""
    library = importlib.import_module("blockdnn" if engine in OURS else "torch")
    library.set_num_threads(threads)
    library.manual_seed(0)
    random, model = np.random.default_rng(0), network(name, library)
    x = library.from_numpy(random.standard_normal((batch, 3, size, size), np.float32))
    labels = library.from_numpy(random.integers(1000, size=batch))
    if engine not in (*OURS, "pytorch"):
        model, x = model.to(memory_format=library.channels_last), x.contiguous(memory_format=library.channels_last)
    optimizer = library.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if engine in ("blockdnn", "torch.compile"):
        model = library.compile(model)

    def step() -> float:
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


if __name__ == "__main__":
    importlib.import_module("blockdnn" if sys.argv[1] in OURS else "torch")
    print(peak_megabytes())
    run = training_step(*sys.argv[1:3], *map(int, sys.argv[3:]))
    assert all(np.isfinite(run()) for _ in range(4))
    print(peak_megabytes())
