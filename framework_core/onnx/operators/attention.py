"""Scaled dot-product attention, with its caches and masks."""

import functools
import math
import operator
from typing import Any

import framework_core as fc
from device_sdk.host import dtypes
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.attention import blind_queries
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded
from framework_core.onnx.context import Context, Lowering, Value


def _heads_first(ctx: Context, x: Tensor, attribute: str) -> Tensor:
    if x.ndim == 4:
        return x
    heads = ctx.get(attribute, 0)
    require(x.ndim == 3 and heads > 0, f"it needs 4 axes, or 3 and {attribute}")
    return fc.moveaxis(fc.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _visible(
    ctx: Context, queries: int, keys: int, past: int, lengths: Tensor | None
) -> list[Tensor]:
    """The conditions on positions under which a query sees a key."""
    left, right = ctx.get("left_window_size", -1), ctx.get("right_window_size", -1)
    right = 0 if ctx["is_causal"] else right
    if max(left, right) < 0 and lengths is None:
        return []
    columns, rows = ctx.arange(keys), ctx.arange(queries, axes_after=1)
    ends = None if lengths is None else lengths[:, None, None, None]
    ahead = columns - (rows + (past if ends is None else ends - queries))
    return [
        *([ahead >= -left] if left >= 0 else []),
        *([ahead <= right] if right >= 0 else []),
        *([] if ends is None else [columns < ends]),
    ]


def _bias(mask: Tensor | None, visible: list[Tensor], keys: int, like: Tensor) -> Tensor | None:
    if mask is not None:
        require(mask.ndim, "the mask needs an axis for the keys")
        is_bool = mask.dtype == dtypes.bool_
        widths = {mask.ndim - 1: (0, max(keys - mask.shape[-1], 0))}
        mask = padded(mask, widths, False if is_bool else -math.inf)
        if is_bool:
            visible.append(mask)
            mask = None
    if not visible:
        return mask if mask is None else fc.astype(mask, like.dtype, copy=False)
    shown = fc.zeros((), dtype=like.dtype, device=like.device) if mask is None else mask
    return op.where(functools.reduce(operator.and_, visible), shown, -math.inf)


def _in_steps(
    ctx: Context, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and the stage of the scores that the node asks for."""
    raw, cap = widened(query) @ widened(key).mT * scale, ctx["softcap"]
    capped = op.tanh(raw / cap) * cap if cap > 0 else raw
    scores = capped if bias is None else capped + bias
    precision = ctx.get("softmax_precision") or scores.dtype
    weights = ctx.cast(
        _without_blind_rows(op.softmax(ctx.cast(scores, precision)), bias), raw.dtype
    )
    require(0 <= (mode := ctx["qk_matmul_output_mode"]) <= 3, "the output mode must be 0 to 3")
    stage = (raw, capped, scores, weights)[mode]
    return ctx.cast(weights @ widened(value), query.dtype), ctx.cast(stage, query.dtype)


def _without_blind_rows(y: Tensor, bias: Tensor | None) -> Tensor:
    """A query that sees no key gives zeros."""
    if bias is None or not bias.size:
        return y
    return op.where(blind_queries(bias), 0.0, y)


def _attention(ctx: Context, q: Tensor, k: Tensor, v: Tensor, *optional: Value | None) -> Any:
    mask, past_key, past_value, lengths = ctx.tensors(optional, 4)
    query = _heads_first(ctx, q, "q_num_heads")
    key, value = (_heads_first(ctx, x, "kv_num_heads") for x in (k, v))
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    past = 0
    if past_key is not None and past_value is not None:
        past = past_key.shape[2]
        key, value = fc.concat([past_key, key], axis=2), fc.concat([past_value, value], axis=2)
    present = key, value
    (batch, heads, queries, depth), (groups, keys) = query.shape, key.shape[1:3]
    require(heads % groups == 0, f"{heads} query heads do not divide among {groups} key heads")
    if groups not in (1, heads):
        key, value = (fc.repeat(x, heads // groups, axis=1) for x in present)
    scale = ctx.get("scale", max(depth, 1) ** -0.5)
    fused = ctx.output_count < 4 and ctx["softcap"] <= 0
    fused &= ctx.get("softmax_precision") in (None, dtypes.promote([q.dtype, dtypes.float32]))
    only_causal = (
        mask is None and lengths is None and not past and ctx.get("left_window_size", -1) < 0
    )
    stages: list[Tensor] = []
    if fused and only_causal and ctx["is_causal"]:
        y = op.attention(query, key, value, scale=scale, causal=True)
    else:
        bias = _bias(mask, _visible(ctx, queries, keys, past, lengths), keys, query)
        if fused:
            y = _without_blind_rows(op.attention(query, key, value, bias, scale=scale), bias)
        else:
            y, *stages = _in_steps(ctx, query, key, value, bias, scale)
    if q.ndim == 3:
        y = fc.reshape(fc.moveaxis(y, 1, 2), (batch, queries, heads * y.shape[3]))
    return ctx.cast(y, q.dtype), *present, *stages


LOWERINGS: dict[str, Lowering] = {"Attention": _attention}
