"""Trains a widening 1x1 convolution and the batch norm after it without ever holding the tensor between them.

With c the centred input, C its covariance and w a filter, the norm's variance is w C w. So the norm folds into the
weights, and its gradient becomes products of small matrices and one more convolution of c. That trades several passes
over the wide tensor for arithmetic on the narrow one.
"""

from collections import defaultdict
from math import prod

from .. import ops
from ..ir import Net, Node, Value
from ..ops.base import FLOAT32, Gradients
from ..terms import Term

LEAST_BYTES = 4 << 20  # of the wide tensor; passes over a smaller one stay in cache
MOST_CANCELLATION = 32  # a variance this far below what uncorrelated channels would give is measured instead

POINTWISE = ops.Conv()


def find_expansions(net: Net) -> dict[Node, tuple[Node, Node]]:
    """By the moments of a convolution's result that only they and their batch norm read: it and that norm."""
    attached: dict[Value | None, Value | None] = {}
    readers: defaultdict[Value | None, list[Node]] = defaultdict(list)
    for node in net.nodes:
        sources = [attached.get(value, value) for value in node.inputs]
        if isinstance(node.op, ops.Detach):
            attached[node.outputs[0]] = sources[0]
        elif not isinstance(node.op, ops.ShapeOf | ops.SizeOf):
            for value in sources:
                readers[value].append(node)
    outputs, found = {attached.get(port.value, port.value) for port in net.outputs}, {}
    for conv in net.nodes:
        if isinstance(conv.op, ops.Conv) and conv.outputs[0] not in outputs:
            match readers[conv.outputs[0]]:
                case [Node(op=ops.ChannelMoments()) as moments, Node(op=ops.TrainingBatchNorm()) as norm]:
                    x, _, _, *statistics = norm.inputs
                    if x is conv.outputs[0] and tuple(attached.get(v, v) for v in statistics) == moments.outputs:
                        found[moments] = conv, norm
    return found


def is_worth_folding(op: ops.Op, x: Term, weight: Term) -> bool:
    assert isinstance(op, ops.Conv)
    if op.groups > 1 or op.algorithm == "direct" or not all(axis.is_pointwise for axis in op.axes(x, weight)):
        return False
    filters, channels = weight.shape[:2]
    pixels = x.shape[0] * prod(x.shape[2:])
    # The arithmetic grows with the square of the channels, and centring is a pass over them.
    repays = filters >= channels * (1 + channels / 48) and pixels >= 8 * filters
    return repays and x.dtype == FLOAT32 and 4 * pixels * filters >= LEAST_BYTES


class Expansion:
    """The convolution of `x`, of which only the `moments` are computed until it is `normalized`."""

    def __init__(self, x: Term, weight: Term, bias: Term | None = None) -> None:
        self.inputs, self.pixels = (x, weight, bias), x.shape[0] * prod(x.shape[2:])
        x, self.filters = x.alias(), weight.alias().reshape(*weight.shape[:2])
        mean, variance = x.apply(ops.ChannelMoments())
        self.centred = x - mean.along(1, len(x.shape))
        self.spread = self.filters.apply(ops.MatMul(), self.outer_products(self.centred) / self.pixels)
        estimate = _rowwise(self.spread, self.filters)
        least = _rowwise(self.filters * self.filters, variance) / MOST_CANCELLATION
        level = _rowwise(self.filters, mean)
        self.variance = self.centred.apply(ops.FilterVariance(), self.filters, estimate, least)
        self.moments = level + bias.alias() if bias else level, self.variance

    def normalized(self, epsilon: float, scale: Term, shift: Term) -> Term:
        inverse = 1 / (self.variance + epsilon).unary("sqrt")
        factor = (inverse * scale.alias()).along(0, 2)
        y = self.centred.apply(POINTWISE, self.kernel(self.filters * factor), shift.alias())
        return y.with_gradient(_NormalizedExpansion(self, inverse, factor), scale, shift, *self.inputs)

    def kernel(self, matrix: Term) -> Term:
        return matrix.reshape(*matrix.shape, *(1,) * (len(self.centred.shape) - 2))

    def outer_products(self, y: Term) -> Term:
        """[channels of y, channels of x], summed over the pixels."""
        kernel = (1,) * (len(y.shape) - 2)
        return self.centred.apply(ops.ConvWeightGradient(POINTWISE, kernel), y).reshape(y.shape[1], -1)


class _NormalizedExpansion(ops.Op):
    """Only a gradient: that of scale, shift, x, the weights and the bias."""

    expansion: Expansion
    inverse: Term
    factor: Term

    def gradient(self, dy: Term, y: Term, scale: Term, shift: Term, x: Term, weight: Term, bias: Term) -> Gradients:
        e = self.expansion
        shift_gradient = dy.sum(range(2, len(dy.shape)), keepdims=False).sum([0], keepdims=False)
        products, folded = e.outer_products(dy), e.filters * self.factor
        scale_gradient = _rowwise(products, e.filters) * self.inverse
        slope = (scale_gradient * self.inverse).along(0, 2)  # of dy against the unnormalised result, times the pixels
        weight_gradient = (products - slope * e.spread) * self.factor
        feedback = (e.filters * slope).permute(1, 0).apply(ops.MatMul(), folded) / -e.pixels
        level = _rowwise(folded.permute(1, 0), shift_gradient) / -e.pixels
        dx = e.centred.apply(POINTWISE, e.kernel(feedback), level) + dy.apply(ops.ConvTranspose(), e.kernel(folded))
        return scale_gradient, shift_gradient, dx, e.kernel(weight_gradient), bias and bias.full(0)


def _rowwise(matrix: Term, factors: Term) -> Term:
    return (matrix * factors).sum([1], keepdims=False)
