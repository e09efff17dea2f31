"""Attention, as matrix products and a softmax."""

from math import inf

import numpy as np

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.window import check_extents
from .registry import Input, handler
from .site import Site


@handler
def Attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    mask: Input = None,
    past_key: Input = None,
    past_value: Input = None,
    lengths: Input = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Value:
    """Operands are [N, heads, length, features], or [N, length, heads * features] with the heads as attributes."""
    if past_key or past_value or lengths or len(site.outputs) > 1:
        raise UnsupportedError("key-value caches and the output of the scores are not supported")
    packed = site.rank(query) == 3
    if packed:
        query = split_heads(site, query, q_num_heads)
        key, value = split_heads(site, key, kv_num_heads), split_heads(site, value, kv_num_heads)
    key, value = (_repeated_heads(site, x, site.outline(query).size(1)) for x in (key, value))
    scores = compute_scores(site, query, key, scale)
    if softcap:
        scores = site.binary("mul", site.unary("tanh", site.binary("div", scores, softcap)), softcap)
    if is_causal:
        barred = site.emit(ops.Expand(), site.number(-inf, scores), site.emit(ops.ShapeOf(-2), scores))
        scores = site.binary("add", scores, site.emit(ops.Trilu(), barred, site.ints(1)))
    weights = _masked_softmax(site, scores, mask) if mask else site.emit(ops.Softmax(), scores)
    y = site.emit(ops.MatMul(), weights, value)
    return merge_heads(site, y) if packed else y


def compute_scores(site: Site, query: Value, key: Value, scale: float | None) -> Value:
    if scale is None:
        features = site.cast(site.emit(ops.ShapeOf(-1), query), site.dtype(query))
        query = site.binary("div", query, site.unary("sqrt", features))
    else:
        query = site.binary("mul", query, scale)
    return site.emit(ops.MatMul(), query, site.transpose(key, 0, 1, 3, 2))


def merge_heads(site: Site, x: Value) -> Value:
    return site.reshape(site.transpose(x, 0, 2, 1, 3), (0, 0, -1))


def split_heads(site: Site, x: Value, heads: int) -> Value:
    check_extents("the numbers of heads", (heads,), 1)
    return site.transpose(site.reshape(x, (0, 0, heads, -1)), 0, 2, 1, 3)


def _repeated_heads(site: Site, x: Value, wanted: int | None) -> Value:
    """Keys or values for each query head, where several of those share one."""
    heads = site.outline(x).size(1)
    if not heads or not wanted or heads in (1, wanted):
        return x
    check_extents("the numbers of heads", (wanted,), 1)
    if wanted % heads:
        raise ModelError(f"{wanted} query heads cannot share {heads} key heads")
    return site.emit(ops.Gather(1), x, site.constant(np.arange(wanted) // (wanted // heads)))


def _masked_softmax(site: Site, scores: Value, mask: Value) -> Value:
    """A query that may attend to nothing gets zero weights."""
    zero, barred = site.number(0, scores), site.number(-inf, scores)
    bias = (
        site.emit(ops.Where(), mask, zero, barred)
        if site.dtype(mask).kind == "b"
        else site.cast(mask, site.dtype(scores))
    )
    scores = site.binary("add", scores, bias)
    blind = site.binary("equal", site.reduce("max", scores, [-1]), barred)
    return site.emit(ops.Where(), blind, zero, site.emit(ops.Softmax(), scores))
