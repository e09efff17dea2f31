"""Classification losses and Hardmax."""

from ...engine import ops
from ...engine.ir import Value
from ...engine.ops.base import INT64, check_choice
from .registry import Input, handler
from .site import Site


@handler
def Hardmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    if site.opset >= 13:
        return _mark_maximum(site, x, -1 if axis is None else axis)
    rows = site.emit(ops.Flatten(1 if axis is None else axis), x)  # older opsets take this and all later axes
    return site.reshape_like(_mark_maximum(site, rows, -1), x)


def _mark_maximum(site: Site, x: Value, axis: int) -> Value:
    indices = site.reshape(site.make_range(site.get_size(x, axis)), (-1, *(1,) * (len(site.axes_from(axis, x)) - 1)))
    largest = site.emit(ops.ArgReduce("max", axis, True, False, skips_nan=True), x)
    return site.cast(site.binary("equal", indices, largest), site.dtype(x))


@handler
def NegativeLogLikelihoodLoss(
    site: Site,
    x: Value,
    labels: Value,
    weight: Input = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    """`x` is [N, classes, ...] and `labels` [N, ...]."""
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    labels, class_axis, zero = site.cast(labels, INT64), site.ints([1]), site.number(0, x)
    is_ignored = site.binary("equal", labels, -(2**63) if ignore_index is None else ignore_index)
    labels = site.emit(ops.Where(), is_ignored, site.ints(0), labels)
    selected = site.emit(ops.GatherElements(1), x, site.emit(ops.Unsqueeze(), labels, class_axis))
    weights = site.emit(ops.Gather(), weight, labels) if weight else site.number(1, x)
    losses = site.binary("mul", site.unary("neg", site.emit(ops.Squeeze(), selected, class_axis)), weights)
    losses, weights = (site.emit(ops.Where(), is_ignored, zero, terms) for terms in (losses, weights))
    if reduction == "none":
        return losses
    total, divisor = (site.emit(ops.Reduce("sum", keepdims=False), terms) for terms in (losses, weights))
    return total if reduction == "sum" else site.binary("div", total, divisor)


@handler
def SoftmaxCrossEntropyLoss(
    site: Site,
    x: Value,
    labels: Value,
    weight: Input = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    log_probabilities = site.emit(ops.Softmax(1, True), x)
    loss = NegativeLogLikelihoodLoss(
        site, log_probabilities, labels, weight, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_probabilities
