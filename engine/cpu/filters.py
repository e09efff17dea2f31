"""A convolution's geometry, weights and epilogue, as the kernels take them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..ops import Axis
from ..ops.integers import Grid
from .builder import Builder
from .codes import NO_CODES, Codes
from .epilogue import Epilogue, vector
from .isa import LANES, blocks_of, ceil_div, kernels
from .layout import padded_vector
from .tensors import Placed, Plain

IN_PLACE, GATHERED, PLANAR, PLAIN_ROWS, BUNDLES = (reading.value for reading in kernels.Reading)
FLOATS, BYTES, BYTES_VNNI, SHORTS, SHORTS_VNNI, _ = (dot.value for dot in kernels.Dot)
BUNDLE_ROWS: int = kernels.bundle_rows
NO_INTEGERS: dict[str, Any] = {"dot": FLOATS, "corrections": 0, "factors": 0, "residual_is_late": False}
NO_INTEGERS |= dict.fromkeys(("source", "residual", "target"), NO_CODES)


axis_fields = lru_cache(512)(Axis._asdict)


def short_words(depth: int) -> int:
    """Of a filter as shorts, where two runs share their words."""
    return ceil_div(depth, 2 * LANES) * LANES


class Weights(NamedTuple):
    """Plain weights, with the fields of the kernels' `Packing`. Filters and channels are per group."""

    source: Plain
    groups: int
    filters: int
    channels: int
    taps: int
    filter_step: int
    channel_step: int
    tap_step: int
    group_step: int = 0
    origin: int = 0
    spread: int = 1
    interleaved: bool = False  # for the narrow product

    @property
    def halves(self) -> int:
        """The half blocks that its filters fill."""
        return ceil_div(2 * self.filters, LANES)


class ByteWeights(NamedTuple):
    """What an int8 layer has besides the words of its `Weights`."""

    codes: np.ndarray
    scales: np.ndarray
    source: Grid


def _byte_vectors(codes: np.ndarray, scales: np.ndarray, source: Grid, folded: Any) -> tuple[np.ndarray, np.ndarray]:
    """The kernels' corrections and factors."""
    corrections = np.zeros(blocks_of(len(codes)) * LANES, np.int32)
    if source.zero:
        corrections[: len(codes)] = -int(source.zero) * codes.reshape(len(codes), -1).sum(1, np.int32)
    factors = scales.astype(np.float64) * source.scale * (1 if folded is None else folded)
    return corrections, padded_vector(factors, len(codes))


@dataclass(slots=True)
class Filter:
    y: Axis
    x: Axis
    epilogue: Epilogue
    weights: Weights | None = None  # a pooling has none
    planar: bool = False  # whether the source is plain
    bundled: bool = False  # whether a plain source is read by Winograd, in bundles of output rows
    lead: int = 0  # the rows by which an image's first bundle starts above it
    gate: Placed | None = None
    input_shift: Placed | None = None  # the gate is then the same for all images, and this and a ReLU follow it
    instruction: int = FLOATS  # a `Dot` of the kernels
    bytes: ByteWeights | None = None
    target: Codes | None = None  # with bytes: if the result is encoded too

    @property
    def suits_stem(self) -> bool:
        return self.x.out >= LANES and self.y.dilation == self.x.dilation == 1

    @property
    def suits_bundles(self) -> bool:
        y, row = self.y, self.depth // self.y.kernel
        taps = ceil_div(y.kernel, y.stride)
        cost = 1.1 * (taps + BUNDLE_ROWS - 1) / BUNDLE_ROWS * y.stride * row + 12  # the 12 is the output transform
        return 3 <= taps <= 5 and y.out >= 4 * BUNDLE_ROWS and cost < 0.8 * self.depth

    @property
    def halves(self) -> int:
        """The half blocks of its filters, if it runs as the narrow product."""
        return self.weights.halves if self.weights and self.weights.interleaved else 0

    @property
    def suits_halves(self) -> bool:
        w = self.weights
        if w is None or w.groups > 1 or w.channels % 2 or self.instruction or self.gate:
            return False
        halves = w.halves
        # A whole block gains only by its fewer loads, which matters where the vectors are widest.
        return halves <= kernels.most_halves and (halves % 2 == 1 or LANES == 16) and self.depth >= 8 * halves

    @property
    def label(self) -> str:
        stem = "winograd stem" if self.bundled else "stem"
        return (stem if self.planar else f"{self.y.kernel}x{self.x.kernel}") + self.precision

    @property
    def precision(self) -> str:
        """For labels."""
        return " int8" if self.bytes else " int16" if self.instruction else ""

    @property
    def is_pointwise(self) -> bool:
        return self.y.is_pointwise and self.x.is_pointwise

    @property
    def reading(self) -> int:
        if not self.planar:
            return IN_PLACE if self.is_pointwise and self.gate is None else GATHERED
        if self.bundled:
            return BUNDLES
        x = self.x
        fits_tiles = x.kernel == 3 and x.stride <= 2 and max(x.before, x.after) <= 1 and x.out >= kernels.stem_tile
        return PLAIN_ROWS if fits_tiles and self.instruction == FLOATS and self.y.out >= 8 else PLANAR  # rows to share

    @property
    def blocks(self) -> int:
        """Of the output, per group."""
        return (
            blocks_of(self.weights.filters) * self.weights.spread if self.weights else blocks_of(self.epilogue.channels)
        )

    @property
    def packed_blocks(self) -> int:
        return self.weights.groups * self.blocks if self.weights else 0

    @property
    def depth(self) -> int:
        """The products in one sum."""
        return self.weights.channels * self.weights.taps if self.weights else 0

    @property
    def packed_depth(self) -> int:
        return short_words(self.depth) if self.instruction >= SHORTS else self.depth

    def flops(self, images: int) -> int:
        filters = self.weights.groups * self.weights.filters * self.weights.spread if self.weights else 0
        return 2 * images * self.y.out * self.x.out * filters * (self.bytes.codes[0].size if self.bytes else self.depth)

    def packing(self, builder: Builder, epilogue: Epilogue | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """A `Packing`'s numbers and tensors. The scale is what was folded into the epilogue, by default its own."""
        assert self.weights is not None
        settings, epilogue = self.weights._asdict(), epilogue or self.epilogue
        scale = None if self.bytes else vector(builder, epilogue.folded and epilogue.folded[0], epilogue.channels)
        return settings, {"source": settings.pop("source"), "scale": None if scale is None else Plain.constant(scale)}

    def packed_weights(self, builder: Builder, epilogue: Epilogue | None = None) -> Plain | None:
        if (weights := self.weights) is None:
            return None

        kernel = "pack_shorts" if self.instruction >= SHORTS else "pack"

        def pack() -> Plain:
            settings, sources = self.packing(builder, epilogue)
            return builder.prepare(kernel, settings, self.packed_blocks * (self.packed_depth + 1) * LANES, **sources)

        if weights.source.value is None:
            return pack()
        folded = (epilogue or self.epilogue).folded
        return builder.shared((kernel, weights, folded and folded[0]), pack)  # quicker than asking `prepare` again

    def parameters(self, builder: Builder, packed: Plain | None = None) -> dict[str, Any]:
        verdicts = self.packed_blocks * self.packed_depth * LANES
        return {
            "reading": self.reading,
            "y": axis_fields(self.y),
            "x": axis_fields(self.x),
            "channels": self.weights.channels if self.weights else 0,
            "blocks": self.blocks,
            "lead": self.lead,
            "halves": self.halves,
            "weights": builder.slot(packed),
            "verdicts": verdicts,
            "gate": builder.tensor(self.gate),
            "input_shift": builder.slot(self.input_shift),
            "epilogue": self.epilogue.parameters(builder),
            "integers": self._integers(builder, packed, verdicts) if self.instruction and packed else NO_INTEGERS,
        }

    def _integers(self, builder: Builder, packed: Plain, verdicts: int) -> dict[str, Any]:
        if self.bytes is None:  # shorts have their factors in place of the verdicts
            return NO_INTEGERS | {"dot": self.instruction, "factors": builder.slot(packed.view((0,), (1,), verdicts))}
        e = self.epilogue
        corrections, factors = builder.derive(_byte_vectors, *self.bytes, e.folded and e.folded[0])
        return {
            "dot": self.instruction,
            "source": NO_CODES | self.bytes.source._asdict(),
            "corrections": builder.array(corrections),
            "factors": builder.array(factors),
            "residual": e.codes.parameters(builder) if e.codes else NO_CODES,
            "residual_is_late": e.codes_are_late,
            "target": self.target.parameters(builder) if self.target else NO_CODES,
        }
