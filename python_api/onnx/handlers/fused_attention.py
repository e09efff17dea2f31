"""ONNX Runtime's attention operators, without a key-value cache."""

from math import inf

from ...engine import ops
from ...engine.errors import ModelError, UnsupportedError
from ...engine.ir import Value
from ...engine.ops.base import INT64
from .attention import compute_scores, merge_heads, split_heads
from .quantized_weights import MatMulIntegerToFloat
from .registry import Input, Ints, contributed
from .site import Site

MASK_FILTER_VALUE = -10000.0  # added to the scores of masked keys


@contributed
def Attention(
    site: Site,
    x: Value,
    weight: Value,
    bias: Input = None,
    mask: Input = None,
    past: Input = None,
    score_bias: Input = None,
    past_length: Input = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    """`x` is [N, length, features]. The columns of `weight` project it to queries, keys and values."""
    _check_no_decoding(site, past, past_length, do_rotary)
    projected = site.emit(ops.Linear(), x, site.transpose(weight, 1, 0), bias)
    operands = _split_projection(site, projected, num_heads, qkv_hidden_sizes)
    return _compute_attention(site, operands, mask, score_bias, mask_filter_value, scale, unidirectional)


@contributed
def QAttention(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Input = None,
    x_zero: Input = None,
    weight_zero: Input = None,
    past: Input = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    _check_no_decoding(site, past, do_rotary)
    projected = MatMulIntegerToFloat(site, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    operands = _split_projection(site, projected, num_heads, ())
    return _compute_attention(site, operands, mask, None, mask_filter_value, scale, unidirectional)


@contributed
def MultiHeadAttention(
    site: Site,
    query: Value,
    key: Input = None,
    value: Input = None,
    bias: Input = None,
    mask: Input = None,
    score_bias: Input = None,
    past_key: Input = None,
    past_value: Input = None,
    past_length: Input = None,
    cache_indirection: Input = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    """Operands are [N, length, heads * features]. Keys and values may be [N, heads, length, features], without bias."""
    _check_no_decoding(site, past_key, past_value, past_length, cache_indirection)
    if not key or not value:
        raise UnsupportedError("packed operands are not supported: key and value must be separate inputs")
    operands, start = [query, key, value], site.ints([0])
    for index, x in enumerate(operands[: 1 if site.outline(key).rank == 4 else 3]):
        if site.outline(x).rank != 3:
            x = site.transpose(x, 0, 1, 2)  # raises for any other rank once the shape is known
        if bias:
            end = site.binary("add", start, site.emit(ops.ShapeOf(-1), x))
            x, start = site.binary("add", x, site.emit(ops.Slice(), bias, start, end)), end
        operands[index] = split_heads(site, x, num_heads)
    return _compute_attention(site, operands, mask, score_bias, mask_filter_value, scale, unidirectional)


def _check_no_decoding(site: Site, *decoding_arguments: Input | int) -> None:
    if any(decoding_arguments) or len(site.outputs) > 1:
        raise UnsupportedError("key-value caches, rotary embeddings and the output of the scores are not supported")


def _split_projection(site: Site, projected: Value, head_count: int, sizes: Ints) -> list[Value]:
    parts = site.emit_many(ops.Split(2, 3), 3, projected, site.ints(sizes) if sizes else None)
    return [split_heads(site, part, head_count) for part in parts]


def _compute_attention(
    site: Site, operands: list[Value], mask: Input, score_bias: Input, filter_value: float, scale: float, is_causal: int
) -> Value:
    """`operands` are the queries, keys and values, each [N, heads, length, features]. Scale 0 means the default."""
    query, key, value = operands
    scores = site.add_optional(compute_scores(site, query, key, scale or None), score_bias)
    if mask:
        penalties = site.number(0, scores), site.number(filter_value, scores)
        scores = site.binary("add", scores, site.emit(ops.Where(), _expand_mask(site, mask, key), *penalties))
    if is_causal:
        scores = site.binary("add", scores, _make_causal_bias(site, query, key))
    return merge_heads(site, site.emit(ops.MatMul(), site.emit(ops.Softmax(), scores), value))


def _make_causal_bias(site: Site, query: Value, key: Value) -> Value:
    """Return [queries, keys], with -inf above the diagonal. As in ONNX Runtime, the last query attends to every key."""
    last_row = site.binary("sub", query_count := site.get_size(query, 2), 1)
    rows, columns = site.reshape(site.make_range(query_count), (-1, 1)), site.make_range(site.get_size(key, 2))
    is_masked = site.binary("and", site.binary("greater", columns, rows), site.binary("less", rows, last_row))
    return site.emit(ops.Where(), is_masked, site.number(-inf, query), site.number(0, query))


def _expand_mask(site: Site, mask: Value, key: Value) -> Value:
    """Return booleans [N, 1, queries or 1, keys] that are true for the keys to attend to.

    `mask` is [N, keys], [N, queries, keys], or a vector of N end indices, optionally followed by N start indices.
    """
    mask, rank = site.cast(mask, INT64), site.rank(mask)
    if rank in (2, 3):
        return site.emit(ops.Unsqueeze(), site.binary("greater", mask, 0), site.ints(range(1, 5 - rank)))
    if rank != 1:
        raise ModelError(f"the mask must have 1 to 3 axes, got {rank}")
    batch_size = site.emit(ops.ShapeOf(0, 1), key)
    missing_count = site.binary("mod", site.emit(ops.ShapeOf(), mask), site.binary("mul", batch_size, 2))
    padded = site.emit(ops.Pad(), mask, site.concat_sizes([0], missing_count))  # start indices default to 0
    bounds = site.emit(ops.Reshape(), padded, site.concat_sizes([2], batch_size, [1, 1]))
    ends, starts = (site.emit(ops.Gather(), bounds, site.ints(row)) for row in (0, 1))
    indices = site.make_range(site.get_size(key, 2))
    is_kept = site.binary("and", site.binary("less", indices, ends), site.binary("greater_equal", indices, starts))
    return site.emit(ops.Unsqueeze(), is_kept, site.ints([1]))
