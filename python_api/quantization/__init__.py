"""Post-training quantisation to int8."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from ..graph import Graph

if TYPE_CHECKING:
    from .graph import QuantizedGraph

DEFAULT_TOLERANCE = 0.1


def quantize(
    graph: Graph,
    batches: Iterable[Any],
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    keep_float: Collection[str] = (),
    progress: bool | None = None,
) -> "QuantizedGraph":
    """A new graph whose dense convolutions and linear layers multiply in int8.

    batches: typical inputs, read once. Each is an array, a tuple with one for each input, or a mapping by name.
    tolerance: the RMS error allowed in each output, over its standard deviation. Layers stay in float until it is met.
    keep_float: the names of layers that stay in float in any case.
    progress: whether to draw progress bars; by default, if standard error is a terminal.
    """
    from .quantizer import quantized  # kept out of `import blockdnn`

    return quantized(graph, batches, tolerance, keep_float, progress)
