"""The layers of a transformer's encoder, as ONNX Runtime's optimisers fuse them."""

import math
from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import UnsupportedError, dtypes
from device_sdk.host.ops import Check
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import filled, merged
from framework_core.lowering.checks import require
from framework_core.lowering.normalization import layer_statistics
from framework_core.onnx.context import Context, Lowering, Value
from framework_core.onnx.operators.decoders import padding_bias, split_heads, swapped
from framework_core.onnx.operators.quantization import scaled_product
from framework_core.onnx.schemas import INT, INTS, MICROSOFT, schema


def _columns(ctx: Context, weights: Tensor, bias: Tensor | None) -> list[slice]:
    """Those of the query, the key and the value."""
    require(weights.ndim == 2, "the weights must be a matrix")
    require(bias is None or bias.shape == weights.shape[1:], "the bias does not suit the weights")
    q, k, v = ctx.get("qkv_hidden_sizes") or (weights.shape[1] // 3,) * 3
    fits = q == k and min(k, v) > 0 and q + k + v == weights.shape[1]
    require(fits, f"{weights.shape[1]} columns do not make a query, a key and a value")
    return [slice(q), slice(q, q + k), slice(q + k, None)]


def _attend(
    ctx: Context, parts: Sequence[Tensor], mask: Tensor | None, past: Tensor | None, bias: Any
) -> Any:
    if ctx["do_rotary"] or ctx["past_present_share_buffer"] or (mask is not None and mask.ndim > 3):
        raise UnsupportedError(
            "do_rotary, past_present_share_buffer and a mask with 4 axes are not supported"
        )
    query, key, value = (swapped(split_heads(x, ctx["num_heads"])) for x in parts)
    if past is not None:
        require(
            past.ndim == 5 and past.shape[0] == 2, "past must be [2, batch, heads, tokens, depth]"
        )
        key, value = fc.concat([past[0], key], axis=2), fc.concat([past[1], value], axis=2)
    (batch, _, queries, depth), keys = query.shape, key.shape[2]
    if mask is not None:
        fits = mask.ndim > 1 or mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,))
        require(fits, f"a mask of {list(mask.shape)} does not suit a batch of {batch}")
        padding = padding_bias(ctx, mask, batch, keys, query)
        bias = padding if bias is None else bias + padding
    causal = bool(ctx["unidirectional"])
    if causal and past is not None:
        visible = ctx.arange(keys) <= ctx.arange(queries, axes_after=1) + (keys - queries)
        bias = op.where(visible, filled(0, (), query) if bias is None else bias, -math.inf)
        causal = False
    y = op.attention(query, key, value, bias, scale=ctx["scale"] or depth**-0.5, causal=causal)
    y = merged(swapped(y), 2)
    return (y, fc.stack([key, value])) if ctx.output_count > 1 else y


def _attention(ctx: Context, x: Tensor, weights: Tensor, *optional: Value | None) -> Any:
    bias, mask, past, added, _ = ctx.tensors(optional, 5)
    columns, projected = _columns(ctx, weights, bias), op.linear(x, weights, bias)
    return _attend(ctx, [projected[..., part] for part in columns], mask, past, added)


def _quantized_attention(ctx: Context, *inputs: Value | None) -> Any:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = ctx.tensors(inputs, 9)
    columns = _columns(ctx, weights, bias)
    projected = ctx.cast(
        scaled_product(ctx, x, weights, x_scale, scale, x_zero, zero, bias), bias.dtype
    )
    return _attend(ctx, [projected[..., part] for part in columns], mask, past, None)


def _rows(ctx: Context, table: Tensor, ids: Tensor, *qparams: Tensor) -> Tensor:
    require(table.ndim == 2, "an embedding must be a matrix")
    rows = op.take(table, ctx.checked(ids, ids >= 0, Check.POSITION), axis=0)
    return op.dequantize(rows, *qparams) if qparams else widened(rows)


def _embedded(
    ctx: Context, inputs: Sequence[Any], qparams: Sequence[Sequence[Tensor]], like: Tensor
) -> Any:
    """`qparams` are for the three tables."""
    ids, segments, words, places, kinds, gamma, beta, mask, positions = inputs
    require(ids.ndim == 2, "input_ids must be [batch, tokens]")
    require((segments is None) == (kinds is None), "segment_ids and segment_embedding go together")
    fits = all(x is None or x.shape == ids.shape for x in (segments, mask))
    require(fits, "segment_ids and mask must have the shape of input_ids")
    if positions is None:
        require(ids.shape[1] <= places.shape[0], f"it has only {places.shape[0]} positions")
        positions = ctx.arange(ids.shape[1])
    total = _rows(ctx, words, ids, *qparams[0]) + _rows(ctx, places, positions, *qparams[1])
    total = total if kinds is None else total + _rows(ctx, kinds, segments, *qparams[2])
    y = op.layer_norm(total, gamma, beta, epsilon=ctx["epsilon"])
    counted = filled(0, ids.shape, ids, dtypes.int32) if mask is None else mask == 1
    lengths = ctx.cast(op.sum(ctx.cast(counted, dtypes.int32), axes=1), dtypes.int32)
    return ctx.cast(y, like.dtype), lengths, ctx.cast(total, like.dtype)


def _embed(ctx: Context, *inputs: Value | None) -> Any:
    given = ctx.tensors(inputs, 9)
    return _embedded(ctx, given, [()] * 3, given[2])


def _quantized_embed(ctx: Context, *inputs: Value | None) -> Any:
    given = ctx.tensors(inputs, 18)
    qparams = list(zip(given[8:13], given[13:], strict=True))
    gamma, beta = (op.dequantize(x, *pair) for x, pair in zip(given[5:7], qparams[3:], strict=True))
    return _embedded(ctx, [*given[:5], gamma, beta, given[7], None], qparams, gamma)


def _skip_layer_norm(
    ctx: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    # In this order, both sums become part of the product that made x.
    total = (widened(x) if bias is None else widened(x) + bias) + skip
    require(total.shape == x.shape, f"skip must broadcast to the input's shape {x.shape}")
    y = ctx.cast(op.layer_norm(total, gamma, beta, epsilon=ctx["epsilon"]), x.dtype)
    if ctx.output_count == 1:
        return y
    return y, *layer_statistics(total, x.ndim - 1, ctx["epsilon"]), ctx.cast(total, x.dtype)


def _gelu(name: str) -> Lowering:
    def run(ctx: Context, x: Tensor, bias: Tensor | None = None) -> Any:
        if bias is None:
            return ctx.op(name, x)
        require(bias.shape == x.shape[-1:], "the bias must be a vector as long as the last axis")
        return ctx.cast(ctx.op(name, widened(x) + bias), x.dtype)

    return run


def _quick_gelu(ctx: Context, x: Tensor) -> Any:
    if ctx["alpha"] == 1:
        return op.silu(x)
    wide = widened(x)
    return ctx.cast(wide * op.sigmoid(wide * ctx["alpha"]), x.dtype)


_HEADS = {"num_heads": (INT, True), "scale": 0.0, "mask_filter_value": -10000.0}
_HEADS |= {"unidirectional": 0, "do_rotary": 0, "past_present_share_buffer": 0}
_EMBEDDINGS = (
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask?"
)
_QPARAMS = "word_{0} position_{0} segment_{0}? gamma_{0} beta_{0}"

_TABLE: dict[str, tuple[Lowering, str, dict[str, Any], str]] = {
    "Attention": (
        _attention,
        "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
        {**_HEADS, "qkv_hidden_sizes": (INTS, False), "rotary_embedding_dim": 0},
        "output present?",
    ),
    "BiasGelu": (_gelu("gelu"), "A B", {}, "C"),
    "EmbedLayerNormalization": (
        _embed,
        f"{_EMBEDDINGS} position_ids?",
        {"epsilon": 1e-12, "mask_index_type": 1},
        "output mask_index? embedding_sum?",
    ),
    "FastGelu": (_gelu("gelu_tanh"), "X bias?", {}, "Y"),
    "Gelu": (_gelu("gelu"), "X", {}, "Y"),
    "QAttention": (
        _quantized_attention,
        "input weight bias input_scale weight_scale mask_index? input_zero_point? "
        "weight_zero_point? past?",
        _HEADS,
        "output present?",
    ),
    "QEmbedLayerNormalization": (
        _quantized_embed,
        f"{_EMBEDDINGS} {_QPARAMS.format('scale')} {_QPARAMS.format('zero_point')}",
        {"epsilon": 1e-12},
        "output mask_index",
    ),
    "QuickGelu": (_quick_gelu, "X", {"alpha": 1.702}, "Y"),
    "SkipLayerNormalization": (
        _skip_layer_norm,
        "input skip gamma beta? bias?",
        {"epsilon": 1e-12},
        "output mean? inv_std_var? sum?",
    ),
}

LOWERINGS = {f"{MICROSOFT}.{kind}": entry[0] for kind, entry in _TABLE.items()}
SCHEMAS = {name: schema(name, *_TABLE[name.rpartition(".")[2]][1:]) for name in LOWERINGS}
