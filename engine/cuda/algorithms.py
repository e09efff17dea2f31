"""A convolution's geometry, and the choice among the ways to compute it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from math import inf
from typing import Literal, NamedTuple

from ..ops import Axis
from ..ops.base import Array, Shape
from ..options import Options
from .runtime import Gpu

MEGABYTE = 1 << 20
WORKSPACES = {"no_workspace": 0, "limited_workspace": 32 * MEGABYTE}
MOST_TIMED, TIMINGS = 8, 3


class Convolution(NamedTuple):
    """Over two spatial axes, which lead from the first operand's pixels to those of the other image."""

    kind: Literal["forward", "transposed", "weights"]
    axes: tuple[Axis, ...]
    batch: int
    channels: int
    filters: int
    groups: int

    @property
    def source(self) -> Shape:
        return self.batch, *(axis.size for axis in self.axes), self.channels

    @property
    def target(self) -> Shape:
        return self.batch, *(axis.out for axis in self.axes), self.filters

    @property
    def weight(self) -> Shape:
        """As the operators have it."""
        many, grouped = (self.channels, self.filters) if self.kind == "transposed" else (self.filters, self.channels)
        return many, grouped // self.groups, *(axis.kernel for axis in self.axes)


class Algorithm(NamedTuple):
    """`run` takes and gives packed channels-last images. It gives a weight gradient with the operators' axes."""

    name: str
    workspace: int  # bytes
    run: Callable[[Array, Array], Array]
    arrange: Callable[[Array], Array]  # a weight, on the host or the GPU, with its axes as `run` takes them


def geometry(axes: Sequence[Axis], transposed: bool = False) -> tuple[int, ...]:
    """The arguments that kernels.cu calls GEOMETRY."""
    return *(number for axis in axes for number in axis[:6]), int(transposed)


def workspace_limit(options: Options) -> float:
    given = inf if options.workspace_mb_limit is None else options.workspace_mb_limit * MEGABYTE
    return min(given, WORKSPACES.get(options.prefer, inf))


def choose(gpu: Gpu, conv: Convolution, engines: Sequence[Iterable[Algorithm]], options: Options) -> Algorithm:
    """Each engine's algorithms come likely fastest first, and one of the last engine's needs no workspace."""
    allowed = [(algorithm for algorithm in each if algorithm.workspace <= workspace_limit(options)) for each in engines]
    if options.prefer != "autotune":
        return next(chain(*allowed))
    timed = list(islice(chain(*allowed), MOST_TIMED))
    timed += [algorithm for algorithm in islice(allowed[-1], 1) if algorithm.name != "direct"]  # if it was crowded out
    x = gpu.xp.zeros(conv.source, "float32")
    other = gpu.xp.zeros(conv.target if conv.kind == "weights" else conv.weight, "float32")

    def seconds(algorithm: Algorithm) -> float:
        try:
            operand = other if conv.kind == "weights" else gpu.packed(algorithm.arrange(other))
            return min(gpu.timed(lambda: algorithm.run(x, operand))[1] for _ in range(TIMINGS))
        except MemoryError:
            return inf

    return min(timed, key=seconds)
