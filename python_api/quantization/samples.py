"""Calibration data, checked and cut into single samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.errors import ArgumentError, Error
from ..engine.ir import Port
from ..engine.resident import off_gpu
from ..graph import Graph

Sample = list[np.ndarray]  # an array for each input

MOST_KEPT, MOST_BYTES_KEPT = 32, 2**26


def checked_batches(graph: Graph, batches: Any) -> Iterator[Sample]:
    """It skips empty batches, and raises if there are no others."""
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise ArgumentError(f"the calibration data must be an iterable of batches, got {type(batches).__name__}")
    found = False
    for index, batch in enumerate(batches):
        try:
            arrays = _arrays(graph, batch)
        except Error as error:
            raise type(error)(f"calibration batch {index}: {error}") from None
        if all(x.size for x in arrays):
            found = True
            yield arrays
    if not found:
        raise ArgumentError("the calibration data is empty")


def _arrays(graph: Graph, batch: Any) -> Sample:
    names = graph.input_names
    if isinstance(batch, Mapping):
        if batch.keys() != set(names):
            raise ArgumentError(f"expected the inputs {names}, got {list(batch)}")
        batch = [batch[name] for name in names]
    several = isinstance(batch, tuple | list) and all(hasattr(x, "shape") for x in batch)
    arrays = off_gpu(graph._arrays(batch if several else [batch]))
    if not all(np.isfinite(x).all() for x in arrays):
        raise ArgumentError("it holds NaN or infinity")
    return arrays


def cut(ports: Sequence[Port], batch: Sample) -> list[Sample]:
    """The smallest pieces along the first axis that the inputs allow, so that memory does not grow with the batch."""
    if len({x.shape[:1] for x in batch}) != 1 or min(x.ndim for x in batch) < 2:
        return [batch]
    if any(port.shape is not None and len(port.shape) != x.ndim for port, x in zip(ports, batch)):
        return [batch]
    step = max(port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1 for port in ports)
    if len(batch[0]) % step:
        return [batch]
    return [[x[start : start + step] for x in batch] for start in range(0, len(batch[0]), step)]


class Reservoir:
    """Copies of a bounded number of samples, drawn evenly from all that pass."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.seen = 0
        self._random = np.random.default_rng(0)

    def add(self, sample: Sample) -> None:
        self.seen += 1
        held = sum(x.nbytes for kept in self.samples for x in kept)
        if len(self.samples) < MOST_KEPT and held < MOST_BYTES_KEPT:
            self.samples.append([x.copy() for x in sample])
        elif (place := self._random.integers(self.seen)) < len(self.samples):
            self.samples[place] = [x.copy() for x in sample]
