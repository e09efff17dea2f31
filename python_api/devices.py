"""Choosing the device, for a block of one thread or for the process."""

import threading
from contextlib import ContextDecorator
from typing import Any

import numpy as np

from .engine import devices
from .engine.devices import GPU_BACKENDS, Device, current_device, scope, usable
from .tensors.random import manual_seed


def set_default_device(device: Device | str) -> None:
    """For every thread that is outside a `device` block."""
    devices.default = usable(device)
    if devices.default.seed is not None:
        manual_seed(devices.default.seed)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.outer: list[tuple[Device | None, Any]] = []


_entered = _Entered()


class device(Device, ContextDecorator):
    """A `Device` that can be entered, and otherwise serves as PyTorch's does. Takes a `Device` or its arguments.

    An engine or seed that is left out carries on from the enclosing block.
    """

    def __init__(self, kind: Device | str = "cpu", *arguments: Any, **keywords: Any) -> None:
        if isinstance(kind, Device):
            super().__init__(**vars(kind) | keywords)
        else:
            super().__init__(kind, *arguments, **keywords)

    @property
    def type(self) -> str:
        return self.kind

    def __enter__(self) -> Device:
        outer = current_device().engine
        engine = self.engine or (None if self.kind == "cpu" and outer in GPU_BACKENDS else outer)
        chosen = usable(Device(self.kind, self.index, engine, self.seed))
        _entered.outer.append((scope.device, scope.generator))
        scope.device = chosen
        if self.seed is not None:
            scope.generator = np.random.default_rng(int(self.seed) % 2**64)
        return chosen

    def __exit__(self, *_: object) -> None:
        scope.device, scope.generator = _entered.outer.pop()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):  # as `Tensor.device` is
            return other in (str(self), self.kind if not self.index else None)
        return isinstance(other, Device) and vars(self) == vars(other)

    __hash__ = Device.__hash__
