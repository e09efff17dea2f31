"""A copy of PyTorch's weights that can be folded and packed once, for as long as they stay the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..engine.cpu.checksum import Watcher
from ..engine.locks import ForkSafeLock
from ..nn import Parameter
from .memory import Order, packed

PATIENCE = 4  # calls without a change, after which changed weights are worth folding and packing again


@dataclass
class Snapshot:
    parameters: list[Parameter]
    programs: Any = None  # derived from it, and gone with it


class Weights:
    """PyTorch's version counters miss writes through `.data` and by fused optimisers, so it reads all the memory."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self._orders, self._lock = orders, ForkSafeLock()
        self._addresses: list[int] = []
        self._digest: bytes | None = None
        self._snapshot: Snapshot | None = None
        self._wait = 0

    def snapshot(self, tensors: Sequence[torch.Tensor]) -> Snapshot | None:
        """The present values of `tensors`, which have no gaps in memory, or None while they keep changing."""
        addresses = [x.data_ptr() for x in tensors]
        with self._lock:
            if addresses != self._addresses:
                self._arrays = list(map(packed, tensors, self._orders))
                self._addresses, self._watcher = addresses, Watcher(self._arrays)
            if (digest := self._watcher.digest()) != self._digest:
                self._digest, self._snapshot, self._wait = digest, None, 0 if self._digest is None else PATIENCE
            if self._wait:
                self._wait -= 1
            elif self._snapshot is None:
                self._snapshot = Snapshot([Parameter(array, requires_grad=False) for array in self._arrays])
            return self._snapshot
