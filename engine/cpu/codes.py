"""Tensors of 8-bit codes, four channels to a 32-bit word, and the steps between them and floats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ops.integers import Grid
from .builder import NO_TENSOR, Builder, Deferred
from .isa import LANES, ceil_div, kernels
from .tensors import Blocked, Plain
from .tiling import TASK_FLOATS, even_share

NO_CODES = {"tensor": NO_TENSOR, "scale": 1.0, "zero": 0.0}


class Codes(NamedTuple):
    words: Blocked
    grid: Grid

    @classmethod
    def like(cls, x: Blocked, grid: Grid) -> "Codes":
        return cls(Blocked(x.with_channels(ceil_div(x.channels, 4)), x.axis), grid)

    def parameters(self, builder: Builder) -> dict[str, Any]:
        return {"tensor": builder.tensor(self.words), **self.grid._asdict()}


@dataclass
class Coded(Deferred):
    """`source`, rounded to a grid. Its codes are made when first asked for, and floats only if something reads them."""

    source: Blocked
    grid: Grid
    make: Callable[[Builder, Blocked, Grid], Codes]
    made: Codes | None = None

    def codes(self, builder: Builder) -> Codes:
        self.made = self.made or self.make(builder, self.source, self.grid)
        return self.made

    def emit(self, builder: Builder, target: Blocked) -> None:
        _convert(builder, target, self.codes(builder), None, decodes=True)


def coded(x: Blocked) -> Coded | None:
    """If `x` is the whole of such a tensor."""
    work = x.buffer.codes
    return work if work and x.offset == 0 and x.channels == work.source.channels else None


def encode(builder: Builder, x: Blocked, grid: Grid, gate: Blocked | None = None) -> Codes:
    """`gate` has a factor for each image and channel."""
    _convert(builder, x, codes := Codes.like(x, grid), gate, decodes=False)
    return codes


def _convert(builder: Builder, x: Blocked, codes: Codes, gate: Blocked | None, decodes: bool) -> None:
    parameters = {
        "values": builder.tensor(x),
        "gate": builder.tensor(gate),
        "codes": codes.parameters(builder),
        "decodes": decodes,
        "pixels": x.pixels,
        "area": x.pixels // (gate.pixels if gate else 1),
        "blocks": x.blocks,
        "task_pixels": even_share(x.pixels, TASK_FLOATS // (4 * LANES)),
    }
    builder.emit(kernels.coding(parameters), x if decodes else codes.words, "from int8" if decodes else "to int8")


def encode_planar(builder: Builder, x: Plain, grid: Grid) -> Plain:
    """From packed images of up to four channels, to images of one word."""
    words = Plain.new((x.shape[0], 1, *x.shape[2:]))
    area = words.size // x.shape[0]
    parameters = {
        "values": builder.slot(x),
        "codes": {"tensor": builder.tensor(words), **grid._asdict()},
        "images": x.shape[0],
        "channels": x.shape[1],
        "area": area,
        "task_pixels": even_share(area, TASK_FLOATS // 2, LANES),
    }
    builder.emit(kernels.planar_coding(parameters), words, "to int8")
    return words
