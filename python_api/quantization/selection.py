"""Which layers stay in float, from the error that they cause in the network's outputs."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from ..engine.ir import Node
from ..engine.options import Options
from ..engine.program import Program
from .assembly import Recipe
from .network import weight_of, with_outputs
from .samples import Sample

SAMPLES_PER_LAYER = 8
LOAD_COST = 16  # of fetching one weight, in multiply-adds


class Selection(NamedTuple):
    chosen: list[Node]
    error: float
    effects: dict[Node, float]  # the error with that layer alone in int8; empty if all of them together are tolerable


class Judge:
    """Compares quantised variants of a network with the float one."""

    def __init__(self, recipe: Recipe, samples: Sequence[Sample], options: Options) -> None:
        self._recipe, self._samples, self._options = recipe, samples, options
        self._float = self._program(())  # the variants share its packed weights
        self._expected = [self._float.run(sample) for sample in samples]

    def error(self, chosen: Collection[Node], count: int | None = None) -> float:
        """The worst output's RMS error over its standard deviation, on the first `count` samples."""
        program = self._program(chosen)
        results = [program.run(sample) for sample in self._samples[:count]]
        return max(map(_relative_error, zip(*results), zip(*self._expected[:count])), default=0.0)

    def _program(self, chosen: Collection[Node]) -> Program:
        return Program(with_outputs(self._recipe.assemble(chosen), self._recipe.network.scores), self._options)


def select(
    judge: Judge, work: Mapping[Node, int], tolerance: float, watched: Callable[[Iterable[Node]], Iterable[Node]]
) -> Selection:
    """Give up the layers with the most error for their multiply-adds, `work`, until the rest is tolerable."""
    layers = list(work)
    if (error := judge.error(layers)) <= tolerance:
        return Selection(layers, error, {})
    effects = {layer: judge.error([layer], SAMPLES_PER_LAYER) for layer in watched(layers)}
    layers.sort(key=lambda layer: -(effects[layer] ** 2) / (work[layer] + LOAD_COST * weight_of(layer).size))
    error_without = cache(lambda count: judge.error(layers[count:]))
    count = bisect_left(range(len(layers)), True, 1, key=lambda count: error_without(count) <= tolerance)
    return Selection(layers[count:], error_without(count), effects)


def _relative_error(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    got, wanted = (np.concatenate([y.ravel() for y in part]) for part in (results, expected))
    if not (finite := np.isfinite(wanted)).any():
        return 0.0
    got, wanted = got[finite], wanted[finite]
    spread = wanted.var(dtype=np.float64) or np.square(wanted, dtype=np.float64).mean() or 1
    error = sqrt(np.square(got - wanted, dtype=np.float64).mean() / spread)
    return error if error == error else inf
