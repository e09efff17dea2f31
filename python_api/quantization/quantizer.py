"""The steps of `quantize`, in order."""

from collections.abc import Collection, Iterable, Mapping, Sized
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from tqdm import tqdm

from ..engine import ops
from ..engine.errors import ArgumentError, ModelError, StateError, UnsupportedError
from ..engine.ir import Net, Node, Value
from ..engine.options import Options
from ..engine.threads import Engine
from ..graph import Graph
from .assembly import Recipe
from .calibration import Calibration
from .families import Family, find_families
from .graph import QuantizedGraph
from .naming import rename_folded
from .network import Network, weight_of
from .ranges import Grid, choose_ranges
from .report import LayerReport, Report
from .samples import Sample, checked_batches, cut
from .selection import Judge, select
from .weights import Filters, quantize_filters


def quantized(
    graph: Graph, batches: Iterable[Any], tolerance: float, keep_float: Collection[str], progress: bool | None
) -> QuantizedGraph:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"expected a bd.Graph, such as bd.load and bd.compile give, got {type(graph).__name__}")
    if not isinstance(tolerance, Real) or not tolerance >= 0:
        raise ArgumentError(f"tolerance must be a number of at least 0, got {tolerance!r}")
    if graph.training:
        raise StateError("a graph in training mode cannot be quantised; call eval() first")
    bar = partial(tqdm, disable=None if progress is None else not progress, leave=False)
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        batches = [batches]
    data = checked_batches(graph, batches)
    network = Network(source := _float_net(graph, first := next(data)))
    reasons = _reasons(network, [keep_float] if isinstance(keep_float, str) else keep_float)
    layers = [layer for layer in network.layers if not reasons[layer]]
    options = Options(device="cpu", input_formats=graph.options.input_formats)

    calibration = Calibration(network, layers, options)
    expected = len(batches) * len(cut(network.net.inputs, first)) if isinstance(batches, Sized) else None
    with bar(desc="calibrating", total=expected, unit="sample") as samples:
        calibration.observe(chain([first], data), samples.update)
    network.measure(calibration.reservoir.samples[0], options)
    recipe = _recipe(network, calibration, partial(bar, desc="rounding", unit="tensor"))
    reservoir = calibration.reservoir
    del calibration

    work = {layer: network.multiply_adds(layer) for layer in network.layers}
    judge = Judge(recipe, reservoir.samples, options)
    watched = partial(bar, desc="finding sensitive layers", unit="layer")
    chosen, error, effects = select(judge, {layer: work[layer] for layer in layers}, tolerance, watched)
    reasons.update(dict.fromkeys(set(layers) - set(chosen), "sensitive"))
    errors = {layer: filters.error for layer, filters in recipe.filters.items()}
    rows = (LayerReport(x.name, reasons[x], work[x], errors.get(x), effects.get(x)) for x in network.layers)
    report = Report(tuple(rows), error, reservoir.seen)
    int8_net, float_net = (rename_folded(net, source) for net in (recipe.assemble(chosen), network.net))
    return QuantizedGraph.of(int8_net, float_net, report, graph.options)


def _float_net(graph: Graph, batch: Sample) -> Net:
    effects = getattr(graph._program_for(batch), "effects", None)  # this also traces a compiled module
    if effects and effects.writes:
        raise UnsupportedError("a graph that writes variables cannot be quantised")
    net = graph._net_for(None)
    if any(isinstance(node.op, ops.Quantize) for node in net.nodes):
        raise UnsupportedError("the graph is quantised already")
    return net.without_devices()


def _reasons(network: Network, keep_float: Collection[str]) -> dict[Node, str | None]:
    """Why each layer stays in float, if that is known without data."""
    names = [layer.name for layer in network.layers]
    if unknown := [name for name in keep_float if name not in names]:
        raise ArgumentError(f"keep_float names {unknown[0]!r}, but the layers are {names}")
    reasons = {x: network.obstacle(x) or ("requested" if x.name in keep_float else None) for x in network.layers}
    if all(reasons.values()):
        why = f" ({', '.join(sorted(set(map(str, reasons.values()))))})" if reasons else ""
        raise UnsupportedError(f"the graph has no convolution or linear layer that can be quantised{why}")
    for layer, reason in reasons.items():
        if not reason and not np.isfinite(weight_of(layer)).all():
            raise ModelError(f"the weights of {layer.name!r} hold NaN or infinity")
    return reasons


def _recipe(network: Network, calibration: Calibration, bar: Any) -> Recipe:
    families, recipe = find_families(network, calibration.readers), Recipe(network)

    def rounded(family: Family) -> tuple[np.ndarray, dict[Value, Grid], dict[Node, Filters]]:
        divisors, grids = choose_ranges(network, calibration, family)
        filters = {
            layer: quantize_filters(layer, calibration.windows[layer], divisors, grid)
            for x, grid in grids.items()
            for layer in calibration.readers[x]
        }
        progress.update()
        return divisors, grids, filters

    with bar(total=len(families)) as progress:
        results = Engine.dnn_computing.invoke_and_wait(partial(rounded, family) for family in families)
    for family, (divisors, grids, filters) in zip(families, results):
        if (divisors != 1).any():
            recipe.divisors[family] = divisors
        recipe.grids.update(grids)
        recipe.filters.update(filters)
    return recipe
