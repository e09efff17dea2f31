"""Notices writes to memory that is not ours, such as PyTorch's parameters."""

from collections.abc import Iterable

import numpy as np

from ..._native.blockdnn_runtime import Routine
from ..errors import ArgumentError
from ..threads import get_num_threads
from .isa import kernels
from .tensors import ABSOLUTE

PIECE_BYTES = 256 << 10


class Watcher:
    """Holds packed arrays that share the watched memory."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._arrays = list(arrays)
        if not all(array.flags.c_contiguous for array in self._arrays):
            raise ArgumentError("only packed arrays can be watched")
        pieces = [
            (kernels.address(array) + start, min(PIECE_BYTES, array.nbytes - start))
            for array in self._arrays
            for start in range(0, array.nbytes, PIECE_BYTES)
        ]
        self._pieces = np.array(pieces, np.uint64)
        step = kernels.checksum({"pieces": 1, "sums": 2, "count": len(pieces)})
        self._routine = Routine([step], [(ABSOLUTE, 0), (0, 0), (1, 0)])

    def digest(self) -> bytes:
        """Changes when the contents do."""
        sums = np.empty(len(self._pieces), np.uint64)
        self._routine.run([self._pieces, sums], 0, get_num_threads())
        return sums.tobytes()
