"""Depthwise convolution and max pooling as expressions over a window's taps, so that other arithmetic joins them."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import inf, nan, prod

from ..ops import Axis
from ..ops.base import along
from ..ops.window import pointwise_axis
from .expressions import FUNCTIONS, Expression, combined

MOST_TAPS = 25  # the weights of more would not stay in registers


def positions(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    return list(product(*(range(axis.kernel) for axis in axes)))


def depthwise(x: Expression, weight: Expression, axes: tuple[Axis, ...], transposed: bool) -> Expression:
    terms = (
        x.tapped(axes, tap, transposed) * along(weight.fixed(dict(enumerate((0, *tap), 1))), 1, 4)
        for tap in positions(axes)
    )
    return reduce(Expression.__add__, terms)


def depthwise_weight_terms(x: Expression, dy: Expression, axes: tuple[Axis, ...]) -> list[Expression]:
    """For each tap, what adds up to its gradient."""
    return [x.tapped(axes, tap) * dy for tap in positions(axes)]


def pooling_stages(axes: tuple[Axis, ...]) -> list[tuple[Axis, ...]] | None:
    """A large window is pooled along rows and then along columns, which finds the same first maximum."""
    rows, columns = axes
    if prod(axis.kernel for axis in axes) <= MOST_TAPS:
        return [axes]
    if max(axis.kernel for axis in axes) > MOST_TAPS:
        return None
    return [(pointwise_axis(rows.size), columns), (rows, pointwise_axis(columns.out))]


def max_pool(x: Expression, axes: tuple[Axis, ...]) -> Expression:
    taps = (x.tapped(axes, tap, fill=-inf) for tap in positions(axes))
    return reduce(lambda best, value: combined(FUNCTIONS["maximum"], value, best), taps)


def max_pool_gradient(dy: Expression, x: Expression, axes: tuple[Axis, ...]) -> Expression:
    """The first maximum of a window gets it, or the last NaN."""
    taps, best = list(enumerate(positions(axes))), max_pool(x, axes)
    winner: Expression | float = -1.0
    for number, tap in reversed(taps):
        winner = combined("{0} == {1} ? {2} : {3}", x.tapped(axes, tap, fill=nan), best, number, winner)
    for number, tap in taps:
        winner = combined("{0} != {0} ? {1} : {2}", x.tapped(axes, tap, fill=-inf), number, winner)
    assert isinstance(winner, Expression)
    back = tuple(axis._replace(size=axis.out, out=axis.size) for axis in axes)
    terms = (
        combined("{0} == {1} ? {2} : 0.0f", winner.tapped(back, tap, True), number, dy.tapped(back, tap, True))
        for number, tap in taps
    )
    return reduce(Expression.__add__, terms)
