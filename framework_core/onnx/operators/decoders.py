"""The layers of language models: RMS norm, rotary embedding, and attention with a KV cache."""

import math
from typing import Any, NamedTuple

from onnx.defs import OpSchema

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError, dtypes
from device_sdk.host.ops import Check
from device_sdk.host.views import normalize_axis
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import filled, merged
from framework_core.lowering.checks import guarded, require
from framework_core.lowering.normalization import inverse_rms, rms_norm
from framework_core.lowering.padding import padded
from framework_core.onnx import extents
from framework_core.onnx.context import Context, Lowering, Value
from framework_core.onnx.schemas import INT, MICROSOFT, schema


def _rms_norm(ctx: Context, x: Tensor, scale: Tensor) -> Any:
    first, epsilon = normalize_axis(ctx["axis"], x.ndim), ctx["epsilon"]
    if scale.shape == x.shape[first:]:
        y = ctx.cast(rms_norm(x, first, scale, epsilon), scale.dtype)
    else:
        y = ctx.cast(rms_norm(widened(x), first, None, epsilon) * scale, scale.dtype)
    if ctx.output_count == 1:
        return y
    return y, ctx.cast(inverse_rms(x, first, epsilon), ctx["stash_type"])


def _skip_rms_norm(
    ctx: Context, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> Any:
    total = x + skip if bias is None else ctx.cast(widened(x) + skip + bias, x.dtype)
    require(total.shape == x.shape, f"skip must broadcast to the input's shape {x.shape}")
    y = op.rms_norm(total, gamma, epsilon=ctx["epsilon"])
    if ctx.output_count == 1:
        return y
    inverse = inverse_rms(total, total.ndim - 1, ctx["epsilon"])
    return y, fc.zeros_like(inverse), inverse, total


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> Tensor:
    """x is [batch, tokens, heads, depth]. The tables have one column for each pair."""

    def angles(table: Tensor) -> Tensor:
        *leading, pairs = table.shape
        if interleaved:
            twice = fc.broadcast_to(table[..., None], (*leading, pairs, 2))
        else:
            twice = fc.broadcast_to(table[..., None, :], (*leading, 2, pairs))
        rows = twice if positions is None else op.take(twice, positions, axis=0)
        return fc.reshape(rows, (*rows.shape[:-2], 1, 2 * pairs))

    require(cos.shape == sin.shape, "cos_cache and sin_cache must have one shape")
    require(cos.ndim == 2 + (positions is None), "cos_cache has the wrong number of axes")
    return op.rotary_embedding(x, angles(cos), angles(sin), interleaved=interleaved)


def _not_negative(positions: Tensor) -> Tensor:
    return guarded(positions, positions >= 0, Check.POSITION)


def split_heads(x: Tensor, heads: int) -> Tensor:
    require(x.ndim == 3, f"{x.shape} is not [batch, tokens, heads * depth]")
    require(heads > 0 and x.shape[2] % heads == 0, f"{x.shape[2]} values make no {heads} heads")
    return fc.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def swapped(x: Tensor) -> Tensor:
    """Between [batch, tokens, heads, depth] and [batch, heads, tokens, depth]."""
    return fc.permute_dims(x, (0, 2, 1, 3))


def _rotary(
    ctx: Context, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    require(cos.ndim and cos.shape[-1], "cos_cache must have a column for each pair")
    count = ctx.get("num_heads") or x.shape[-1] // (2 * cos.shape[-1])
    heads = swapped(x) if x.ndim == 4 else split_heads(x, count)
    pairs = (ctx["rotary_embedding_dim"] or heads.shape[3]) // 2
    require(cos.shape[-1] >= pairs, f"cos_cache must have {pairs} columns")
    positions = None if positions is None else _not_negative(positions)
    y = _rotated(heads, cos[..., :pairs], sin[..., :pairs], positions, ctx["interleaved"])
    return swapped(y) if x.ndim == 4 else fc.reshape(y, x.shape)


def _microsoft_rotary(ctx: Context, x: Tensor, ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A single position is that of the first token."""
    require(x.ndim in (3, 4), "the input must have 3 or 4 axes")
    return _rotary(ctx, x, cos, sin, ids if ids.ndim == 2 else ids + ctx.arange(x.shape[-2]))


class _Extras(NamedTuple):
    """The inputs of GroupQueryAttention that follow the lengths."""

    cos: Any
    sin: Any
    position_ids: Any
    bias: Any
    sinks: Any
    k_scale: Any
    v_scale: Any
    q_norm: Any
    k_norm: Any
    query_lengths: Any


def _heads(
    ctx: Context, q: Tensor, k: Tensor | None, v: Tensor | None, extras: _Extras, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The query, key and value as [batch, tokens, heads, depth], normalised and rotated."""
    heads, groups = ctx["num_heads"], ctx["kv_num_heads"]
    require((k is None) == (v is None), "key and value go together")
    require((extras.q_norm is None) == (extras.k_norm is None), "the norms' weights go together")
    require(heads > 0 and groups > 0, "num_heads and kv_num_heads must be positive")
    if k is None or v is None:
        packed = split_heads(q, heads + 2 * groups)
        parts, v = [packed[:, :, : heads + groups]], packed[:, :, heads + groups :]
    else:
        parts, v = [split_heads(q, heads), split_heads(k, groups)], split_heads(v, groups)

    def apart() -> list[Tensor]:
        return parts if len(parts) == 2 else [parts[0][:, :, :heads], parts[0][:, :, heads:]]

    if extras.q_norm is not None:
        parts = [
            op.rms_norm(x, weight, epsilon=ctx.get(f"{name}_norm_epsilon", ctx["qk_norm_epsilon"]))
            for x, weight, name in zip(apart(), (extras.q_norm, extras.k_norm), "qk", strict=True)
        ]
    if ctx["do_rotary"]:
        require(extras.cos is not None and extras.sin is not None, "it needs cos and sin caches")
        if extras.position_ids is not None:
            positions = _not_negative(extras.position_ids)
        tables = extras.cos, extras.sin
        parts = [_rotated(x, *tables, positions, ctx["rotary_interleaved"]) for x in parts]
    q, k = apart()
    return q, k, v


def _attended(
    ctx: Context, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, extras: _Extras
) -> Tensor:
    bias, sinks = extras.bias, extras.sinks
    if bias is not None:
        require(bias.ndim == 4, "attention_bias must have 4 axes")
        bias = padded(bias, {3: (0, key.shape[2] - bias.shape[3])})
    if sinks is None and ctx["smooth_softmax"] == 1:
        sinks = filled(0, (), query)
    options = {
        "scale": ctx["scale"] or None,
        "causal": ctx["causal"],
        "window": max(ctx["local_window_size"], 0),
        "softcap": ctx["softcap"],
    }
    return merged(op.grouped_attention(query, key, value, lengths, bias, sinks, **options), 2)


def _checked_extras(
    ctx: Context, optional: tuple[Value | None, ...], tokens: int, total: int
) -> _Extras:
    extras = _Extras(*ctx.tensors(optional, len(_Extras._fields)))
    if extras.k_scale is not None or {ctx["k_quant_type"], ctx["v_quant_type"]} != {"NONE"}:
        raise UnsupportedError("a quantised KV cache is not supported")
    if ctx["sliding_window_cache"] or ctx.output_count > 3:
        raise UnsupportedError("sliding_window_cache and the output output_qk are not supported")
    if extras.position_ids is not None and extras.query_lengths is None and tokens == total:
        # Of a first prompt's positions, only the very first counts.
        return extras._replace(position_ids=extras.position_ids[:1, :1] + ctx.arange(tokens))
    return extras


def _positions(
    ctx: Context, q: Tensor, last_positions: Tensor, extras: _Extras
) -> tuple[Tensor, Tensor]:
    """Those of the new tokens, and how many keys each entry of the batch then has."""
    tokens, lengths = q.shape[1], fc.reshape(last_positions, q.shape[:1]) + 1
    # A prompt may be padded on the right, and so be longer than its entry of `lengths`.
    starts = op.maximum(
        lengths - (tokens if extras.query_lengths is None else extras.query_lengths), 0
    )
    return starts[:, None] + ctx.arange(tokens), starts + tokens if ctx["causal"] else lengths


def _check_past(past: Tensor, rows: Tensor) -> None:
    expected = (*rows.shape[:2], "any", rows.shape[3])
    fits = past.ndim == 4 and (*past.shape[:2], "any", past.shape[3]) == expected
    require(fits and past.dtype == rows.dtype, f"the past must be {rows.dtype} {expected}")


def _present(past: Tensor | None, rows: Tensor, positions: Tensor, total: int) -> Tensor:
    """A copy of the cache, with `rows` at their positions."""
    rows = swapped(rows)
    past = rows[:, :, :0] if past is None else past
    _check_past(past, rows)
    cache = padded(past, {2: (0, max(total - past.shape[2], 0))})
    return op.scatter(cache, positions[:, None, :, None], rows, axis=2)


def _group_query_attention(
    ctx: Context,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: HostArray,
    *optional: Value | None,
) -> Any:
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(q.ndim == 3, "the query must be [batch, tokens, heads * depth]")
    tokens, past = q.shape[1], 0 if past_key is None else past_key.shape[-2]
    (length,) = ctx.ints(total)
    extras = _checked_extras(ctx, optional, tokens, length)
    require(
        tokens <= length and (length <= past + tokens or extras.query_lengths is not None),
        f"total_sequence_length is {length}, but there are {past} past tokens and {tokens} new",
    )
    positions, seen = _positions(ctx, q, last_positions, extras)
    query, key, value = _heads(ctx, q, k, v, extras, positions)
    key, value = (_present(*x, positions, length) for x in ((past_key, key), (past_value, value)))
    return _attended(ctx, query, key, value, seen, extras), key, value


def attend_in_buffers(
    ctx: Context,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    last_positions: Tensor,
    total: HostArray | None,
    *optional: Value | None,
) -> tuple[Tensor, HostArray]:
    """GroupQueryAttention that writes to its pasts, which have room for the new rows.

    Without `total` no shape depends on the length. The second result is the number of new tokens.
    """
    require(q.ndim == 3, "the query must be [batch, tokens, heads * depth]")
    tokens, length = q.shape[1], keys.shape[2] if total is None else total.item()
    require(tokens <= length, f"total_sequence_length is less than the {tokens} new tokens")
    extras = _checked_extras(ctx, optional, tokens, length)
    positions, seen = _positions(ctx, q, last_positions, extras)
    query, *rows = _heads(ctx, q, k, v, extras, positions)
    caches = [keys[:, :, :length], values[:, :, :length]]
    for cache, added in zip(caches, map(swapped, rows), strict=True):
        _check_past(cache, added)
        op.scatter(cache, positions[:, None, :, None], added, axis=2, out=cache)
    return _attended(ctx, query, caches[0], caches[1], seen, extras), extents.integers([tokens], ())


def padding_bias(ctx: Context, mask: Tensor, batch: int, keys: int, like: Tensor) -> Tensor:
    """From lengths, from ends followed by starts, or from a 1 for each key that counts."""
    if mask.ndim == 1:
        columns = ctx.arange(keys)
        shown = columns < mask[:batch, None]
        if mask.shape[0] == 2 * batch:
            shown = shown & (columns >= mask[batch:, None])
    else:
        shown = mask > 0
    shown = shown[:, None, None] if shown.ndim == 2 else shown[:, None]
    lowest = max(ctx["mask_filter_value"], float(dtypes.finfo(like.dtype).min))
    return op.where(shown, filled(0, (), like), lowest)


class NotAppending(Exception):
    """The new tokens would not follow the past, or do not fit its shape."""


def attend_in_place(
    ctx: Context,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    caches: Tensor,
    total: Tensor | None,
    known_total: HostArray | None,
    new: HostArray,
    *optional: Value | None,
) -> Tensor:
    """GroupQueryAttention for `kv_cache`, which has the layout of `caches` and the layer.

    The length comes as a 0-d tensor, so that no shape depends on it, or else on the host.
    """
    if q.ndim != 3 or q.shape[1] != new.item():
        raise NotAppending
    batch, tokens = q.shape[:2]
    length = caches.shape[1] if known_total is None else known_total.item()
    extras = _checked_extras(ctx, optional, tokens, length)
    positions = ctx.arange(tokens) + ((length if total is None else total) - tokens)
    query, *rows = _heads(ctx, q, k, v, extras, positions[None])
    seen = []
    for number, x in enumerate(rows, 2 * ctx["layer"]):
        cache, added = caches[number, :length], fc.moveaxis(x, 0, 1)
        if (added.dtype, added.shape[1:]) != (cache.dtype, cache.shape[1:]) or x.shape[1] != tokens:
            raise NotAppending
        if total is not None:
            op.scatter(cache, positions[:, None, None, None], added, axis=0, out=cache)
        else:
            cache[length - tokens :] = added
        seen.append(fc.moveaxis(cache, 0, 2))
    lengths = None if total is None else fc.broadcast_to(total, (batch,))
    return _attended(ctx, query, seen[0], seen[1], lengths, extras)


def _multi_head_attention(ctx: Context, q: Tensor, *optional: Value | None) -> Any:
    k, v, bias, mask, added, past_key, past_value, *shared = ctx.tensors(optional, 9)
    if any(x is not None for x in shared) or ctx.output_count > 3:
        raise UnsupportedError("past_sequence_length, cache_indirection and qk are not supported")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    parts: list[Tensor] = []
    for x in (x for x in (q, k, v) if x is not None):
        if x.ndim == 5:
            parts += fc.unstack(x, axis=3)
        else:
            parts.append(swapped(x) if x.ndim == 4 else split_heads(x, ctx["num_heads"]))
    require(len(parts) == 3, "it needs a query, a key and a value, apart or packed")
    if bias is not None:
        start = 0
        for i, x in enumerate(parts[: 1 if k is not None and k.ndim == 4 else 3]):
            stop = start + x.shape[2] * x.shape[3]
            parts[i], start = x + fc.reshape(bias[start:stop], x.shape[2:]), stop
    query, key, value = parts[0], swapped(parts[1]), swapped(parts[2])
    if past_key is not None:
        key, value = fc.concat([past_key, key], axis=2), fc.concat([past_value, value], axis=2)
    if mask is not None:
        padding = padding_bias(ctx, mask, query.shape[0], key.shape[2], query)
        added = padding if added is None else added + padding
    tokens, keys, causal = query.shape[1], key.shape[2], ctx["unidirectional"]
    if causal and parts[1].shape[1] != tokens:
        # In ONNX Runtime the queries then follow the past, but the last one sees every key.
        rows = ctx.arange(tokens, axes_after=1)
        visible = (ctx.arange(keys) <= rows + (keys - parts[1].shape[1])) | (rows == tokens - 1)
        shown = filled(0, (), query) if added is None else added
        added, causal = op.where(visible, shown, -math.inf), False
    options = {"scale": ctx["scale"] or None, "causal": causal}
    return merged(op.grouped_attention(query, key, value, None, added, **options), 2), key, value


_OPTIONAL_FLOAT = (OpSchema.AttrType.FLOAT, False)
_HEADS = {"num_heads": (INT, True), "scale": 0.0}
_GROUPED = {"kv_num_heads": (INT, True), "causal": 1, "local_window_size": -1, "softcap": 0.0}
_GROUPED |= {"do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": -1, "qk_output": 0}
_GROUPED |= {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}
_GROUPED |= {"q_norm_epsilon": _OPTIONAL_FLOAT, "k_norm_epsilon": _OPTIONAL_FLOAT}
_GROUPED |= {"qk_norm_epsilon": 1e-6, "sliding_window_cache": 0}
_ROTARY = {"num_heads": 0, "rotary_embedding_dim": 0, "interleaved": 0}

_TABLE: dict[str, tuple[Lowering, str, dict[str, Any], str]] = {
    "SimplifiedLayerNormalization": (
        _rms_norm,
        "x scale",
        {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
        "y inv_std_var?",
    ),
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": (
        _skip_rms_norm,
        "input skip gamma bias?",
        {"epsilon": 1e-12},
        "output mean? inv_std_var? sum?",
    ),
    f"{MICROSOFT}.RotaryEmbedding": (
        _microsoft_rotary,
        "input position_ids cos_cache sin_cache",
        {**_ROTARY, "is_packed_batching": 0, "scale": 1.0},
        "output",
    ),
    f"{MICROSOFT}.GroupQueryAttention": (
        _group_query_attention,
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? "
        "sin_cache? position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? "
        "k_norm_weight? query_seqlens?",
        _HEADS | _GROUPED,
        "output present_key? present_value? output_qk?",
    ),
    f"{MICROSOFT}.MultiHeadAttention": (
        _multi_head_attention,
        "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
        "past_sequence_length? cache_indirection?",
        {**_HEADS, "mask_filter_value": -10000.0, "unidirectional": 0},
        "output present_key? present_value? qk?",
    ),
}

LOWERINGS: dict[str, Lowering] = {"RMSNormalization": _rms_norm, "RotaryEmbedding": _rotary}
LOWERINGS |= {name: entry[0] for name, entry in _TABLE.items()}
SCHEMAS = {name: schema(name, *entry[1:]) for name, entry in _TABLE.items()}
