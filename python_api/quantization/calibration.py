"""One pass of the float network over the calibration data."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ..engine.errors import ArgumentError
from ..engine.ir import Node, Value
from ..engine.options import Options
from ..engine.program import Program
from ..engine.threads import Engine
from .batching import BatchSplitter
from .network import Network, input_of, weight_of, with_outputs
from .samples import Reservoir, Sample
from .statistics import Distribution, Windows, by_channel, channel_axis


class Calibration:
    """`halves` has each tensor's distribution in the even samples and, if there are any, in the odd ones."""

    def __init__(self, network: Network, layers: Sequence[Node], options: Options) -> None:
        self.readers: dict[Value, list[Node]] = {}
        for layer in layers:
            self.readers.setdefault(input_of(layer), []).append(layer)
        self.halves: dict[Value, list[Distribution]] = {x: [] for x in self.readers}
        self.windows = {layer: Windows(layer) for layer in layers}
        self.reservoir = Reservoir()
        self._program = Program(with_outputs(network.net, self.readers), options)
        self._splitter = BatchSplitter(network.net, dict.fromkeys([*self.readers, *network.scores]), options)

    def observe(self, batches: Iterable[Sample], advance: Callable[[], object]) -> None:
        """It calls `advance` after each sample."""
        for batch in batches:
            for sample in self._splitter.split(batch):
                self._add(sample)
                advance()
        for windows in self.windows.values():
            windows.flush()
        self._program.release()
        self._splitter.release()

    def _add(self, sample: Sample) -> None:
        tensors = zip(self.readers, self._program.run(sample))
        Engine.dnn_computing.invoke_and_wait(partial(self._add_tensor, *tensor) for tensor in tensors)
        self.reservoir.add(sample)

    def _add_tensor(self, value: Value, x: np.ndarray) -> None:
        half, halves, layers = self.reservoir.seen % 2, self.halves[value], self.readers[value]
        if len(halves) == half:
            halves.append(Distribution(weight_of(layers[0]).shape[1] if self.has_channels(value) else 1))
        if x.size:
            halves[half].add(by_channel(layers[0].op, x) if self.has_channels(value) else x.reshape(1, -1))
        if not x.size or not np.isfinite(halves[half].reach).all():
            problem = "holds NaN or infinity" if x.size else "is empty"
            raise ArgumentError(f"on the calibration data, the input of {layers[0].name!r} {problem}")
        for layer in layers:
            self.windows[layer].add(x)

    def has_channels(self, x: Value) -> bool:
        """False if its readers disagree on the axis; it then counts as one channel."""
        return len({channel_axis(layer.op) for layer in self.readers[x]}) == 1
