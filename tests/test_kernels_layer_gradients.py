"""Layers of random geometry against PyTorch, forward and backward. The kernel tests run on every build."""

from random import Random

import pytest
from against_torch import assert_layers_train_alike, evaluate, noise, twins

CHANNELS = [1, 3, 7, 8, 9, 16, 17, 33, 48]


def pair(random, *choices):
    return (first := random.choice(choices)), random.choice([first, first, random.choice(choices)])


def convolution(random, channels, transposed=False):
    groups = random.choice([1, 1, 1, channels, max(d for d in (1, 2, 3) if channels % d == 0)])
    filters = groups * random.choice([1, 1, 2] if groups == channels > 1 else CHANNELS)
    kernel, stride, dilation = pair(random, 1, 2, 3, 3, 3, 5), pair(random, 1, 1, 2, 3), pair(random, 1, 1, 1, 2)
    extra = f", output_padding={tuple(map(random.randrange, stride))}" if transposed else ""
    return (
        f"{'ConvTranspose2d' if transposed else 'Conv2d'}({channels}, {filters}, {kernel}, {stride}, "
        f"{pair(random, 0, 1, 1, 3)}, dilation={dilation}, groups={groups}, bias={random.random() < 0.5}{extra})"
    )


def pooling(random, kind):
    kernel = pair(random, 2, 3, 4)
    padding = tuple(random.randint(0, side // 2) for side in kernel)
    return f"{kind}({kernel}, {pair(random, 1, 2, 3)}, {padding}, ceil_mode={random.random() < 0.5})"


def activation(random):
    return random.choice(["ReLU(True)", "ReLU6()", "SiLU()", "Hardswish()", "LeakyReLU()", "GELU()", "Identity()"])


LAYERS = {
    "convolution": lambda random, c: convolution(random, c),
    "winograd": lambda random, c: f"Conv2d({c}, 40, 1), nn.Conv2d(40, {random.choice([32, 50])}, 3, 1, {c % 3})",
    "transposed": lambda random, c: convolution(random, c, transposed=True),
    "max": lambda random, c: f"ReLU(), nn.{pooling(random, 'MaxPool2d')}",
    "average": lambda random, c: pooling(random, "AvgPool2d"),
    "adaptive": lambda random, c: f"Adaptive{random.choice(['Avg', 'Max'])}Pool2d({pair(random, 1, 2, 5, 20)})",
    "batch norm": lambda random, c: f"Conv2d({c}, {c}, 1, bias=False), nn.BatchNorm2d({c}), nn.{activation(random)}",
    "group norm": lambda random, c: f"GroupNorm({random.choice([1, c])}, {c}), nn.{activation(random)}",
    "resize": lambda random, c: f"Upsample({pair(random, 4, 9, 30)}, mode='{random.choice(['nearest', 'bilinear'])}')",
    "linear": lambda random, c: f"AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear({4 * c}, {random.choice(CHANNELS)})",
}


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", LAYERS)
def test_random_geometry(kind, seed):
    random = Random(f"{kind} {seed}")
    channels = random.choice(CHANNELS)
    source = f"nn.Sequential(nn.{LAYERS[kind](random, channels)})"
    x = noise(random.randint(1, 3), channels, random.randint(9, 22), random.randint(9, 22), seed=seed)
    assert_layers_train_alike(*twins(lambda library: evaluate(source, library)), x)
