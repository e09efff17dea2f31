"""Devices, and which of them each thread is on."""

import re
import threading
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from .errors import ArgumentError

KINDS = ("cpu", "cuda")
GPU_BACKENDS = ("cudnn", "cupy")
BACKENDS = ("native", "reference", *GPU_BACKENDS)

gpu_in_use = False  # until a GPU has been opened, no call needs to ask where its operands are


@dataclass(frozen=True)
class Device:
    """`Device("cpu")`, `Device("cuda", 1)` or `Device("cuda:1")`.

    engine: the backend of the graphs that are made on it, unless they name their own.
    seed: where the random numbers drawn on it start.
    """

    kind: str = "cpu"
    index: int = 0
    engine: str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (match := re.fullmatch(rf"({'|'.join(KINDS)})(?::([0-9]{{1,9}}))?", str(self.kind).lower())):
            raise ArgumentError(f'a device is "cpu", "cuda" or such as "cuda:1", got {self.kind!r}')
        if match[2] and self.index not in (0, int(match[2])):
            raise ArgumentError(f"the device {self.kind!r} cannot have the index {self.index!r}")
        kind, index = match[1], int(match[2]) if match[2] else self.index
        if not isinstance(index, Integral) or index < 0 or (kind == "cpu" and index):
            raise ArgumentError(f"there can be no {kind} device with the index {index!r}")
        if self.engine not in (None, *BACKENDS):
            raise ArgumentError(f"engine must be one of {', '.join(map(repr, BACKENDS))}, got {self.engine!r}")
        if self.engine in GPU_BACKENDS and kind == "cpu":
            raise ArgumentError(f"the engine {self.engine!r} needs a cuda device")
        if not isinstance(self.seed, Integral | None):
            raise ArgumentError(f"the seed must be an integer, got {self.seed!r}")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "index", int(index))

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


def usable(device: Any) -> Device:
    """A device, or the name of one, that can run operators."""
    device = device if isinstance(device, Device) else Device(device)
    if device.kind != "cpu":
        from .cuda import cudnn, runtime  # which load CuPy

        runtime.gpu_named(str(device))
        if device.engine == "cudnn":
            cudnn.frontend()
    return device


class _Scope(threading.local):
    device: Device | None = None
    generator: Any = None  # of the innermost device with a seed


scope = _Scope()
default = Device()


def current_device() -> Device:
    return scope.device or default
