"""Torch tensors as packed arrays and back, without a copy wherever their memory allows."""

from typing import Any

import numpy as np
import torch

from ..engine.cpu import tensors as placed
from ..engine.eager import Blocked, as_array

Order = tuple[int, ...] | None  # the axes from the outermost in memory to the innermost; None if they are in order

# A backward pass also saves masks and indices, and blocked arrays as bytes.
TYPES = {getattr(torch, np.dtype(code).name): np.dtype(code).str for code in "?bBhHiIqQefd"}


def inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Exposed:
    """Shows NumPy a contiguous tensor. DLPack is slower, and `numpy()` would forbid resizing the tensor later."""

    def __init__(self, x: torch.Tensor) -> None:
        self.tensor = x
        self.__array_interface__ = {"shape": x.shape, "typestr": TYPES[x.dtype], "data": (x.data_ptr(), False)}


def packed(x: torch.Tensor, order: Order = None) -> np.ndarray:
    """`x` with its axes in `order`."""
    x = x.detach()
    x = (x if order is None else x.permute(order)).contiguous()
    return np.asarray(_Exposed(x)) if x.data_ptr() else np.zeros(x.shape, TYPES[x.dtype])  # it has no memory


def blocked_bytes(x: Blocked) -> torch.Tensor:
    """Without the spare bytes at the end, whose number varies: checkpoints compare the shapes of what is saved."""
    return torch.from_numpy(x.memory[: placed.Blocked(x.shape, x.axis).buffer.nbytes])


def unpacked(x: Any, order: Order, in_use: set[int]) -> torch.Tensor:
    """The reverse of `packed`. PyTorch may write the result, so an array whose id is `in_use` is copied."""
    array = x.copy() if id(x) in in_use and isinstance(x, np.ndarray) else as_array(x)
    in_use.add(id(x))
    return torch.from_numpy(array if order is None else array.transpose(inverse(order)))
